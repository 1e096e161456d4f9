"""Gives each slot a local for as long as it is needed, and discards what is not."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nnkiln.targets.bytecode.encoding import Label
from nnkiln.targets.v0.compiler.code import Code, Slot
from nnkiln.targets.v0.instructions import INSTRUCTIONS, V0Instruction


def allocate(code: Code, arguments: Sequence[Slot]) -> tuple[list[V0Instruction | Label], int]:
    """The finished code, and the number of locals."""
    ending: defaultdict[int, list[Slot]] = defaultdict(list)
    for slot, last in _last_uses(code, arguments).items():
        ending[last].append(slot)
    numbers = {slot: number for number, slot in enumerate(arguments)}
    count, comment = len(arguments), ""
    empty: list[int] = []
    items: list[V0Instruction | Label] = []
    for position, item in enumerate(code.items):
        stale = [numbers[slot] for slot in ending[position - 1]]
        for slot in _slots(item):
            if slot not in numbers:
                # Rebinding a local lets its buffer go too, which saves a `discard`.
                numbers[slot] = stale.pop() if stale else heapq.heappop(empty) if empty else count
                count = max(count, numbers[slot] + 1)
        for number in stale:
            items.append(INSTRUCTIONS.instruction("discard", number, comment=comment))
            heapq.heappush(empty, number)
        if not isinstance(item, Label):
            operands = {name: _numbered(x, numbers) for name, x in item.operands.items()}
            item, comment = replace(item, operands=operands), item.comment
        items.append(item)
    return items, count


def _last_uses(code: Code, arguments: Sequence[Slot]) -> dict[Slot, int]:
    """What a region takes from before it lasts to its end, which every path and turn precedes."""
    firsts, lasts = dict.fromkeys(arguments, -1), dict.fromkeys(arguments, -1)
    for position, item in enumerate(code.items):
        for slot in _slots(item):
            firsts.setdefault(slot, position)
            # A label follows each branch, and a `discard` before it would never run.
            lasts[slot] = position + 1 if _is_branch(item) else position
    for region in code.regions:
        for slot in (slot for position in region for slot in _slots(code.items[position])):
            if firsts[slot] < region.start:
                lasts[slot] = max(lasts[slot], region[-1])
    return lasts


def _is_branch(item: V0Instruction | Label) -> bool:
    return not isinstance(item, Label) and bool(item.targets())


def _slots(item: V0Instruction | Label) -> Iterator[Slot]:
    for operand in () if isinstance(item, Label) else item.operands.values():
        parts = operand if isinstance(operand, tuple) else (operand,)
        yield from (part for part in parts if isinstance(part, Slot))


def _numbered(operand: Any, numbers: Mapping[Slot, int]) -> Any:
    if isinstance(operand, tuple):
        return tuple(_numbered(part, numbers) for part in operand)
    return numbers[operand] if isinstance(operand, Slot) else operand
