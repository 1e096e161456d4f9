"""What a kmodel cannot say, kept as JSON in a section of the entry module that nncase ignores.

That is the entry function's names, true types and quantisation, its source layers, and the
dialect. The last two hold only while the code has the noted checksum, since a listing may be
edited and assembled again. Notes are as untrusted as the code.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nnkiln.ir.graph import Value
from nnkiln.ir.types import TensorType
from nnkiln.targets.bytecode.notes import dumped, exactly, noted_value, reading, tensor_note
from nnkiln.targets.stackvm.container import KModel, Port, Section
from nnkiln.targets.stackvm.dialects import DIALECTS, has_early_container
from nnkiln.targets.stackvm.rows import StackInstruction

SECTION = ".nnkiln"


@dataclass(frozen=True, slots=True)
class Notes:
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    dialect: str | None = None
    layers: Mapping[int, str] = field(default_factory=dict)  # by the instructions' offsets


def layers_of(placed: Iterable[StackInstruction]) -> dict[int, str]:
    return {each.offset: each.comment for each in placed if each.comment}


def with_notes(model: KModel, notes: Notes) -> KModel:
    """They replace any that it has."""
    record = {
        "inputs": [*map(tensor_note, notes.inputs)],
        "outputs": [*map(tensor_note, notes.outputs)],
        "checksum": _checksum(model),
        "dialect": notes.dialect,
        "layers": [*notes.layers.items()],
    }
    modules = list(model.modules)
    entry = modules[model.entry_module]
    others = (section for section in entry.sections if section.name != SECTION)
    own = Section(SECTION, dumped(record).encode())
    modules[model.entry_module] = replace(entry, sections=(*others, own))
    return replace(model, modules=tuple(modules))


def has_notes(model: KModel) -> bool:
    return bool(model.modules[model.entry_module].section(SECTION))


def notes_of(model: KModel) -> Notes:
    """Of a file without any, they say what its ports do."""
    stored = _types(model.entry.inputs), _types(model.entry.outputs)
    if not has_notes(model):
        return Notes([*map(Value, stored[0])], [*map(Value, stored[1])])
    with reading(
        model.modules[model.entry_module].section(SECTION), f"section {SECTION}"
    ) as record:
        notes = Notes(_values(record["inputs"], stored[0]), _values(record["outputs"], stored[1]))
        if record["checksum"] != _checksum(model):
            return notes
        layers = {exactly(int, offset): exactly(str, layer) for offset, layer in record["layers"]}
        dialect = record["dialect"]
        fits = dialect in DIALECTS and has_early_container(dialect) == model.early
        return replace(notes, dialect=dialect if fits else None, layers=layers)


def _checksum(model: KModel) -> int:
    return zlib.crc32(model.modules[model.entry_module].section(".text"))


def _types(ports: Sequence[Port]) -> list[TensorType]:
    return [TensorType(port.dtype, port.shape) for port in ports]


def _values(records: Any, stored: Sequence[TensorType]) -> list[Value]:
    if len(records) != len(stored):
        raise ValueError(f"it describes {len(records)} tensors, not {len(stored)}")
    return [*map(noted_value, records, stored)]
