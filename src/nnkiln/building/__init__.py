"""Builds a model into a header and one object or C file, and reports what they take."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path

from nnkiln import passes
from nnkiln.building.header import Interface, c_file, header_text
from nnkiln.building.report import BuildReport, misses, report_of
from nnkiln.building.self_test import vector_for
from nnkiln.compiled import Shapes
from nnkiln.errors import OptionError, UnsupportedError, naming
from nnkiln.float_mode import default_float_mode
from nnkiln.formats.replacing import folder_for_files, replacing
from nnkiln.inputs import TensorInfo
from nnkiln.ir.graph import Graph, Value
from nnkiln.ir.types import UNKNOWN
from nnkiln.layers.blockers import describe
from nnkiln.layers.lowering import Remainder, dynamic_shapes, lower_stage
from nnkiln.limits import BYTE_UNITS, Limits, honoured
from nnkiln.locks import delaying_forks
from nnkiln.model import Model, check_choice, is_count, load, settings_for, whole_graph
from nnkiln.sources import Source
from nnkiln.targets.native.devices import PORTABLE_C
from nnkiln.targets.native.firmware import cores
from nnkiln.targets.native.firmware.fitting import Budgets, fitted

__all__ = ["BuildReport", "build"]

_SUFFIXES = {"object": ".o", "c": ".c"}
# The headers that generated files include.
_INCLUDED = ("stddef", "stdint", "string")


@delaying_forks()
@default_float_mode()
@honoured
def build(
    model: Model | Source,
    directory: str | os.PathLike[str],
    *,
    cpu: str | None = None,
    name: str | None = None,
    emit: str = "object",
    float_abi: str | None = None,
    rounding: str = "litert",
    ram: int | str | None = None,
    flash: int | str | None = None,
    self_test: bool = False,
    shapes: Shapes | None = None,
    signature: str | None = None,
    limits: Limits | None = None,
) -> BuildReport:
    """Write NAME.h and NAME.o for `cpu` into `directory`, or NAME.h and NAME.c with `emit="c"`.

    `name` begins every symbol, and defaults to the stem of the model's file. `ram`, for the arena
    and the stack, and `flash` are budgets, in bytes or as text such as "32K". If anything fails,
    the files that were there stay as they were.
    """
    check_choice("emit", emit, _SUFFIXES)
    if not isinstance(directory, str | os.PathLike) or "\0" in os.fsdecode(directory):
        raise OptionError(f"directory must be a path, not {directory!r}")
    if cpu is None and emit == "object":
        raise OptionError(f"an object needs a cpu, and only C does not; {cores.CHOICES}")
    if cpu is None and float_abi is not None:
        raise OptionError("the float ABI of C code is chosen when it is compiled")
    core = None if cpu is None else cores.core_named(cpu, float_abi)
    processor, float_abi = core if core and emit == "object" else (PORTABLE_C, None)
    budgets = Budgets(_size_of("ram", ram), _size_of("flash", flash))
    model = model if isinstance(model, Model) else load(model)
    model = model if signature is None else model.for_signature(signature)
    name = _checked_name(_name_from(model.name) if name is None else name)
    with naming(model.name):
        graph = _static_graph(model, rounding, shapes)
        inputs, outputs = _interface_of(model, graph)
        vector = vector_for(graph, inputs, outputs) if self_test else None
        built = fitted(passes.optimize(graph), processor, name, vector, budgets)
    interface = Interface(name, model.name, rounding, inputs, outputs)
    folder = Path(os.fsdecode(directory))
    files = folder / f"{name}.h", folder / f"{name}{_SUFFIXES[emit]}"
    report = report_of(built, interface, float_abi, files)
    if any(excess := built.excess(budgets)):
        raise OptionError("\n  ".join((f"{model.name} does not fit:", *misses(report, *excess))))
    target = f"{report.cpu} (float ABI {float_abi})" if report.cpu else "any processor"
    header = header_text(
        interface,
        built.image,
        target,
        report.arena_align,
        report.stack_bytes,
        bool(vector),
    )
    code = built.object_code or c_file(interface, built.unit, processor.alignment).encode()
    _write(folder, {files[0]: header.encode(), files[1]: code})
    return report


def _size_of(option: str, size: object) -> int | None:
    """K and KB are 1,024 bytes, as in linker scripts and data sheets."""
    if size is None:
        return None
    pattern = r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?(?:([kmg])i?)?b?"
    if isinstance(size, str) and (match := re.fullmatch(pattern, size.strip().lower())):
        count = int(Fraction(match[1]) * BYTE_UNITS[match[2] or ""])
    elif isinstance(size, str) and re.fullmatch(r"0x[0-9a-f]+", size.strip().lower()):
        count = int(size, 16)
    else:
        count = int(str(size)) if is_count(size) else 0
    if not count:
        raise OptionError(f"{option} must be a size such as 32768, 32K or 1.5M, not {size!r}")
    return count


def _name_from(file_name: str) -> str:
    words = re.findall("[A-Za-z0-9]+", "" if file_name == "<bytes>" else Path(file_name).stem)
    return "_".join(words if words and words[0][0].isalpha() else ["model", *words])


def _checked_name(name: object) -> str:
    if not (isinstance(name, str) and re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name)):
        raise OptionError(
            f"name must be a C identifier that begins with a letter, such as kws, not {name!r}"
        )
    if name.lower() in _INCLUDED:
        raise OptionError(f"{name}.h would hide the C library's header; choose another --name")
    return name


def _static_graph(model: Model, rounding: str, shapes: Shapes | None) -> Graph:
    settings, source = settings_for(model, rounding, shapes), whole_graph(model)
    # A free first axis is a batch of one.
    unsettled = (x for x in model.inputs if x.is_open and x.name not in (shapes or {}))
    if wanted := [repr(x.name) for x in unsettled if x.free_axes != (0,)]:
        raise OptionError(f"{model.name} leaves sizes open; give shapes for {', '.join(wanted)}")
    stage = lower_stage(Remainder(source), settings.shapes, (), rounding)
    if blockers := describe(dynamic_shapes(source, stage)):
        raise UnsupportedError("a build has fixed shapes and one fixed arena:", blockers)
    return stage.graph


def _interface_of(
    model: Model, core: Graph
) -> tuple[tuple[TensorInfo, ...], tuple[TensorInfo, ...]]:
    def settled(info: TensorInfo, value: Value) -> TensorInfo:
        dtype = value.dtype if info.dtype == UNKNOWN else info.dtype
        return TensorInfo(info.name, value.shape, dtype, info.scale, info.zero_point)

    return (
        tuple(map(settled, model.inputs, core.inputs)),
        tuple(map(settled, model.outputs, core.outputs)),
    )


def _write(folder: Path, contents: Mapping[Path, bytes]) -> None:
    """Neither file takes its place until both are written."""
    with folder_for_files(folder), ExitStack() as files:
        for path, data in contents.items():
            file = files.enter_context(replacing(path))
            file.write(data)
            file.flush()
