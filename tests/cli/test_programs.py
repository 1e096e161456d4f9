"""asm, disasm, check and debug, and the other commands on the machines' files."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pytest

import nnkiln.demo
from support.outside import shared

DEMO = Path(nnkiln.demo.__file__).parent
DOUBLING = """
.function "main" (f32[2], i8[]) -> (f32[2])
    trace %0
    call "double", [%0], [%2]
    cond_break %1
    call "double", [%2], [%3]
    return [%3]
.function "double" (f32[2]) -> (f32[2])
    clone %0, %1
    add_f %0, %0, %1
    return [%1]
"""
COUNTING = """
.kmodel dialect=1.0
.output i32 [1]
    lea_buffer output, 0, 0
    ldc_i4 0
again:
    ldc_i4 3
    add
    dup
    ldc_i4 10
    clt
    br_true again
    break
    stind_i4
"""


@pytest.fixture
def assembled(cli):
    def assemble(text, name, encoding="utf-8"):
        Path("program.s").write_text(text, encoding)
        outcome = cli("asm", "program.s", "-o", name)
        assert outcome.status == 0, outcome.err
        return name

    return assemble


@pytest.fixture
def debug(cli, assembled):
    def session(commands, stop=0):
        np.save("x.npy", np.array([1, 2], np.float32))
        np.save("stop.npy", np.int8(stop))
        return cli("debug", assembled(DOUBLING, "p.emod"), "x.npy", "stop.npy", "-c", commands)

    return session


@pytest.mark.parametrize("name", ["digits.emod", "digits.kmodel"])
def test_a_model_is_converted_listed_assembled_checked_and_run(cli, assembled, name):
    (check,) = cli("convert", DEMO / "digits.tflite", name, "--json").json()["checks"]
    assert check["largest_difference"] <= (name == "digits.kmodel")
    listing = cli("disasm", name).out
    assert "; node 0 (CONV_2D)" in listing
    assert Path(assembled(listing, f"again-{name}")).read_bytes() == Path(name).read_bytes()
    assert cli("check", name, "--json").json()["findings"] == []
    assert cli("inspect", name, "--json").json()["details"]
    best = [
        cli("run", model, DEMO / "sample.png", "--json").json()["outputs"][0]["top"][0]["index"]
        for model in (name, DEMO / "digits.tflite")
    ]
    assert best[0] == best[1]


def test_a_quantised_kmodel_comes_with_a_note(cli):
    outcome = cli("convert", DEMO / "digits.tflite", "digits.kmodel")
    assert "no integer convolution" in outcome.err
    assert "largest difference" in outcome.out


def test_a_kmodel_moves_between_dialects_and_to_tosa(cli):
    cli("convert", DEMO / "digits.tflite", "old.kmodel", "--dialect", "1.0")
    for name in ("new.kmodel", "new.emod"):
        (check,) = cli("convert", "old.kmodel", name, "--json").json()["checks"]
        assert check["largest_difference"] == 0
    assert cli("disasm", "old.kmodel").out.startswith(".kmodel dialect=1.0")
    assert cli("disasm", "new.kmodel").out.startswith(".kmodel dialect=1.9")


def test_a_dialect_that_nothing_can_have_is_refused(cli, assembled):
    words = ("convert", assembled(COUNTING, "p.kmodel"), "p.emod", "--source-dialect", "1.0")
    assert ".emod files have no dialects" in cli(*words, "--dialect", "1.9").refusal()


def test_what_an_older_dialect_lacks_is_compiled_again(cli):
    sample = shared("samples/kmodel/resnet8_f32_v1_9.kmodel")
    outcome = cli("convert", sample, "old.kmodel", "--dialect", "1.0", "--json")
    assert "lifted and compiled again" in outcome.err
    assert outcome.json()["checks"][0]["largest_difference"] < 1e-5


def test_text_as_windows_saves_it_assembles_alike(assembled):
    plain = assembled(COUNTING, "plain.kmodel")
    saved = assembled(COUNTING.upper().replace("\n", "\r\n"), "SAVED.KMODEL", "utf-16")
    assert Path(saved).read_bytes() == Path(plain).read_bytes()


def test_a_mistake_in_the_text_names_its_line_and_writes_nothing(cli):
    Path("p.s").write_text(COUNTING.replace("dup", "dupe"))
    message = cli("asm", "p.s", "-o", "p.kmodel").refusal()
    assert "p.s: line 9: there is no instruction 'dupe'; did you mean dup?" in message
    assert "must end in .kmodel" in cli("asm", "p.s", "-o", "p.tflite").refusal()
    assert [path.name for path in Path().iterdir()] == ["p.s"]


def test_check_fails_on_errors_but_not_on_warnings(cli, assembled):
    warned = cli("check", assembled(COUNTING, "p.kmodel"))
    assert (warned.status, warned.out.splitlines()[-1]) == (0, "p.kmodel: 0 errors, 1 warning")
    faulty = cli("check", assembled(COUNTING.replace("dup", "nop"), "p.kmodel"), "--json")
    assert faulty.status == 1
    assert "offset" in json.loads(faulty.out)["findings"][0]["place"]
    assert "not a program" in cli("check", DEMO / "digits.tflite").refusal()


@pytest.mark.parametrize(("text", "name"), [(COUNTING, "p.kmodel"), (DOUBLING, "p.emod")])
def test_check_finds_an_error_in_a_file_that_was_cut_short(cli, assembled, text, name):
    path = Path(assembled(text, name))
    path.write_bytes(path.read_bytes()[:60])
    outcome = cli("check", name, "--json")
    assert outcome.status == 1
    assert json.loads(outcome.out)["findings"][0]["place"] == "the file"


def test_run_takes_code_with_branches_imports_and_limits(cli, assembled):
    counting = assembled(COUNTING, "p.kmodel")
    assert cli("run", counting, "--json").json()["outputs"][0]["values"] == [12]
    assert "offset" in cli("run", counting, "--max-steps", 5).refusal()
    assert "stackvm" in cli("run", counting, "--target", "native").refusal()
    text = """.function "main" (f32[2]) -> (f32[2])
        call_import 0, [%0], [%1]
        return [%1]
    .import "root" (f32[2]) -> (f32[2])"""
    np.save("x.npy", np.array([4, 9], np.float32))
    words = ("run", assembled(text, "p.emod"), "x.npy", "--json", "--import")
    assert cli(*words, "root=numpy:sqrt").json()["outputs"][0]["values"] == [2, 3]
    assert "no Python function" in cli(*words, "root=numpy:nothing").refusal()


def test_trace_prints_and_cond_break_stops_only_if_true(debug):
    passed, stopped = debug("continue").out, debug("continue; print %2", stop=1).out
    assert "trace at function main, offset 0: float32[2] 1.0 2.0" in passed
    assert "break at" not in passed
    assert passed.endswith("finished\noutput_0 = float32[2] 4.0 8.0\n")
    assert "break at function main" in stopped
    assert stopped.endswith("%2 = float32[2] 2.0 4.0\n")


def test_step_enters_a_call_and_next_and_finish_leave_it(debug):
    assert debug("step 2").out.splitlines()[-1].startswith("function double, offset 0: clone")
    for commands in ("step; next", "step 2; finish"):
        assert "cond_break" in debug(commands).out.splitlines()[-1]


@pytest.mark.parametrize("place", ["add_f", "ADD_F", "double:5", "double:L5", "double:@5"])
def test_a_breakpoint_stops_each_time_until_it_is_deleted(debug, place):
    out = debug(f"break {place}; c; c; where; save %0 saved.npy; restart; delete; c").out
    assert out.count("function double, offset 5: add_f") == 3
    assert np.load("saved.npy").tolist() == [2, 4]
    assert out.endswith("float32[2] 4.0 8.0\n")


@pytest.mark.parametrize("place", ["3", "L3", "main:3", "CALL"])
def test_a_breakpoint_is_deleted_in_the_words_that_set_it(debug, place):
    outcome = debug(f"break {place}; delete {place}; break; c")
    assert outcome.status == 0
    assert "breakpoints: none" in outcome.out
    assert outcome.out.endswith("float32[2] 4.0 8.0\n")


def test_print_leaves_out_no_element(cli, assembled):
    np.save("x.npy", np.arange(2000, dtype=np.int32))
    program = assembled('.function "main" (i32[2000]) -> (i32[2000])\nreturn [%0]', "p.emod")
    out = cli("debug", program, "x.npy", "-c", "print %0").out
    assert out[out.rindex("[") :].strip("[]\n").split() == [str(n) for n in range(2000)]


def test_a_fault_leaves_its_operands_on_the_stack(cli, assembled):
    program = assembled(COUNTING.replace("ldc_i4 3\n    add", "ldc_i4 0\n    div"), "p.kmodel")
    outcome = cli("debug", program, "-c", "continue; print stack")
    assert ": div: " in outcome.err
    assert outcome.out.endswith("stack = ('output0+0', 0, 0)\n")


@pytest.mark.parametrize("name", ["digits.emod", "digits.kmodel"])
def test_a_limit_chooses_the_machine_and_its_error_names_the_layer(cli, name):
    cli("convert", DEMO / "digits.tflite", name, "--no-check")
    executed = cli("debug", name, "-c", "trace; step 200").out.splitlines()[1:]
    steps = next(n for n, line in enumerate(executed) if n and "; node 0 (CONV_2D)" in line)
    position, mnemonic = re.match(r" *(.*?): (\S+)", executed[steps]).groups()
    outcome = cli("run", name, DEMO / "sample.png", "--max-steps", steps)
    assert outcome.status == 2
    assert f"{position}, from node 0 (CONV_2D): {mnemonic}: the limit of {steps}" in outcome.err


def test_commands_come_from_standard_input(cli, assembled, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("trace\ncontinue\nstack\nquit\nhelp\n"))
    out = cli("debug", assembled(COUNTING, "p.kmodel")).out
    assert out.count(": br_true") == 4
    assert "break at" in out
    assert ", 12)" in out
    assert "lists the commands" not in out


@pytest.mark.parametrize(
    "commands",
    [
        "jump",
        "step x",
        "step 1 2",
        "print %9",
        "break a:b",
        "break add_ff",
        "break 1",
        "break triple:0",
        "delete 0",
        "delete 7",
        "c; c",
        "print '",
        "trace 2",
    ],
)
def test_a_bad_command_is_explained_and_the_session_goes_on(debug, commands):
    outcome = debug(f"{commands}; help")
    assert (outcome.status, outcome.err.count("nnkiln: ")) == (2, 1)
    assert "lists the commands" in outcome.out
