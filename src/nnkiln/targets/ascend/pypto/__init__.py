"""Imports the scheduled leaf functions of PyPTO's program.json, as version 0.2.0 writes it.

Each call of a leaf becomes a task. The caller gives the places in GM, and the leaf those on chip.
"""

from __future__ import annotations

import graphlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nnkiln.errors import FormatError, UnsupportedError, within
from nnkiln.formats.text import decoded
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.program import Core, Program, Task
from nnkiln.targets.ascend.pypto.operands import Argument, GlobalMemory, arguments_of
from nnkiln.targets.ascend.pypto.operations import core_kind, instructions_of
from nnkiln.targets.ascend.pypto.records import Function, field, integers, read_function

_CALLER, _LEAF = 2, 3  # values of "graphtype"
# A small file can call a large leaf many times.
_MOST_INSTRUCTIONS = 2_000_000


def is_pypto(data: bytes) -> bool:
    """Of a file that is either this or a tile program's text."""
    return re.match(rb"(\xef\xbb\xbf)?\s*\{", data) is not None


def read_program(data: bytes, chip: Chip) -> Program:
    """The file does not name its chip."""
    functions = field(_parsed(data), "functions", list)
    leaves, callers = (
        [read_function(each) for each in functions if field(each, "graphtype", int) == kind]
        for kind in (_LEAF, _CALLER)
    )
    if not leaves:
        raise FormatError("it has no leaf function: PyPTO stopped before it had scheduled any")
    builder = _Builder(chip, {leaf.hash: leaf for leaf in leaves})
    for caller in callers:
        builder.add_calls(caller)
    for leaf in leaves:
        if leaf.hash not in builder.called:
            builder.add_task(f"leaf{leaf.number}", leaf, None, ())
    return Program(chip, builder.memory.tensors(), tuple(builder.tasks))


def _parsed(data: bytes) -> Any:
    try:
        return json.loads(decoded(data))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"the JSON is damaged: {error}") from None


class _Builder:
    def __init__(self, chip: Chip, leaves: Mapping[str, Function]) -> None:
        self._chip, self._leaves = chip, leaves
        self._tasks_by_kind: Counter[str] = Counter()
        self._instructions = 0
        self.called: set[str] = set()
        self.memory = GlobalMemory()
        self.tasks: list[Task] = []

    def add_calls(self, caller: Function) -> None:
        names: dict[int, str] = {}
        for index, earlier in _in_order(caller.operations):
            call = caller.operations[index]
            with within(f"function {caller.name!r}: operation {index}"):
                if field(call, "opcode", str) != "CALL":
                    raise UnsupportedError(f"{call['opcode']!r} is outside any leaf")
                if (callee := field(call, "calleehash", str)) not in self._leaves:
                    raise FormatError(f"it calls {callee!r}, which is the hash of no leaf")
                arguments = arguments_of(call, caller)
                leaf, number = self._leaves[callee], field(call, "opmagic", int)
            names[index] = f"leaf{leaf.number}.{caller.number}.{number}"
            self.add_task(names[index], leaf, arguments, [names[each] for each in earlier])

    def add_task(
        self,
        name: str,
        leaf: Function,
        arguments: Mapping[int, Argument] | None,
        after: Sequence[str],
    ) -> None:
        """PyPTO chooses a core only at run time. Here they take turns, so that few tasks share."""
        self._instructions += len(leaf.operations)
        if self._instructions > _MOST_INSTRUCTIONS:
            raise UnsupportedError(f"its calls come to over {_MOST_INSTRUCTIONS:,} instructions")
        with within(f"function {leaf.name!r}"):
            instructions = tuple(instructions_of(leaf, arguments, self.memory, self._chip))
        kind = core_kind(instructions)
        core = Core(kind, self._tasks_by_kind[kind] % self._chip.cores[kind])
        self._tasks_by_kind[kind] += 1
        self.called.add(leaf.hash)
        self.tasks.append(Task(name, core, instructions, tuple(after)))


def _in_order(calls: Sequence[Any]) -> Iterator[tuple[int, list[int]]]:
    """Each call after those that give its inputs, and with them."""
    givers = defaultdict(set)
    for index, call in enumerate(calls):
        for tensor in integers(call, "ooperands"):
            givers[tensor].add(index)
    earlier = {
        index: sorted(
            set().union(*(givers[each] for each in integers(call, "ioperands"))) - {index}
        )
        for index, call in enumerate(calls)
    }
    try:
        order = list(graphlib.TopologicalSorter(earlier).static_order())
    except graphlib.CycleError:
        raise FormatError("its calls depend on each other in a circle") from None
    return ((index, earlier[index]) for index in order)
