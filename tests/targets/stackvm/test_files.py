"""The containers, the text form, dialects, notes, and damaged files."""

import random
import re
import struct

import numpy as np
import pytest

import nnkiln
from nnkiln import FormatError, OptionError, UnsupportedError
from nnkiln.ir.graph import Value
from nnkiln.ir.types import BOOL, INT8, Quantization, TensorType
from nnkiln.limits import Limits
from nnkiln.targets.machine import Options
from nnkiln.targets.stackvm import MACHINE, container
from nnkiln.targets.stackvm.decoding import decode
from nnkiln.targets.stackvm.dialects import DIALECTS
from nnkiln.targets.stackvm.notes import Notes, notes_of, with_notes
from support.outside import shared
from support.stackvm_assembly import assembled, floats, run, scalar_program, shape
from support.stackvm_scalar_cases import CASES

SAMPLES = {
    "ad01_f32_v1_9": "1.9",
    "kws_f32_v1_0": "1.0",
    "mixops_f32_v1_1": "1.1",
    "resnet8_f32_v1_9": "1.9",
    "resnet8_ptq_v1_0": "1.0",
    "vww_f32_v1_4": "1.4",
}


def sample(name):
    return shared(f"samples/kmodel/{name}.kmodel").read_bytes()


def listed(data, dialect=None):
    return "\n".join(MACHINE.disassemble(data, Options(dialect)))


def unary(dialect, operation):
    return (
        f".kmodel dialect={dialect}|.input f32 [2]|.output f32 [2]|{shape(0, 2)}{shape(1, 1)}"
        f"lea_buffer input, 0, 0|lea_buffer output, 0, 0|tensor.unary f32, s0, s1, s1, {operation}"
    )


@pytest.mark.parametrize(("name", "dialect"), SAMPLES.items())
def test_samples_are_detected_sound_and_come_back_from_text(name, dialect):
    data = sample(name)
    text = listed(data)
    assert text.startswith(f".kmodel dialect={dialect}\n")
    assert MACHINE.check(data, Options()) == []
    assert MACHINE.assemble(text, Options()) == data


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_is_understood_unnamed(dialect):
    x = floats(0.5, -2)
    np.testing.assert_allclose(run(unary(dialect, "tanh"), x)[0], np.tanh(x), rtol=1e-6)


def test_a_zero_operand_is_not_taken_for_a_nop():
    """`unary abs` of 1.0 has the bytes of `sigmoid` and `nop` of 1.9."""
    assert run(unary("1.0", "abs"), floats(-3, 2))[0].tolist() == [3, 2]


def test_code_that_fits_two_dialects_is_pointed_out():
    """`random_uniform` of 1.1 has the number and the layout of the later `random_normal`."""
    text = (
        f".kmodel dialect=1.1|.output f32 [2]|{shape(0, 2)}lea_buffer output, 0, 0|"
        "tensor.random_uniform f32, s0, 0, 1, 5"
    )
    (finding,) = MACHINE.check(assembled(text), Options())
    assert finding.is_warning
    assert "read in dialect 1.9, but fits 1.2, 1.1 too" in finding.message
    assert MACHINE.check(assembled(text), Options("1.1")) == []


def test_a_wrong_dialect_is_an_error():
    with pytest.raises(FormatError, match=r"in dialect 1\.9: function 0\.0, offset \d+"):
        decode(sample("kws_f32_v1_0"), "1.9")
    with pytest.raises(OptionError, match="cannot be in dialect seed"):
        decode(sample("kws_f32_v1_0"), "seed")
    with pytest.raises(OptionError, match=r"the text is in dialect 1\.0, not 1\.9"):
        MACHINE.assemble(".kmodel dialect=1.0\n.function", Options("1.9"))


def test_the_early_container_byte_by_byte():
    def words(*values):
        return struct.pack(f"<{len(values)}I", *values)

    module = words(3, 16, 1, 8, 0, 8)  # the pools
    module += words(0x0900, 0, 8, 1, 2) + words(0x0201, 0, 4, 0)  # a range and its shape, twice
    module += b".text".ljust(16, b"\0") + words(0, 4, 2, 0) + bytes(4) + b"\0\x59" + bytes(6)
    head = b"LDMK" + words(5, 0, 8, 1, 0) + b"stackvm".ljust(16, b"\0")
    data = head + words(len(module), 3, 1, 1, 1, 0) + module
    text = ".kmodel dialect=seed|.pool data 16|.pool output 8|.input f32 [2]|.output i32 []|nop|ret"
    assert assembled(text) == data
    assert assembled(listed(data)) == data


K210 = (
    ".kmodel alignment=256|.output u8 [4]|tensor.call 0, 1, 0, 0|"
    ".module k210|.pool private64 2097152|.shared_pool 0 64|.function entrypoint=1 text_size=2|"
    ".section .rdata|c0ffee00|.section .text|ff5e77|.section inner flags=1 start=1 size=2"
)


def test_a_k210_module_is_inspected_and_listed_but_not_run():
    data = assembled(K210)
    assert data.index(b"\xc0\xff\xee") % 256 == 0
    assert container.read(data).modules[1].section("inner") == b"\xff\xee"
    assert assembled(listed(data)) == data
    model = nnkiln.load(data)
    assert model.outputs[0].shape == (4,)
    for target in ("stackvm", "native"):
        with pytest.raises(UnsupportedError, match="k210"):
            nnkiln.compile(model, target=target)


def test_functions_that_share_code_come_back_from_text():
    text = (
        ".function entrypoint=0 text_size=2|.function entrypoint=1 text_size=1|"
        '.section .text padding=3|005900|.section "\\u001b[2J;"|01'
    )
    data = assembled(text)
    assert ";     ret" in listed(data)
    assert "\x1b" not in listed(data)
    assert assembled(listed(data)) == data


@pytest.mark.parametrize(("version", "maker"), [(4, "0.2"), (6, "2.0"), (7, "2.9")])
def test_other_versions_are_refused_by_name(version, maker):
    with pytest.raises(FormatError, match=f"version {version}, written by nncase {maker}"):
        nnkiln.load(b"LDMK" + struct.pack("<I", version) + bytes(64))


def test_letter_case_and_line_endings_do_not_matter():
    text = unary("1.0beta", "exp").replace("|", "\n")
    assert MACHINE.assemble(text.upper().replace("\n", "\r\n"), Options()) == assembled(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no function"),
        (".function|ad", "line 2: there is no instruction 'ad'; did you mean"),
        (".function|br nowhere", "there is no label 'nowhere'"),
        (".function|stshape 256, 1", "256 does not fit in u8"),
        (".kmodel dialect=1.0|.function|tensor.softmax", "no instruction 'tensor.softmax'"),
        (".input f33 [1]", "a datatype must be one of"),
        (".input f32 [-1]", "-1 does not fit"),
        (".input f32 [100000, 100000]", "does not fit its field"),
        (".function|.values f32 1", "data belongs after a .section"),
        (".function|.section a|.values u8 256", "does not fit in u8"),
        (".function|.section abcdefghijklmnopq", "does not fit a field of 16 bytes"),
        (".function|nop|.section .text|00", "not both"),
        (".kmodel entry_function=1|.function", "does not exist"),
        (".kmodel dialect=seed|.function|nop|.function|nop", "a module is one function"),
    ],
)
def test_faults_in_a_text(text, message):
    with pytest.raises(FormatError, match=message):
        assembled(text)


def noted():
    text = (
        f".input i8 [2]|.output u8 [2]|{shape(0, 2)}{shape(1, 1)}"
        "lea_buffer input, 0, 0|lea_buffer output, 0, 0|tensor.copy u8, s0, s1, s1"
    )
    x = Value(TensorType(INT8, (1, 2), Quantization((0.5,), (-3,))), "sound")
    notes = Notes([x], [Value(TensorType(BOOL, (2,)), "heard")], "1.6", {30: "node 4 (CAST)"})
    return container.write(with_notes(container.read(assembled(text)), notes))


@pytest.mark.parametrize("target", ["stackvm", "reference"])
def test_notes_give_names_true_types_and_quantisation(target):
    model = nnkiln.load(noted())
    (x,), (y,) = model.inputs, model.outputs
    assert (x.name, x.shape, x.scale, x.zero_point) == ("sound", (1, 2), 0.5, -3)
    assert (y.name, y.dtype) == ("heard", BOOL)
    result = nnkiln.compile(model, target=target)(np.array([[0, -7]], np.int8))
    assert result.view(np.uint8).tolist() == [0, 1]


def test_the_noted_dialect_and_layers_last_until_the_code_changes():
    text = listed(noted())
    assert text.startswith(".kmodel dialect=1.6")
    assert re.search(r"tensor\.copy .*; node 4 \(CAST\)", text)
    assert assembled(text) == noted()
    edited = notes_of(container.read(assembled(text.replace("stshape 0, 1", "stshape 0, 1\nnop"))))
    assert (edited.inputs[0].name, edited.dialect, edited.layers) == ("sound", None, {})


def test_the_manuals_example_runs():
    (example,) = re.findall(r"```text\n(.*?)```", MACHINE.manual(), re.DOTALL)
    assert run(example, floats(1, 2, 3, -4))[0].tolist() == [1, 4, 9, 16]


def originals():
    codes = (CASES[name][0][0] for name in ("call", "br_true", "stpaddings", "stelem_br2", "div"))
    texts = (*map(scalar_program, codes), K210, unary("seed", "exp"))
    return [*map(assembled, texts), noted()]


def exercise(data):
    """Returns whether it ran."""
    options = Options(limits=Limits(memory=1 << 20, steps=2000))
    try:
        MACHINE.check(data, options)
        listed(data)
        program = MACHINE.program(data, options)
        inputs = MACHINE.read(data, options).module.graph.inputs
        program([np.ones(x.shape, x.dtype) for x in inputs])
    except nnkiln.Error:
        return False
    return True


def mutated(rng, data):
    damaged = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        at = rng.randrange(len(data))
        damaged[at] = rng.choice((0, 1, 0x80, 0xFF, rng.randrange(0x5F), data[at] ^ 1))
    return bytes(damaged[: rng.randrange(len(data))] if rng.random() < 0.05 else damaged)


def test_damaged_programs_raise_only_our_errors():
    rng = random.Random(0)
    outcomes = [exercise(mutated(rng, data)) for data in originals() for _ in range(60)]
    assert 0 < sum(outcomes) < len(outcomes)


def test_a_damaged_sample_raises_only_our_errors():
    rng = random.Random(1)
    outcomes = [exercise(mutated(rng, sample("mixops_f32_v1_1"))) for _ in range(20)]
    assert 0 < sum(outcomes) < len(outcomes)


def test_damaged_texts_raise_only_our_errors():
    rng, assembles = random.Random(2), 0
    texts = [re.findall(r"\w+|\W", listed(data)) for data in originals()]
    for _ in range(400):
        words = list(rng.choice(texts))
        words[rng.randrange(len(words))] = rng.choice([*rng.choice(texts), "9" * 30, "-1", ""])
        try:
            assembles += bool(MACHINE.assemble("".join(words), Options()))
        except nnkiln.Error:
            continue
    assert 0 < assembles < 400
