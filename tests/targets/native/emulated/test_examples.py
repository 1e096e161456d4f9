"""The C examples, run as their README says."""

import sys

import numpy as np
import pytest

import nnkiln
from nnkiln.demo import MODEL
from support.boards import FIRMWARE, call
from support.outside import tool

LINUX = FIRMWARE.with_name("linux")


def make(folder, build):
    printed = call(["make", f"BUILD={build}", f"NNKILN={sys.executable} -m nnkiln"], folder)
    assert "warning" not in printed.replace("qemu-system-arm: warning", "")
    return printed


def test_the_firmware_reads_its_seven(tmp_path):
    tool("arm-none-eabi-gcc"), tool("qemu-system-arm")
    assert "answer: 7\n" in make(FIRMWARE, tmp_path)


def test_the_linux_program_reads_its_zero(tmp_path):
    tool("cc")
    picture = (np.loadtxt(LINUX / "zero.txt") - 128).astype(np.int8).reshape(1, 8, 8, 1)
    score = (int(nnkiln.compile(MODEL, target="reference")(picture)[0, 0]) + 128) / 256
    assert f"answer: 0 (score {score:.3f})\n" in make(LINUX, tmp_path)
    with pytest.raises(AssertionError, match="expected 64 numbers"):
        call([tmp_path / "digits"], tmp_path)
