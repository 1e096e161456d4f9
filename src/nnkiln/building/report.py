"""What a build takes, and why it misses a budget."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nnkiln.building.header import Interface
from nnkiln.inputs import TensorInfo
from nnkiln.targets.native.firmware.fitting import Build
from nnkiln.targets.native.firmware.stack import helper_allowance

_MOST_LAYERS_NAMED = 3
_FLOAT_ARITHMETIC = re.compile(r"__aeabi_f(add|r?sub|mul|div)|__(add|sub|mul|div)sf3")


@dataclass(frozen=True, slots=True)
class BuildReport:
    """Sizes are in bytes. For C, those that depend on the compiler are None.

    `flash_bytes` is the sum of the weights, the self-test's data and the code; for C, it therefore
    lacks the code. `stack_bytes` includes `helper_stack_bytes` below each call of the `helpers`,
    which come from the compiler's library and are not in `flash_bytes`.
    """

    name: str
    files: tuple[Path, ...]
    cpu: str | None
    float_abi: str | None
    rounding: str
    arena_bytes: int
    arena_align: int
    stack_bytes: int | None
    flash_bytes: int
    weights_bytes: int
    self_test_bytes: int
    code_bytes: int | None
    short_code: bool  # whether speed was given up to meet a budget
    peak_layers: tuple[str, ...]
    helpers: tuple[str, ...]
    helper_stack_bytes: int
    software_floats: bool  # whether helpers do the arithmetic of float32
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]


def report_of(
    built: Build, interface: Interface, float_abi: str | None, files: tuple[Path, ...]
) -> BuildReport:
    cpu, image, is_object = built.cpu, built.image, built.object_code is not None
    sizes = {symbol: data.nbytes for symbol, data in built.unit.constants.items()}
    constant_bytes = sum(sizes.values())
    test_bytes = sum(
        n for symbol, n in sizes.items() if symbol.startswith(f"{interface.name}_test")
    )
    peak = max(image.usage, key=lambda usage: usage.nbytes, default=None)
    return BuildReport(
        name=interface.name,
        files=files,
        cpu=cpu.name if is_object else None,
        float_abi=float_abi,
        rounding=interface.rounding,
        arena_bytes=image.arena_bytes,
        arena_align=cpu.alignment,
        stack_bytes=built.stack_bytes,
        flash_bytes=built.flash_bytes,
        weights_bytes=constant_bytes - test_bytes,
        self_test_bytes=test_bytes,
        code_bytes=built.flash_bytes - constant_bytes if is_object else None,
        short_code=cpu.short_code,
        peak_layers=tuple(map(str, peak.layers)) if peak else (),
        helpers=built.helpers,
        helper_stack_bytes=helper_allowance(cpu.machine.triple) if built.helpers else 0,
        software_floats=any(map(_FLOAT_ARITHMETIC.fullmatch, built.helpers)),
        inputs=tuple(interface.inputs),
        outputs=tuple(interface.outputs),
    )


def misses(report: BuildReport, ram: int, flash: int) -> Iterator[str]:
    if ram:
        stack = "" if report.stack_bytes is None else f" and {report.stack_bytes:,} of stack"
        yield (
            f"RAM is {ram:,} bytes short: the smallest plan takes {report.arena_bytes:,} of "
            f"arena{stack}, with its peak at {layers_text(report.peak_layers)}"
        )
    if flash:
        parts = {
            "weights": report.weights_bytes,
            "code": report.code_bytes,
            "the self-test's data": report.self_test_bytes,
        }
        listed = " and ".join(f"{size:,} of {part}" for part, size in parts.items() if size)
        yield f"flash is {flash:,} bytes short: the smallest build takes {listed}"


def layers_text(layers: tuple[str, ...]) -> str:
    if len(layers) > _MOST_LAYERS_NAMED:
        return f"the {len(layers)} layers from {layers[0]} to {layers[-1]}"
    return ", ".join(layers) or "the inputs, the outputs and the state"
