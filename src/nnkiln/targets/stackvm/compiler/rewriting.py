"""A kmodel in another dialect: the same pools, constants and code, patched where they differ."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from nnkiln.errors import UnsupportedError
from nnkiln.targets.machine import Options, Written, refuse_errors
from nnkiln.targets.stackvm import container
from nnkiln.targets.stackvm.compiler.linking import REGISTERS
from nnkiln.targets.stackvm.compiler.translation import Translator
from nnkiln.targets.stackvm.decoding import Decoded, decode
from nnkiln.targets.stackvm.dialects import NEWEST, dialect_named, has_early_container
from nnkiln.targets.stackvm.instructions import instruction_set
from nnkiln.targets.stackvm.notes import notes_of, with_notes
from nnkiln.targets.stackvm.verifier import function_name, verify


@dataclass(slots=True)
class _Report:
    blockers: list[str]
    changes: dict[str, None] = field(default_factory=dict)  # of meaning, each once
    moved: dict[int, int] = field(default_factory=dict)  # old offsets of the entry function, to new


def rewrite(data: bytes, reading: Options, writing: Options) -> Written:
    decoded, target = decode(data, reading.dialect), dialect_named(writing.dialect or NEWEST)
    refuse_errors(verify(decoded.model, decoded.code, decoded.dialect))
    if target == decoded.dialect:
        return Written(data)
    report = _Report([*_lacking_in_container(decoded, target)])
    modules = tuple(
        _module(decoded, number, target, report) if module.type == "stackvm" else module
        for number, module in enumerate(decoded.model.modules)
    )
    if report.blockers:
        message = f"this kmodel of dialect {decoded.dialect} cannot be written as {target}:"
        raise UnsupportedError(message, report.blockers)
    early = has_early_container(target)
    flags = 0 if early else decoded.model.flags
    model = replace(decoded.model, modules=modules, early=early, flags=flags)
    old = notes_of(decoded.model)
    layers = {new: old.layers[at] for at, new in report.moved.items() if at in old.layers}
    # Even a file that had no notes gets them, since the code alone may not show the dialect.
    model = with_notes(model, replace(old, dialect=target, layers=layers))
    return Written(container.write(model), tuple(report.changes))


def _lacking_in_container(decoded: Decoded, target: str) -> Iterator[str]:
    for number, module in enumerate(decoded.model.modules):
        if module.type != "stackvm":
            yield f"module {number}: the code of a {module.type!a} module cannot be rewritten"
        elif has_early_container(target) and len(module.functions) != 1:
            yield f"module {number}: dialect {target} has one function in each module"


def _module(decoded: Decoded, number: int, target: str, report: _Report) -> container.Module:
    module = decoded.model.modules[number]
    bodies = [decoded.code[number, index] for index in range(len(module.functions))]
    instructions = (each for body in bodies for each in body)
    used = {each.operands["rshape"] for each in instructions if each.opcode.name == "stshape"}
    spare = [register for register in range(REGISTERS) if register not in used]
    text, functions = b"", []
    for index, (function, body) in enumerate(zip(module.functions, bodies, strict=True)):
        translator = Translator(decoded.dialect, target, spare, report.changes)
        code, placed = instruction_set(target).place(list(translator.translated(body)))
        place = f"function {function_name((number, index))}"
        report.blockers += (
            f"{place}, offset {offset}: {why}" for offset, why in translator.blockers
        )
        if (number, index) == (decoded.model.entry_module, decoded.model.entry_function):
            report.moved = {int(each.comment): each.offset for each in placed if each.comment}
        functions.append(replace(function, entrypoint=len(text), text_size=len(code)))
        text += code
    sections = tuple(
        container.Section(".text", text) if each.name == ".text" else replace(each, padding=None)
        for each in module.sections
    )
    pools = tuple(pool for pool in module.pools if pool[0] not in ("input", "output"))
    return replace(module, functions=tuple(functions), sections=sections, pools=pools)
