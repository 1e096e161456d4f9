"""Writes the header, which is C99 and C++, and fits a C file to it."""

from __future__ import annotations

import math
import string
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnkiln.inputs import TensorInfo
from nnkiln.ir.types import DType
from nnkiln.layers.table import core_dtype
from nnkiln.targets.native.code import c_text
from nnkiln.targets.native.code.llvm_text import Printed
from nnkiln.targets.native.firmware.entry_points import Unit
from nnkiln.targets.native.firmware.image import DeviceImage

# Without * there is no end of a comment, without ? no trigraph, and without \ no joined line.
_HARMLESS = frozenset(string.ascii_letters + string.digits + " !\"#$%&'()+,-./:;<=>@[]^_`{|}~")
_C_FLOATS = {"float32": "float", "float64": "double"}


class Interface(NamedTuple):
    name: str
    source: str  # the model's file
    rounding: str
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]


def header_text(
    interface: Interface,
    image: DeviceImage,
    target: str,
    alignment: int,
    stack_bytes: int | None,
    has_self_test: bool,
) -> str:
    name = interface.name
    lines = [
        *_comment(
            f"{interface.source}, compiled by nnkiln for {target}, "
            f"with {interface.rounding} rounding."
        ),
        f"#ifndef {name}_NNKILN_H",
        f"#define {name}_NNKILN_H",
        "",
        "#include <stdint.h>",
        "",
        *_comment(
            "The arena holds the inputs, the outputs, the state and all scratch memory.",
            f"Its address must be a multiple of {name}_ARENA_ALIGN.",
        ),
        f"#define {name}_ARENA_BYTES {max(image.arena_bytes, 1)}",
        f"#define {name}_ARENA_ALIGN {alignment}",
    ]
    if stack_bytes is not None:
        lines += [
            *_comment("The most that a call takes."),
            f"#define {name}_STACK_BYTES {stack_bytes}",
        ]
    for noun, tensors in (("INPUT", interface.inputs), ("OUTPUT", interface.outputs)):
        lines += ["", f"#define {name}_{noun}S {len(tensors)}"]
        for position, tensor in enumerate(tensors):
            lines += ["", *_constants(f"{name}_{noun}_{position}", tensor)]
    if name != name.upper():
        macros = [line.split()[1] for line in lines if line.startswith("#define")][1:]
        lines += ["", *_comment("The same in capitals.")]
        lines += [f"#define {macro.upper()} {macro}" for macro in macros]
    lines += ["", "#ifdef __cplusplus", 'extern "C" {', "#endif", ""]
    lines += _prototypes(interface, image.failures, has_self_test)
    lines += ["", "#ifdef __cplusplus", "}", "#endif", "", "#endif", ""]
    return "\n".join(lines)


def c_file(interface: Interface, unit: Unit, alignment: int) -> str:
    results, functions = _place_types(interface), list(unit.functions)
    for name, worker in unit.exported.items():
        result = results.get(name, "int ")
        body = f"    return ({result.strip()}){worker}((uint8_t *)arena);"
        functions.append(Printed(name, f"{result}{name}(void *arena)", body, frozenset()))
    header = f"{interface.name}.h"
    return c_text.print_source(functions, unit.exported, unit.constants, alignment, header)


def _place_types(interface: Interface) -> dict[str, str]:
    """What each of the functions that give an input or an output returns."""
    return {
        f"{interface.name}_{noun}_{position}": f"{c_type(tensor.dtype)} *"
        for noun, tensors in (("input", interface.inputs), ("output", interface.outputs))
        for position, tensor in enumerate(tensors)
    }


def c_type(dtype: DType) -> str:
    """A type that C99 lacks is held in an integer."""
    held = core_dtype(dtype)
    return _C_FLOATS.get(held.name, f"{'' if held.kind == 'i' else 'u'}int{8 * held.itemsize}_t")


def _comment(*lines: str) -> list[str]:
    safe = ["".join(c if c in _HARMLESS else f"<U+{ord(c):04X}>" for c in line) for line in lines]
    if len(safe) == 1:
        return [f"/* {safe[0]} */"]
    return ["/*", *(f" * {line}" for line in safe), " */"]


def _constants(prefix: str, tensor: TensorInfo) -> Iterator[str]:
    count = math.prod(tensor.shape)
    meaning = "" if tensor.scale is None else ", real = SCALE x (stored - ZERO_POINT)"
    yield from _comment(f'"{tensor.name}": {tensor.dtype.name}{list(tensor.shape)}{meaning}')
    yield f"#define {prefix}_TYPE {c_type(tensor.dtype)}"
    yield f"#define {prefix}_COUNT {count}"
    yield f"#define {prefix}_BYTES {count * core_dtype(tensor.dtype).itemsize}"
    yield f"#define {prefix}_RANK {len(tensor.shape)}"
    if tensor.shape:
        yield f"#define {prefix}_SHAPE {{{', '.join(map(str, tensor.shape))}}}"
    for axis, size in enumerate(tensor.shape):
        yield f"#define {prefix}_DIM_{axis} {size}"
    if tensor.scale is not None and math.isfinite(tensor.scale):
        yield f"#define {prefix}_SCALE {np.float32(tensor.scale)!s}f"
        yield f"#define {prefix}_ZERO_POINT ({tensor.zero_point})"


def _prototypes(
    interface: Interface, failures: Sequence[str], has_self_test: bool
) -> Iterator[str]:
    name = interface.name
    yield from _comment("Call it before the first run, and to forget the state. Returns 0.")
    yield f"int {name}_init(void *arena);"
    yield ""
    yield from _comment("Places in the arena. An output may share its place with an input.")
    for function, result in _place_types(interface).items():
        yield f"{result}{function}(void *arena);"
    yield ""
    yield from _comment(
        "Computes the outputs. It may overwrite the inputs, so write them all before each run.",
        "Returns 0, or the number of a failure:" if failures else "Always returns 0.",
        *(f"  {status}: {failure}" for status, failure in enumerate(failures, 1)),
    )
    yield f"int {name}_run(void *arena);"
    if has_self_test:
        yield ""
        yield from _comment(
            f"Runs a stored vector, and leaves the arena as {name}_init does. Returns 0 if the",
            "outputs are right, -1 - K if output K is not, or the status of a failed run.",
        )
        yield f"int {name}_self_test(void *arena);"
