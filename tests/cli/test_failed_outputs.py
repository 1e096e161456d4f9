"""A command that fails while it writes leaves the folder as it was."""

import contextlib
import io
import signal
from pathlib import Path

import numpy as np
import pytest

from nnkiln.cli import INTERRUPTED, MISTAKE, main
from support.forking import in_child, limit_files
from support.tflite_models import Operator, Tensor, const, model

COMMANDS = [
    "convert in.tflite out.circle --no-check",
    "build in.tflite --cpu cortex-m4 --name out -o .",
    "quantize in.tflite x.npy -o out.tflite --calibration minmax",
    "asm in.s -o out.kmodel",
    "run in.tflite x.npy -o out.npy --target reference",
    "run in.tflite x.npy -o out.npz --target reference",
    "inspect in.tflite --html out.html",
    "compare in.tflite in.tflite x.npy --target reference --html out.html",
]
# The signal comes in the middle of a write. Python's handler for Ctrl-C makes an interrupt of it.
FAULTS = {signal.SIG_IGN: MISTAKE, signal.default_int_handler: INTERRUPTED}


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_full_disk_or_ctrl_c_leaves_old_outputs_and_no_new_file(cli, command):
    x, y = Tensor("float32", (1, 4)), Tensor("float32", (1, 40))
    operands = [x, const(np.ones((40, 4)), "float32")]
    layer = Operator("FULLY_CONNECTED", operands, [y], "FullyConnected")
    Path("in.tflite").write_bytes(model([layer]))
    np.save("x.npy", np.float32([[1, 2, 3, 4]]))
    if command.startswith("asm"):
        cli("convert", "in.tflite", "in.kmodel", "--no-check")
        Path("in.s").write_text(cli("disasm", "in.kmodel").out)
    given = contents()
    assert cli(*command.split()).status == 0
    outputs = contents().keys() - given.keys()
    largest = max(path.stat().st_size for path in outputs)
    for path in outputs:
        path.write_text("from before")
    before = contents()

    def failing(handler):
        limit_files(largest - 20, handler)
        with contextlib.redirect_stderr(io.StringIO()) as err, contextlib.redirect_stdout(err):
            status = main(command.split())
        assert status != MISTAKE or "cannot be written (File too large)" in err.getvalue()
        return status

    for handler, status in FAULTS.items():
        assert in_child(lambda handler=handler: failing(handler)) == status
        assert contents() == before


def test_a_build_that_fails_takes_its_new_folders_back(cli, echo_model):
    words = ["build", echo_model(("x", "int8", (4,), 1.0, 0)), "--cpu", "cortex-m4", "-o", "a/b"]
    before = contents()
    assert in_child(lambda: limit_files(400) or cli(*words).status) == MISTAKE
    assert contents() == before
    assert cli(*words).status == 0
