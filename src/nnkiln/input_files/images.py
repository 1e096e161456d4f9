"""Pictures."""

from __future__ import annotations

import io
import math
import warnings
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from nnkiln.errors import FormatError
from nnkiln.formats.plain_files import read_bytes
from nnkiln.input_files.fitting import Range, Source, fit_signal, representable_range
from nnkiln.ir.types import Array, Shape, is_float

# Left to itself Pillow tries many more, and hands PostScript to an outside program.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_CHANNEL_NAMES = {1: "grey", 3: "RGB", 4: "RGBA"}
# The orders that an input's axes may have, the likeliest first.
_LAYOUTS = ("NHWC", "NCHW", "NHW", "HWC", "CHW", "HW")
_PIXELS = (0.0, 255.0)
_UNIT = (0.0, 1.0)
_OVER_WHITE = "transparent parts laid over white"


@dataclass(frozen=True, slots=True)
class _Layout:
    axes: str
    height: int
    width: int
    channels: int
    shape: Shape


def read_image(source: Source) -> Array:
    image = _decoded(source)
    layout = _layout(image, source)
    planes = _planes(image, layout.channels, source)
    size = (layout.width, layout.height)
    change = "kept at" if image.size == size else "stretched bilinearly to"
    source.note(
        f"{image.width}x{image.height} image {change} {layout.width}x{layout.height}, "
        f"{_CHANNEL_NAMES[layout.channels]}, {layout.axes}",
        kind=f"{change} {layout.axes}",
    )
    # Resizing floats keeps the precision of 16-bit pictures.
    resized = [plane.resize(size, Image.Resampling.BILINEAR) for plane in planes]
    pixels = np.stack(list(map(np.asarray, resized)), axis=-1)
    data = fit_signal(pixels, _PIXELS, _default_range(source), "pixels", source)
    if "CHW" in layout.axes:
        data = np.moveaxis(data, -1, 0)
    return np.ascontiguousarray(data).reshape(layout.shape)


def _decoded(source: Source) -> Image.Image:
    """The picture the right way up."""
    file = io.BytesIO(read_bytes(source.path))
    try:
        with warnings.catch_warnings(action="ignore"):  # about metadata that we do not use
            image: Image.Image = Image.open(file, formats=_FORMATS)
            image.load()
            return ImageOps.exif_transpose(image) or image
    except UnidentifiedImageError:
        raise FormatError(f"{source.path}: not an image in {', '.join(_FORMATS)}") from None
    except Exception as error:  # each of Pillow's decoders reports damage in a way of its own
        raise FormatError(f"{source.path}: cannot be decoded ({error})") from None


def _layout(image: Image.Image, source: Source) -> _Layout:
    tensor = source.tensor
    own = {"N": 1, "H": image.height, "W": image.width, "C": Image.getmodebands(_base(image))}
    layouts = [axes for axes in _LAYOUTS if len(axes) == len(tensor.shape)]
    # A free axis fits any channel count, so a fixed one says more.
    for axes in sorted(layouts, key=lambda axes: axes.find("C") in tensor.free_axes):
        shape = tuple(
            own[letter] if axis in tensor.free_axes else tensor.shape[axis]
            for axis, letter in enumerate(axes)
        )
        size = {"N": 1, "C": 1} | dict(zip(axes, shape, strict=True))
        if size["N"] == 1 and size["C"] in _MODES and min(size["H"], size["W"]) > 1:
            return _Layout(axes, size["H"], size["W"], size["C"], shape)
    count = math.prod(tensor.shape)
    side = math.isqrt(count)
    if side > 1 and side * side == count == max(tensor.shape):
        return _Layout("flattened", side, side, 1, tensor.shape)
    if tensor.unknown_rank:
        raise source.misfit("the model does not say how an image is laid out; give its --shape")
    raise source.misfit("that is not the shape of one grey, RGB or RGBA image")


def _base(image: Image.Image) -> str:
    return "L" if Image.getmodebase(image.mode) == "L" else "RGB"


def _planes(image: Image.Image, channels: int, source: Source) -> list[Image.Image]:
    """A float image from 0 to 255 for each channel."""
    if image.mode == "F" or image.mode.startswith("I"):
        grey = _deep_grey(image, source)
        is_clear = np.asarray(image) == image.info.get("transparency", -1)
        if channels != 4 and is_clear.any():
            source.note(_OVER_WHITE)
            grey[is_clear] = 255
        planes = [grey, grey, grey, np.where(is_clear, 0, 255)][:channels]
        return [Image.fromarray(plane.astype(np.float32)) for plane in planes]
    image = image.convert("RGBA")
    if channels != 4 and np.asarray(image.getchannel("A")).min() < 255:
        source.note(_OVER_WHITE)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return [plane.convert("F") for plane in image.convert(_MODES[channels]).split()]


def _deep_grey(image: Image.Image, source: Source) -> Array:
    """Pillow's own conversions would clip these modes at 255."""
    white = 1 if image.mode == "F" else 65535
    values = np.asarray(image, np.float64)
    if not np.all((values >= 0) & (values <= white)):
        raise FormatError(f"{source.path}: has pixels outside 0..{white}; save them as .npy")
    return values * 255 / white


def _default_range(source: Source) -> Range:
    tensor, wanted = source.tensor, source.preparation
    if statistics := (wanted.mean or ()) + (wanted.std or ()):
        # Both conventions are common: mean 0.485 with std 0.229, and 127.5 with 127.5.
        return _PIXELS if max(statistics) > 1 else _UNIT
    if is_float(tensor.dtype):
        return _UNIT
    if tensor.scale is not None or tensor.dtype == np.int8:
        return representable_range(tensor)
    return _PIXELS
