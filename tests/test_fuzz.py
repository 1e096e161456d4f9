"""A slice of `make fuzz`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FORMATS = sorted(path.stem for path in (ROOT / "fuzz/formats").glob("[a-z]*.py"))


@pytest.mark.parametrize("format", FORMATS)
def test_damaged_files_run_or_are_refused(format):
    command = [sys.executable, "-m", "fuzz", format, "--quick", "--seconds", "60"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r" [1-9][\d,]* executed, 0 findings", done.stdout)


PLANTED = """
import sys
from dataclasses import replace

from fuzz import exercising, watching
from nnkiln.targets.native import compiling
from support.tflite_models import Tensor, one_operator

data = one_operator("NEG", [Tensor("float32", (64,))], Tensor("float32", (64,)))
seeds, mutations = lambda: [data], []


def overrun(rng):
    bind = compiling.bind
    short = lambda binary: replace(binary, outputs=[replace(binary.outputs[0], shape=(63,))])
    compiling.bind = lambda binary, *others: bind(short(binary), *others)
    exercising.exercise(data, rng)


def spin(rng):
    while True:
        pass


sys.modules["fuzz.formats.planted"] = sys.modules[__name__]
for fault, seconds in (overrun, 60), (spin, 0.1), (lambda rng: {}[0], 60):
    exercise = lambda _, rng: fault(rng)
    (outcome,) = watching.outcomes("planted", [0], 1, seconds)
    print(outcome.place.split()[0])
"""


def test_an_overrun_a_hang_and_an_exception_are_findings():
    done = subprocess.run([sys.executable, "-c", PLANTED], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.split() == ["SIGSEGV", "hang", "KeyError"], done.stderr
