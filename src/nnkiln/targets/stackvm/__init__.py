"""The StackVM of nncase 1.x, and its `.kmodel` files."""

from __future__ import annotations

from nnkiln.ir.graph import Graph
from nnkiln.targets.machine import Machine, Options, Written
from nnkiln.targets.stackvm import interface, manual, tools


def _write(core: Graph, described: Graph, options: Options) -> Written:
    from nnkiln.targets.stackvm.compiler import write  # Running a file needs none of it.

    return write(core, described, options)


def _rewrite(data: bytes, reading: Options, writing: Options) -> Written:
    from nnkiln.targets.stackvm.compiler.rewriting import rewrite

    return rewrite(data, reading, writing)


MACHINE = Machine(
    read=interface.read,
    write=_write,
    program=interface.program,
    assemble=tools.assemble,
    disassemble=tools.disassemble,
    check=tools.check,
    start=interface.start,
    manual=manual.manual,
    rewrite=_rewrite,
)
