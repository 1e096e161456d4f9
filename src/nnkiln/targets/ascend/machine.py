"""Tile programs as files, for the API and the commands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

from nnkiln.errors import OptionError, UnsupportedError
from nnkiln.formats.text import decoded
from nnkiln.ir.graph import Graph, Value
from nnkiln.ir.module import Module
from nnkiln.ir.types import Array, TensorType
from nnkiln.targets.ascend.chips import chip_named
from nnkiln.targets.ascend.debugging import TileProcess
from nnkiln.targets.ascend.manual import manual
from nnkiln.targets.ascend.program import Program
from nnkiln.targets.ascend.pypto import is_pypto, read_program
from nnkiln.targets.ascend.simulator.execution import run
from nnkiln.targets.ascend.text import parse_program, show_program
from nnkiln.targets.bytecode.faults import too_many_steps
from nnkiln.targets.machine import Contents, Finding, Machine, Options, Written, refuse_errors


def program_in(data: bytes, options: Options) -> Program:
    """As it is written, neither verified nor lowered."""
    if is_pypto(data):
        return read_program(data, chip_named(options.chip))
    program = _parsed(data)
    if options.chip is not None and chip_named(options.chip) is not program.chip:
        raise OptionError(f"chip is {options.chip!r}, but the program is for {program.chip.name}")
    return program


def runnable(data: bytes, options: Options) -> Program:
    """Verified and lowered."""
    from nnkiln.targets.ascend.lowering import lower
    from nnkiln.targets.ascend.verifier import verify

    _refuse_pypto(data)
    program = program_in(data, options)
    refuse_errors(verify(program, options.limits))
    return lower(program)


def to_bytes(program: Program) -> bytes:
    return "".join(f"{line}\n" for line in show_program(program)).encode()


def _refuse_pypto(data: bytes) -> None:
    if is_pypto(data):
        raise UnsupportedError(
            "PyPTO's program.json is only for `nnkiln check` and `nnkiln disasm`, "
            "since its loops and some of its scalars are not imported"
        )


# A file is read for its interface, and then again to be run.
@functools.lru_cache(maxsize=1)
def _parsed(data: bytes) -> Program:
    return parse_program(decoded(data))


def _read(data: bytes, options: Options) -> Contents:
    from nnkiln.targets.ascend.verifier import interface_findings

    _refuse_pypto(data)
    program = program_in(data, options)
    refuse_errors(interface_findings(program))
    ranks = (program.ranks,) if program.ranks > 1 else ()

    def values(role: str) -> Iterator[Value]:
        for tensor in program.with_role(role):
            shape = (*ranks, *tensor.tile.shape)
            yield Value(TensorType(tensor.tile.dtype, shape, tensor.quantization), tensor.name)

    details = {
        "chip": program.chip.name,
        "ranks": str(program.ranks),
        "tasks": f"{len(program.tasks):,}",
        "instructions": f"{sum(len(task.instructions) for task in program.tasks):,}",
        "global memory": f"{program.gm_bytes:,} bytes",
    }
    interface = Graph(tuple(values("input")), (), tuple(values("output")))
    obstacle = "a tile program is not lifted to a graph, so it runs only on the target 'ascend'"
    return Contents(Module(interface), obstacle, details)


def _write(core: Graph, interface: Graph, options: Options) -> Written:
    from nnkiln.targets.ascend.compiler import compile_program, notes_on

    chip = chip_named(options.chip)
    return Written(to_bytes(compile_program(core, interface, chip)), notes_on(core, chip))


def _program(data: bytes, options: Options) -> Callable[[Sequence[Array]], Sequence[Array]]:
    program = runnable(data, options)
    steps = sum(len(task.instructions) for task in program.tasks)

    def call(inputs: Sequence[Array]) -> Sequence[Array]:
        if options.limits.steps is not None and steps > options.limits.steps:
            raise too_many_steps(options.limits)
        return run(program, inputs)

    return call


def _check(data: bytes, options: Options) -> Sequence[Finding]:
    from nnkiln.targets.ascend.checker import check

    return check(program_in(data, options), options.limits)


MACHINE = Machine(
    read=_read,
    write=_write,
    program=_program,
    assemble=lambda text, _: to_bytes(parse_program(text)),
    disassemble=lambda data, options: show_program(program_in(data, options)),
    check=_check,
    start=lambda data, inputs, options: TileProcess(runnable(data, options), inputs),
    manual=manual,
)
