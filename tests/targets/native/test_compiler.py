"""Compiling kernels in batches, on another thread."""

import itertools
import sys

import numpy as np
import pytest
from onnx import helper

import nnkiln
from nnkiln.targets.native.code import compiler
from nnkiln.targets.native.code.machine import host_machine
from support.onnx_models import model


def test_a_model_links_from_a_batch_for_each_kernel(monkeypatch):
    monkeypatch.setenv("NNKILN_CACHE", "")
    monkeypatch.setattr(compiler, "_LEAST_BATCH_CHARACTERS", 1)
    texts, compile_text = [], compiler.object_code
    monkeypatch.setattr(compiler, "object_code", lambda *a: texts.append(a[0]) or compile_text(*a))
    rng = np.random.default_rng(0)
    x, u, v, w = (
        rng.integers(-3, 4, shape).astype(np.float32)
        for shape in ((3, 5), (5, 16), (16, 24), (24, 8))
    )
    nodes = [helper.make_node("MatMul", [a, b], [c]) for a, b, c in ("xua", "avb", "bwy")]
    built = model(nodes, {"x": x}, ["y"], {"u": u, "v": v, "w": w})
    np.testing.assert_array_equal(nnkiln.compile(built.SerializeToString())(x), x @ u @ v @ w)
    assert len(texts) > 3


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_overlapping_compilations_restore_the_switch_interval(order):
    usual = sys.getswitchinterval()
    running = [compiler.Compiler(host_machine()).__enter__() for _ in order]
    assert sys.getswitchinterval() < usual
    for position in order:
        running[position].__exit__()
    assert sys.getswitchinterval() == usual
