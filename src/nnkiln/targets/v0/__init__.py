"""IREE's V0 interpreter bytecode, and the `.emod` file that holds it."""

from __future__ import annotations

from nnkiln.ir.graph import Graph
from nnkiln.targets.machine import Machine, Options, Written
from nnkiln.targets.v0 import interface, interpreter, manual, text, verifier


def _write(core: Graph, described: Graph, options: Options) -> Written:
    from nnkiln.targets.v0.compiler import write  # Running a file needs none of it.

    return write(core, described, options)


MACHINE = Machine(
    read=interface.read,
    write=_write,
    program=interpreter.program,
    assemble=text.assemble,
    disassemble=text.disassemble,
    check=verifier.check,
    start=interpreter.start,
    manual=manual.manual,
)
