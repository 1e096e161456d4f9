"""Mutations of decoded files: nests of dataclasses, dictionaries, lists and tuples."""

import contextlib
import dataclasses
import json
import struct

import numpy as np

from fuzz import damage
from fuzz.damage import pick, wild_integer

REALS = [0.0, -0.0, 0.5, -1.0, 1e-42, 1e10, -3e38, 3e38, np.inf, -np.inf, np.nan]
_STRAYS = [None, True, -1, 0.5, 1e300, 10**400, "", "word", "\ud800", [], [[]], [1, 2], {}]


def changed(record, rng, words=()):
    """With another value at one place. `words` lists groups of strings that are alike."""
    path, old = pick(rng, list(_places(record, ())))
    return _with(record, path, _like(old, rng, words))


def written(write, record, rng, words=()):
    """The changed record as bytes, or None. A writer trusts its callers with types and ranges."""
    record = changed(record, rng, words)
    with contextlib.suppress(struct.error, OverflowError, TypeError, ValueError, LookupError):
        return write(record)
    return None


def changed_json(text, rng, words=()):
    """A value may also become one of another type, as in no binary format."""
    try:
        record = json.loads(text)
    except ValueError:  # An earlier mutation has damaged it.
        return text
    path, old = pick(rng, list(_places(record, ())))
    new = pick(rng, _STRAYS) if rng.random() < 0.3 else _like(old, rng, words)
    return json.dumps(_with(record, path, new))


def _parts(record):
    if isinstance(record, list | tuple):
        return dict(enumerate(record))
    if dataclasses.is_dataclass(record):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return record if isinstance(record, dict) else {}


def _places(record, path):
    if not dataclasses.is_dataclass(record):
        yield path, record
    for key, part in _parts(record).items():
        yield from _places(part, (*path, key))


def _with(record, path, new):
    if not path:
        return new
    parts = _parts(record)
    parts = parts | {path[0]: _with(parts[path[0]], path[1:], new)}
    if dataclasses.is_dataclass(record):
        return type(record)(**parts)
    return parts if isinstance(record, dict) else type(record)(parts.values())


def _like(old, rng, words):
    match old:
        case bool():
            return not old
        case int():
            return wild_integer(rng, old)
        case float() | np.floating():
            return type(old)(pick(rng, REALS))
        case str():
            alike = next((group for group in words if old in group), ["", old * 2, "\x1b[2J", "#0"])
            return pick(rng, list(alike))
        case bytes() | memoryview() if len(old):
            return pick(rng, damage.MUTATIONS)(bytes(old), rng)
        case dict() if old:
            dropped = pick(rng, list(old))
            return {key: value for key, value in old.items() if key != dropped}
        case list() | tuple() if old:
            at = rng.integers(len(old))
            repeats = pick(rng, [0, 0, 2, 2, 40])
            return pick(rng, [old[:at] + old[at : at + 1] * repeats + old[at + 1 :], old[::-1]])
    return old
