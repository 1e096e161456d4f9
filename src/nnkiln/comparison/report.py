"""What a comparison finds. Every number is finite, so that `as_dict` is valid JSON."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from nnkiln.ir.types import Shape


@dataclass(frozen=True, slots=True)
class Difference:
    """How B's real values differ from A's, over all samples."""

    error: float  # the root mean square of B - A over that of A; that of B stands in for a zero
    snr_db: float | None  # -20 log10(error); None if the error is 0
    largest: float  # the largest |B - A|
    differing: float  # the share of values that are not equal
    non_finite: int  # values that are NaN or infinite on one side, and not the same on the other


@dataclass(frozen=True, slots=True)
class Layer:
    """An operator of B. One that has no counterpart in A has no figures."""

    index: int  # its place in `Comparison.layers`
    operator: str
    name: str  # of its output
    shape: Shape
    dtype: str
    inputs: tuple[int, ...]  # the layers that feed it
    node: int | None = None  # the number of the operator in B's file
    counterpart: str | None = None  # the name of A's tensor
    accumulated: Difference | None = None
    own: Difference | None = None  # when the layer is given A's values
    clipped: float | None = None  # the share of A's values that lie outside B's range
    rescaled: bool = False  # B's channels are multiples of A's, and the factors were undone
    remedy: str | None = None


@dataclass(frozen=True, slots=True)
class Output:
    name: str  # in B
    counterpart: str
    shape: Shape
    difference: Difference
    same_top: float | None  # the share of samples with the same greatest score, for a vector


@dataclass(frozen=True, slots=True)
class Side:
    name: str
    format: str
    target: str
    rounding: str
    accuracy: float | None = None  # the share of samples whose class it finds, given labels


@dataclass(frozen=True, slots=True)
class Comparison:
    a: Side
    b: Side
    samples: int
    is_random: bool  # no samples were given, so the inputs are seeded random numbers
    outputs: tuple[Output, ...]
    layers: tuple[Layer, ...]  # in the order in which B runs them
    first_difference: int | None  # the index of the first layer that differs
    ranking: tuple[int, ...]  # the layers that have an error of their own, the worst first
    notes: tuple[str, ...] = ()
    tolerance: float | None = None
    is_within: bool | None = None  # whether every output's error is at most `tolerance`

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self, dict_factory=_with_lists)


def _with_lists(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: list(held) if isinstance(held, tuple) else held for name, held in fields}
