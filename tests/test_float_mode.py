"""A caller's floating-point mode changes no result, and is not changed."""

import ctypes
import platform
import struct
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from onnx import helper

import nnkiln
from support import onnx_models
from support.endurance import lookup_model
from support.forking import in_child

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="it sets x86's MXCSR"
)
MXCSR_OFFSET, FLAGS = 28, 0x3F  # in fenv_t
MODES = {"down": 0x3F80, "up": 0x5F80, "to zero": 0x7F80, "flushing": 0x9FC0, "trapping": 0x1900}
# Ties, numbers that only rounding to nearest takes to a tie, and a subnormal number.
X = np.float32([*np.arange(-63, 64) * 0.15, 1e-40])
SCALE = np.float32(0.3)
EXPECTED = np.rint(X / SCALE).astype(np.int8).tolist(), (X > 0).tolist()


def environment():
    found = ctypes.create_string_buffer(32)
    ctypes.CDLL("libm.so.6").fegetenv(found)
    return found


@contextmanager
def in_mode(bits):
    usual, odd, maths = environment(), environment(), ctypes.CDLL("libm.so.6")
    struct.pack_into("I", odd, MXCSR_OFFSET, bits)
    maths.fesetenv(odd)
    try:
        yield
        assert struct.unpack_from("I", environment(), MXCSR_OFFSET)[0] & ~FLAGS == bits
    finally:
        maths.fesetenv(usual)


@pytest.fixture(scope="module")
def data():
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        helper.make_node("Greater", ["x", "none"], ["positive"]),
    ]
    stored = {"scale": SCALE, "zero": np.int8(0), "none": np.float32(0)}
    return onnx_models.model(nodes, {"x": X}, ["q", "positive"], stored).SerializeToString()


@pytest.mark.parametrize("target", ["native", "reference"])
def test_integer_results_are_those_of_the_default_mode(data, target):
    run, lookup = (nnkiln.compile(each, target=target) for each in (data, lookup_model(X)))
    for bits in MODES.values():
        with in_mode(bits):
            results = run(X)
            for _ in range(2):  # The first call goes another way.
                with pytest.raises(nnkiln.ExecutionError):
                    lookup(np.int64([len(X)]))
            with pytest.raises(nnkiln.FormatError):
                nnkiln.compile(b"no model")
        assert tuple(y.tolist() for y in results) == EXPECTED


def test_a_caller_with_traps_gets_infinity_and_lives():
    built, _ = onnx_models.one_node("Reciprocal", np.float32([0]))
    run, zero = nnkiln.compile(built.SerializeToString()), np.float32([0])

    def child():
        with in_mode(MODES["trapping"]):
            y = run(zero)
        assert y.tolist() == [np.inf]

    assert in_child(child) == 0


def test_a_process_that_starts_in_an_odd_mode_caches_the_same_bytes(tmp_path):
    script = """
import ctypes, importlib.resources, sys, numpy, nnkiln
nnkiln.started.IMPORTED_AT = numpy.inf
ctypes.CDLL("libm.so.6").fesetround(int(sys.argv[1]))
nnkiln.compile(importlib.resources.files("nnkiln") / "demo/digits.tflite")
"""
    entries = []
    for name, rounding in (("nearest", "0"), ("up", "2048")):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("NNKILN_CACHE", str(tmp_path / name))
            subprocess.run([sys.executable, "-c", script, rounding], check=True)
        entries.append({file.name: file.read_bytes() for file in (tmp_path / name).iterdir()})
    assert len(entries[0]) == 2
    assert entries[0] == entries[1]
