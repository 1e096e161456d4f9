"""Where the windows of a convolution or a pool lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.ir.types import Shape
from nnkiln.layers.elementwise.activations import FUSED_ACTIVATIONS
from nnkiln.layers.table import Layer

WINDOW_CHOICES: dict[str, Any] = {
    "padding": ("SAME", "VALID"),
    "fused_activation_function": FUSED_ACTIVATIONS,
}

# Targets may store the padding, which a wild dilation would make far larger than the image.
_MOST_PADDED_GROWTH = 64
_ALWAYS_PADDED_ELEMENTS = 2**24


@dataclass(frozen=True, slots=True)
class Span:
    """The windows along one axis of `size` cells, with padding `before` and `after` them."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def padded_size(self) -> int:
        return self.before + self.size + self.after

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        return (self.padded_size - self.extent) // self.stride + 1


def span(padding: str, size: int, taps: int, stride: int, dilation: int = 1) -> Span:
    """A stride or a dilation that has no effect is reduced, so that no target sees a huge one."""
    if not size or not taps:
        raise GraphError(f"a window of {taps} cells cannot slide over {size}")
    dilation = dilation if taps > 1 else 1
    extent = (taps - 1) * dilation + 1
    stride = min(stride, size)
    if padding == "VALID":
        if extent > size:
            raise GraphError(f"a window of {extent} cells does not fit in {size} without padding")
        return Span(size, taps, stride, dilation, 0, 0)
    last_start = (size - 1) // stride * stride
    total = max(last_start + extent - size, 0)
    return Span(size, taps, stride, dilation, total // 2, total - total // 2)


def placement(spans: Sequence[Span]) -> dict[str, tuple[int, ...]]:
    """The attributes `pad` and `stride` of a core op."""
    return {
        "pad": tuple(cells for axis in spans for cells in (axis.before, axis.after)),
        "stride": tuple(axis.stride for axis in spans),
    }


def filter_spans(layer: Layer, image: Shape, taps: Shape, dilated: bool = True) -> list[Span]:
    """How a filter slides over an `image` [batch, (depth,) height, width, channels]."""
    letters = "dhw"[-len(taps) :]
    strides = layer.positive(*(f"stride_{letter}" for letter in letters))
    names = [f"dilation_{letter}_factor" for letter in letters]
    dilations = layer.positive(*names) if dilated else (1,) * len(taps)
    axes = zip(image[1:-1], taps, strides, dilations, strict=True)
    spans = [span(layer.options["padding"], *axis) for axis in axes]
    check_padded_size(image, spans)
    return spans


def check_padded_size(image: Shape, spans: Sequence[Span]) -> None:
    padded = (image[0], *(axis.padded_size for axis in spans), image[-1])
    if math.prod(padded) > _MOST_PADDED_GROWTH * math.prod(image) + _ALWAYS_PADDED_ELEMENTS:
        raise UnsupportedError(f"with a window that pads {list(image)} to {list(padded)}")


def image_of_rows(count: int, depth: int) -> Shape:
    """The shape in which rows meet a filter of one cell. Only an image's batch may be empty."""
    return (1, 1, count, depth) if count else (0, 1, 1, depth)
