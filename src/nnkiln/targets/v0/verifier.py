"""The faults of a module that show without running it. The interpreter relies on their absence."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nnkiln.errors import Error
from nnkiln.targets.machine import Finding, Options, Position
from nnkiln.targets.v0 import container, notes
from nnkiln.targets.v0.container import FREE, Emod, Function, Type
from nnkiln.targets.v0.control import call_problem
from nnkiln.targets.v0.instructions import (
    INSTRUCTIONS,
    Original,
    V0Instruction,
    lettered,
    locals_of,
)
from nnkiln.targets.v0.operands import (
    ELEMENTS,
    MOST_LOCALS,
    MOST_RANK,
    ORIGINAL_FLOAT_PREDICATES,
    Constant,
)
from nnkiln.targets.v0.state import shape_problem

_TERMINATORS = ("return", "br", "cond_br")


@dataclass(frozen=True, slots=True)
class Verified:
    """`bodies` has each function's instructions, or none where it has no code that decodes."""

    bodies: Sequence[Sequence[V0Instruction]]
    findings: Sequence[Finding]


def check(data: bytes, _: Options) -> Sequence[Finding]:
    return verify(container.read(data)).findings


def verify(module: Emod) -> Verified:
    findings = table_findings(module)
    bodies = []
    for function, name in zip(module.functions, module.names(), strict=True):
        body: list[V0Instruction] = []
        if function.code is not None:
            try:
                body = INSTRUCTIONS.decode(function.code)
                findings += _function_findings(module, function, name, body)
                notes.layers(function, ())
            except Error as error:
                findings.append(Finding(f"function {name}", str(error)))
        bodies.append(body)
    return Verified(bodies, findings)


def table_findings(module: Emod) -> list[Finding]:
    """Of the imports and exports, which is all that a module's interface depends on."""
    findings = [] if module.exports else [Finding("the module", "it exports no function")]
    names = module.names()
    for role, indices in (("import", module.imports), ("export", module.exports)):
        for index in dict.fromkeys(indices):
            if 0 <= index < len(names):
                problems = _boundary_problems(module.functions[index], role)
                findings += [Finding(f"function {names[index]}", each) for each in problems]
            else:
                problem = f"it {role}s function {index}, but has {len(names)} functions"
                findings.append(Finding("the module", problem))
    return findings


def _boundary_problems(function: Function, role: str) -> Iterator[str]:
    if (function.code is None) != (role == "import"):
        yield f"it is {role}ed, but has {'no ' if function.code is None else ''}code"
    problems = [*filter(None, map(_type_problem, (*function.inputs, *function.results)))]
    yield from problems
    if not problems:
        try:
            notes.interface(function)
        except Error as error:
            yield str(error)


def _type_problem(declared: Type) -> str | None:
    if declared.element not in ELEMENTS:
        return f"only tensors of {', '.join(ELEMENTS)} can be passed in or out, not {declared}"
    return shape_problem(declared.shape, may_be_free=True)


def _function_findings(
    module: Emod, function: Function, name: str, body: Sequence[V0Instruction]
) -> Iterator[Finding]:
    count, inputs = function.local_count, len(function.inputs)
    if not inputs <= count <= MOST_LOCALS:
        yield Finding(
            f"function {name}", f"it needs from {inputs} to {MOST_LOCALS} locals, but has {count}"
        )
    if not body or body[-1].opcode.name not in _TERMINATORS:
        yield Finding(f"function {name}", "its code must end in a return or a branch")
    offsets = {instruction.offset for instruction in body}
    uses = [locals_of(instruction) for instruction in body]
    ever_bound = set(range(inputs)).union(*(bound for _, bound in uses))
    for instruction, (used, bound) in zip(body, uses, strict=True):
        errors = [f"there is no local %{n}: it has {count}" for n in (*used, *bound) if n >= count]
        errors += _operand_problems(instruction, offsets)
        if rule := _RULES.get(instruction.opcode.name):
            errors += rule(module, function, **instruction.operands)
        warnings = [f"%{n} is always empty" for n in used if n < count and n not in ever_bound]
        warnings += _differences_from_original(instruction)
        for message in dict.fromkeys(errors + warnings):
            place = str(Position(name, instruction.offset))
            yield Finding(place, f"{instruction.opcode.name}: {message}", message not in errors)


def _operand_problems(instruction: V0Instruction, offsets: set[int]) -> Iterator[str]:
    for letter, operand in lettered(instruction):
        if letter == "b" and operand not in offsets:
            yield f"no instruction begins at the target {operand}"
        elif letter == "t" and operand not in ELEMENTS:
            if instruction.opcode.name != "call_indirect":
                yield f"a tensor cannot be of the type {operand}"
        elif letter == "c" and (problem := shape_problem(operand.shape)):
            yield problem


def _differences_from_original(instruction: V0Instruction) -> Iterator[str]:
    opcode, operands = instruction.opcode, instruction.operands
    if opcode.original is not Original.CORRECT:
        yield f"it is {opcode.original.value} in IREE's interpreter"
    elif opcode.name == "cmp_f" and operands["predicate"] not in ORIGINAL_FLOAT_PREDICATES:
        yield f"{operands['predicate']} is unimplemented in IREE's interpreter"
    elif opcode.name == "alloc_heap" and len(operands["shape"]) == MOST_RANK:
        yield f"IREE's interpreter refuses {MOST_RANK} axes here"


def _call(module: Emod, _: Function, /, function: int, **lists: Any) -> Iterator[str]:
    if function >= len(module.functions) or module.functions[function].code is None:
        yield f"there is no function {function} with code"
    elif problem := call_problem(module.functions[function], **lists):
        yield problem


def _call_import(module: Emod, _: Function, /, ordinal: int, **lists: Any) -> Iterator[str]:
    if ordinal >= len(module.imports) or not 0 <= module.imports[ordinal] < len(module.functions):
        yield f"there is no import {ordinal}"
    elif problem := call_problem(module.functions[module.imports[ordinal]], **lists):
        yield problem


def _return(_: Emod, function: Function, /, values: Sequence[int]) -> Iterator[str]:
    if len(values) != len(function.results):
        yield f"the function has {len(function.results)} results, not {len(values)}"


def _allocation(
    *_: object,
    shape: tuple[int, ...],
    sizes: Sequence[int] = (),
    heap: int = 0,
    value: Constant | None = None,
    type: str | None = None,
    result: int,
) -> Iterator[str]:
    if heap:
        yield f"the heap must be 0, not {heap}"
    if problem := shape_problem(shape, may_be_free=True):
        yield problem
    if shape.count(FREE) != len(sizes):
        yield f"the shape has {shape.count(FREE)} free axes, but {len(sizes)} sizes are given"
    if value and type not in (None, value.element):
        yield f"{value.element} cannot fill a tensor of {type}"


# What an opcode requires beyond what the letters of its signature say.
_RULES: dict[str, Callable[..., Iterator[str]]] = {
    "call": _call,
    "call_import": _call_import,
    "return": _return,
    **dict.fromkeys(("alloc_static", "alloc_stack", "alloc_stack_init", "alloc_heap"), _allocation),
}
