"""SPIR-V graph modules: their graphs, and their instructions, ids and words."""

import functools

import numpy as np

from fuzz import doors, exercising
from fuzz.damage import pick, wild_integer
from fuzz.formats import _tosa_graphs
from nnkiln.formats.spirv.listing import list_module
from nnkiln.formats.spirv.opcodes import HEADER_WORDS, OPCODES_BY_NUMBER
from nnkiln.formats.spirv.reader import read_module
from nnkiln.formats.spirv.writer import write_module

CASES, QUICK_CASES = 3_500, 60
seeds = functools.partial(_tosa_graphs.seeds, write_module)


def exercise(data, rng, listing=list_module):
    if rng.random() < 0.3:
        with exercising.refusals():
            assert "\x1b" not in "".join(listing(data)), "a name reached the listing as it was"
    return doors.exercise(data, rng)


def edit_instruction(data, rng):
    """Each instruction keeps a true length, so the reader gets to what the instructions say."""
    words = np.frombuffer(data, "<u4", len(data) // 4).tolist()
    header, at, rows = words[:HEADER_WORDS], HEADER_WORDS, []
    while at < len(words):
        length = max(words[at] >> 16, 1)
        rows.append([words[at] & 0xFFFF, *words[at + 1 : at + length]])
        at += length
    if not rows:
        return data
    row = pick(rng, rows)
    position, some_id = rng.integers(len(row)), int(rng.integers(header[3] + 1))
    match rng.integers(12):
        case 0:
            rows.remove(row)
        case 1:
            rows.insert(rng.integers(len(rows)), row)
        case 2:
            rows.remove(row)
            rows.insert(rng.integers(len(rows) + 1), row)
        case 3:
            row.append(some_id)
        case 4 if position:
            del row[position]
        case 5 | 6:
            near = sorted(OPCODES_BY_NUMBER, key=lambda number: abs(number - row[0]))
            row[0] = pick(rng, pick(rng, [near, near[:8]]))
        case 7 | 8 if position:
            row[position] = wild_integer(rng, row[position]) % 2**32
        case _ if position:
            alike = [other[position] for other in rows if other[0] == row[0] and other[position:]]
            row[position] = pick(rng, [some_id, pick(rng, alike)])
        case _:
            row[-1] ^= 1
    body = (word for opcode, *rest in rows for word in (len(rest) + 1 << 16 | opcode, *rest))
    return np.array([*header, *body], "<u4").tobytes()


def _swap_bytes(data, rng):
    edited = _edit_graph(data, rng)
    return np.frombuffer(edited, "<u4", len(edited) // 4).byteswap().tobytes()


_edit_graph = _tosa_graphs.graph_mutation(read_module, write_module)
mutations = [*[edit_instruction, _edit_graph] * 10, _swap_bytes]
