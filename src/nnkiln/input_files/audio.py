"""Sound, as samples."""

from __future__ import annotations

import io

import numpy as np

from nnkiln.errors import FormatError
from nnkiln.formats.plain_files import read_bytes
from nnkiln.input_files.fitting import Range, Source, fit_signal
from nnkiln.ir.types import Array, Shape, is_integer
from nnkiln.wording import counted

_FULL_SCALE = (-1.0, 1.0)
# What integer inputs without a scale take: samples as PCM of that type stores them.
_PCM_RANGES = {"uint8": (0.0, 256.0), "int8": (-128.0, 128.0), "int16": (-32768.0, 32768.0)}


def read_audio(source: Source) -> Array:
    frames, rate = _decoded(source)
    length, channels = frames.shape
    shape = _shape(length, source)
    treatment = f"at {rate:,} Hz; not resampled, no features computed"
    source.note(f"{counted(length, 'sample')} {treatment}", treatment)
    if channels > 1:
        source.note(f"{channels} channels averaged")
    if (peak := np.abs(frames).max()) > 1:
        source.note(f"its float samples reach {peak:g}, where full scale is 1", "over full scale")
    wanted = max(shape)
    if length != wanted:
        change = "cut" if length > wanted else "padded with silence"
        source.note(f"{change} to {counted(wanted, 'sample')}")
    samples = np.zeros((wanted, 1))
    samples[:length, 0] = frames[:wanted].mean(axis=1)
    return fit_signal(samples, _FULL_SCALE, _default_range(source), "samples", source).reshape(
        shape
    )


def _decoded(source: Source) -> tuple[Array, int]:
    import soundfile  # loads libsndfile, which other kinds of input do without

    try:
        frames, rate = soundfile.read(io.BytesIO(read_bytes(source.path)), always_2d=True)
    except soundfile.LibsndfileError as error:
        raise FormatError(f"{source.path}: not readable as audio ({error.error_string})") from None
    if not len(frames):
        raise FormatError(f"{source.path}: holds no samples")
    return frames, rate


def _shape(length: int, source: Source) -> Shape:
    """The input's one long axis holds the samples; if it has none, its last free axis."""
    tensor = source.tensor
    sizes = [1 if axis in tensor.free_axes else size for axis, size in enumerate(tensor.shape)]
    long_axes = sum(size > 1 for size in sizes)
    if not long_axes and tensor.free_axes:
        sizes[max(tensor.free_axes)] = length
    elif long_axes != 1:
        raise source.misfit("that is not a row of samples; save the features it takes as .npy")
    return tuple(sizes)


def _default_range(source: Source) -> Range:
    if source.tensor.scale is None and is_integer(source.tensor.dtype):
        return _PCM_RANGES.get(source.tensor.dtype.name, _PCM_RANGES["int16"])
    return _FULL_SCALE
