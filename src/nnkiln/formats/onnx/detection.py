"""Tells an ONNX file whose fields are not in the usual order. The format has no magic number."""

from __future__ import annotations

from nnkiln.errors import FormatError
from nnkiln.formats.onnx import schema
from nnkiln.formats.onnx.protobuf import Message

_NEWEST_CONCEIVABLE = 31


def is_model(data: bytes) -> bool:
    try:
        model = Message(memoryview(data), schema.MODEL)
        has_outputs = model.message("graph", schema.GRAPH).has("output")
        return has_outputs and 0 <= model.integer("ir_version") <= _NEWEST_CONCEIVABLE
    except FormatError:
        return False
