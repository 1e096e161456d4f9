"""From a file to its instructions. No kmodel says which dialect it is in, so each one is tried."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from nnkiln.errors import FormatError, OptionError, within
from nnkiln.targets.stackvm import container
from nnkiln.targets.stackvm.container import KModel
from nnkiln.targets.stackvm.dialects import DIALECTS, dialect_named, has_early_container
from nnkiln.targets.stackvm.instructions import instruction_set
from nnkiln.targets.stackvm.notes import notes_of
from nnkiln.targets.stackvm.rows import StackInstruction
from nnkiln.targets.stackvm.verifier import Code, function_name, verify

# How many times over a module's functions may cover its code. Those of nncase cover it once.
_MOST_SHARING = 4


@dataclass(frozen=True, slots=True)
class Decoded:
    """`code` has the functions of the StackVM modules."""

    model: KModel
    dialect: str
    code: Code

    @property
    def entry_code(self) -> list[StackInstruction]:
        return list(self.code.get((self.model.entry_module, self.model.entry_function), ()))

    def foreign_modules(self) -> str | None:
        """Says why the file cannot run, if it has code for another machine."""
        types = dict.fromkeys(ascii(m.type) for m in self.model.modules if m.type != "stackvm")
        if not types:
            return None
        return f"it has a module of type {' and '.join(types)}, which only that accelerator can run"


def decode(data: bytes, dialect: str | None = None) -> Decoded:
    """Unless `dialect` or a note names it, it is the newest of those with the fewest faults."""
    model = container.read(data)
    for number, module in enumerate(model.modules):
        claimed = sum(function.text_size for function in module.functions)
        if claimed > _MOST_SHARING * len(module.section(".text")):
            raise FormatError(f"the functions of module {number} overlap too much to be decoded")
    dialect = dialect or notes_of(model).dialect
    if dialect is None:
        return _likeliest(model)
    dialect = dialect_named(dialect)
    if has_early_container(dialect) != model.early:
        fitting = ", ".join(_candidates(model))
        raise OptionError(f"the file cannot be in dialect {dialect}: its container fits {fitting}")
    with within(f"in dialect {dialect}"):
        return _decoded(model, dialect)


def rivals(chosen: Decoded) -> Iterator[str]:
    """The dialects in which the code is as sound as in the chosen one, and says something else."""
    doubts = _doubts(chosen)
    for dialect in _candidates(chosen.model):
        try:
            other = _decoded(chosen.model, dialect)
        except FormatError:
            continue
        if _statements(other) != _statements(chosen) and _doubts(other) <= doubts:
            yield dialect


def _candidates(model: KModel) -> list[str]:
    return [each for each in reversed(DIALECTS) if has_early_container(each) == model.early]


def _decoded(model: KModel, dialect: str) -> Decoded:
    table, code = instruction_set(dialect), {}
    for number, module in enumerate(model.modules):
        for index, function in enumerate(module.functions if module.type == "stackvm" else ()):
            try:
                code[number, index] = table.decode(module.code(function))
            except FormatError as error:
                raise FormatError(f"function {function_name((number, index))}, {error}") from None
    return Decoded(model, dialect, code)


def _likeliest(model: KModel) -> Decoded:
    readings, failures = [], []
    for dialect in _candidates(model):
        try:
            decoded = _decoded(model, dialect)
        except FormatError as error:
            failures.append(f"in dialect {dialect}: {error}")
            continue
        readings.append((_doubts(decoded), decoded))
        if not any(readings[-1][0]):
            break
    if not readings:
        raise FormatError(f"its code fits no dialect; {failures[0]}")
    return min(readings, key=lambda reading: reading[0])[1]


def _doubts(decoded: Decoded) -> tuple[int, int, int]:
    """Errors, warnings, and `nop`s, which is what a zero left over from an operand looks like."""
    findings = verify(decoded.model, decoded.code, decoded.dialect)
    warnings = sum(finding.is_warning for finding in findings)
    nops = sum(each.opcode.name == "nop" for code in decoded.code.values() for each in code)
    return len(findings) - warnings, warnings, nops


def _statements(decoded: Decoded) -> list[str]:
    everything = (each for code in decoded.code.values() for each in code)
    return [f"{each.opcode.name} {each.operands}" for each in everything]
