"""VGF files: their tables, and the modules in them."""

import contextlib
import functools
import struct
from dataclasses import replace

import nnkiln
from fuzz.damage import pick, wild_integer
from fuzz.formats import _tosa_graphs, spv
from nnkiln.formats.spirv.container import CATEGORIES, FORMATS, Slot, read_container
from nnkiln.formats.spirv.listing import list_vgf
from nnkiln.formats.spirv.vgf_reader import read_vgf
from nnkiln.formats.spirv.vgf_writer import write_container, write_vgf

CASES, QUICK_CASES = 2_500, 60
exercise = functools.partial(spv.exercise, listing=list_vgf)
_TABLES = ["modules", "segments", "segments", "inputs", "outputs", "resources", "constants"]


def seeds():
    files = _tosa_graphs.seeds(write_vgf)
    return [*files, *map(_run_twice, files[::3])]


def _run_twice(data):
    container = read_container(data)
    return write_container(replace(container, segments=[*container.segments] * 2))


def _edited(part, rng):
    """Something inside a table, a row or a field is changed."""
    match part:
        case bool():
            return not part
        case int():
            return (
                abs(wild_integer(rng, part)) % 2**32 if rng.random() < 0.3 else int(rng.integers(4))
            )
        case str():
            kinds = next((each for each in (CATEGORIES, FORMATS) if part in each), ["", "é\n"])
            return pick(rng, list(kinds))
        case bytes():
            return spv.edit_instruction(part, rng)
        case memoryview():
            return pick(rng, [part[1:], memoryview(rng.bytes(len(part)))])
        case dict():
            return dict(_edited(list(part.items()), rng))
    items = list(part)
    if not items:
        return [1]
    at = rng.integers(len(items))
    is_record = hasattr(part, "_fields") or isinstance(items[-1], Slot | list)
    if is_record or rng.random() < 0.75:
        items[at] = _edited(items[at], rng)
    else:
        items[at : at + 1] = [items[at]] * pick(rng, [0, 2])
    return part._make(items) if hasattr(part, "_make") else items


def edit_table(data, rng):
    for _ in range(10):
        # An earlier edit may have spoiled the file, and the writer cannot spell every edit.
        with contextlib.suppress(
            nnkiln.Error, LookupError, TypeError, ValueError, AttributeError, struct.error
        ):
            container, table = read_container(data), pick(rng, _TABLES)
            edited = _edited(getattr(container, table), rng)
            return write_container(replace(container, **{table: edited}))
    return data


mutations = [edit_table, edit_table, _tosa_graphs.graph_mutation(read_vgf, write_vgf)]
