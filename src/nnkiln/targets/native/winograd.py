"""Winograd's minimal filtering, which computes a 3x3 convolution with fewer multiplications.

Along one axis, `size` results need only size + 2 products of transformed data and weights.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from nnkiln.ir.graph import Node
from nnkiln.ir.sizes import CACHE_LINE, ceil_div
from nnkiln.ir.types import FLOAT32, INT16, INT32, Array, DType, Shape
from nnkiln.targets.native.code.builder import Reg
from nnkiln.targets.native.problems import Contraction
from nnkiln.targets.native.views import Buffer, Encoding, Space, View

MultiplyAdd: TypeAlias = Callable[[Reg, float, Reg], Reg]
Transform: TypeAlias = Callable[[Sequence[Reg], MultiplyAdd], list[Reg]]


@dataclass(frozen=True, slots=True, eq=False)
class Algorithm:
    size: int
    weights: Array  # the matrix that transforms them
    data: Transform
    products: Transform
    shift: int = 0  # integer results come out 2**shift times too large

    @property
    def planes(self) -> int:
        """The products in a square tile of results."""
        return (self.size + 2) ** 2

    def transformed(self, direct: Array) -> Array:
        """[plane, channel, depth]. Transformed integers are far too small for float32 to round."""
        taps = np.asarray(direct, FLOAT32).reshape(direct.shape[1], 9, -1)
        matrix = np.kron(self.weights, self.weights).astype(FLOAT32)
        return np.asarray(matrix @ taps).swapaxes(0, 1)


def _data_for_2(d: Sequence[Reg], _: MultiplyAdd) -> list[Reg]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _products_for_2(m: Sequence[Reg], _: MultiplyAdd) -> list[Reg]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


# Four results interpolate at 0, +-P, +-Q and infinity. These lose fewer bits than 1 and 2 do.
_P, _Q = 0.625, 1.5


def _data_for_4(d: Sequence[Reg], fma: MultiplyAdd) -> list[Reg]:
    ends = [fma(d[i], (_P * _Q) ** 2, fma(d[i + 2], -(_P**2 + _Q**2), d[i + 4])) for i in (0, 1)]
    middle = []
    for point, other in ((_P, _Q), (_Q, _P)):
        even, odd = fma(d[2], -(other**2), d[4]), fma(d[1], -(other**2), d[3])
        middle += [fma(odd, point, even), fma(odd, -point, even)]
    return [ends[0], *middle, ends[1]]


def _products_for_4(m: Sequence[Reg], fma: MultiplyAdd) -> list[Reg]:
    even_p, odd_p, even_q, odd_q = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even_p + even_q,
        fma(odd_p, _P, odd_q * _Q),
        fma(even_p, _P**2, even_q * _Q**2),
        fma(odd_p, _P**3, fma(odd_q, _Q**3, m[5])),
    ]


def _lagrange(points: Sequence[float]) -> Array:
    rows = [[a**k / np.prod([a - b for b in points if b != a]) for k in range(3)] for a in points]
    return np.array([*rows, [0, 0, 1]])


_DOUBLED = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]])
# By the type of the transformed data. With the weights doubled, integers stay integers.
_ALGORITHMS = {
    INT16: [Algorithm(2, _DOUBLED, _data_for_2, _products_for_2, shift=2)],
    FLOAT32: [
        Algorithm(2, _DOUBLED / 2, _data_for_2, _products_for_2),
        Algorithm(4, _lagrange([0, _P, -_P, _Q, -_Q]), _data_for_4, _products_for_4),
    ],
}


def algorithms(node: Node, direct: Contraction) -> list[Algorithm]:
    """Those that apply to a contraction. For integers they are exact."""
    is_plain = node.op == "conv2d" and node.attrs["stride"] == node.attrs["dilation"] == (1, 1)
    if not is_plain or node.inputs[1].shape[1:3] != (3, 3) or direct.sets > 1:
        return []
    if direct.dot.data not in _ALGORITHMS:
        return []
    weights = np.asarray(direct.weights)
    if direct.dot.sums == INT32:
        # Transformed bytes fit 16 bits. Sums may wrap on the way, but the result may not.
        largest = 255 * int(np.abs(weights, dtype=INT32).sum(axis=(2, 3, 4)).max())
        if any(x.dtype.itemsize > 1 for x in node.inputs[:2]) or 4 * largest >= 2**31:
            return []
    elif not np.isfinite(weights).all():
        return []
    return [a for a in _ALGORITHMS[direct.dot.data] if a.size <= min(direct.pixels[1:])]


def tile_counts(direct: Contraction, algorithm: Algorithm) -> Shape:
    images, height, width = direct.pixels
    return images, ceil_div(height, algorithm.size), ceil_div(width, algorithm.size)


def products(
    direct: Contraction, algorithm: Algorithm, tiles: int, shares: int = 1
) -> tuple[Contraction, View]:
    """The products for a block of tiles, and where they go. Each share has its own memory."""
    dot, planes, depth = direct.dot, algorithm.planes, direct.x.shape[3]
    data = _scratch(dot.data, (planes, tiles, depth), shares)
    problem = Contraction(
        dot=dot,
        x=data,
        x_strides=(data.strides[0], 0, 0, data.strides[1]),
        pixels=(1, 1, tiles),
        runs=((1, 0), (1, 0)),
        run_length=depth,
        weights=direct.weights,
        bias=np.zeros((planes, direct.channels), dot.sums),
        batched=True,
        transform=algorithm.transformed,
    )
    return problem, _scratch(dot.sums, (planes, tiles, direct.channels), shares)


def _scratch(dtype: DType, shape: Shape, shares: int) -> View:
    """Planes are an odd number of cache lines apart, so that they do not evict each other."""
    planes, tiles, channels = shape
    line = CACHE_LINE // dtype.itemsize
    pitch = (ceil_div(tiles * channels, line) | 1) * line
    buffer = Buffer(Space.ARENA, Encoding(dtype), (shares * planes, pitch))
    return View(buffer, dtype, shape, (pitch, channels, 1))
