"""Integer expressions that stay in Python, so that constants fold before any code exists."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

Term = TypeVar("Term")


# It never changes, but a frozen class takes twice as long to make, and every address makes several.
@dataclass(slots=True, unsafe_hash=True)
class Affine(Generic[Term]):
    """constant + the sum of coefficient * term, where the terms are known only at run time."""

    constant: int = 0
    terms: tuple[tuple[Term, int], ...] = ()

    def __add__(self, other: Affine[Term] | int) -> Affine[Term]:
        if not isinstance(other, Affine):
            return Affine(self.constant + int(other), self.terms)
        constant = self.constant + other.constant
        if not (self.terms and other.terms):
            return Affine(constant, self.terms or other.terms)
        merged = dict(self.terms)
        for term, coefficient in other.terms:
            merged[term] = merged.get(term, 0) + coefficient
        return Affine(constant, tuple(item for item in merged.items() if item[1]))

    def __sub__(self, other: Affine[Term] | int) -> Affine[Term]:
        return self + other * -1

    def __mul__(self, factor: int) -> Affine[Term]:
        if factor == 1:
            return self
        terms = tuple([(term, old * factor) for term, old in self.terms]) if factor else ()
        return Affine(self.constant * factor, terms)


def weighted_sum(coordinates: Iterable[Affine[Term]], strides: Iterable[int]) -> Affine[Term]:
    constant = 0
    merged: dict[Term, int] = {}
    for coordinate, stride in zip(coordinates, strides, strict=True):
        constant += coordinate.constant * stride
        for term, coefficient in coordinate.terms:
            merged[term] = merged.get(term, 0) + coefficient * stride
    return Affine(constant, tuple(item for item in merged.items() if item[1]))
