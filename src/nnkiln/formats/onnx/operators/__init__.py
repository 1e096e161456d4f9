"""The translators of ONNX's operators. Importing a family enters them in the table."""

# ruff: noqa: F401
from __future__ import annotations

from pathlib import Path

from nnkiln.formats.onnx.operators import (
    activations,
    arithmetic,
    casts,
    channel_norms,
    convolutions,
    fills,
    indexing,
    logic,
    matrices,
    normalizations,
    permutations,
    pools,
    reductions,
    resizing,
    shapes,
    slices,
    unary,
)
from nnkiln.formats.onnx.reader import read_module
from nnkiln.ir.module import Module


def read_translatable(data: bytes, folder: Path | None) -> Module:
    return read_module(data, folder)
