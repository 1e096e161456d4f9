"""Executes single Ascend instructions on arrays."""

from dataclasses import replace

import numpy as np

from nnkiln.ir.sizes import rounded_up
from nnkiln.targets.ascend.chips import CHIPS
from nnkiln.targets.ascend.memory import space_of
from nnkiln.targets.ascend.opcodes import OPCODES, instruction
from nnkiln.targets.ascend.program import Core, Program, Task, Tensor
from nnkiln.targets.ascend.simulator.execution import Execution
from nnkiln.targets.ascend.text import parse_program, show_program
from nnkiln.targets.ascend.tiles import Tile


def tile(dtype, shape, memory="UB", **fields):
    """`execute` gives it an address."""
    return Tile(memory, 0, np.dtype(dtype), tuple(shape), **fields)


def execute(name, outputs, *inputs, chip="910b", core=None, **attrs):
    """The values of the outputs, after one instruction that has been through the text form.

    An operand is a `tile`, an array in UB, or a (tile, array) pair. An array is its first content.
    A number stands for that output, which is then updated in place.
    """
    outputs = outputs if isinstance(outputs, list) else [outputs]
    free, tiles, contents = {}, [], []
    for operand in (*outputs, *inputs):
        if isinstance(operand, int):
            tiles.append(tiles[operand])
            contents.append(None)
            continue
        if isinstance(operand, np.ndarray):
            operand = tile(operand.dtype, operand.shape), operand
        placed, values = (operand, None) if isinstance(operand, Tile) else operand
        placed = replace(placed, address=free.get(placed.memory, 0))
        free[placed.memory] = rounded_up(placed.end, 1024)
        tiles.append(placed)
        contents.append(values)
    it = instruction(name, tiles[: len(outputs)], *tiles[len(outputs) :], **attrs)
    on_cube = any(each.memory not in ("GM", "UB") for each in tiles)
    kind = core or {"any": "aic" if on_cube else "aiv"}.get(it.opcode.core, it.opcode.core)
    gm = Tensor("workspace", "gm", tile(np.uint8, [free.get("GM", 1)], "GM"))
    program = Program(CHIPS[chip], (gm,), (Task("test", Core(kind), (it,)),))
    program = parse_program("\n".join(show_program(program)))
    if it.opcode.verify:
        it.opcode.verify(program.chip, program.tasks[0].instructions[0])

    execution = Execution(program, [])
    spaces = [space_of(each, program.tasks[0], program) for each in tiles]
    for space, placed, values in zip(spaces, tiles, contents, strict=True):
        if values is not None:
            execution.memories.write(space, placed, values)
    while execution.upcoming() is not None:
        execution.advance()
    return [execution.memories.read(*pair) for pair in zip(spaces, it.outputs, strict=False)]


def covers(families, cases):
    """Fails unless `cases` names exactly the executable opcodes of those families."""
    rows = (row for row in OPCODES.values() if row.family in families)
    assert set(cases) == {row.name for row in rows if row.kind == "executable"}
