"""States conv2d and matmul as problems for the cube, and packs their constants."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import Node
from nnkiln.ir.types import FLOAT32, INT32, INT64, Array
from nnkiln.targets.ascend.compiler import views
from nnkiln.targets.ascend.compiler.context import Context, step
from nnkiln.targets.ascend.compiler.cube.emitter import Extras, Operands, kernels_for
from nnkiln.targets.ascend.compiler.cube.schedules import Problem, choose
from nnkiln.targets.ascend.tiles import Tile

_RESULTS = ("int32", "float32", "float16", "bfloat16")
_CHANNELS_FIRST = (0, 3, 1, 2)


@step("matmul")
def matmul(context: Context, node: Node) -> None:
    _check_types(context, node)
    a, b = node.inputs
    batches, rows, depth = a.shape
    if b.data is None:
        rights = _matrices(context.view(b))
    else:
        rights = [context.plan.constant(matrix, "zn") for matrix in b.data]
    lefts, results = _matrices(context.view(a)), _matrices(context.result(node.output))
    products = list(map(Operands, lefts, rights, [None] * batches, results))
    problem = Problem(a.dtype, node.output.dtype, batches, (1, rows), depth, b.shape[2])
    _stage(context, node, problem, products, Extras())


@step("conv2d")
def conv2d(context: Context, node: Node) -> None:
    """Each group of each image is a product. Without a window, all the images are one matrix."""
    _check_types(context, node)
    (x, weights, _), attrs = node.inputs, node.attrs
    _, *kernel, depth = weights.shape
    images, height, width, all_filters = node.output.shape
    groups, features = x.shape[3] // depth, context.view(x)
    filters, pixels = all_filters // groups, images * height * width
    is_pointwise = kernel == [1, 1] and tuple(attrs["stride"]) == (1, 1) and not any(attrs["pad"])
    matrix = views.reshaped(features, (pixels, x.shape[3])) if is_pointwise else None
    if matrix:
        lefts, plane, window = [matrix], (1, pixels), {}
    else:
        features = views.transposed(features, _CHANNELS_FIRST)
        lefts = [views.narrowed(features, 0, image, 1) for image in range(images)]
        plane, window = (height, width), {name: attrs[name] for name in ("stride", "dilation")}
    shape = len(lefts), math.prod(plane), all_filters
    results = _matrices(context.reshaped(context.result(node.output), shape))
    bias, products = _bias(node), []
    for group in range(groups):
        right = _weights(context, node, group * filters, filters, as_matrix=bool(matrix))
        row = context.plan.constant(bias[group * filters :][:filters]) if bias.any() else None
        for left, result in zip(lefts, results, strict=True):
            channels = views.narrowed(left, 1, group * depth, depth)
            columns = views.narrowed(result, 1, group * filters, filters)
            products.append(Operands(channels, right, row, columns))
    sizes = len(products), plane, depth, filters
    problem = Problem(x.dtype, node.output.dtype, *sizes, bool(bias.any()), tuple(kernel), **window)
    _stage(context, node, problem, products, Extras(attrs["pad"][::2], float(attrs["input_zp"])))


def _check_types(context: Context, node: Node) -> None:
    (a, b, *_), result = node.inputs, node.output.dtype.name
    if a.dtype != b.dtype or a.dtype.name not in context.chip.cube_types or result not in _RESULTS:
        raise UnsupportedError(f"the cube cannot multiply {a.dtype} by {b.dtype} into {result}")


def _matrices(stack: Tile) -> list[Tile]:
    step, *strides = (axis.outer for axis in stack.axes)
    return [stack.viewed(stack.shape[1:], strides, i * step) for i in range(stack.shape[0])]


def _bias(node: Node) -> Array:
    """The cube multiplies the stored integers, so the input's zero point goes into the bias."""
    _, weights, bias = node.inputs
    assert bias.data is not None
    row: Array = np.broadcast_to(bias.data, weights.shape[:1])
    if not node.attrs["input_zp"]:
        return row.astype(INT32 if bias.dtype == INT32 else FLOAT32)
    assert weights.data is not None
    shares: Array = node.attrs["input_zp"] * weights.data.sum(axis=(1, 2, 3), dtype=INT64)
    return np.asarray(row - shares).astype(INT32)


def _weights(context: Context, node: Node, first: int, count: int, as_matrix: bool) -> Tile:
    weights = node.inputs[1]
    if weights.data is None:
        view = views.narrowed(context.view(weights), 0, first, count)
        if as_matrix:
            return views.transposed(context.reshaped(view, (count, weights.shape[3])), (1, 0))
        return views.transposed(view, _CHANNELS_FIRST)
    data = weights.data[first : first + count]
    if as_matrix:
        return context.plan.constant(data[:, 0, 0].T, "zn")
    return context.plan.constant(data.transpose(_CHANNELS_FIRST), "fractal_z")


def _stage(
    context: Context, node: Node, problem: Problem, products: Sequence[Operands], extras: Extras
) -> None:
    chip, extras = context.chip, replace(extras, relu=node.attrs.get("relu", False))
    kernels = kernels_for(chip, problem, choose(problem, chip), products, extras)
    context.plan.stage(node.op, kernels, context.comment)
