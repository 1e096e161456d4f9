"""Einsum, as diagonals and sums of single operands and then products of pairs."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nnkiln.core.builder import Builder
from nnkiln.core.checks import NUMBERS, check_elements, check_same_dtype
from nnkiln.errors import GraphError
from nnkiln.formats.onnx.operators.matrices import product
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value
from nnkiln.layers.common.floats import widened
from nnkiln.layers.common.rows import positions, take
from nnkiln.layers.products.matrices import grouped
from nnkiln.layers.scope import check_size

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Term(NamedTuple):
    value: Value
    labels: list[str]

    def arranged(self, b: Builder, *groups: Sequence[str]) -> Value:
        """With one axis for each group of labels."""
        return grouped(b, self.value, *(list(map(self.labels.index, group)) for group in groups))


@onnx_op("Einsum", "inputs...", note="Operands are multiplied in pairs, the smallest result first.")
def einsum(t: Translation, *operands: Value) -> Value:
    b, dtype = t.builder, operands[0].dtype
    check_elements("the operands", dtype, NUMBERS)
    check_same_dtype(*(x.type for x in operands))
    terms, output = _parse(t.text("equation"), [widened(b, x) for x in operands])
    sizes = _sizes(terms)
    result, *others = (_diagonal(b, _without_unit_axes(b, term)) for term in terms)
    while others:
        counts = Counter([*output, *(label for term in others for label in term.labels)])
        costs = [
            math.prod(sizes[label] for label in _still_needed(result, other, counts))
            for other in others
        ]
        other = others.pop(costs.index(min(costs)))
        result = _contracted(t, result, other, _still_needed(result, other, counts), sizes)
    result = _summed(b, result, output)
    y = result.arranged(b, *([label] if label in result.labels else [] for label in output))
    return b.cast(y, dtype)


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[_Term], list[str]]:
    """The axes that an ellipsis stands for are labelled -1, -2 and so on, from its end."""

    def labels(text: str, rank: int | None) -> list[str]:
        if not (match := _TERM.fullmatch(text)):
            raise GraphError(f"the equation {equation!r} has the malformed term {text!r}")
        before, ellipsis, after = match.groups()
        count = len(unnamed) if rank is None else rank - len(before + after)
        if rank is not None and (count < 0 or (count and not ellipsis)):
            raise GraphError(f"the term {text!r} does not fit an operand with {rank} axes")
        return [*before, *map(str, range(-count if ellipsis else 0, 0)), *after]

    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(texts := left.split(",")) != len(operands):
        raise GraphError(f"the equation {equation!r} is not one for {len(operands)} operands")
    terms = [_Term(x, labels(text, len(x.shape))) for x, text in zip(operands, texts, strict=True)]
    counts = Counter(label for term in terms for label in term.labels)
    unnamed = [label for label in counts if not label.isalpha()]
    singles = sorted(label for label in counts if label.isalpha() and counts[label] == 1)
    output = labels(right if arrow else "..." + "".join(singles), None)
    if len(set(output)) != len(output) or not counts.keys() >= set(output):
        raise GraphError(f"the output of {equation!r} repeats a label, or has one of its own")
    return terms, output


def _sizes(terms: Sequence[_Term]) -> dict[str, int]:
    """Between operands, an axis of size 1 broadcasts."""
    sizes: dict[str, int] = {}
    for x, labels in terms:
        own: dict[str, int] = {}
        for label, size in zip(labels, x.shape, strict=True):
            known = sizes.get(label, 1)
            if own.setdefault(label, size) != size or (known != size and 1 not in (known, size)):
                name = f"the label {label!r}" if label.isalpha() else "the ellipsis"
                raise GraphError(f"{name} stands for the sizes {known} and {size}")
            sizes[label] = size if known == 1 else known
    return sizes


def _without_unit_axes(b: Builder, term: _Term) -> _Term:
    """That is all that broadcasting takes."""
    kept = [axis for axis, size in enumerate(term.value.shape) if size != 1]
    value = b.reshape(term.value, [term.value.shape[axis] for axis in kept])
    return _Term(value, [term.labels[axis] for axis in kept])


def _diagonal(b: Builder, term: _Term) -> _Term:
    """With each label once."""
    for label, count in Counter(term.labels).items():
        if count > 1:
            x, labels = term
            same = [axis for axis, each in enumerate(labels) if each == label]
            rest = [axis for axis, each in enumerate(labels) if each != label]
            size = x.shape[same[0]]
            indices = b.op("mul", positions(b, size), sum(size**n for n in range(count)))
            value = take(b, grouped(b, x, same, *([axis] for axis in rest)), indices)
            term = _Term(value, [label, *(labels[axis] for axis in rest)])
    return term


def _still_needed(first: _Term, second: _Term, counts: Mapping[str, int]) -> set[str]:
    """`counts` says how often the output and the terms other than the first have each label."""
    return {x for x in (*first.labels, *second.labels) if counts[x] > (x in second.labels)}


def _summed(b: Builder, term: _Term, kept: Collection[str]) -> _Term:
    x, labels = term
    for axis, label in enumerate(labels):
        if label not in kept:
            x = b.op("reduce_sum", x, axis=axis)
    return _without_unit_axes(b, _Term(x, labels))


def _contracted(
    t: Translation, left: _Term, right: _Term, kept: set[str], sizes: Mapping[str, int]
) -> _Term:
    b = t.builder
    if left.value.data is not None and right.value.data is None:
        left, right = right, left  # where weights are packed
    left, right = _summed(b, left, kept | {*right.labels}), _summed(b, right, kept | {*left.labels})
    batch = [label for label in left.labels if label in right.labels and label in kept]
    depth = [label for label in left.labels if label not in kept]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    first, second = left.arranged(b, batch, rows, depth), right.arranged(b, batch, depth, columns)
    y = product(t, first, second) if depth else b.cast(t.op("mul", first, second), first.dtype)
    check_size(y.type, "product of two operands")
    labels = [*batch, *rows, *columns]
    return _Term(b.reshape(y, [sizes[label] for label in labels]), labels)
