"""The container, the text form, the notes and the verifier, and what damage does to them."""

import contextlib
import math
import random
import re
from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest

import nnkiln
from nnkiln.errors import FormatError, UnsupportedError
from nnkiln.formats.packer import Packer
from nnkiln.ir.graph import Value
from nnkiln.ir.types import BOOL, UINT8, Quantization, TensorType
from nnkiln.limits import Limits
from nnkiln.targets.machine import Options
from nnkiln.targets.v0 import MACHINE, container, notes
from nnkiln.targets.v0.container import Emod, Function, Type
from nnkiln.targets.v0.instructions import INSTRUCTIONS
from nnkiln.targets.v0.operands import ELEMENTS, FLOAT_PREDICATES, INTEGER_PREDICATES, Constant
from support.v0_programs import assemble, function, listing, recorded, run

EVERYTHING = (
    r"""
.module "a \"module\""
.exports [main, other]
.function main (i32[2,3]) -> (i32[2,3], f32[?])
.attr "nnkiln.layers" ""
.attr nnkiln.inputs "[{\"name\":\"x\",\"dtype\":\"uint32\",\"shape\":[6]}]"
    constant i32[2] {1, 0}, %1                  ; node 0 (caf\u00e9)
    constant f32[20] data table, %2
    alloc_static [2, 3], i32[] {3}, %3
    alloc_stack_init i32, [3, 2], [], i32[] splat 1, %4
again:
    transpose %0, %1, %4                        ; node 1
    sub_i %3, %4, %3                            ; node 1
    split 1, %3, [%5, %6, %7]
    call other, [%2], [%8]
    call_import host, [%8], [%8]
    cond_br %9, again, [(%0, %3)], out, []
out: return [%3, %8]
.function other (f32[?]) -> (f32[?])
    clone %0, %1
    exp_f %0, %1
    return [%1]
.function "" (device, opaque[1] space=2, i1[]) locals=3
    return []
.import host (f32[?]) -> (f32[?])
.data table
"""
    + "0000803f " * 20
)


def test_the_bytes_of_a_known_program_run():
    code = bytes.fromhex(
        "00 05 01 02000000 00 0000803f 00000040 0000  23 00000000 05 01 02000000 00 0100"
        "71 0000 0000 0100  04 01 0100"
    )
    data = container.write(Emod("m", (Function("f", (), (Type("f32", (2,)),), 2, code),)))
    assert nnkiln.compile(data, target="v0")().tolist() == [2, 4]
    assert listing(data).splitlines()[3:] == [
        '.function "f" () -> (f32[2]) locals=2',
        "    constant f32[2] {1.0, 2.0}, %0",
        "    alloc_heap 0, f32, [2], [], %1",
        "    add_f %0, %0, %1",
        "    return [%1]",
    ]


def test_every_directive_survives_the_round_trip():
    data = assemble(EVERYTHING)
    assert assemble(listing(data)) == data
    assert notes.layers(container.read(data).functions[0], [0]) == {0: "node 0 (café)"}
    assert re.search(r"sub_i %3, %4, %3 +; node 1\n", listing(data))


def test_a_compiled_model_survives_the_round_trip(tmp_path):
    nnkiln.load(files("nnkiln.demo").joinpath("digits.tflite").read_bytes()).save(
        tmp_path / "a.emod"
    )
    data = (tmp_path / "a.emod").read_bytes()
    assert "; node 0 (" in listing(data)
    assert assemble(listing(data)) == data


@pytest.mark.parametrize("width", [2, 4, 8])
def test_floats_keep_their_bits_in_text(width):
    bits = np.random.default_rng(width).bytes(16 * width)
    # A signalling NaN, a quiet one with a payload, and negative zero.
    infinity = int(np.array(np.inf, f"f{width}").view(f"u{width}"))
    special = np.array([infinity + 1, 2 ** (8 * width) - 2, 2 ** (8 * width - 1)], f"u{width}")
    for data in (bits, special.tobytes()):
        code = f"constant f{8 * width}[{len(data) // width}] data d %0 | return []"
        module = assemble(function(code) + f".data d\n{data.hex()}")
        assert ".data" not in listing(module)
        assert assemble(listing(module)) == module


def test_letter_case_and_line_endings_do_not_matter():
    text = ".function F (i8[]) -> (i8[])\ncmp_i eq, %0, %0, %0\nreturn [%0]\n"
    assert assemble(text.upper().replace("\n", "\r\n")) == assemble(text)


def test_each_export_is_a_signature():
    model = nnkiln.load(assemble(EVERYTHING))
    assert model.signatures == ("main", "other")
    assert [(x.name, x.dtype, x.shape) for x in model.inputs] == [("x", np.uint32, (6,))]
    assert model.for_signature("other").inputs[0].free_axes == (0,)
    other = nnkiln.compile(model, target="v0", signature="other", imports={"host": abs})
    assert [other(np.zeros(n, np.float32)).tolist() for n in (1, 3)] == [[1], [1, 1, 1]]


def noted_identity(**changes):
    x = Value(TensorType(UINT8, (1, 1, 1, 1, 1, 2), Quantization((0.5,), (128,))), "x")
    attrs = notes.attrs_for([x], [Value(TensorType(BOOL, (2,)), "y")]) | changes
    code = INSTRUCTIONS.encode([INSTRUCTIONS.instruction("return", [0])])
    pair = (Type("i8", (2,)),)
    return container.write(Emod("", (Function("main", pair, pair, 1, code, attrs),)))


def test_notes_give_the_true_interface():
    model = nnkiln.load(noted_identity())
    (x,) = model.inputs
    assert (x.name, x.dtype, len(x.shape), x.scale, x.zero_point) == ("x", UINT8, 6, 0.5, 128)
    y = nnkiln.compile(model, target="v0").run({"x": np.uint8([200, 0]).reshape(x.shape)})["y"]
    assert (y.dtype, y.tobytes()) == (BOOL, b"\1\0")


@pytest.mark.parametrize(
    "note",
    [
        "[" * 100000,
        "[]",
        "[7]",
        '[{"name": "x", "dtype": "int16", "shape": [2]}]',
        '[{"name": "x", "dtype": "S1", "shape": [2]}]',
        '[{"name": "x", "dtype": "int8", "shape": [3]}]',
        '[{"name": "x", "dtype": "int8", "shape": [-1, -2]}]',
        '[{"name": 1, "dtype": "int8", "shape": [2]}]',
        '[{"name": "x", "dtype": "int8", "shape": [2], "quantization": [[], [], 0]}]',
        '[{"name": "x", "dtype": "int8", "shape": [2], "quantization": [[1], [999], 0]}]',
    ],
    ids=range(10),
)
def test_false_notes_are_refused(note):
    with pytest.raises(
        FormatError, match=r"function main: the attribute nnkiln\.inputs is damaged"
    ):
        nnkiln.load(noted_identity(**{notes.INPUTS: note}))


def test_an_error_names_the_source_layer():
    code = '.attr nnkiln.layers "" | div_i_s %0 %0 %0 ; node 4 (DIV) | return []'
    with pytest.raises(nnkiln.Error, match=r"offset 0, from node 4 \(DIV\): div_i_s: division"):
        run(function(code, [np.int8(0)]), np.int8(0))


def test_a_module_for_the_sequencer_is_refused_by_name():
    packer = Packer()
    executables = packer.table({0: packer.tables([packer.table({})])})
    with pytest.raises(UnsupportedError, match="sequencer"):
        nnkiln.load(packer.finish(packer.table({3: executables}), b"EMOD"))


ERRORS = {
    ".function f () locals=1 | assign %0 %1 | return []": "no local %1",
    ".function f (i8[]) locals=0 | return []": "needs from 1 to 65536 locals",
    ".function f () | break": "must end in a return or a branch",
    ".function f () | br @1 []": "no instruction begins at the target 1",
    ".function f () -> (i8[]) | return []": "has 1 results, not 0",
    ".function f () | call 1 [] [] | return []": "no function 1",
    ".function f () | call f [] [%0] | return []": "but the call has 0 and 1",
    ".function f () | call_import 0 [] [] | return []": "no import 0",
    ".function f () | alloc_heap 1 i8 [] [] %0 | return []": "the heap must be 0",
    ".function f () | alloc_heap 0 i8 [-1] [] %0 | return []": "1 free axes, but 0 sizes",
    ".function f () | alloc_heap 0 fence [] [] %0 | return []": "cannot be of the type fence",
    ".function f () | constant i8[1 1 1 1 1 1] {1} %0 | return []": "at most 5 axes",
    ".function f () | alloc_stack_init i8 [] [] f32[] {1} %0 | return []": "f32 cannot fill",
    ".function f (device) | return []": "passed in or out, not device",
    ".exports [3] | .function f () | return []": "exports function 3",
    ".exports [g] | .import g () | .function f () | return []": "exported, but has no code",
}
WARNINGS = {
    "break": "unimplemented in IREE's interpreter",
    "dim 0 %0 %0": "defective in IREE's interpreter",
    "cmp_f ord %0 %0 %0": "ord is unimplemented",
    "alloc_heap 0 i8 [1 1 1 1 1] [] %0": "refuses 5 axes",
    "clone %1 %0": "%1 is always empty",
}


@pytest.mark.parametrize("text", ERRORS)
def test_the_verifier_finds_an_error_and_nothing_runs(text):
    data = assemble(text.replace("|", "\n"))
    (error,) = [each for each in MACHINE.check(data, Options()) if not each.is_warning]
    assert ERRORS[text] in error.message
    with pytest.raises(FormatError, match=re.escape(ERRORS[text])):
        MACHINE.program(data, Options())
    assert assemble(listing(data)) == data


@pytest.mark.parametrize("code", WARNINGS)
def test_the_verifier_warns(code):
    data = assemble(function(f"{code} | return []", [np.int8(0)]))
    (finding,) = MACHINE.check(data, Options())
    assert (finding.is_warning, finding.place) == (True, "function main, offset 0")
    assert WARNINGS[code] in finding.message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no .function"),
        (".module m | return []", "line 2: code must follow a .function"),
        (".function f (q7[])", "line 1: expected a type"),
        (".function f () | ad_f %0", "line 2: .*did you mean add_f"),
        (".function f () | constant i8[2] {1} %0", "line 2: .*needs 2 elements, but has 1"),
        (".function f () | constant i8[] {256} %0", "line 2: .*does not fit in i8"),
        (".function f () | constant i8[] data d %0", "line 2: there is no data block 'd'"),
        (".function f () | call g [] []", "line 2: there is no function 'g'"),
        (".function f () | br out []", "there is no label 'out'"),
        (".function f () | discard %65536", "line 2: .*65536 does not fit"),
    ],
)
def test_a_mistake_in_text_is_named(text, message):
    with pytest.raises(FormatError, match=message):
        assemble(text.replace("|", "\n"))


def mutated(data, rng):
    changed = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        at = rng.randrange(len(changed))
        changed[at] = rng.choice((0, 1, 2, 3, 0x7F, 0xFF, changed[at] ^ 1, rng.randrange(256)))
    return bytes(changed)


def exercise(data):
    """Returns whether it ran. Anything but an nnkiln.Error escapes."""
    options = Options(imports={"host": abs}, limits=Limits(memory=1 << 20, steps=200))
    with contextlib.suppress(nnkiln.Error):
        assemble(listing(data))
    with contextlib.suppress(nnkiln.Error):
        inputs = MACHINE.read(data, options).module.graph.inputs
        if all(x.type.size < 1000 for x in inputs):
            MACHINE.program(data, options)([np.ones(x.shape, x.dtype) for x in inputs])
            return True
    return False


def survivors(modules, count):
    """Damage goes into the code as often as into the whole file."""
    rng, ran = random.Random(0), 0
    for _ in range(count):
        data = rng.choice(modules)
        module = container.read(data)
        first, *others = module.functions
        first = replace(first, code=mutated(first.code, rng))
        ran += exercise(container.write(replace(module, functions=(first, *others))))
        ran += exercise(mutated(data, rng))
    return ran


def test_damaged_modules_raise_only_our_errors():
    assert exercise(assemble(EVERYTHING))
    assert 0 < survivors([assemble(EVERYTHING)], 100) < 200


def test_damaged_samples_raise_only_our_errors():
    assert 0 < survivors([data for data, _ in recorded()], 200) < 400


def test_damaged_text_raises_only_our_errors():
    rng, words = random.Random(0), re.split(r"([\s,\[\](){}]+)", EVERYTHING)
    strays = [*words, "-1", "99999999999999999999", "1e999", '"', "\\"]
    ran = 0
    for _ in range(200):
        changed = list(words)
        changed[rng.randrange(len(words))] = rng.choice(strays)
        with contextlib.suppress(nnkiln.Error):
            ran += exercise(assemble("".join(changed)))
    assert 0 < ran < 200


def random_program(rng):
    """Awkward constants, and then an instruction whose operands are chosen by their letters."""

    def several(item):
        return tuple(item() for _ in range(rng.choice((0, 1, 1, 2, 2, 3))))

    def number():
        return rng.choice((0, 0, 1, 1, 1, 2, 2, 3, -1, 2**31 - 1))

    def tensor():
        shape = rng.choice((usual, usual, (len(usual),), (), several(lambda: rng.randrange(3))))
        numbers = np.reshape([number() for _ in range(math.prod(shape))], shape)
        return Constant.of(numbers.astype(rng.choice(("i4",) * 12 + ("i1", "i2", "i8"))))

    def local():
        return rng.randrange(4)

    usual = several(lambda: rng.randrange(3))
    choosers = dict.fromkeys("sor", local) | dict.fromkeys("SR", lambda: several(local))
    choosers |= dict.fromkeys("bfF", lambda: 0) | {
        "T": lambda: several(lambda: (local(), local())),
        "t": lambda: rng.choice([*ELEMENTS, "i32", "f32"]),
        "i": number,
        "I": lambda: several(number),
        "p": lambda: rng.choice(INTEGER_PREDICATES),
        "P": lambda: rng.choice(FLOAT_PREDICATES),
        "c": tensor,
    }
    make, row = INSTRUCTIONS.instruction, rng.choice(list(INSTRUCTIONS.opcodes.values()))
    code = [x for n in range(4) for x in (make("constant", tensor(), n), make("clone", n, n))]
    code += [make(row.name, *(choosers[letter]() for letter in row.signature)), make("return", ())]
    return container.write(Emod("", (Function("f", (), (), 4, INSTRUCTIONS.encode(code)),)))


def test_random_instructions_raise_only_our_errors():
    rng = random.Random(0)
    assert 0 < sum(exercise(random_program(rng)) for _ in range(200)) < 200
