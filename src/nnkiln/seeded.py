"""Made-up inputs, for the commands that run a model without being given any."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from nnkiln.inputs import TensorInfo
from nnkiln.ir.types import Array, is_float, limits


def seeded_inputs(tensors: Iterable[TensorInfo]) -> list[Array]:
    return next(seeded_samples(list(tensors), 1))


def seeded_samples(tensors: Sequence[TensorInfo], count: int) -> Iterator[list[Array]]:
    rng = np.random.default_rng(0)
    for _ in range(count):
        yield [_random_input(tensor, rng) for tensor in tensors]


def _random_input(tensor: TensorInfo, rng: np.random.Generator) -> Array:
    if is_float(tensor.dtype) or tensor.dtype.kind == "c":
        return np.asarray(rng.uniform(-1, 1, tensor.shape), tensor.dtype)
    if tensor.scale is None:  # may be indices, and only 0 is sure to be in range
        return np.zeros(tensor.shape, tensor.dtype)
    least, greatest = limits(tensor.dtype)
    return np.asarray(rng.integers(least, greatest + 1, tensor.shape), tensor.dtype)
