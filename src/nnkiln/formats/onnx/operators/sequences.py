"""Sequences and optionals inside a graph. Their lengths are known while the model is lowered.

An optional that holds something is simply that thing.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial

from nnkiln.core.builder import Builder
from nnkiln.core.idioms import sliced
from nnkiln.errors import GraphError
from nnkiln.formats.onnx.reader import PREFIX, UNTYPED
from nnkiln.formats.onnx.translation import Translation, onnx_structure
from nnkiln.ir.graph import ABSENT, Node, Value, constant
from nnkiln.ir.sizes import resized
from nnkiln.ir.types import INT64
from nnkiln.layers.common.axes import resolve_axis, with_new_axis
from nnkiln.layers.scope import Items, Lowered, identity
from nnkiln.layers.structure.control import subgraph

_NOTE = "Inside a graph only"
_MISSING = Items(is_missing=True)
_MOST_ITEMS = 65_536


@onnx_structure("SequenceEmpty", "", _NOTE)
def sequence_empty(t: Translation) -> list[Lowered]:
    return [Items()]


@onnx_structure("SequenceConstruct", "tensors...", _NOTE)
def sequence_construct(t: Translation) -> list[Lowered]:
    return [_items(t, t.node.inputs)]


@onnx_structure("SequenceLength", "sequence", _NOTE)
def sequence_length(t: Translation) -> list[Lowered]:
    return [constant(len(_members(t)), INT64)]


@onnx_structure("SequenceAt", "sequence position", _NOTE)
def sequence_at(t: Translation) -> list[Lowered]:
    members = _members(t)
    return [t.scope.lookup(members[_position(t, 1, len(members) - 1)])]


@onnx_structure("SequenceInsert", "sequence tensor position?", _NOTE)
def sequence_insert(t: Translation) -> list[Lowered]:
    members = _members(t)
    at = _position(t, 2, len(members))
    _items(t, [*members[:1], t.node.inputs[1]])
    return [Items((*members[:at], t.node.inputs[1], *members[at:]))]


@onnx_structure("SequenceErase", "sequence position?", _NOTE)
def sequence_erase(t: Translation) -> list[Lowered]:
    members = _members(t)
    at = _position(t, 1, len(members) - 1)
    return [Items((*members[:at], *members[at + 1 :]))]


@onnx_structure("SplitToSequence", "x split?", _NOTE)
def split_to_sequence(t: Translation) -> list[Lowered]:
    x, split = t.scope.tensor(t.node.inputs[0]), _optional(t, 1)
    axis = resolve_axis(t.integer("axis", 0), x.shape)
    b, whole = t.builder, x.shape[axis]
    sizes = (1,) if split is None else t.known_integers(split, "split")
    if split is None or not split.shape:
        (step,) = sizes
        if step < 1 or whole > step * _MOST_ITEMS:
            raise GraphError(f"an axis of {whole} cannot be split into parts of {step}")
        sizes = tuple(min(step, whole - start) for start in range(0, whole, step))
    if min(sizes, default=0) < 0 or sum(sizes) != whole:
        raise GraphError(f"an axis of {whole} cannot be split into {list(sizes)}")
    starts = itertools.accumulate(sizes, initial=0)
    parts = [sliced(b, x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]
    if split is None and not t.integer("keepdims", 1):
        parts = [b.reshape(each, resized(x.shape, axis)) for each in parts]
    return [Items(tuple(map(t.held, parts)))]


@onnx_structure("ConcatFromSequence", "sequence", _NOTE)
def concat_from_sequence(t: Translation) -> list[Lowered]:
    parts, axis = [t.scope.tensor(x) for x in _members(t)], t.integer("axis")
    if not parts:
        raise GraphError("the sequence is empty")
    if t.integer("new_axis", 0):
        return [stacked(t.builder, parts, with_new_axis(parts[0].shape, axis)[1])]
    return [t.op("concat", *parts, axis=resolve_axis(axis, parts[0].shape))]


@onnx_structure("SequenceMap", "sequence others?...", _NOTE)
def sequence_map(t: Translation) -> None:
    node, count = t.node, len(_members(t))
    body = subgraph(node, "body", len(node.inputs))
    if len(body.outputs) != len(node.outputs):
        raise GraphError(f"its body gives {len(body.outputs)} results, not {len(node.outputs)}")
    own, columns = len(node.inputs) - t.integer("captured"), []
    for position, x in enumerate(node.inputs):
        is_mapped = position < own and isinstance(t.scope.lookup(x), Items)
        columns.append(_members(t, position) if is_mapped else (x,) * count)
    if any(len(column) != count for column in columns):
        raise GraphError("its sequences differ in length")
    mapped = [[Value(UNTYPED) for _ in node.outputs] for _ in range(count)]
    join = PREFIX + ("SequenceConstruct" if count else "SequenceEmpty")
    for position, y in enumerate(node.outputs):
        members = tuple(results[position] for results in mapped)
        t.scope.pending.appendleft(Node(join, members, (y,), origin=node.origin))
    for results, *operands in zip(mapped, *columns, strict=True):
        t.scope.splice(body, operands, partial(identity, outputs=results, origin=node.origin))


@onnx_structure("Identity", "input")
def pass_on(t: Translation) -> list[Lowered]:
    return [_content(t)]


@onnx_structure("Optional", "x?", _NOTE)
def optional(t: Translation) -> list[Lowered]:
    return [_content(t)]


@onnx_structure("OptionalHasElement", "x?", _NOTE)
def optional_has_element(t: Translation) -> list[Lowered]:
    return [constant(_content(t) is not _MISSING)]


@onnx_structure("OptionalGetElement", "x", _NOTE)
def optional_get_element(t: Translation) -> list[Lowered]:
    if _content(t) is _MISSING:
        raise GraphError("the optional is empty")
    return [_content(t)]


def stacked(b: Builder, parts: Sequence[Value], axis: int) -> Value:
    widened = (b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts)
    return b.op("concat", *widened, axis=axis)


def _content(t: Translation) -> Lowered:
    (x,) = t.node.inputs or (ABSENT,)
    return _MISSING if x is ABSENT else t.scope.lookup(x)


def _items(t: Translation, members: Sequence[Value]) -> Items:
    if len(dtypes := {t.scope.tensor(x).dtype.name for x in members}) > 1:
        raise GraphError(f"a sequence cannot hold both {' and '.join(sorted(dtypes))}")
    return Items(tuple(members))


def _members(t: Translation, operand: int = 0) -> tuple[Value, ...]:
    sequence = t.scope.lookup(t.node.inputs[operand])
    if not isinstance(sequence, Items) or sequence.is_missing:
        raise GraphError(f"{t.node.inputs[operand].name!r} is not a sequence")
    return sequence.members


def _optional(t: Translation, operand: int) -> Value | None:
    (x,) = t.node.inputs[operand : operand + 1] or (ABSENT,)
    return None if x is ABSENT else t.scope.tensor(x)


def _position(t: Translation, operand: int, last: int) -> int:
    """`last` is the highest that is allowed, and the default."""
    given, count = _optional(t, operand), len(_members(t))
    positions = (last,) if given is None else t.known_integers(given, "position")
    if len(positions) != 1 or not -count <= positions[0] <= last:
        raise GraphError(f"a sequence of {count} has no position {list(positions)}")
    return positions[0] + count * (positions[0] < 0)
