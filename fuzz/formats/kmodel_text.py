"""The StackVM's assembly text. What assembles goes on as a kmodel."""

from fuzz.formats import _assembly, _machines, kmodel

CASES, QUICK_CASES = 2_000, 20
_DATA = ".function\n.section .rdata\n.values f16 1 -2.5\n.values u8 1 255\n.values i64 -3\n"


def seeds():
    listings = [_machines.listing("stackvm", data) for data in kmodel.written_seeds()[::3]]
    return [text.encode() for text in (*listings, *[_DATA] * 4)]


mutations = [*map(_assembly.on_bytes, _assembly.mutations(kmodel.WORDS))]
exercise = _machines.assembling("stackvm", kmodel.exercise)
