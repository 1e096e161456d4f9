"""Resizing. Where each sample lies, and what it takes from which cells, is computed in advance."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.errors import GraphError
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.formats.onnx.windows import channels_first, channels_last, check_table_size
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import FLOAT32, FLOAT64, INT32, Array, TensorType
from nnkiln.layers.common.axes import resolve_axis
from nnkiln.layers.movement.resizing import Sampling, nearest_cells
from nnkiln.layers.scope import check_size
from nnkiln.passes.expansions.movement import taken


@dataclass(frozen=True, slots=True)
class _Axis:
    """`count` samples of `size` cells, or of the part of them from `start` to `end`."""

    size: int
    count: int
    scale: float
    start: float = 0
    end: float = 1


def _half_pixel(i: Array, axis: _Axis) -> Array:
    return (i + 0.5) / axis.scale - 0.5


def _symmetric(i: Array, axis: _Axis) -> Array:
    """Centred, where the count has been rounded."""
    real = i.dtype.type
    filled = real(axis.count) / (real(axis.size) * real(axis.scale))
    return np.asarray(axis.size / 2 * (1 - filled) + (i + 0.5) / axis.scale - 0.5)


def _cropped(i: Array, axis: _Axis) -> Array:
    share = i / (axis.count - 1) if axis.count > 1 else i + 0.5
    return (axis.start + share * (axis.end - axis.start)) * (axis.size - 1)


_COORDINATES: dict[str, Callable[[Array, _Axis], Array]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda i, a: _half_pixel(i, a) if a.count > 1 else i,
    "align_corners": lambda i, a: i * (a.size - 1) / (a.count - 1) if a.count > 1 else i,
    "asymmetric": lambda i, a: i / a.scale,
    "tf_half_pixel_for_nn": lambda i, a: (i + 0.5) / a.scale,
    "tf_crop_and_resize": _cropped,
}
# What float32 leaves this close to the middle between two cells is a tie.
_TIE = 1e-6
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5 - _TIE),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
_POLICIES: dict[str, Callable[[Sequence[float]], float] | None] = {
    "stretch": None,
    "not_larger": min,
    "not_smaller": max,
}
_LAYERS = {"nearest": "RESIZE_NEAREST_NEIGHBOR", "linear": "RESIZE_BILINEAR"}
# As (align_corners, half_pixel_centers).
_LAYER_FLAGS = ((False, False), (False, True), (True, False))


@dataclass(frozen=True, slots=True)
class _Samples:
    """Along one axis, sample i is the sum of `cells[i]` times `weights[i]`."""

    size: int
    positions: Array
    cells: Array
    weights: Array

    @property
    def changes_nothing(self) -> bool:
        own = self.cells == np.arange(len(self.cells))[:, np.newaxis]
        return len(self.cells) == self.size and not self.weights[~own].any()


@onnx_op(
    "Resize",
    "input roi? scales? sizes?",
    "Integers are interpolated as floats, and rounded to the nearest.",
    since=10,
)
def resize(
    t: Translation, x: Value, roi: Value | None, scales: Value | None, sizes: Value | None
) -> Value:
    if t.opset < 11:
        return upsample(t, x, roi)
    coordinates = t.choice("coordinate_transformation_mode", _COORDINATES)
    crops = coordinates == "tf_crop_and_resize"
    roi, scales, sizes = (
        each if each and each.type.size else None for each in (roi, scales, sizes)
    )
    numbers = [resolve_axis(n, x.shape) for n in t.integers("axes", ()) or range(len(x.shape))]
    if len(set(numbers)) != len(numbers):
        raise GraphError(f"an axis is repeated in {numbers}")
    if scales and not sizes:
        lengths = _scaled(x, numbers, _reals(t, scales, "scales", len(numbers)))
    elif sizes and not scales:
        lengths = _fitted(t, x, numbers, t.known_integers(sizes, "sizes"))
    else:
        raise GraphError("it needs either scales or sizes")
    box = _reals(t, roi, "roi", 2 * len(numbers)) if roi and crops else [0.0] * len(numbers)
    box += [1.0] * (2 * len(numbers) - len(box))
    axes = {
        number: _Axis(x.shape[number], *lengths[i], box[i], box[len(numbers) + i])
        for i, number in enumerate(numbers)
    }
    mode = t.choice("mode", ("nearest", "linear", "cubic"))
    rounding = t.choice("nearest_mode", _ROUNDINGS)
    return _resize(t, x, axes, mode, coordinates, lambda _: rounding)


@onnx_op("Upsample", "input scales?")
def upsample(t: Translation, x: Value, scales: Value | None) -> Value:
    numbers = range(len(x.shape))
    factors = _reals(t, scales or constant(t.reals("scales"), FLOAT32), "scales", len(numbers))
    axes = {n: _Axis(x.shape[n], *length) for n, length in enumerate(_scaled(x, numbers, factors))}
    mode = t.choice("mode", ("nearest", "linear", "bilinear")).removeprefix("bi")
    return _resize(t, x, axes, mode, "asymmetric", lambda a: "ceil" if a.scale < 1 else "floor")


def _reals(t: Translation, x: Value, role: str, count: int) -> list[float]:
    if x.shape != (count,):
        raise GraphError(f"the {role} must have {count} entries, but is {x.type}")
    values: list[float] = t.known(x, role).astype(FLOAT64).tolist()
    if not all(abs(value) < 2**31 for value in values):
        raise GraphError(f"the {role} cannot be {values}")
    return values


def _scaled(x: Value, numbers: Sequence[int], scales: list[float]) -> list[tuple[int, float]]:
    """Counts and scales. The product is float32's, so that 10 times 0.7 is 7."""
    if not all(scale > 0 for scale in scales):
        raise GraphError(f"the scales must be positive, unlike {scales}")
    pairs = zip(numbers, scales, strict=True)
    return [(x.shape[n] if s == 1 else int(np.float32(x.shape[n] * s)), s) for n, s in pairs]


def _fitted(
    t: Translation, x: Value, numbers: Sequence[int], sizes: Sequence[int]
) -> list[tuple[int, float]]:
    if len(sizes) != len(numbers) or min(sizes) < 0:
        raise GraphError(f"{len(numbers)} axes cannot have the sizes {list(sizes)}")
    scales = [size / max(x.shape[n], 1) for n, size in zip(numbers, sizes, strict=True)]
    if common := _POLICIES[t.choice("keep_aspect_ratio_policy", _POLICIES)]:
        return [(int(common(scales) * x.shape[n] + 0.5), common(scales)) for n in numbers]
    return list(zip(sizes, scales, strict=True))


def _resize(
    t: Translation,
    x: Value,
    axes: dict[int, _Axis],
    mode: str,
    coordinates: str,
    rounding: Callable[[_Axis], str],
) -> Value:
    b = t.builder
    shape = tuple(axes[n].count if n in axes else size for n, size in enumerate(x.shape))
    check_size(TensorType(x.dtype, shape), "output")
    if not math.prod(shape):
        return constant(np.zeros(shape, x.dtype))
    if not x.type.size:
        raise GraphError(f"{x.type} cannot be resized to {list(shape)}")
    samples = {}
    for number, axis in axes.items():
        if (axis.count, axis.scale, axis.start, axis.end) == (axis.size, 1, 0, 1):
            continue
        check_table_size(axis.count)
        # Which cell is nearest is decided in float32, as in ONNX Runtime.
        steps = np.arange(axis.count, dtype=FLOAT32 if mode == "nearest" else FLOAT64)
        at = _COORDINATES[coordinates](steps, axis).astype(FLOAT64)
        if mode == "nearest":
            cells = _ROUNDINGS[rounding(axis)](at).clip(0, axis.size - 1).astype(INT32)[:, None]
            samples[number] = _Samples(axis.size, at, cells, np.ones(cells.shape))
        else:
            samples[number] = _filtered(t, axis, at, mode)
    is_narrow = x.dtype.itemsize < 4 or x.dtype == FLOAT32
    working = x.dtype if mode == "nearest" else FLOAT32 if is_narrow else FLOAT64
    y = _sample(t, b.cast(x, working), samples, mode)
    if coordinates == "tf_crop_and_resize":
        filler = b.cast(constant(t.real("extrapolation_value", 0.0), FLOAT32), y.dtype)
        for number, each in samples.items():
            outside = (each.positions < 0) | (each.positions > each.size - 1)
            if outside.any():
                y = t.op("select", constant(_along(outside, number, y)), filler, y)
    return b.cast(y, x.dtype)


def _along(vector: Array, number: int, x: Value) -> Array:
    return vector.reshape(-1, *[1] * (len(x.shape) - 1 - number))


def cubic_weights(distance: Array, a: float) -> Array:
    """Keys's kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _filtered(t: Translation, axis: _Axis, at: Array, mode: str) -> _Samples:
    """Antialiasing stretches the kernel by as much as the axis shrinks."""
    squeeze = min(axis.scale, 1) if t.integer("antialias", 0) else 1
    reach = math.ceil((2 if mode == "cubic" else 1) / squeeze)
    check_table_size(axis.count, 2 * reach)
    within = at.clip(-reach, axis.size + reach)[:, np.newaxis]
    cells = np.floor(within) + np.arange(1 - reach, reach + 1)
    distance = np.abs(cells - within) * squeeze
    if mode == "cubic":
        weights = cubic_weights(distance, t.real("cubic_coeff_a", -0.75))
    else:
        weights = np.maximum(1 - distance, 0)
    if t.integer("exclude_outside", 0):
        weights = np.where((cells >= 0) & (cells < axis.size), weights, 0)
    total = weights.sum(axis=1, keepdims=True)
    weights = weights / np.where(total == 0, 1, total)
    return _Samples(axis.size, at, cells.clip(0, axis.size - 1).astype(INT32), weights)


def _sample(t: Translation, x: Value, samples: dict[int, _Samples], mode: str) -> Value:
    """An image is resized channels-last, like the convolutions around it."""
    b = t.builder
    samples = {number: each for number, each in samples.items() if not each.changes_nothing}
    if not samples:
        return x
    if len(x.shape) == 4 and samples.keys() <= {1, 2} and 1 in samples:
        return _as_layer(t, x, samples, mode) or _by_gathers(b, x, samples)
    if min(samples) < 2:
        return _by_gathers(b, x, samples)
    x, samples = channels_last(b, x), {number - 1: each for number, each in samples.items()}
    return channels_first(b, _as_layer(t, x, samples, mode) or _by_gathers(b, x, samples))


def _as_layer(t: Translation, x: Value, samples: dict[int, _Samples], mode: str) -> Value | None:
    """If one of TFLite's ways to place samples in a channels-last image says the same."""
    if len(x.shape) != 4 or mode not in _LAYERS or x.dtype not in (FLOAT32, np.int8, np.uint8):
        return None
    size = [len(samples[n].cells) if n in samples else x.shape[n] for n in (1, 2)]
    for corners, centres in _LAYER_FLAGS:
        if all(_is_like(each, mode, corners, centres) for each in samples.values()):
            flags: dict[str, Any] = {"align_corners": corners, "half_pixel_centers": centres}
            return t.layer(_LAYERS[mode], x, constant(size, INT32), rounding="onnx", **flags)
    return None


def _is_like(samples: _Samples, mode: str, corners: bool, centres: bool) -> bool:
    sampling = Sampling(samples.size, len(samples.cells), corners, centres)
    if mode == "nearest":
        return np.array_equal(nearest_cells(sampling), samples.cells[:, 0])
    exact = sampling.exact(half_cell_back=centres)
    wanted = (exact.numerators / exact.unit).clip(0, samples.size - 1)
    found = (samples.cells * samples.weights).sum(axis=1)
    return samples.cells.shape[1] == 2 and np.allclose(found, wanted, rtol=2e-7, atol=1e-7)


def _by_gathers(b: Builder, x: Value, samples: dict[int, _Samples]) -> Value:
    """The axes that shrink come first, which leaves the least to do."""
    for number, each in sorted(samples.items(), key=lambda item: len(item[1].cells) / item[1].size):
        if each.cells.shape[1] == 1:
            x = taken(b, x, number, each.cells[:, 0])
        elif each.cells.shape[1] > 4:
            weights = each.weights.reshape(*each.cells.shape, *[1] * (len(x.shape) - 1 - number))
            terms = b.op("mul", taken(b, x, number, each.cells), constant(weights, x.dtype))
            total = b.op("reduce_sum", terms, axis=number + 1)
            x = b.reshape(total, (*total.shape[: number + 1], *total.shape[number + 2 :]))
        else:
            total, *others = (
                b.op("mul", taken(b, x, number, cells), constant(_along(w, number, x), x.dtype))
                for cells, w in zip(each.cells.T, each.weights.T, strict=True)
            )
            for term in others:
                total = b.op("add", total, term)
            x = total
    return x
