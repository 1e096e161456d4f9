"""PyPTO's program.json, which is only checked and listed."""

import json

from fuzz.formats import _machines, _records, tile
from support.pypto_programs import product, two_stages

CASES, QUICK_CASES = 1_000, 20


def seeds():
    return [json.dumps(file).encode() for file in (two_stages(), product())]


mutations = [lambda data, rng: _records.changed_json(data, rng, tile.WORDS).encode()]


def exercise(data, rng):
    """Its listing is a tile program, which can run."""
    _machines.inspect("ascend", data)
    return tile.exercise(_machines.listing("ascend", data).encode(), rng)
