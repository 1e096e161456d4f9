"""The translators of ONNX's operators. Importing a family enters them in the table."""

# ruff: noqa: F401
from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from nnkiln.formats.onnx.functions import enter_functions
from nnkiln.formats.onnx.operators import (
    activations,
    arithmetic,
    attention,
    branches,
    casts,
    channel_norms,
    convolutions,
    determinant,
    einsum,
    fills,
    indexing,
    logic,
    loops,
    matrices,
    normalizations,
    permutations,
    pools,
    quantization,
    quantized_products,
    recurrent,
    reductions,
    regions,
    resizing,
    running,
    searching,
    sequences,
    shapes,
    signal,
    slices,
    unary,
    warping,
)
from nnkiln.formats.onnx.output_types import with_output_types
from nnkiln.formats.onnx.qdq import fuse_quantized_groups
from nnkiln.formats.onnx.reader import read_module
from nnkiln.ir.module import Module


def read_translatable(data: bytes, model_path: Path | None) -> Module:
    module = read_module(data, model_path)
    enter_functions(module.graph)
    return replace(module, graph=fuse_quantized_groups(with_output_types(module.graph)))
