"""Reads and amends the little-endian ELF objects that LLVM writes."""

from __future__ import annotations

import struct
from typing import NamedTuple

_SYMBOL_TABLE = 2
_ARM_ATTRIBUTES = 0x70000003
_ALLOCATED = 2
_ARM = 40
_UNWANTED_ON_ARM = (".ARM.exidx", ".rel.ARM.exidx", ".note.GNU-stack")
# Tag_ABI_VFP_args = 3: no float crosses the interface, so either convention may call the code.
_ANY_FLOAT_ABI = bytes((28, 3))


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Layout(NamedTuple):
    """Formats for `struct`, which skip the fields that are of no use here."""

    header: str  # the machine, the offset of the section headers, and their number
    section: str
    symbol: str  # the name and the section


_LAYOUTS = {
    1: _Layout("<18xH12xI12xH", "<10I", "<I10xH"),
    2: _Layout("<18xH20xQ12xH", "<2I4Q2I2Q", "<I2xH16x"),
}


def loaded_bytes(data: bytes) -> int:
    """Of the sections that go into a program, one after the other at their alignments."""
    total = 0
    for section in _sections(data).values():
        if section.flags & _ALLOCATED:
            total += -total % max(section.alignment, 1) + section.size
    return total


def undefined_symbols(data: bytes) -> list[str]:
    symbols, names = _symbols_and_names(data)
    entries = struct.iter_unpack(_LAYOUTS[data[4]].symbol, symbols)
    return sorted(_name_at(names, start) for start, section in entries if start and not section)


def amended(data: bytes, for_any_float_abi: bool) -> bytes:
    """What Cortex-M needs, and LLVM has no option for.

    LLVM indexes even functions that cannot unwind, and a linker script need have no place for that
    index. Its note on the stack makes GNU ld warn of every object that lacks one, as newlib's do.
    And it never marks an object as fit for both ways of passing floats.
    """
    layout = _LAYOUTS[data[4]]
    if struct.unpack_from(layout.header, data)[0] != _ARM:
        return data
    result, (_, names) = bytearray(data), _symbols_and_names(data)
    for place, section in _sections(data).items():
        if _name_at(names, section.name) in _UNWANTED_ON_ARM:
            struct.pack_into(layout.section, result, place, *[0] * len(section))
        elif section.kind == _ARM_ATTRIBUTES and for_any_float_abi:
            attributes = _with_attribute(_contents(data, section), _ANY_FLOAT_ABI)
            moved = section._replace(offset=len(result), size=len(attributes))
            struct.pack_into(layout.section, result, place, *moved)
            result += attributes
    return bytes(result)


def _with_attribute(section: bytes, attribute: bytes) -> bytearray:
    """The section has one vendor with one list, and each of the two counts its own bytes."""
    result = bytearray(section + attribute)
    vendor, attributes = 1, section.index(0, 5) + 1
    struct.pack_into("<I", result, vendor, len(result) - vendor)
    struct.pack_into("<I", result, attributes + 1, len(result) - attributes)
    return result


def _sections(data: bytes) -> dict[int, _Section]:
    """By the offset of each one's header."""
    layout = _LAYOUTS[data[4]]
    _, start, count = struct.unpack_from(layout.header, data)
    step = struct.calcsize(layout.section)
    places = range(start, start + count * step, step)
    return {place: _Section(*struct.unpack_from(layout.section, data, place)) for place in places}


def _symbols_and_names(data: bytes) -> tuple[bytes, bytes]:
    """LLVM keeps the names of symbols and of sections in one table."""
    sections = list(_sections(data).values())
    (table,) = (section for section in sections if section.kind == _SYMBOL_TABLE)
    return _contents(data, table), _contents(data, sections[table.link])


def _name_at(names: bytes, start: int) -> str:
    return names[start : names.index(0, start)].decode()


def _contents(data: bytes, section: _Section) -> bytes:
    return data[section.offset : section.offset + section.size]
