"""Recognises a layer whose kernel is written already, but for its tensors and its weights.

Writing kernels is most of the work of compiling, and models repeat their blocks.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from nnkiln.core.memo import Content
from nnkiln.ir.graph import Value
from nnkiln.ir.types import Array, is_float
from nnkiln.targets.native.constants import Piece
from nnkiln.targets.native.emitters.scope import Group
from nnkiln.targets.native.views import View


@dataclass(frozen=True, slots=True)
class Layer:
    """Layers of equal `form` have one kernel, in which their views and their arrays correspond."""

    form: Hashable
    views: tuple[View, ...]
    arrays: tuple[Array, ...]

    def covers(self, arguments: Iterable[View | int]) -> bool:
        """Scratch memory is the kernel's own, and so has no counterpart."""
        return all(x in self.views for x in arguments if isinstance(x, View))

    def arguments_for(self, other: Layer, own: Iterable[View | int]) -> tuple[View | int, ...]:
        theirs = dict(zip(self.views, other.views, strict=True))
        return tuple(theirs[x] if isinstance(x, View) else x for x in own)

    def constants_for(
        self, other: Layer, own: Iterable[tuple[int, Piece]]
    ) -> tuple[tuple[int, Piece], ...]:
        theirs = dict(zip(map(id, self.arrays), other.arrays, strict=True))
        return tuple(
            (offset, replace(piece, source=theirs.get(id(piece.source), piece.source)))
            for offset, piece in own
        )


def layer_of(group: Group, prepared: Sequence[View | Array] = ()) -> Layer | None:
    """`prepared` has the anchor's operands, if the emitter is given them in another form."""
    if any(node.op == "rescale" for node in group.nodes):
        return None  # Its code depends on the range of the sums.
    read = (x for node in group.nodes for x in node.inputs)
    produced = (node.output for node in group.nodes)
    numbers = {x: n for n, x in enumerate(dict.fromkeys((*read, *produced, group.result)))}
    operands = {n: group.operands[x] for x, n in numbers.items() if x in group.operands}
    views = (group.destination, *operands.values(), *(x for x in prepared if isinstance(x, View)))
    arrays = (
        *(x.data for x in numbers if x.data is not None and _is_only_loaded(x)),
        *(x for x in prepared if not isinstance(x, View)),
    )
    form = (
        tuple(
            (node.op, repr(node.attrs), *map(numbers.get, (*node.inputs, node.output)))
            for node in group.nodes
        ),
        tuple((x.dtype, x.shape, _seen_data(x)) for x in numbers),
        (numbers[group.result], *operands),
        tuple((x.dtype, x.shape, x.strides, x.encoding, views.index(x)) for x in views),
        tuple(next(n for n, x in enumerate(arrays) if x is array) for array in arrays),
    )
    return Layer(form, views, arrays)


def _is_only_loaded(x: Value) -> bool:
    """Emitters look at integers and at single numbers, but never at other floats."""
    return is_float(x.dtype) and x.type.size > 1


def _seen_data(x: Value) -> Hashable:
    return None if x.data is None else _is_only_loaded(x) or Content(x.data)
