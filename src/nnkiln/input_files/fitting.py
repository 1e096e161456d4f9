"""Gives numbers from a file the shape and the type of a model's input."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnkiln.errors import InputError, OptionError
from nnkiln.inputs import TensorInfo
from nnkiln.ir.types import Array, Shape, is_float, is_integer, limits
from nnkiln.wording import counted, shape_text

Range = tuple[float, float]
# Is told a file, a choice made in reading it, and that choice without the file's own figures.
Listener = Callable[[Path, str, str], None]


@dataclass(frozen=True, slots=True)
class Preparation:
    """What the user has said about preparing inputs."""

    range: Range | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    quantized: bool = False  # numbers are stored integers, whatever type the file gives them

    def __post_init__(self) -> None:
        if self.range is not None and (len(self.range) != 2 or self.range[0] == self.range[1]):
            raise OptionError("--range takes two different numbers, such as -1,1")
        if self.std and 0 in self.std:
            raise OptionError("--std divides, so it cannot be 0")

    @property
    def rescales(self) -> bool:
        return any((self.range, self.mean, self.std))


@dataclass(frozen=True, slots=True)
class Source:
    """A file, and the input that it is for."""

    path: Path
    tensor: TensorInfo
    preparation: Preparation
    listener: Listener

    def note(self, choice: str, kind: str = "") -> None:
        self.listener(self.path, choice, kind or choice)

    def misfit(self, problem: str) -> InputError:
        return InputError(f"{self.path} does not fit input {described(self.tensor)}: {problem}")


def described(tensor: TensorInfo) -> str:
    shape = shape_text(tensor.shape, tensor.free_axes, tensor.unknown_rank)
    return f"'{tensor.name}', {tensor.dtype.name}{shape}"


def fit(data: Array, source: Source) -> Array:
    """An array of any type, as the input needs it."""
    shape = fitting_shape(data.shape, source.tensor)
    if shape is None:
        raise source.misfit(f"its shape is {shape_text(data.shape)}")
    if shape != data.shape:
        source.note(f"{shape_text(data.shape)} reshaped to {shape_text(shape)}", "reshaped")
    data = data.reshape(shape)
    if data.dtype.newbyteorder("=") == source.tensor.dtype:
        return data.astype(source.tensor.dtype, order="C")
    if data.dtype.kind not in "biuf":
        raise source.misfit(f"it holds {data.dtype.name}, not real numbers")
    if source.tensor.scale is None or source.preparation.quantized:
        return _converted(data, source)
    if data.dtype.kind != "f":
        source.note("whole numbers taken as real values; --quantized takes them as stored integers")
    return _quantized(data, source)


def fitting_shape(shape: Shape, tensor: TensorInfo) -> Shape | None:
    """The input's shape for data of this shape, if merging or splitting axes leads there."""
    if tensor.accepts(shape):
        return shape
    candidates = [tensor.shape, (1,) * (len(tensor.shape) - len(shape)) + shape]
    for axis in reversed(tensor.free_axes):
        before, after = tensor.shape[:axis], tensor.shape[axis + 1 :]
        rest = max(math.prod(before + after), 1)
        candidates.append((*before, math.prod(shape) // rest, *after))
    return next((c for c in candidates if tensor.accepts(c) and _regroups(shape, c)), None)


def _regroups(a: Shape, b: Shape) -> bool:
    """Equal sizes are not enough: [3,8,8] must not pass for [8,8,3]."""
    cuts_a, cuts_b = (set(itertools.accumulate(s, operator.mul, initial=1)) for s in (a, b))
    return math.prod(a) == math.prod(b) and (cuts_a <= cuts_b or cuts_b <= cuts_a)


def fit_signal(signal: Array, span: Range, default: Range, what: str, source: Source) -> Array:
    """Map pixels or samples, with channels last, from their own `span` to the input's values."""
    wanted = source.preparation
    low, high = wanted.range or default
    real = low + (signal.astype(np.float64) - span[0]) * ((high - low) / (span[1] - span[0]))
    choice = f"{what} scaled to {low:.6g}..{high:.6g}"
    if wanted.mean or wanted.std:
        mean, std = wanted.mean or (0.0,), wanted.std or (1.0,)
        channels = signal.shape[-1]
        if not {len(mean), len(std)} <= {1, channels}:
            raise OptionError(
                f"--mean and --std take one number, or one for each channel, and input "
                f"{described(source.tensor)} has {counted(channels, 'channel')}"
            )
        real = (real - mean) / std
        choice += f", less mean {_listed(mean)}, over std {_listed(std)}"
    source.note(choice if wanted.range else f"{choice} (--range LOW,HIGH changes this)")
    if source.tensor.scale is not None:
        return _quantized(real, source)
    if is_integer(source.tensor.dtype):
        return _saturated(np.rint(real), source)
    return _converted(real, source)


def representable_range(tensor: TensorInfo) -> Range:
    """The real values at the two ends of an integer input's type."""
    least, greatest = limits(tensor.dtype)
    scale, zero_point = tensor.scale or 1.0, tensor.zero_point or 0
    return scale * (least - zero_point), scale * (greatest - zero_point)


def _listed(numbers: tuple[float, ...]) -> str:
    return ",".join(f"{number:g}" for number in numbers)


def _quantized(real: Array, source: Source) -> Array:
    """Round as TFLite's QUANTIZE does, with ties away from zero."""
    tensor = source.tensor
    assert tensor.scale is not None
    if np.isnan(real).any():
        raise source.misfit("it holds NaN, which cannot be quantised")
    grid = f"scale {tensor.scale:.6g}, zero point {tensor.zero_point}"
    source.note(f"quantised to {tensor.dtype.name}, {grid}")
    with np.errstate(over="ignore"):
        steps = real.astype(np.float64) / tensor.scale
    return _saturated(np.trunc(steps + np.copysign(0.5, steps)) + tensor.zero_point, source)


def _saturated(whole: Array, source: Source) -> Array:
    kept = np.clip(whole, *limits(source.tensor.dtype))
    if clipped := np.count_nonzero(kept != whole):
        low, high = representable_range(source.tensor)
        change = f"clipped to {low:g}..{high:g}"
        source.note(f"{clipped:,} of {counted(whole.size, 'value')} {change}", change)
    return np.asarray(kept, source.tensor.dtype, order="C")


def _converted(data: Array, source: Source) -> Array:
    """Floats may lose precision, but no value may turn into another."""
    dtype = source.tensor.dtype
    with np.errstate(invalid="ignore", over="ignore"):
        converted = data.astype(dtype, order="C")
    lost = np.isfinite(data) & ~np.isfinite(converted) if is_float(dtype) else converted != data
    if lost.any():
        raise source.misfit(f"{dtype.name} cannot hold its value {data[lost][0]}")
    return converted
