"""Ascend tile programs: checked, listed, executed and timed."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
from targets.ascend.test_verifier import SOUND

from fuzz import exercising
from fuzz.damage import pick, wild_integer
from fuzz.exercising import refusals
from fuzz.formats import _assembly, _machines
from nnkiln.targets.ascend.chips import CHIPS, PIPES
from nnkiln.targets.ascend.machine import runnable
from nnkiln.targets.ascend.memory import space_of
from nnkiln.targets.ascend.opcodes import OPCODES
from nnkiln.targets.ascend.simulator.estimate import summarize
from nnkiln.targets.ascend.simulator.execution import Execution
from nnkiln.targets.ascend.simulator.timing import prepare, schedule
from nnkiln.targets.ascend.simulator.trace import trace_chunks
from nnkiln.targets.ascend.tiles import DTYPES, LAYOUTS

CASES, QUICK_CASES = 9_000, 50
_FIELDS = [
    "layout=nz",
    "layout=acc",
    "rank=1",
    "core=1",
    "buffer=b",
    "strides=",
    "strides=",
    "room=",
]
_USES = Path(__file__).with_name("tile_instructions.txt").read_text()
_TILE = re.compile(r"(?<=\w)\[([-0-9,]{0,200})\](?=[,)])")


def _alike_opcodes():
    groups = defaultdict(list)
    for row in OPCODES.values():
        groups[row.family, row.inputs, row.outputs].append(row.name)
    return groups.values()


def _attribute_words():
    groups = defaultdict(dict)
    for name, word in re.findall(r"(\w+)=([a-zA-Z]\w*)", _USES):
        groups[name][word] = None
    return groups.values()


WORDS = [
    tuple(DTYPES),
    tuple(CHIPS),
    ("nd", *LAYOUTS),
    ("aic0", "aiv0", "aiv1", "cpu0"),
    (".input", ".output", ".constant", ".window", ".workspace"),
    sorted({memory for chip in CHIPS.values() for memory in chip.capacities}),
    sorted({pipe for pipes in PIPES.values() for pipe in pipes}),
    *_alike_opcodes(),
    *_attribute_words(),
]


def seeds():
    uses = [line.split(" ", 2) for line in _USES.splitlines()[1:]]
    lacking = OPCODES.keys() - {instruction.split()[0] for *_, instruction in uses}
    assert all(OPCODES[name].is_refused for name in lacking), lacking
    texts = [
        f".chip {chip}\n{'.ranks 4' * ('rank' in instruction or 'MOE' in instruction)}\n"
        f".window gm GM(0, u8[65536])\n.task t {core}\n{instruction}\n"
        for chip, core, instruction in uses
    ]
    return [*map(str.encode, texts + [SOUND] * 20), *_machines.compiled_seeds("ascend", 1200)]


def set_attribute(text, rng):
    lines = text.split("\n")
    rows = {at: OPCODES.get(line.strip().partition(" ")[0]) for at, line in enumerate(lines)}
    choices = [(at, *each) for at, row in rows.items() if row for each in row.attrs.items()]
    if not choices:
        return text
    at, name, default = pick(rng, choices)
    integers = [wild_integer(rng, 1) for _ in range(pick(rng, [1, 2, 2, 3, 4, 6]))]
    fitting = {tuple: integers, int: integers[0], bool: not default}.get(type(default))
    strays = [*_assembly.STRAYS, integers, integers[0], 2**64 - 1, "[0.5]", "[true]"]
    value = fitting if fitting is not None and rng.random() < 0.8 else pick(rng, strays)
    lines[at] = f"{lines[at].partition(';')[0]} {name}={value}"
    return "\n".join(lines)


def set_field(text, rng):
    if not (tiles := list(_TILE.finditer(text))):
        return text
    tile, field = pick(rng, tiles), pick(rng, _FIELDS)
    if field.endswith("="):
        field += str([pick(rng, [0, 1, 16, 64, 1024, 2**40]) for _ in tile[1].split(",")])
    return f"{text[: tile.end()]}, {field}{text[tile.end() :]}"


def change_operands(text, rng):
    """One is dropped or repeated."""
    if not (operands := list(re.finditer(r"\w+\([^()\n]*\)", text))):
        return text
    operand = pick(rng, operands)
    new = pick(rng, ["", f"{operand[0]}, {operand[0]}", pick(rng, operands)[0]])
    return f"{text[: operand.start()]}{new}{text[operand.end() :]}"


_OWN = [*[set_attribute] * 4, set_field, change_operands]
mutations = [*map(_assembly.on_bytes, (*_assembly.mutations(WORDS), *_OWN))]


def exercise(data, rng):
    has_run = False
    with refusals():
        has_run = _machines.interpret("ascend", data, rng)[1] is not None
    with refusals():
        program = runnable(data, _machines.OPTIONS)
        if (inputs := exercising.random_inputs(exercising.load(data), rng)) is not None:
            has_run |= _run_on_noise(program, inputs, rng)
            timeline = schedule(prepare(program, inputs))
            summarize(timeline)
            list(trace_chunks(timeline))
    return has_run


def _run_on_noise(program, inputs, rng):
    """In a random order, and with values in operands that nothing has written."""
    execution = Execution(program, inputs, int(rng.integers(100)))
    for task in program.tasks:
        for tile in (tile for it in task.instructions for tile in it.inputs):
            execution.memories.write(space_of(tile, task, program), tile, _noise(tile, rng))
    with refusals():
        while execution.upcoming() is not None:
            execution.advance()
        return True
    return False


def _noise(tile, rng):
    """Often valid as indices, and sometimes any bits at all."""
    if rng.random() < 0.25 and tile.dtype.kind != "b":
        bits = rng.bytes(tile.size * tile.dtype.itemsize)
        return np.frombuffer(bits, tile.dtype).reshape(tile.shape)
    return np.array(rng.integers(pick(rng, [1, 2, 4]), size=tile.shape), float).astype(tile.dtype)
