"""The real instructions of each core, executed by QEMU."""

import os

import pytest

from nnkiln.ir.types import FLOAT32, INT8, UINT8
from support.boards import BOARDS
from support.device_trials import any_graph, chain_of_layers

ROUNDS = int(os.environ.get("NNKILN_TEST_ROUNDS", "1"))
# The others have the kernels of one of these.
CHOSEN = ["cortex-m0plus", "cortex-m4", "cortex-m55", "cortex-a53", "cortex-a76"]


def numbered(count):
    """Each core gets graphs of its own."""
    cores = CHOSEN if ROUNDS == 1 else BOARDS
    return list(enumerate(core for core in cores for _ in range(count * ROUNDS)))


@pytest.mark.parametrize(("number", "core"), numbered(2))
@pytest.mark.parametrize("dtype", [INT8, UINT8, FLOAT32], ids=str)
def test_a_chain_of_layers(number, core, dtype):
    trial = chain_of_layers(number, core, dtype)
    print(trial)
    trial.check()


@pytest.mark.parametrize(("number", "core"), numbered(2))
def test_a_random_graph(number, core):
    trial = any_graph(number, core)
    print(trial)
    trial.check()
