"""The faults that show without running."""

import pytest

from nnkiln import FormatError
from nnkiln.targets.machine import Options
from nnkiln.targets.stackvm import MACHINE
from support.stackvm_assembly import assembled, errors, run, shape

HEAD = ".kmodel dialect=1.9|.pool data 16|.input f32 [2]|.input f32 [2]|.output f32 [2]|"
IF = "lea_buffer input, 0, 0|ldind_i4|br_true there|"
COPY = "lea_buffer input, 0, 0|lea_buffer data, 0, 0|tensor.copy f32, s0, s1, s1"

FAULTS = [
    ("ldc_i4 1|add", "offset 5: add: it pops 2, but the stack's depth is 1"),
    ("stshape 0, 3", "it pops 3"),
    ("ldc_i4 1|ldc_i4 1|stpaddings 0, 1", "it pops 3"),
    ("ldc_r4 1.5|ldc_i4 2|add|pop", "add: b must be a real, but is an integer"),
    ("ldc_r4 1.5|dup|and|pop", "a must be an integer, but is a real"),
    ("lea_buffer data, 0, 0|ldc_i4 1|stind_r4", "value must be a real"),
    (f"{IF}ldc_i4 1|there: nop", "the stack's depth is 0 on one path to here and 1 on another"),
    ("again: ldc_i4 1|br again", "offset 0: ldc_i4: the stack's depth is 0 on one path"),
    (f"{IF}ldc_i4 1|br end|there: ldc_r4 1|end: pop", "an integer on one path"),
    ("br @2|nop", "no instruction of the function starts at offset 2"),
    ("br end|end:", "starts at offset 5"),
    ("ret|br @-1", "starts at offset -1"),
    (f"{shape(0, 2)}{COPY}", "rstride_src is s1, which may not be set"),
    (f"{shape(0, 2)}{IF}{shape(1, 1)}there: {COPY}", "s1, which may not be set"),
    (f"{shape(0, 3)}{shape(1, 1)}{COPY}", "reads 12 bytes at byte 0 of input0, which has 8"),
    (f"{shape(0, 2)}{shape(1, -1)}{COPY}", "reads 8 bytes at byte -4 of input0"),
    (f"{shape(0, 3)}{shape(1, 1)}{IF}nop|there: {COPY}", "reads 12 bytes"),
    ("lea_buffer input, 0, 14|ldind_r4|pop", "4 bytes at byte 6 of input1, which has 8"),
    ("lea_buffer data, 0, 8|ldc_i4 8|add|ldind_u1|pop", "at byte 16 of data"),
    ("lea_buffer rdata, 0, 0|ldind_u1|pop", "of rdata, which has 0"),
    ("ldnull|ldc_i4 1|stind_i4", "writes at 0, which is not an address"),
    ("lea_buffer shared_data, 0, 0|pop", "cannot address the location shared_data"),
    ("lea_gp 32, 0|pop", "only 32 general registers"),
    ("ldarg_3|pop", "there is no argument 3"),
    ("ldc_i4 1|ldc_i4 0|rem|pop", "division by zero"),
    ("call 0, f|pop|ret|f: ldarg_0", "there is no argument 0"),
    ("call 0, f|pop|ret|f: ret", "must end with one value on its stack, not 0"),
    (".output f32 [2] size=4", "output 1 has 4 bytes, but its type takes 8"),
]


@pytest.mark.parametrize(("code", "message"), FAULTS)
def test_faults(code, message):
    (found,) = errors(HEAD + code, dialect="1.9")
    assert found.startswith("function 0.0")
    assert message in found


@pytest.mark.parametrize(
    "code",
    [
        f"{shape(1, 1)}{IF}{shape(0, 1)}br end|there: {shape(0, 2)}end: {COPY}",
        # After one turn the address is out of bounds, but the loop does not end there.
        "lea_buffer data, 0, 16|there: ldc_i4 1|sub|dup|lea_buffer data, 0, 0|cgt|br_true there|"
        "ldind_i4|pop",
        "ldc_r4 nan|there: lea_buffer input, 0, 0|ldind_i4|br_true there|pop",
        f"call 0, f|pop|{COPY}|ret|f: {shape(0, 2)}{shape(1, 1)}ldnull",
        "ret|add",
    ],
)
def test_sound_code_has_no_errors(code):
    assert errors(HEAD + code) == []


def test_every_fault_is_listed_in_order_and_stops_the_run():
    text = ".function|lea_gp 40, 0|ldc_r4 1|add|ldnull|ldind_i"
    offsets = [error.split(":")[0] for error in errors(text)]
    assert offsets == [f"function 0.0, offset {offset}" for offset in (0, 11, 13)]
    with pytest.raises(FormatError, match=r"(?s)offset 0: lea_gp.*offset 11.*offset 13"):
        run(text)


def test_the_work_is_bounded():
    branches = "".join(f"dup|br_true to{n}|to{n}:|" for n in range(600))
    (found,) = errors(f".function|{'ldnull|' * 1000}{branches}nop", dialect="1.9")
    assert "too tangled to verify" in found
    text = ".function entrypoint=0 text_size=1|" * 5 + ".section .text|00"
    assert errors(text) == ["the file: the functions of module 0 overlap too much to be decoded"]


def test_warnings():
    findings = MACHINE.check(assembled(".function|ldc_i4 7|ldc_i4 2|rem"), Options())
    assert [(each.message, each.is_warning) for each in findings] == [
        ("rem: nncase's runtime does not give it this meaning", True),
        ("the function ends with a stack of depth 1", True),
    ]
