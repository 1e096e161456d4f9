"""What must hold before a program is lowered and executed. It looks at no order of events."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from nnkiln.errors import Error, FormatError, within
from nnkiln.limits import Limits, remedy
from nnkiln.targets.ascend.chips import (
    ALIGNMENTS,
    BLOCK,
    EVENT_IDS,
    PIPES,
    SEMAPHORES,
    Chip,
)
from nnkiln.targets.ascend.memory import space_of
from nnkiln.targets.ascend.program import Instruction, Program, Task, Tensor, place
from nnkiln.targets.ascend.tiles import Tile, bits, split
from nnkiln.targets.machine import Finding

_MOST_AXES = 16
MOST_RANKS = 1024
_LARGEST = 1 << 48  # of a stride or a size, so that offsets fit 64 bits
_MOVERS = ("MTE1", "MTE2", "MTE3", "FIX")
_OF_VECTOR_CORES = ("UB", "VECTOR_REG")
# By the type of an attribute's default: the types that it may have, and their name.
_ATTRIBUTE_TYPES: dict[type, tuple[tuple[type, ...], str]] = {
    bool: ((bool,), "true or false"),
    int: ((int,), "an integer"),
    float: ((int, float), "a number"),
    str: ((str,), "a word"),
    tuple: ((tuple,), "a list"),
}


class _OverflowError(FormatError):
    def __init__(self, tile: Tile) -> None:
        super().__init__(f"{tile.memory} overflows")
        self.tile = tile


def verify(program: Program, limits: Limits = Limits()) -> list[Finding]:  # noqa: B008 - frozen
    """A program with no finding can fail only with an `Error`."""
    findings = interface_findings(program) or _found("program", _check_program, program, limits)
    if findings:
        return findings
    verifier = _Verifier(program, limits)
    for task in program.tasks:
        where = f"{f'rank {task.rank}, ' if task.rank else ''}task {task.name!r}"
        findings += _found(where, verifier.check_task, task) or verifier.findings_in(task)
    return findings or _found("program", _check_memory_in_use, program, limits)


def interface_findings(program: Program) -> list[Finding]:
    """Of the tensors and the ranks, which is all that the inputs and outputs depend on."""
    findings = [
        finding
        for tensor in program.tensors
        for finding in _found(f"tensor {tensor.name!r}", _check_tensor, tensor)
    ]
    if not 1 <= program.ranks <= MOST_RANKS:
        message = f"there may be 1 to {MOST_RANKS} ranks, not {program.ranks}"
        findings.append(Finding("program", message))
    return findings


class Tensors:
    """Finds the tensor that holds some bytes of GM."""

    def __init__(self, program: Program) -> None:
        self._tensors = sorted(
            (tensor for tensor in program.tensors if tensor.tile.size),
            key=lambda tensor: tensor.tile.address,
        )
        self._starts = [tensor.tile.address for tensor in self._tensors]
        self._ends = [tensor.tile.end for tensor in self._tensors]

    def holding(self, start: int, end: int) -> Tensor:
        index = bisect.bisect_right(self._starts, start) - 1
        if index < 0 or start >= self._ends[index]:
            raise FormatError(f"byte {start} of GM is in no tensor")
        if end > self._ends[index]:
            raise FormatError(
                f"bytes {start} to {end} of GM go past the end of "
                f"{self._tensors[index].name!r}, at {self._ends[index]}"
            )
        return self._tensors[index]

    def check_access(self, tile: Tile, is_written: bool, is_remote: bool) -> Tensor:
        tensor = self.holding(tile.address, tile.end)
        if is_written and tensor.role in ("input", "constant"):
            raise FormatError(f"it writes to the {tensor.role} {tensor.name!r}")
        if is_remote and tensor.role != "window":
            raise FormatError(
                f"it reaches the {tensor.role} {tensor.name!r} of another rank, "
                "where only windows can be reached"
            )
        return tensor

    def check_apart(self) -> None:
        for first, second in itertools.pairwise(self._tensors):
            if second.tile.address < first.tile.end:
                raise FormatError(f"the tensors {first.name!r} and {second.name!r} overlap")


def _found(where: str, check: Callable[..., None], *arguments: Any) -> list[Finding]:
    try:
        check(*arguments)
    except Error as error:
        return [Finding(where, str(error))]
    return []


def _check_tensor(tensor: Tensor) -> None:
    tile = tensor.tile
    if (tile.memory, tile.rank, tile.core) != ("GM", None, None):
        raise FormatError("a tensor is in GM, and names no rank or core")
    _check_geometry(tile, is_written=True)
    if tensor.role == "constant" and len(tensor.data) != tile.end - tile.address:
        raise FormatError(f"it takes {tile.end - tile.address} bytes, but has {len(tensor.data)}")
    if quantization := tensor.quantization:
        if tile.dtype.kind not in "iu" or not all(0 < s < math.inf for s in quantization.scales):
            raise FormatError("a quantised tensor holds integers, and has a positive scale")
        lowest = -(1 << bits(tile.dtype) - 1) if tile.dtype.kind == "i" else 0
        if not all(0 <= zero - lowest < 1 << bits(tile.dtype) for zero in quantization.zero_points):
            raise FormatError(f"its zero point does not fit {tile.dtype}")


def _check_program(program: Program, limits: Limits) -> None:
    for tensor in program.tensors:
        _check_bytes(_bytes_as_array(tensor.tile), limits)
    if program.gm_bytes > (capacity := program.chip.capacities["GM"]):
        raise FormatError(f"the tensors need {program.gm_bytes} bytes of GM, which has {capacity}")
    _check_bytes(program.ranks * program.gm_bytes, limits)
    Tensors(program).check_apart()
    for role in ("input", "output"):
        for name, count in Counter(tensor.name for tensor in program.with_role(role)).items():
            if count > 1:
                raise FormatError(f"{count} {role}s have the name {name!r}")


def _check_memory_in_use(program: Program, limits: Limits) -> None:
    spaces = {
        space_of(tile, task, program)
        for task in program.tasks
        for tile in {
            (tile.memory, tile.core): tile
            for it in task.instructions
            for tile in (*it.outputs, *it.inputs)
            if tile.memory != "GM"
        }.values()
    }
    on_chip = sum(program.chip.capacities[space.memory] for space in spaces)
    _check_bytes(program.ranks * program.gm_bytes + on_chip, limits)


def _check_bytes(nbytes: int, limits: Limits) -> None:
    if nbytes > limits.memory:
        raise FormatError(
            f"it needs {nbytes} bytes of memory, and the limit is {limits.memory}; "
            + remedy("memory")
        )


class _Verifier:
    def __init__(self, program: Program, limits: Limits) -> None:
        self._program, self._chip, self._limits = program, program.chip, limits
        self._tensors = Tensors(program)
        self._names = Counter((task.rank, task.name) for task in program.tasks)
        self._good_tiles: set[tuple[Tile, bool, str, str]] = set()

    def check_task(self, task: Task) -> None:
        if not task.name.isprintable():
            raise FormatError("its name has characters that cannot be printed")
        if not 0 <= task.rank < self._program.ranks:
            raise FormatError(f"the ranks are 0 to {self._program.ranks - 1}")
        count = self._chip.cores.get(task.core.kind, 0)
        if not 0 <= task.core.number < count:
            raise FormatError(f"there is no {task.core}: {self._chip.name} has {count} of the kind")
        if self._names[task.rank, task.name] > 1:
            raise FormatError("another task of the rank has the same name")
        for name in task.after:
            if (task.rank, name) not in self._names:
                raise FormatError(f"it comes after {name!r}, which is no task of its rank")

    def findings_in(self, task: Task) -> list[Finding]:
        findings, overflowed = [], set()
        for position, it in enumerate(task.instructions):
            try:
                self._check_instruction(it, task)
            except _OverflowError as overflow:
                if overflow.tile.memory not in overflowed:
                    overflowed.add(overflow.tile.memory)
                    message = self._overflow(task, position, overflow.tile)
                    findings.append(Finding(place(task, position), message))
            except Error as error:
                findings.append(Finding(place(task, position), str(error)))
        return findings

    def _check_instruction(self, it: Instruction, task: Task) -> None:
        opcode, kind = it.opcode, task.core.kind
        if opcode.core not in ("any", kind):
            raise FormatError(f"it runs on an {opcode.core} core, not on {task.core}")
        _check_memories("outputs", it.outputs, opcode.outputs)
        _check_memories("inputs", it.inputs, opcode.inputs)
        for name, value in it.attrs.items():
            _check_attribute(name, value, opcode.attrs[name])
        if opcode.sync:
            _check_synchronization(it, self._chip, kind)
            return
        is_executable = opcode.kind == "executable"
        # A row may choose its pipe from operands that it has verified.
        pipe = opcode.pipes if is_executable and isinstance(opcode.pipes, str) else "S"
        for tiles, is_written in ((it.outputs, opcode.kind != "marker"), (it.inputs, False)):
            for tile in tiles:
                self._check_operand(tile, is_written, pipe, task)
        if opcode.verify:
            opcode.verify(self._chip, it)
        if opcode.lower:
            for part in opcode.lower(self._chip, it):
                with within(f"as {part.opcode.name}"):
                    self._check_instruction(part, task)
            return
        first, last = it.pipes
        for each in (first, last):
            _check_pipe(each, kind)
        if is_executable:
            _check_reach(it, self._chip, kind, last)
            if not isinstance(opcode.pipes, str):
                for tile in (*it.outputs, *it.inputs):
                    self._check_operand(tile, False, last, task)

    def _check_operand(self, tile: Tile, is_written: bool, pipes: str, task: Task) -> None:
        key = tile, is_written, pipes, task.core.kind
        if key in self._good_tiles:
            return
        if tile.memory not in self._chip.capacities:
            raise FormatError(f"{self._chip.name} has no {tile.memory}")
        _check_geometry(tile, is_written)
        _check_bytes(_bytes_as_array(tile), self._limits)
        if not tile.size:
            raise FormatError(f"an operand is empty: its shape is {list(tile.shape)}")
        if tile.rank is not None and not (
            tile.memory == "GM" and 0 <= tile.rank < self._program.ranks
        ):
            raise FormatError(f"there is no {tile.memory} of rank {tile.rank} to reach")
        per_cluster = self._chip.cores["aiv"] // self._chip.cores["aic"]
        if tile.core is not None and not (
            (tile.memory, task.core.kind) == ("UB", "aic") and 0 <= tile.core < per_cluster
        ):
            raise FormatError(f"core={tile.core} names no vector core whose UB it could reach")
        if tile.memory == "GM":
            self._tensors.check_access(tile, is_written, tile.rank not in (None, task.rank))
        elif tile.end > self._chip.capacities[tile.memory]:
            raise _OverflowError(tile)
        elif pipes != "S":
            _check_alignment(tile, is_vector=pipes == "V")
        if tile.rank is None:
            self._good_tiles.add(key)

    def _overflow(self, task: Task, position: int, culprit: Tile) -> str:
        buffers: dict[str, list[tuple[int, Tile]]] = {}
        for index, tile in [(position, culprit), *self._sound_tiles(task, culprit.memory)]:
            name = repr(tile.buffer) if tile.buffer else f"the tile at {tile.address}"
            buffers.setdefault(name, []).append((index, tile))
        live = sorted(
            (min(tile.address for _, tile in uses), max(tile.end for _, tile in uses), name)
            for name, uses in buffers.items()
            if min(index for index, _ in uses) <= position <= max(index for index, _ in uses)
        )
        capacity = self._chip.capacities[culprit.memory]
        head = (
            f"overflow: it reaches byte {culprit.end} of {culprit.memory}, which has {capacity}. "
            f"The live buffers take {sum(end - start for start, end, _ in live)} bytes:"
        )
        lines = (f"{name}: {end - start} bytes, {start} to {end}" for start, end, name in live)
        return "\n  ".join((head, *lines))

    def _sound_tiles(self, task: Task, memory: str) -> Iterator[tuple[int, Tile]]:
        for index, it in enumerate(task.instructions):
            for tile in (*it.outputs, *it.inputs):
                if tile.memory == memory and not _found("", _check_geometry, tile, False):
                    yield index, tile


def _check_memories(what: str, tiles: tuple[Tile, ...], wanted: str) -> None:
    if not _pattern(wanted).fullmatch("".join(f"{tile.memory} " for tile in tiles)):
        found = " ".join(tile.memory for tile in tiles)
        raise FormatError(f"its {what} must be in [{wanted}], not in [{found}]")


@functools.cache
def _pattern(memories: str) -> re.Pattern[str]:
    operands = re.findall(r"([\w|]+)(\??) ?(\.\.\.)?", memories)
    counts = {("", ""): "", ("?", ""): "?", ("", "..."): "+", ("?", "..."): "*"}
    return re.compile("".join(f"(({one}) ){counts[mark, dots]}" for one, mark, dots in operands))


def _check_attribute(name: str, value: Any, default: Any) -> None:
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
        raise FormatError(f"{name} does not fit 64 bits")
    if type(default) in _ATTRIBUTE_TYPES:
        types, description = _ATTRIBUTE_TYPES[type(default)]
        if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
            raise FormatError(f"{name} must be {description}, not {value!r}")
    if isinstance(value, tuple):
        example = default[0] if isinstance(default, tuple) and default else 0
        for item in value:
            _check_attribute(f"each of {name}", item, example)


def _check_pipe(pipe: Any, kind: str) -> None:
    if pipe not in PIPES[kind]:
        raise FormatError(f"the pipes of an {kind} core are {', '.join(PIPES[kind])}, not {pipe!r}")


def _check_synchronization(it: Instruction, chip: Chip, kind: str) -> None:
    if it.opcode.sync == "barrier":
        return
    pipes = [it.attrs[end] for end in ("source", "target") if end in it.attrs]
    for pipe in pipes:
        _check_pipe(pipe, kind)
    if len(set(pipes)) < len(pipes):
        raise FormatError("a flag links two pipes; a barrier orders the work of one")
    count = EVENT_IDS
    if it.opcode.sync in ("cross_set", "cross_wait"):
        if kind == "cpu":
            raise FormatError("a control CPU is in no cluster")
        is_addressed = chip.signals_one_core and kind == "aic"
        count = SEMAPHORES * (chip.cores["aiv"] // chip.cores["aic"] if is_addressed else 1)
    if type(event := it.attrs["event"]) is not int or not 0 <= event < count:
        raise FormatError(f"the event ids are 0 to {count - 1}, not {event!r}")


def _check_reach(it: Instruction, chip: Chip, kind: str, pipe: str) -> None:
    """Another core's memory can only be one end of a copy."""
    owners = {
        tile.memory: "aiv" if tile.memory in _OF_VECTOR_CORES else "aic"
        for tile in (*it.outputs, *it.inputs)
        if tile.memory != "GM"
    }
    is_copy = pipe in _MOVERS and it.inputs and it.outputs
    if any(owner != kind for owner in owners.values()) and not (
        is_copy and kind in owners.values()
    ):
        raise FormatError(f"an {kind} core cannot work on {' and '.join(owners)}")
    if is_copy:
        source, target = it.inputs[0].memory, it.output.memory.partition("_")[0]
        if source != target and (source, target) not in chip.paths:
            raise FormatError(f"{chip.name} has no path from {source} to {target}")


def _bytes_as_array(tile: Tile) -> int:
    counts = (count or 1 for count, _ in split(tile.shape, tile.axes))
    return math.prod(counts) * tile.dtype.itemsize


def _check_geometry(tile: Tile, is_written: bool) -> None:
    if len(tile.shape) > _MOST_AXES:
        raise FormatError(f"a tile has at most {_MOST_AXES} axes, not {len(tile.shape)}")
    for name, values in (("shape", tile.shape), ("strides", tile.strides), ("room", tile.room)):
        if values and not 0 <= min(values) <= max(values) < _LARGEST:
            raise FormatError(f"a tile cannot have the {name} {list(values)}")
        if values is not None and len(values) != len(tile.shape):
            raise FormatError(f"the {name} {list(values)} must have {len(tile.shape)} entries")
    if tile.strides is not None and (tile.layout != "nd" or tile.room is not None):
        raise FormatError("a tile with strides has no layout or room")
    if tile.room and any(size > room for size, room in zip(tile.shape, tile.room, strict=True)):
        raise FormatError(f"the shape {list(tile.shape)} exceeds its room {list(tile.room)}")
    if tile.address < 0 or tile.address % tile.dtype.itemsize:
        raise FormatError(f"a tile of {tile.dtype} cannot start at {tile.address}")
    steps = split(tile.shape, tile.axes)
    if any(stride >= _LARGEST for _, stride in steps):
        raise FormatError(f"the shape {list(tile.room or tile.shape)} is too large")
    if is_written and tile.strides and tile.size:
        reach = 1
        for stride, count in sorted((stride, count) for count, stride in steps if count > 1):
            if stride < reach:
                raise FormatError(f"the strides {list(tile.strides)} of a target must nest")
            reach += (count - 1) * stride


def _check_alignment(tile: Tile, is_vector: bool) -> None:
    if tile.address % (alignment := ALIGNMENTS.get(tile.memory, BLOCK)):
        raise FormatError(f"{tile.memory} address {tile.address} is no multiple of {alignment}")
    if is_vector and tile.strides:
        *rows, (columns, step) = zip(tile.shape, tile.strides, strict=True)
        if columns == 1 and rows and rows[-1][1] == 1:
            return  # a packed column, such as reductions write and BRCB reads
        if (columns > 1 and step != 1) or any(
            count > 1 and stride * bits(tile.dtype) % (8 * BLOCK) for count, stride in rows
        ):
            raise FormatError(
                f"a vector operand has dense rows that start on {BLOCK} bytes, "
                f"unlike one with the strides {list(tile.strides)}"
            )
