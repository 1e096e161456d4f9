"""V0's assembly text. What assembles goes on as a module."""

from fuzz.formats import _assembly, _machines, emod

CASES, QUICK_CASES = 2_000, 20


def seeds():
    return [_machines.listing("v0", data).encode() for data in emod.written_seeds()[::2]]


mutations = [*map(_assembly.on_bytes, _assembly.mutations(emod.WORDS))]
exercise = _machines.assembling("v0", emod.exercise)
