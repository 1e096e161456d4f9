"""All machines turn down bad texts and faulty code in the same way."""

import pytest

import nnkiln
from nnkiln.targets.machine import Options
from nnkiln.targets.machines import machine_for


def assembled(target, text):
    return machine_for(target).assemble(text.replace("|", "\n"), Options())


@pytest.mark.parametrize(
    ("target", "text"),
    [
        ("stackvm", ".function|" + "lea_gp 40, 0|pop|" * 12),
        ("v0", ".function f () locals=1|" + "discard %5|" * 12 + "return []"),
        ("ascend", ".chip 910b|.task t aiv0|" + "BAR_M|" * 12),
    ],
    ids=["stackvm", "v0", "ascend"],
)
def test_what_the_verifier_finds_is_a_format_error(target, text):
    with pytest.raises(nnkiln.FormatError, match="and 2 more, which `nnkiln check`") as caught:
        nnkiln.compile(assembled(target, text), target=target)
    assert len(str(caught.value).splitlines()) == 11


@pytest.mark.parametrize(
    ("target", "text", "number"),
    [
        ("stackvm", ".function|ldc_i4 {}", "0x" + "f" * 5000),
        ("v0", ".function f ()|discard %{}", "0x" + "f" * 5000),
        ("ascend", ".chip 910b|.input x GM(0, i8[{}])", "0x" + "f" * 5000),
        ("ascend", ".chip 910b|.input x GM(0, i8[1]) scale={}", "9" * 400),
    ],
    ids=["operand", "local", "size", "scale"],
)
def test_a_number_too_long_to_print_or_convert_is_refused(target, text, number):
    with pytest.raises(nnkiln.FormatError, match=r"line 2: a number of .* bits does not fit"):
        assembled(target, text.format(number))


@pytest.mark.parametrize("rest", ['"', '"a', '"a\\"', '"a" "; b', '\\"' * 500_000], ids=len)
def test_an_open_string_is_named_however_many_quotes_follow(rest):
    with pytest.raises(nnkiln.FormatError, match="line 1: a string is never closed"):
        assembled("v0", f".module {rest}")


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        (".input x GM(0, f32[2], strides=[1,1])", "must have 1 entries"),
        (".window w GM(0, f32[2,2], room=[4])", "must have 2 entries"),
        (".output y GM(0, f32[-1])", r"cannot have the shape \[-1\]"),
        (f".input x GM(0, f32[{'4294967295,' * 500}])", "at most 16 axes"),
        (".input x GM(0, i8[2]) scale=-1", "positive scale"),
        (".ranks -3", "1 to 1024 ranks"),
    ],
    ids=["strides", "room", "shape", "axes", "scale", "ranks"],
)
def test_the_tensors_of_a_tile_program_are_verified_when_it_is_loaded(declaration, message):
    with pytest.raises(nnkiln.FormatError, match=message):
        nnkiln.load(f".chip 910b\n{declaration}".encode())
