"""Takes one Ascend instruction the whole way: text, verifier, lowering and execution."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnkiln.errors import FormatError
from nnkiln.ir.sizes import rounded_up
from nnkiln.targets.ascend.chips import CHIPS
from nnkiln.targets.ascend.lowering import lower
from nnkiln.targets.ascend.memory import space_of
from nnkiln.targets.ascend.opcodes import instruction
from nnkiln.targets.ascend.program import Core, Program, Task, Tensor
from nnkiln.targets.ascend.simulator.execution import Execution
from nnkiln.targets.ascend.text import parse_program, show_program
from nnkiln.targets.ascend.tiles import DTYPES, Tile
from nnkiln.targets.ascend.verifier import verify


class Operand(NamedTuple):
    tile: Tile
    values: np.ndarray | None  # what it holds at the start
    view: tuple | None  # a shape and strides, under which the instruction sees it


def sample(dtype, shape, seed=0):
    """Floats are multiples of 1/8, so that short sums of their products are exact."""
    random, dtype = np.random.default_rng([seed, *shape]), DTYPES[dtype]
    if dtype == DTYPES["e8m0"]:
        return random.integers(124, 131, shape, np.uint8).view(dtype)
    whole = random.integers(-100, 100, shape)
    return (whole if dtype.kind in "iu" else whole // 3 / 8).astype(dtype)


def placed(kind, content, view=None, **fields):
    """`kind` is like "L1 f16 nz", and `content` is an array or only a shape."""
    memory, dtype, *layout = kind.split()
    values = content if isinstance(content, np.ndarray) else None
    shape = content if values is None else values.shape
    return Operand(Tile(memory, 0, DTYPES[dtype], tuple(shape), *layout, **fields), values, view)


def assert_same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(found.astype(np.float64), expected.astype(np.float64))


def checked(program):
    """Lowered, after a trip through the text form and the verifier."""
    program = parse_program("\n".join(show_program(program)))
    for finding in verify(program):
        raise FormatError(finding.message)
    return lower(program)


def executed(name, outputs, *inputs, chip="910b", core=None, seed=0, **attrs):
    """The finished execution, and the space and tile of each output.

    An operand that is given twice has one address.
    """
    free, tiles = {}, {}
    for operand in (*outputs, *inputs):
        if id(operand) not in tiles:
            tile = replace(operand.tile, address=free.get(operand.tile.memory, 0))
            tiles[id(operand)], free[tile.memory] = tile, rounded_up(tile.end, 1024)

    def seen(operand):
        tile = tiles[id(operand)]
        return tile.viewed(*operand.view) if operand.view else tile

    it = instruction(name, list(map(seen, outputs)), *map(seen, inputs), **attrs)
    on_cube = free.keys() - {"GM", "UB", "VECTOR_REG"}
    kind = core or {"any": "aic" if on_cube else "aiv"}.get(it.opcode.core, it.opcode.core)
    gm = Tensor("workspace", "gm", placed("GM u8", [free.get("GM", 1)]).tile)
    program = checked(Program(CHIPS[chip], (gm,), (Task("test", Core(kind), (it,)),)))

    execution, task = Execution(program, [], seed), program.tasks[0]
    for operand in (*outputs, *inputs):
        if operand.values is not None:
            tile = tiles[id(operand)]
            execution.memories.write(space_of(tile, task, program), tile, operand.values)
    while execution.upcoming() is not None:
        execution.advance()
    return execution, [(space_of(tile, task, program), tile) for tile in it.outputs]


def perform(*arguments, **options):
    """The values of the outputs. The pipes take their steps in a random order."""
    execution, places = executed(*arguments, **options)
    return [execution.memories.read(*each) for each in places]


def stored(*arguments, **options):
    """The first output's memory from its address on, as elements of its type."""
    execution, ((space, tile), *_) = executed(*arguments, **options)
    return execution.memories.bytes_of(space)[tile.address : tile.end].view(tile.dtype)


def convolved(features, filters, strides, dilations, padding, pad_value=0):
    """By the definition, in float64, for any number of axes."""
    pads = [(0, 0), (0, 0), *zip(padding[::2], padding[1::2], strict=True)]
    padded = np.pad(features.astype(np.float64), pads, constant_values=pad_value)
    spans = (np.array(filters.shape[2:]) - 1) * dilations + 1
    counts = (padded.shape[2:] - spans) // strides + 1
    result = np.zeros((len(features), len(filters), *counts))
    for at in np.ndindex(*counts):
        starts = np.multiply(at, strides)
        window = padded[(..., *map(slice, starts, starts + spans, dilations))]
        products = window[:, None] * filters.astype(np.float64)
        result[(..., *at)] = products.reshape(*result.shape[:2], -1).sum(-1)
    return result
