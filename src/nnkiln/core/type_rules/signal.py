"""The type rules of Fourier transforms."""

from __future__ import annotations

from nnkiln.core.checks import (
    FLOATS,
    Rule,
    check_elements,
    check_rank,
    listed,
)
from nnkiln.errors import GraphError
from nnkiln.ir.types import (
    TensorType,
)


def _check_signal(real: TensorType) -> None:
    check_rank("the input", real, 3)
    check_elements("the input", real.dtype, FLOATS)
    if any(size.bit_count() != 1 for size in real.shape[1:]):
        raise GraphError(f"the height and width must be powers of two, unlike those of {real}")


def _fft2d(real: TensorType, imag: TensorType, inverse: bool) -> tuple[TensorType, ...]:
    _check_signal(real)
    if (imag.dtype, imag.shape) != (real.dtype, real.shape):
        raise GraphError(f"both parts must have one type, not {listed(real, imag)}")
    return (TensorType(real.dtype, real.shape),) * 2


def _rfft2d(real: TensorType) -> tuple[TensorType, ...]:
    _check_signal(real)
    return (TensorType(real.dtype, (*real.shape[:2], real.shape[2] // 2 + 1)),) * 2


RULES: dict[str, Rule] = {
    "fft2d": _fft2d,
    "rfft2d": _rfft2d,
}
