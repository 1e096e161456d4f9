"""The assembler, the disassembler and the checker, from and to a file's bytes."""

from __future__ import annotations

from collections.abc import Iterator

from nnkiln.errors import FormatError
from nnkiln.targets.machine import Finding, Options
from nnkiln.targets.stackvm import container, listing
from nnkiln.targets.stackvm.decoding import decode, rivals
from nnkiln.targets.stackvm.notes import notes_of
from nnkiln.targets.stackvm.tensors import remembering_plan
from nnkiln.targets.stackvm.verifier import verify


def assemble(source: str, options: Options) -> bytes:
    return container.write(listing.parse_model(source, options.dialect))


def disassemble(data: bytes, options: Options) -> Iterator[str]:
    decoded = decode(data, options.dialect)
    model = decoded.model
    if container.write(model) != data:
        yield "; The file has padding or reserved bytes that this text does not keep."
    comments = {(model.entry_module, model.entry_function): notes_of(model).layers}
    yield from listing.list_model(model, decoded.dialect, decoded.code, comments)


def check(data: bytes, options: Options) -> list[Finding]:
    try:
        decoded = decode(data, options.dialect)
        is_stated = options.dialect or notes_of(decoded.model).dialect
    except FormatError as error:
        return [Finding("the file", str(error))]
    model, dialect = decoded.model, decoded.dialect
    findings = verify(model, decoded.code, dialect, remembering_plan(), options.limits.memory)
    if reason := decoded.foreign_modules():
        findings.append(Finding("the file", f"{reason}; that code is not checked", is_warning=True))
    if not is_stated and (others := ", ".join(rivals(decoded))):
        message = f"it is read in dialect {dialect}, but fits {others} too, with another meaning"
        findings.append(Finding("the file", message, is_warning=True))
    return findings
