"""Compiles plans for a device, until one of them fits the budgets."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import Graph
from nnkiln.targets.native.code import llvm_text, machine
from nnkiln.targets.native.firmware import elf, stack
from nnkiln.targets.native.firmware.entry_points import Unit, Vector, unit_of
from nnkiln.targets.native.firmware.image import DeviceImage, device_image
from nnkiln.targets.native.processors import Processor

# The routines of libgcc and compiler-rt, such as __aeabi_lmul, __mulsf3 and __fixunsdfsi.
_ALLOWED = re.compile(r"mem(cpy|set|move)|__aeabi_(?!unwind)\w+|__[a-z]+[hsdt][if]\d?")
_LEAST_RAM = 0


class Budgets(NamedTuple):
    ram: int | None = None
    flash: int | None = None


@dataclass(frozen=True, slots=True)
class Build:
    """For C there is no machine code, and so the flash is that of the constants alone."""

    cpu: Processor
    image: DeviceImage
    unit: Unit
    flash_bytes: int
    object_code: bytes | None = None
    stack_bytes: int | None = None
    helpers: tuple[str, ...] = ()

    @property
    def ram_bytes(self) -> int:
        return self.image.arena_bytes + (self.stack_bytes or 0)

    def excess(self, budgets: Budgets) -> tuple[int, int]:
        """The bytes of RAM and of flash beyond the budgets."""
        ram, flash = budgets
        return (
            0 if ram is None else max(self.ram_bytes - ram, 0),
            0 if flash is None else max(self.flash_bytes - flash, 0),
        )


def fitted(
    graph: Graph, cpu: Processor, name: str, vector: Vector | None, budgets: Budgets
) -> Build:
    """The first build that fits, or else the one that comes closest, in RAM before flash."""

    def compile_plan(processor: Processor, most_bytes: int | None) -> Build:
        image = device_image(graph, processor, most_bytes)
        return compile_image(processor, image, unit_of(image, processor, name, vector))

    misses = []
    for build in _attempts(compile_plan, cpu, budgets):
        if not any(build.excess(budgets)):
            return build
        misses.append(build)
    return min(misses, key=lambda build: build.excess(budgets))


def _attempts(
    compile_plan: Callable[[Processor, int | None], Build], cpu: Processor, budgets: Budgets
) -> Iterator[Build]:
    """Short code also has smaller frames, and a plan that streams less has fewer kernels."""
    if budgets.ram is None:
        for most_bytes in (_LEAST_RAM, None) if cpu.is_microcontroller else (None,):
            yield compile_plan(cpu, most_bytes)
            yield compile_plan(replace(cpu, short_code=True), most_bytes)
        return
    for processor in (cpu, replace(cpu, short_code=True)):
        # The stack is known only once a plan is compiled, and the next plan may need more.
        room = budgets.ram
        while True:
            yield (build := compile_plan(processor, room))
            if build.ram_bytes <= budgets.ram or build.image.arena_bytes > room or not room:
                break
            room = max(budgets.ram - (build.stack_bytes or 0), _LEAST_RAM)


def compile_image(cpu: Processor, image: DeviceImage, unit: Unit) -> Build:
    if cpu.language != "llvm":
        return Build(cpu, image, unit, sum(data.nbytes for data in unit.constants.values()))
    realigns = cpu.vector_bytes > 16
    text = llvm_text.print_source(*unit, cpu.alignment, realigns)
    code = elf.amended(machine.object_code(text, cpu.machine), "hf" not in cpu.machine.triple)
    helpers = tuple(elf.undefined_symbols(code))
    if lacking := [f"the function {name}" for name in helpers if not _ALLOWED.fullmatch(name)]:
        raise UnsupportedError(f"on {cpu.name}, the code would need a library for:", lacking)
    outline = llvm_text.print_source(*unit, cpu.alignment, realigns, is_outline=True)
    assembly = machine.assembly(outline, cpu.machine)
    stack_bytes = stack.stack_bytes(assembly, cpu.machine.triple, unit.exported, helpers)
    return Build(cpu, image, unit, elf.loaded_bytes(code), code, stack_bytes, helpers)
