"""The real instructions of each core, executed by QEMU."""

import os

import numpy as np
import pytest

from nnkiln.core.builder import Builder
from nnkiln.ir.types import FLOAT32, INT8, UINT8
from nnkiln.targets.native.firmware.cores import core_named
from nnkiln.targets.native.firmware.image import device_image
from support.boards import BOARDS, run_image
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


@pytest.mark.parametrize("core", ["cortex-m0plus", "cortex-m4"])
def test_rows_of_an_odd_length_are_streamed_into_a_flat_output(core):
    """The first row of the wide part starts at a whole word, and the others do not."""
    b, rng = Builder(), np.random.default_rng(0)
    wide, narrow = (rng.integers(-128, 128, (1, 40, width, 1)).astype(INT8) for width in (16, 1))
    joined = b.op("concat", b.input(INT8, wide.shape), b.input(INT8, narrow.shape), axis=2)
    graph = b.graph(b.reshape(joined, (joined.type.size,)))
    cpu, _ = core_named(core)
    image = device_image(graph, cpu, 0)
    assert image.arena_bytes < 2 * joined.type.size
    (y,) = run_image(image, cpu, [wide, narrow], graph.outputs).outputs
    np.testing.assert_array_equal(y, np.concatenate([wide, narrow], axis=2).ravel())
