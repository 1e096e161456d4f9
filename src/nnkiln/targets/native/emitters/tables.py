"""`table`: by byte shuffles where the processor has them, and otherwise lane by lane."""

from __future__ import annotations

import numpy as np

from nnkiln.ir.graph import Node
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import INT16, INT32, UINT8, Array, limits
from nnkiln.targets.native.code.builder import Reg, join
from nnkiln.targets.native.emitters.integers import Pending
from nnkiln.targets.native.emitters.kernel import Kernel, Site
from nnkiln.targets.native.emitters.primitives import BLOCK_BYTES
from nnkiln.targets.native.emitters.scope import Element, Scope, decoded, plain
from nnkiln.targets.native.processors import Processor

_FEWEST_SHUFFLED_LANES = 8


def is_shuffled(cpu: Processor, node: Node) -> bool:
    if node.op != "table":
        return False
    x, entries = node.inputs
    are_bytes = x.dtype.itemsize == entries.dtype.itemsize == 1 and entries.dtype.kind in "iu"
    return bool(cpu.shuffles) and are_bytes and entries.data is not None


def table(scope: Scope, node: Node) -> Element:
    x, entries = node.inputs
    position = scope.pending(x).plus(-limits(x.dtype)[0])
    if is_shuffled(scope.cpu, node) and len(scope.site) >= _FEWEST_SHUFFLED_LANES:
        assert entries.data is not None
        return _by_shuffles(scope.kernel, entries.data, position)
    if x.dtype != INT16 and entries.data is not None and scope.cpu.is_microcontroller:
        first, last = _between_flat_ends(entries.data)
        index = position.clamped(first, last).plus(-first).settled(scope.cpu, UINT8)
        return _constant_entries(scope.kernel, entries.data[first : last + 1], index)
    if x.dtype != INT16:
        return _entries(scope, node, position.settled(scope.cpu, UINT8))
    wide = position.settled(scope.cpu, INT32)
    pair = (_entries(scope, node, (wide >> 7) + step) for step in (0, 1))
    below, above = (plain(scope.cpu, entry, INT32) for entry in pair)
    return (below << 7) + (above - below) * (wide & 127)


def _entries(scope: Scope, node: Node, positions: Reg) -> Element:
    kernel, entries = scope.kernel, node.inputs[1]
    if entries.data is not None:
        return _constant_entries(kernel, entries.data, positions)
    view = scope.group.operands[entries]
    return decoded(view, join([kernel.load(view, site) for site in _sites(positions)]))


def _constant_entries(kernel: Kernel, entries: Array, positions: Reg) -> Reg:
    return join([kernel.constant(entries, site) for site in _sites(positions)])


def _sites(positions: Reg) -> list[Site]:
    return [Site.along([position.index], 0, [0]) for position in positions.split(1)]


def _between_flat_ends(entries: Array) -> tuple[int, int]:
    """The first and the last entry that are needed if positions are clamped to them."""
    bits = entries.view(f"u{entries.itemsize}")  # which tell 0.0 from -0.0
    changes = np.flatnonzero(bits[1:] != bits[:-1])
    return (int(changes[0]), int(changes[-1]) + 1) if len(changes) else (0, 1)


def _by_shuffles(kernel: Kernel, entries: Array, position: Pending) -> Element:
    """The entries are looked up less the least one, and so widen as unsigned numbers."""
    first, last = _between_flat_ends(entries)
    least, most = int(entries.min()), int(entries.max())
    index = position.clamped(first, last).plus(-first).settled(kernel.cpu, UINT8)
    raised = (entries[first : last + 1].astype(INT16) - least).astype(UINT8)
    return Pending.of(_shuffled(kernel, raised, index), (0, most - least), least)


def _shuffled(kernel: Kernel, entries: Array, index: Reg) -> Reg:
    """A shuffle looks up a row of 16 entries, or gives 0 where the index is negative.

    The index falls by 16 from row to row, so all rows up to its own answer. Each holds its
    difference from the one before. That reaches 128 entries, so there are two halves, side by side.
    """
    rows = ceil_div(len(entries), 2 * BLOCK_BYTES)
    half, lanes = rows * BLOCK_BYTES, max(1 << (index.lanes - 1).bit_length(), BLOCK_BYTES)
    halves = np.pad(entries, (0, 2 * half - len(entries))).reshape(2, rows, BLOCK_BYTES)
    differences = np.diff(halves, axis=1, prepend=np.zeros_like(halves[:, :1]))
    # [row, lane], for the lanes of one half and then of the other
    wide = np.tile(differences, lanes // BLOCK_BYTES).swapaxes(0, 1).reshape(rows, -1)
    place, size = kernel.pack_once(wide), min(2 * lanes, max(kernel.cpu.shuffles))
    f, index_lanes = kernel.f, index.splat(lanes)
    both = index_lanes.splat(2 * lanes) - f.literal(np.repeat([0, half], lanes), UINT8, 2 * lanes)
    found = []
    for number, part in enumerate(both.split(size)):
        answers = []
        for row in range(rows):
            held = f.load(kernel.constants, place + row * 2 * lanes + number * size, UINT8, size)
            answers.append(f.pure("machine", UINT8, size, (held, part), kernel.cpu.shuffles[size]))
            part = part - BLOCK_BYTES
        found.append(sum(answers[1:], answers[0]))
    low, high = join(found).split(lanes)
    return low.where(index_lanes < half, high).pick(range(index.lanes))
