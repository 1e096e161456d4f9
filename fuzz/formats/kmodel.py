"""StackVM programs: checked, listed, interpreted, lifted, and compiled to native code."""

from dataclasses import replace

import numpy as np
from targets.stackvm.test_files import K210, noted
from targets.stackvm.test_interpreter import caller, square

from fuzz import damage, exercising
from fuzz.damage import pick
from fuzz.exercising import refusals
from fuzz.formats import _assembly, _machines, _records
from nnkiln.targets.bytecode.encoding import Cursor
from nnkiln.targets.machine import Options
from nnkiln.targets.stackvm import MACHINE, container, notes
from nnkiln.targets.stackvm.dialects import DIALECTS
from nnkiln.targets.stackvm.instructions import instruction_set
from support import stackvm_scalar_cases, stackvm_tensor_cases
from support.stackvm_assembly import assembled, scalar_program

CASES, QUICK_CASES = 6_000, 30
_NATIVE_SHARE = 0.25  # LLVM takes ten times as long as all the rest.


def _words(kind):
    """Those that an operand of one byte can be, if it is a choice."""
    found = []
    for code in range(32):
        with refusals():
            found.append(kind.read(Cursor(bytes([code]))))
    return tuple(word for word in found if isinstance(word, str))


_OPCODES = instruction_set(DIALECTS[-1]).opcodes.values()
WORDS = [
    DIALECTS,
    ("stackvm", "k210"),
    (".text", ".rdata", notes.SECTION),
    ("bool", "int8", "uint8", "int32", "float16", "float32", "int64"),
    *dict.fromkeys(_words(kind) for row in _OPCODES for kind in row.fields.values()),
    tuple(row.name for row in _OPCODES if not row.fields),
]


def seeds():
    return [*written_seeds(), *_machines.compiled_seeds("stackvm", 1500)]


def written_seeds():
    tensors = [case.file(n % 2)[0] for n, case in enumerate(stackvm_tensor_cases.CASES)]
    scalars = [
        scalar_program(code, isinstance(result, float))
        for (code, result), *_ in stackvm_scalar_cases.CASES.values()
    ]
    calls = [
        f".kmodel dialect={dialect}|{caller(call, step)}{callee}|{square(2)}"
        for dialect, call, callee in [
            ("1.9", "1, 0, 1, 1", ".function"),
            ("1.0", "0, 1, 1, 1", ".module stackvm"),
            ("seed", "1, 1, 1", ".module stackvm"),
        ]
        for step in (1, 2)
    ]
    written = map(assembled, (*scalars, *calls, *calls, K210))
    return [*tensors, *written, noted()]


def change_field(data, rng):
    return _records.written(container.write, container.read(data), rng, WORDS) or data


def _with_section(name, change):
    def mutation(data, rng):
        model = container.read(data)
        first, *others = model.modules
        sections = [
            replace(each, body=change(each.body, rng)) if each.name == name and each.body else each
            for each in first.sections
        ]
        modules = replace(first, sections=tuple(sections)), *others
        return container.write(replace(model, modules=modules))

    return mutation


def _change_note(body, rng):
    return _records.changed_json(body.decode("latin-1"), rng, WORDS).encode()


def change_dialect(data, rng):
    return MACHINE.rewrite(data, Options(), Options(pick(rng, DIALECTS))).data


def _change_bytes(body, rng):
    return pick(rng, damage.MUTATIONS)(body, rng)


mutations = [
    *(_machines.through_text("stackvm", each) for each in _assembly.mutations(WORDS)),
    *map(
        _machines.attempted,
        [
            *[change_field] * 3,
            *[_with_section(".text", _change_bytes)] * 3,
            _with_section(notes.SECTION, _change_note),
            change_dialect,
            change_dialect,
        ],
    ),
]


def exercise(data, rng):
    with refusals():
        if rng.random() < 0.1:
            change_dialect(data, rng)
    inputs = None
    with refusals():
        model, inputs, outputs = _machines.interpret("stackvm", data, rng)
    with refusals():
        if inputs is not None:
            lifted = _machines.outputs_of(exercising.compile(model, target="reference"), inputs)
            for ours, theirs in zip(lifted, outputs, strict=True):
                _assert_alike(ours, theirs)
    with refusals():
        if rng.random() < _NATIVE_SHARE:
            return exercising.exercise(data, rng) or inputs is not None
    return inputs is not None


def _assert_alike(lifted, interpreted):
    """Sums of floats may be taken in another order."""
    assert (lifted.dtype, lifted.shape) == (interpreted.dtype, interpreted.shape)
    if lifted.tobytes() != interpreted.tobytes():
        assert lifted.dtype.kind not in "biu", "lifting changes the integers"
        with np.errstate(all="ignore"):
            both = (x.astype(np.float64) for x in (lifted, interpreted))
            assert np.allclose(*both, 1e-2, 1e-4, equal_nan=True), "lifting changes the floats"
