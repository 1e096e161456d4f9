"""A slice of `make fuzz`."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_damaged_files_run_or_are_refused():
    """One process serves all formats, since starting it takes as long as a format's cases."""
    command = [sys.executable, "-m", "fuzz", "--quick", "--seconds", "60"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    totals = re.findall(r"\d+", done.stdout.splitlines()[-1].replace(",", ""))
    cases, executed, findings = map(int, totals)
    assert findings == 0 < cases <= 5 * executed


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
