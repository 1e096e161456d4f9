"""A test vector, with the range that each of its results must lie in."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnkiln.core.evaluate import Variables, evaluate
from nnkiln.errors import ExecutionError, UnsupportedError
from nnkiln.inputs import TensorInfo
from nnkiln.ir.graph import Graph
from nnkiln.ir.types import FLOAT32, FLOAT64, UINT8, Array, DType, is_float, limits
from nnkiln.limits import in_force, timed
from nnkiln.seeded import seeded_inputs
from nnkiln.specialisation import held_as
from nnkiln.targets.native.firmware.entry_points import Expected, Vector

# Of the largest finite magnitude in a tensor.
TOLERANCE = 1e-3


def vector_for(core: Graph, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> Vector:
    arrays = [held_as(x, y.dtype) for x, y in zip(seeded_inputs(inputs), core.inputs, strict=True)]
    runs = 2 if any(node.op == "assign" for node in core.walk()) else 1
    state: Variables = {}
    try:
        run = timed(evaluate, in_force().seconds)
        results = [run(core, arrays, state) for _ in range(runs)][-1]
    except ExecutionError as error:
        raise UnsupportedError(f"it fails on the inputs made for a self-test: {error}") from None
    # What is quantised from floats may fall on the other side of a step.
    has_floats = any(is_float(y.dtype) for node in core.walk() for y in node.outputs)
    expected = [
        _expected(result.ravel(), info, has_floats and info.scale is not None)
        for result, info in zip(results, outputs, strict=True)
    ]
    return Vector(arrays, runs, expected)


def _expected(result: Array, info: TensorInfo, may_be_a_step_off: bool) -> Expected:
    """Where the reference has a NaN, anything passes."""
    values = result.view({"c": FLOAT32, "b": UINT8}.get(info.dtype.kind, result.dtype))
    if not is_float(values.dtype):
        if not may_be_a_step_off:
            return Expected(values, values, False)
        low, high = limits(values.dtype)
        return Expected(values - (values > low), values + (values < high), False)
    with np.errstate(all="ignore"):
        wide = values.astype(FLOAT64)
        slack = TOLERANCE * np.abs(wide[np.isfinite(wide)]).max(initial=0)
        least, most = (_ordered((wide + gap).astype(values.dtype)) for gap in (-slack, slack))
    low, high = limits(least.dtype)
    # One step more takes in the other zero, and a rounding in the narrowest floats.
    is_nan = np.isnan(wide)
    return Expected(np.where(is_nan, low, least - 1), np.where(is_nan, high, most + 1), True)


def _ordered(floats: Array) -> Array:
    """Signed integers that sort as the floats do."""
    dtype: DType = np.dtype(f"i{floats.dtype.itemsize}")
    bits = floats.view(dtype)
    return np.where(bits < 0, bits ^ limits(dtype)[1], bits)
