"""Fills the cells that are stored around an image."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from nnkiln.ir.types import DType
from nnkiln.targets.native.code.builder import Reg
from nnkiln.targets.native.emitters.copying import fill_run, repeated
from nnkiln.targets.native.emitters.kernel import Kernel
from nnkiln.targets.native.schedules.copying import WORD_BYTES, moves_for
from nnkiln.targets.native.views import Buffer

_Writer: TypeAlias = Callable[[Reg, Reg], None]  # fills so many bytes from an address


def emit_border(kernel: Kernel, buffer: Buffer, dtype: DType) -> None:
    """Sizes are arguments, so that the borders of a whole model share a function or two."""
    f, stored = kernel.f, buffer.encoding.dtype
    images, height, width, channels = buffer.shape
    top, bottom, left, right = buffer.border.sizes
    pixel = channels * stored.itemsize
    pitch = (left + width + right) * pixel
    # Each has a start, a number of repeats and a length. One row's right side and the next
    # row's left side are neighbours.
    stretches = [
        (0, 1, top * pitch + left * pixel),
        ((top + 1) * pitch - right * pixel, height - 1, (right + left) * pixel),
        ((top + height) * pitch - right * pixel, 1, right * pixel + bottom * pitch),
    ]
    unsigned = np.dtype(f"u{stored.itemsize}")
    fill = np.asarray(buffer.border.fill + buffer.encoding.offset).astype(stored).view(unsigned)
    fits_argument = stored.itemsize <= f.index.itemsize
    element = kernel.number(int(fill)).to(unsigned) if fits_argument else f.literal(fill, unsigned)
    if kernel.cpu.is_scalar and stored.itemsize <= WORD_BYTES:
        write = _by_words(kernel, element, pixel)
    else:
        write = _by_vectors(kernel, element, min(length for _, _, length in stretches if length))
    base = kernel.pointer(buffer.whole(dtype))
    row_pitch, image_pitch = kernel.number(pitch), kernel.number((top + height + bottom) * pitch)
    with f.loop(kernel.number(images).index) as image:
        for stretch in stretches:
            start, repeats, length = map(kernel.number, stretch)
            with f.loop(repeats.index) as row:
                place = f.compute(image) * image_pitch + f.compute(row) * row_pitch + start
                write(f.address(base, place.index), length)


def _by_words(kernel: Kernel, element: Reg, pixel_bytes: int) -> _Writer:
    word, moves = repeated(element), moves_for(kernel.cpu, pixel_bytes)
    return lambda start, length: fill_run(kernel.f, start, length.index, word, moves)


def _by_vectors(kernel: Kernel, element: Reg, shortest: int) -> _Writer:
    """The last vector of a stretch overlaps the one before."""
    f, itemsize = kernel.f, element.dtype.itemsize
    size = max(min(kernel.cpu.vector_bytes, 1 << (shortest.bit_length() - 1)), itemsize)
    pattern = element.splat(size // itemsize)

    def write(start: Reg, length: Reg) -> None:
        with f.loop(((length + size - 1) / size).index) as chunk:
            f.store(start, f.compute(chunk * size).at_most(length - size).index, pattern)

    return write
