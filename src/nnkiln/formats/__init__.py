"""Model files. Nothing else knows their bytes."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from nnkiln.core.ops import OPS
from nnkiln.errors import FormatError, OptionError, UnsupportedError
from nnkiln.formats.onnx.detection import is_model
from nnkiln.formats.tflite.dialects import CIRCLE, TFLITE
from nnkiln.formats.tflite.reader import read_module
from nnkiln.ir.module import Module
from nnkiln.ir.types import Shape
from nnkiln.sources import PLACEHOLDERS, TELLING_BYTES


def _read_tosa(data: bytes, _: Path | None) -> Module:
    from nnkiln.formats.tosa.importing import to_module
    from nnkiln.formats.tosa.reader import read_graph

    return to_module(read_graph(data))


def _read_spv(data: bytes, _: Path | None) -> Module:
    from nnkiln.formats.spirv import reader
    from nnkiln.formats.tosa.importing import to_module

    return to_module(reader.read_module(data))


def _read_vgf(data: bytes, _: Path | None) -> Module:
    from nnkiln.formats.spirv.vgf_reader import read_vgf
    from nnkiln.formats.tosa.importing import to_module

    return to_module(read_vgf(data))


def _read_onnx(data: bytes, model_path: Path | None) -> Module:
    from nnkiln.formats.onnx.operators import read_translatable

    return read_translatable(data, model_path)


# The name of each format, how its files begin, and its reader.
_READERS: dict[str, tuple[bytes, Callable[[bytes, Path | None], Module]]] = {
    "tflite": (rb"....TFL3", lambda data, _: read_module(data, dialect=TFLITE)),
    "circle": (rb"....CIR0", lambda data, _: read_module(data, dialect=CIRCLE)),
    "tosa": (rb"....TOSA", _read_tosa),
    "spv": (rb"\x03\x02\x23\x07|\x07\x23\x02\x03", _read_spv),
    "vgf": (rb"VGF1", _read_vgf),
    "onnx": (rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]", _read_onnx),
}

_DIALECTS = {"tflite": TFLITE, "circle": CIRCLE}
# These hold one TOSA graph with fixed shapes. Each has its module and the function that writes it.
TOSA_FORMATS = {
    "tosa": ("tosa.writer", "write_graph"),
    "spv": ("spirv.writer", "write_module"),
    "vgf": ("spirv.vgf_writer", "write_vgf"),
}
_WRITTEN = (*_DIALECTS, *TOSA_FORMATS)

# How the files begin that get mistaken for a model. The first match names a file.
_OTHER_FILES = {
    rb"\Z": "empty",
    rb"....ORTM": "in ONNX Runtime's own format; use the .onnx file that it was made from",
    rb"GGUF": "a GGUF model",
    rb"\x89HDF": "an HDF5 file, perhaps a Keras model; convert it first",
    rb"\x80[\x02-\x05]": "a Python pickle, perhaps a PyTorch model; convert it first",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x89PNG|\xff\xd8\xff|GIF8|BM....\0\0\0\0|RIFF....WEBP|II\*\0|MM\0\*": "a picture",
    rb"RIFF....WAVE|fLaC|OggS": "a sound recording",
    rb"PK\x03\x04.{26}[^/]*/data(\.pkl|/)": "a PyTorch model, which is a pickle; export it to ONNX",
    rb"(\0\0)?PK\x03\x04": "a zip archive; if it holds a model, unpack it first",
    rb"\x1f\x8b|\xfd7zXZ|BZh|.{257}ustar": "an archive; if it holds a model, unpack it first",
    **PLACEHOLDERS,
    rb"(\xef\xbb\xbf)?[\t\r\n -~]+\Z": "text",
    rb".{1,7}\Z": "too short to be a model",
}


def read(data: bytes, model_path: Path | None = None) -> tuple[str, Module]:
    """The name of a file's format, which is told from the content, and all that it holds.

    An ONNX model may keep its weights beside `model_path`.
    """
    name = identify(data)
    _, reader = _READERS[name]
    return name, reader(data, model_path)


def identify(data: bytes, others: Mapping[str, bytes] | None = None) -> str:
    """The name of a file's format. If it is no model, the error says what it is.

    `others` tells how the files begin of formats that the caller reads itself.
    """
    start = data[:TELLING_BYTES]
    known = {name: pattern for name, (pattern, _) in _READERS.items()} | dict(others or {})
    for name, pattern in known.items():
        if re.match(pattern, start, re.DOTALL):
            return name
    kinds = (kind for pattern, kind in _OTHER_FILES.items() if re.match(pattern, start, re.DOTALL))
    kind = next(kinds, None)
    if kind is None and is_model(data):
        return "onnx"
    kind = kind or "of an unknown kind"
    raise FormatError(f"the file is {kind} (nnkiln reads {', '.join(known)} models)")


def to_bytes(
    module: Module, format: str, shapes: Sequence[Shape] | None = None, rounding: str = "litert"
) -> bytes:
    """`shapes` has one for each input. It and `rounding` are for the `TOSA_FORMATS` alone."""
    return b"".join(to_chunks(module, format, shapes, rounding))


def format_of(path: Path, others: Collection[str] = ()) -> str:
    """The format that would be written to a path. The caller writes the `others` itself."""
    extension, known = path.suffix.lower().removeprefix("."), (*_WRITTEN, *others)
    if extension not in known:
        raise OptionError(f"{path}: the name must end in .{' or .'.join(known)}")
    return extension


def to_chunks(
    module: Module, format: str, shapes: Sequence[Shape] | None, rounding: str
) -> Sequence[bytes | memoryview]:
    """Like `to_bytes`, but the weights are not copied."""
    # Most programs only read, and need not wait for the writers.
    if format not in _WRITTEN:
        raise OptionError(f"format must be one of {', '.join(map(repr, _WRITTEN))}, not {format!r}")
    if format in TOSA_FORMATS:
        from nnkiln.formats.tosa.exporting import tosa_graph

        place, name = TOSA_FORMATS[format]
        writer = getattr(importlib.import_module(f"{__name__}.{place}"), name)
        return [writer(tosa_graph(module, shapes, rounding))]
    from nnkiln.formats.tflite.writer import write_module

    others = f".{', .'.join(TOSA_FORMATS)}"
    if any(node.op in OPS for node in module.graph.nodes):
        raise UnsupportedError(
            f"its operators are TOSA's, which a .{format} file cannot hold; write one of {others}"
        )
    if shapes is not None or rounding != "litert":
        raise OptionError(f"shapes and rounding can be fixed in {others}, but not in .{format}")
    return write_module(module, _DIALECTS[format])
