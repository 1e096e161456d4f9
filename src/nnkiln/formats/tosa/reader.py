"""Reads a TOSA flatbuffer into a graph of TOSA operators. It judges only how they are linked."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nnkiln import limits
from nnkiln.errors import FormatError, GraphError, UnsupportedError
from nnkiln.formats.flatbuffer import Flatbuffer, Table, damaged
from nnkiln.formats.tosa import schema
from nnkiln.formats.tosa.instructions import INSTRUCTIONS, PREFIX, Instruction
from nnkiln.formats.tosa.schema import (
    BlockSlot,
    OperatorSlot,
    RegionSlot,
    RootSlot,
    ShapeSlot,
    TensorSlot,
    VersionSlot,
)
from nnkiln.ir.graph import Graph, Node, Origin, Value, constant
from nnkiln.ir.types import Array, Shape, TensorType
from nnkiln.layers.blockers import Blocker, describe

# Far beyond TOSA's levels, which the strict check applies. These only keep the reader safe.
_MOST_AXES = 32
_MOST_ELEMENTS = 2**48

_CONSTANTS = ("CONST", "CONST_SHAPE")
# Arm's tools write an access to a variable as an IDENTITY from or to its tensor.
_COPIES = ("IDENTITY", "VARIABLE_READ", "VARIABLE_WRITE")


def read_graph(data: bytes) -> Graph:
    root = Flatbuffer(data).root()
    _check_version(root.table(RootSlot.version))
    file = _File(root.tables(RootSlot.regions))
    if not file.blocks:
        raise damaged("it holds no graph")
    if blockers := [each for pair in enumerate(file.blocks) for each in _blockers(*pair)]:
        raise UnsupportedError("the model needs what nnkiln does not support:", describe(blockers))
    graph = _BlockReader(file, (file.numbers.get(schema.MAIN, 0),)).graph()
    declarations = (
        Node(f"{PREFIX}VARIABLE", (initial,), (), {"name": name})
        for name, initial in file.variables.items()
    )
    return replace(graph, nodes=(*declarations, *graph.nodes))


def _check_version(version: Table | None) -> None:
    if version is None:
        raise damaged("it has no TOSA version")
    major, minor, patch = (version.integer(slot, "<i", -1) for slot in list(VersionSlot)[:3])
    is_draft = version.integer(VersionSlot.draft, "<B", 1)
    if (major, minor) != (1, 0) and not ((major, minor) == (1, 1) and is_draft):
        stamp = f"{major}.{minor}.{patch}{' draft' if is_draft else ''}"
        raise FormatError(f"the file is TOSA {stamp}; nnkiln reads 1.0 and the 1.1 draft")


def _blockers(number: int, block: Table) -> Iterator[Blocker]:
    for index, operator in enumerate(block.tables(BlockSlot.operators)):
        code, attributes = (
            operator.integer(OperatorSlot.op, "<I"),
            operator.table(OperatorSlot.attribute),
        )
        name, origin = schema.OPS.get(code), Origin(index, "", number)
        if code in schema.DRAFT_OPS:
            yield f"{schema.DRAFT_OPS[code]} of the TOSA 1.1 draft", origin
        elif name is None:
            yield f"the unknown operator number {code}", origin
        elif name == "CUSTOM":
            yield f"the CUSTOM operator {attributes.text(0) if attributes else ''!r}", origin
        elif name == "CAST" and attributes and attributes.integer(0, "<B"):
            yield "CAST with input_unsigned, of the TOSA 1.1 draft", origin
    inputs = set(block.texts(BlockSlot.inputs))
    for tensor in block.tables(BlockSlot.tensors):
        if (code := tensor.integer(TensorSlot.type, "<I")) in schema.DRAFT_TYPES:
            yield f"{schema.DRAFT_TYPES[code]} tensors of the TOSA 1.1 draft", None
        if tensor.integer(TensorSlot.scale_type, "<I"):
            yield "block-scaled tensors of the TOSA 1.1 draft", None
        # Where the inputs' sizes are known, so are all others, and a -1 is an error.
        is_free = (
            -1 in tensor.view(TensorSlot.shape, "<i") and tensor.text(TensorSlot.title) in inputs
        )
        if is_free or tensor.integer(TensorSlot.unranked, "<B"):
            yield "tensors whose shape is not known; give the converter static shapes", None


class _File:
    def __init__(self, regions: Sequence[Table]) -> None:
        self.blocks: list[Table] = []
        # A graph goes by the name of its region, or else by that of its block.
        self.numbers: dict[str, int] = {}
        for region in regions:
            for position, block in enumerate(region.tables(RegionSlot.blocks)):
                self.numbers.setdefault(block.text(BlockSlot.title), len(self.blocks))
                if position == 0:
                    self.numbers[region.text(RegionSlot.title)] = len(self.blocks)
                self.blocks.append(block)
        self.variables: dict[str, Value] = {}  # what each starts with


@dataclass(frozen=True, slots=True)
class _Entry:
    """A tensor or a shape, as a block declares it."""

    name: str
    word: str
    shape: Shape
    stored: Array
    variable: str | None = None

    def value(self) -> Value:
        return Value(TensorType(schema.dtype_of(self.word), self.shape), self.name)

    def constant(self) -> Value:
        try:
            return constant(schema.decode(self.stored, self.word, self.shape), name=self.name)
        except GraphError as error:
            raise GraphError(f"the constant {self.name!r} {error}") from None

    def initial(self) -> Value:
        """TOSA leaves open what a variable without data holds. Here it is zeros."""
        if self.stored.size:
            return self.constant()
        zero = np.zeros((), schema.dtype_of(self.word))
        return constant(np.broadcast_to(zero, self.shape), name=self.name)


def _tensor_entry(tensor: Table) -> _Entry:
    name, shape = tensor.text(TensorSlot.title), tensor.numbers(TensorSlot.shape, "<i")
    code = tensor.integer(TensorSlot.type, "<I")
    if code not in schema.TYPES:
        raise GraphError(f"the tensor {name!r} has the unknown type number {code}")
    if (
        len(shape) > _MOST_AXES
        or min(shape, default=0) < 0
        or math.prod(filter(None, shape)) > _MOST_ELEMENTS
    ):
        raise GraphError(f"the tensor {name!r} has the impossible shape {list(shape[:_MOST_AXES])}")
    stored = tensor.view(TensorSlot.data, "<B")
    if (offset := tensor.integer(TensorSlot.offset, "<Q")) > 1:
        stored = tensor.file.view("<B", offset, tensor.integer(TensorSlot.size, "<Q"))
    is_variable = tensor.integer(TensorSlot.variable, "<B")
    variable = (tensor.text(TensorSlot.variable_name) or name) if is_variable else None
    return _Entry(name, schema.TYPES[code], shape, stored, variable)


def _shape_entry(shape: Table) -> _Entry:
    rank = shape.integer(ShapeSlot.rank, "<I")
    return _Entry(shape.text(ShapeSlot.title), "SHAPE", (rank,), shape.view(ShapeSlot.data, "<B"))


@dataclass(frozen=True, slots=True)
class _Operator:
    origin: Origin
    inputs: list[str]
    outputs: list[str]
    attributes: Table | None


def _operator(table: Table, index: int, block: int) -> _Operator:
    code = table.integer(OperatorSlot.op, "<I")
    origin = Origin(index, schema.OPS[code], block)
    inputs, outputs = table.texts(OperatorSlot.inputs), table.texts(OperatorSlot.outputs)
    is_own = table.integer(OperatorSlot.attribute_type, "<B") == code
    return _Operator(
        origin, inputs, outputs, table.table(OperatorSlot.attribute) if is_own else None
    )


class _BlockReader:
    """`path` has the numbers of the blocks that lead to this one, and then its own."""

    def __init__(self, file: _File, path: tuple[int, ...]) -> None:
        self.file, self.path, self.block = file, path, file.blocks[path[-1]]
        self.name = self.block.text(BlockSlot.title)
        self.entries: dict[str, _Entry] = {}
        self.values: dict[str, Value] = {}
        self.nodes: list[Node] = []

    def graph(self) -> Graph:
        for tensor in self.block.tables(BlockSlot.tensors):
            self._declare(_tensor_entry(tensor))
        for shape in self.block.tables(BlockSlot.shapes):
            self._declare(_shape_entry(shape))
        inputs = tuple(
            self._define(name, self._entry(name).value())
            for name in self.block.texts(BlockSlot.inputs)
        )
        tables = enumerate(self.block.tables(BlockSlot.operators))
        operators = [_operator(table, index, self.path[-1]) for index, table in tables]
        variables = {name for name, entry in self.entries.items() if entry.variable is not None}
        for operator in _in_running_order(operators, variables):
            try:
                self._add(operator)
            except GraphError as error:
                raise GraphError(f"{operator.origin}: {error}") from None
        outputs = tuple(self._use(name, None) for name in self.block.texts(BlockSlot.outputs))
        return Graph(inputs, tuple(self.nodes), outputs, self.name)

    def _declare(self, entry: _Entry) -> None:
        if self.entries.setdefault(entry.name, entry) is not entry:
            raise GraphError(f"the block {self.name!r} declares {entry.name!r} twice")
        if entry.variable is not None and entry.variable not in self.file.variables:
            self.file.variables[entry.variable] = entry.initial()

    def _entry(self, name: str) -> _Entry:
        if name not in self.entries:
            raise GraphError(f"the block {self.name!r} has no tensor {name!r}")
        return self.entries[name]

    def _define(self, name: str, value: Value, origin: Origin | None = None) -> Value:
        if (variable := self._entry(name).variable) is not None:
            self.nodes.append(
                Node(f"{PREFIX}VARIABLE_WRITE", (value,), (), {"name": variable}, origin)
            )
        elif self.values.setdefault(name, value) is not value:
            raise GraphError(f"the tensor {name!r} gets a value twice")
        return value

    def _use(self, name: str, origin: Origin | None, result: Value | None = None) -> Value:
        entry = self._entry(name)
        if entry.variable is not None:
            result = result or entry.value()
            attrs = {"name": entry.variable}
            self.nodes.append(Node(f"{PREFIX}VARIABLE_READ", (), (result,), attrs, origin))
            return result
        if name not in self.values:
            raise GraphError(f"nothing gives the tensor {name!r} a value")
        return self.values[name]

    def _add(self, operator: _Operator) -> None:
        origin = operator.origin
        sources, targets = (
            [*map(self._entry, names)] for names in (operator.inputs, operator.outputs)
        )
        if origin.op == "VARIABLE":
            return  # The tensor's own flag declares it.
        if origin.op in _CONSTANTS:
            if sources or len(targets) != 1:
                raise _miscounted(operator)
            if targets[0].variable is None:
                self._define(targets[0].name, targets[0].constant())
            return
        instruction = INSTRUCTIONS["IDENTITY" if origin.op in _COPIES else origin.op]
        if None in (instruction.input_kinds(len(sources)), instruction.output_kinds(len(targets))):
            raise _miscounted(operator)
        results = tuple(entry.value() for entry in targets)
        if origin.op in _COPIES and sources[0].variable is not None:
            results = (self._use(sources[0].name, origin, results[0]),)
        elif origin.op in _COPIES and targets[0].variable is not None:
            results = (self._use(sources[0].name, origin),)
        else:
            inputs = tuple(self._use(entry.name, origin) for entry in sources)
            attrs = self._attributes(instruction, operator.attributes, sources)
            self.nodes.append(Node(instruction.op, inputs, results, attrs, origin))
        for entry, result in zip(targets, results, strict=True):
            self._define(entry.name, result, origin)

    def _attributes(
        self, instruction: Instruction, table: Table | None, sources: Sequence[_Entry]
    ) -> dict[str, Any]:
        if not instruction.attributes:
            return {}
        if table is None:
            raise GraphError(f"it lacks its attributes ({', '.join(instruction.attributes)})")
        slots, word = schema.attribute_slots(instruction), sources[0].word if sources else ""
        return {
            name: self._subgraph(table.text(slots[name]))
            if kind == "graph"
            else _attribute(name, kind, table, slots[name], word)
            for name, kind in instruction.attributes.items()
        }

    def _subgraph(self, name: str) -> Graph:
        """It is read again for each use, so the file's allowance bounds the size of the whole."""
        number = self.file.numbers.get(name)
        if number is None:
            raise GraphError(f"the file has no graph {name!r}")
        if number in self.path:
            raise GraphError(f"the graph {name!r} calls itself")
        limits.check("nesting", len(self.path), "the nesting of blocks")
        return _BlockReader(self.file, (*self.path, number)).graph()


def _miscounted(operator: _Operator) -> GraphError:
    counts = f"{len(operator.inputs)} inputs and {len(operator.outputs)} outputs"
    row = INSTRUCTIONS.get(operator.origin.op)
    inputs = ", ".join(row.inputs if row else ()) or "nothing"
    outputs = ", ".join(row.outputs if row else ("output",)) or "nothing"
    return GraphError(f"it has {counts}, but takes {inputs} and gives {outputs}")


def _attribute(name: str, kind: str, table: Table, slot: int, input_word: str) -> Any:
    match kind:
        case "int":
            return table.integer(slot, "<i")
        case "ints":
            return table.numbers(slot, "<i")
        case "bool":
            return bool(table.integer(slot, "<B"))
        case "element":
            element = _Entry(name, input_word, (), table.view(slot, "<B")).constant().data
            assert element is not None
            return element.item()
    number, words = table.integer(slot, "<I"), schema.WORDS[kind]
    if kind == "nan" and not number and input_word.startswith("INT"):
        return "PROPAGATE"  # It means nothing for integers, and some writers leave it out.
    if number not in words:
        found = schema.TYPES.get(number, number) if kind == "acc_type" else number
        raise GraphError(f"{name} must be one of {', '.join(words.values())}, not {found}")
    return words[number]


def _in_running_order(operators: Sequence[_Operator], variables: set[str]) -> Iterator[_Operator]:
    """The file's order, as far as it allows. Whatever may touch a variable keeps its turn."""
    producers = {name: n for n, each in enumerate(operators) for name in each.outputs}
    followers: list[list[int]] = [[] for _ in operators]
    waiting: list[int] = []
    last_access: list[int] = []
    for index, operator in enumerate(operators):
        needs = {producers[x] for x in operator.inputs if x in producers and x not in variables}
        has_blocks = operator.origin.op in ("COND_IF", "WHILE_LOOP")
        if variables and (has_blocks or variables & {*operator.inputs, *operator.outputs}):
            needs.update(last_access)
            last_access = [index]
        waiting.append(len(needs))
        for need in needs:
            followers[need].append(index)
    ready = [index for index, count in enumerate(waiting) if not count]
    while ready:
        index = heapq.heappop(ready)
        yield operators[index]
        for follower in followers[index]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    for operator, count in zip(operators, waiting, strict=True):
        if count:
            raise GraphError(f"{operator.origin}: its inputs depend on a cycle of operators")
