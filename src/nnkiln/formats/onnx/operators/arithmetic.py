"""Arithmetic on two or more operands, which broadcast."""

from __future__ import annotations

from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value


@onnx_op("Add", "a b")
def add(t: Translation, a: Value, b: Value) -> Value:
    return t.op("add", a, b)
