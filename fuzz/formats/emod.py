"""V0 modules: checked, listed and interpreted."""

import itertools
from dataclasses import replace

from targets.v0 import test_v0_files, test_v0_opcodes

from fuzz import damage
from fuzz.damage import pick
from fuzz.formats import _assembly, _machines, _records
from nnkiln.targets.v0 import container
from nnkiln.targets.v0.instructions import INSTRUCTIONS
from nnkiln.targets.v0.operands import ELEMENTS, FLOAT_PREDICATES, INTEGER_PREDICATES
from support.v0_programs import assemble, function

CASES, QUICK_CASES = 5_000, 30


def _grouped(rows, key):
    return [[*group] for _, group in itertools.groupby(sorted(rows, key=key), key)]


_OPCODES = _grouped(INSTRUCTIONS.opcodes.values(), lambda row: row.signature)
WORDS = [
    tuple(ELEMENTS),
    INTEGER_PREDICATES,
    FLOAT_PREDICATES,
    ("bool", "int8", "uint8", "int32", "uint32", "float16", "bfloat16", "float32", "int64"),
    *([row.name for row in group] for group in _OPCODES),
]


def seeds():
    return [*written_seeds(), *_machines.compiled_seeds("v0", 1500)]


def written_seeds():
    groups = _grouped(test_v0_opcodes.CASES, lambda case: case.opcode)
    texts = [
        function(case.code, case.inputs, case.expected) + test_v0_opcodes.HELPERS
        for first, *others in groups
        for case in (first, *others[-1:])
    ]
    return [*map(assemble, texts), *[assemble(test_v0_files.EVERYTHING)] * 20]


def change_field(data, rng):
    return _records.written(container.write, container.read(data), rng, WORDS[:1]) or data


def _with_function(change):
    def mutation(data, rng):
        module = container.read(data)
        if not module.functions or not module.functions[0].code:
            return data
        first, *others = module.functions
        return container.write(replace(module, functions=(change(first, rng), *others)))

    return mutation


def _change_bytes(function, rng):
    return replace(function, code=pick(rng, damage.MUTATIONS)(function.code, rng))


def _change_note(function, rng):
    if not function.attrs:
        return function
    key = pick(rng, list(function.attrs))
    note = _records.changed_json(function.attrs[key], rng, WORDS)
    return replace(function, attrs={**function.attrs, key: note})


mutations = [
    *(_machines.through_text("v0", each) for each in _assembly.mutations(WORDS)),
    *map(
        _machines.attempted, [change_field, *map(_with_function, (_change_bytes, _change_note))] * 2
    ),
]


def exercise(data, rng):
    return _machines.interpret("v0", data, rng)[1] is not None
