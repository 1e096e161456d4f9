"""Running sums and products along an axis."""

from __future__ import annotations

from nnkiln.core.builder import Builder
from nnkiln.core.checks import NUMBERS, check_elements
from nnkiln.core.control import for_loop
from nnkiln.errors import GraphError
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.sizes import resized
from nnkiln.ir.types import INT32
from nnkiln.layers.common.axes import resolve_axis
from nnkiln.layers.common.floats import in_float32, widened
from nnkiln.layers.movement.basics import broadcast_to, flipped


@onnx_op("CumSum", "input axis")
def cumulative_sum(t: Translation, x: Value, axis: Value) -> Value:
    along = constant(_axis(t, x, axis), INT32)
    exclusive, reverse = (bool(t.integer(name, 0)) for name in ("exclusive", "reverse"))
    y = t.layer("CUMSUM", widened(t.builder, x), along, exclusive=exclusive, reverse=reverse)
    return t.builder.cast(y, x.dtype)


@onnx_op("CumProd", "input axis")
def cumulative_product(t: Translation, x: Value, axis: Value) -> Value:
    check_elements("the input", x.dtype, NUMBERS)
    b, along = t.builder, _axis(t, x, axis)
    backwards = [along] if t.integer("reverse", 0) else []
    exclusive = bool(t.integer("exclusive", 0))
    y = in_float32(b, lambda x: _products(b, x, along, exclusive), flipped(b, x, backwards))
    return flipped(b, y, backwards)


def _axis(t: Translation, x: Value, axis: Value) -> int:
    if axis.type.size != 1:
        raise GraphError(f"the axis must have one element, but is {axis.type}")
    return resolve_axis(t.known_integers(axis, "axis")[0], x.shape)


def _products(b: Builder, x: Value, axis: int, exclusive: bool) -> Value:
    """In order, since another grouping of the factors might overflow where this one does not."""
    row = resized(x.shape, axis, 1)
    direction = constant(resized([0] * len(x.shape), axis, 1), INT32)

    def step(inner: Builder, turn: Value, before: Value, rows: Value) -> list[Value]:
        corner = inner.op("mul", direction, turn)
        factor = inner.op("dynamic_slice", x, corner, size=row)
        after = inner.cast(inner.op("mul", before, factor), x.dtype)
        return [
            after,
            inner.op("dynamic_update_slice", rows, before if exclusive else after, corner),
        ]

    if not x.type.size:
        return x
    return for_loop(b, x.shape[axis], [broadcast_to(b, constant(1, x.dtype), row), x], step)[1]
