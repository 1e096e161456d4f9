"""Tensors in memory. Each is dense, with its axes in any order, so that a transpose is free."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nnkiln.ir.sizes import permuted
from nnkiln.ir.types import DType, Shape
from nnkiln.targets.strides import row_major_strides


@dataclass(slots=True, eq=False)
class Buffer:
    """`start` is settled last for the pools that the compiler lays out."""

    nbytes: int
    pool: str = "data"
    start: int = 0
    contents: bytes = b""


@dataclass(frozen=True, slots=True)
class Tensor:
    """`order` lists the axes from the outermost in memory to the innermost."""

    buffer: Buffer
    dtype: DType
    shape: Shape
    order: Shape

    @property
    def stored_shape(self) -> Shape:
        """The real runtime cannot loop over a shape without axes."""
        return permuted(self.shape, self.order) or (1,)

    @property
    def strides(self) -> Shape:
        return row_major_strides(self.stored_shape)

    def lies_in(self, order: Shape) -> bool:
        return self._long_axes(order) == self._long_axes(self.order)

    def transposed(self, perms: Shape) -> Tensor:
        order = tuple(perms.index(axis) for axis in self.order)
        return replace(self, shape=permuted(self.shape, perms), order=order)

    def reshaped(self, shape: Shape) -> Tensor | None:
        """None if a new axis would have to span old ones that are apart in memory."""
        steps = row_major_strides(self.shape)
        runs: list[list[int]] = []  # neighbours both in memory and in the shape, as [span, step]
        for axis in self._long_axes(self.order):
            span = steps[axis] * self.shape[axis]
            if runs and runs[-1][1] == span:
                runs[-1][1] = steps[axis]
            else:
                runs.append([span, steps[axis]])
        places = []
        for size, step in zip(shape, row_major_strides(shape), strict=True):
            holding = (
                at for at, (span, unit) in enumerate(runs) if not step % unit + span % (size * step)
            )
            place = -1 if size == 1 else next(holding, None)
            if place is None:
                return None
            places.append(place)
        order = tuple(sorted(range(len(shape)), key=places.__getitem__))
        result = replace(self, shape=shape, order=order)
        return replace(result, order=plain(shape)) if result.lies_in(plain(shape)) else result

    def _long_axes(self, order: Shape) -> list[int]:
        return [axis for axis in order if self.shape[axis] != 1]


def plain(shape: Shape) -> Shape:
    return tuple(range(len(shape)))
