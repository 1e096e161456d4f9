"""Deletes flag pairs and barriers, and tells by brute force whether that does harm.

It shares the graph of `ordering` with the checker, and nothing else: it has sets of ancestors where
that has clocks, and lists every byte where that has runs.
"""

import functools
from collections import defaultdict
from dataclasses import replace

import numpy as np

from nnkiln.ir.sizes import rounded_up
from nnkiln.targets.ascend.checker import check
from nnkiln.targets.ascend.ordering import order
from nnkiln.targets.ascend.tiles import bits

# By whether the checker reports it, and whether brute force finds it harmless.
_VERDICTS = {
    (True, False): "reported",
    (False, True): "harmless",
    (False, False): "missed",
    (True, True): "false alarm",
}


def deletions(task):
    """The positions of each barrier, and of each set with its wait."""
    found, pending = [], defaultdict(list)
    for position, it in enumerate(task.instructions):
        if it.opcode.sync == "barrier":
            found.append((position,))
        elif it.opcode.sync == "set":
            pending[tuple(it.attrs.items())].append(position)
        elif it.opcode.sync == "wait":
            found.append((pending[tuple(it.attrs.items())].pop(0), position))
    return found


def without(task, positions):
    kept = (it for position, it in enumerate(task.instructions) if position not in positions)
    return replace(task, instructions=tuple(kept))


def alone(program, task):
    """The start and end of a task drain its core, so its flags order nothing outside it.

    What other tasks would write becomes a window, which starts out written.
    """
    tensors = tuple(
        replace(tensor, role="window") if tensor.role in ("workspace", "output") else tensor
        for tensor in program.tensors
    )
    return replace(program, tensors=tensors, tasks=(replace(task, after=()),))


def bytes_of(tile):
    offsets = np.zeros((), np.int64)
    for size, axis in zip(tile.shape, tile.axes, strict=True):
        i = np.arange(rounded_up(size, axis.block))
        offsets = offsets[..., None] + i // axis.block * axis.outer + i % axis.block * axis.inner
    firsts = tile.address + offsets * bits(tile.dtype) // 8
    return (firsts[..., None] + np.arange(tile.dtype.itemsize)).ravel()


@functools.lru_cache(maxsize=4096)
def _mask(tile):
    """A bit for each byte, from its address on."""
    marks = np.zeros(tile.end - tile.address, bool)
    marks[bytes_of(tile) - tile.address] = True
    return int.from_bytes(np.packbits(marks, bitorder="little").tobytes(), "little")


def _overlap(a, b):
    low, high = sorted((a, b), key=lambda tile: tile.address)
    if a.memory != b.memory or high.address >= low.end:
        return False
    return bool(_mask(low) >> high.address - low.address & _mask(high))


def _conflict(a, b):
    pairs = ((a.outputs, (*b.inputs, *b.outputs)), (b.outputs, a.inputs))
    return any(_overlap(x, y) for written, others in pairs for x in written for y in others)


def _ancestors(program):
    """For each step, a bit for each step that reaches it. In compiled code all edges lead on."""
    ordering, reach = order(program), []
    for before in ordering.before:
        reach.append(functools.reduce(int.__or__, (reach[i] | 1 << i for i in before), 0))
    return ordering, reach


def is_harmless(program):
    """Whether a path links each two conflicting accesses, and each wait to its flag's next set."""
    ordering, reach = _ancestors(program)
    for flag in ordering.flags.values():
        if not all(reach[s] >> w & 1 for w, s in zip(flag.waits, flag.sets[1:], strict=False)):
            return False
    work = 0
    for step, (_, _, it) in enumerate(ordering.steps):
        if it and not it.opcode.sync:
            unordered = work & ~reach[step]
            while unordered:
                other = unordered.bit_length() - 1
                if _conflict(ordering.steps[other].instruction, it):
                    return False
                unordered ^= 1 << other
            work |= 1 << step
    return True


def verdicts(program, count, chance):
    """For `count` deletions, or all: "reported", "harmless", "missed" or "false alarm"."""
    every = [(task, positions) for task in program.tasks for positions in deletions(task)]
    for task, positions in chance.sample(every, min(count or len(every), len(every))):
        mutant = alone(program, without(task, positions))
        yield _VERDICTS[bool(check(mutant)), is_harmless(mutant)]
