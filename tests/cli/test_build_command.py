from pathlib import Path

import pytest

from nnkiln.demo import MODEL
from support.onnx_text import parsed


def test_the_report_has_the_same_figures_as_text_and_as_json(cli):
    words = ("build", MODEL, "--cpu", "Cortex-M0+", "--name", "net", "-o", "a/b", "--ram", "64KB")
    report, text = cli(*words, "--json").json(), cli(*words).out
    assert report["files"] == ["a/b/net.h", "a/b/net.o"]
    assert f"net_ARENA_BYTES {report['arena_bytes']}\n" in Path("a/b/net.h").read_text()
    assert report["flash_bytes"] == report["weights_bytes"] + report["code_bytes"]
    for key in ("arena_bytes", "stack_bytes", "flash_bytes", "weights_bytes", "code_bytes"):
        assert f" {report[key]:,} bytes" in text
    assert report["peak_layers"][0] in text


def test_c_needs_no_cpu_and_claims_no_stack(cli, echo_model):
    words = ("build", echo_model(("x", "float32", (-1, 3))), "--emit", "c", "--shape", "x=4,3")
    report = cli(*words, "--json").json()
    assert (report["files"], report["stack_bytes"]) == (["echo.h", "echo.c"], None)
    assert report["outputs"][0]["shape"] == [4, 3]
    assert "depend on your C compiler" in cli(*words).out


def test_every_blocker_is_listed_at_once(cli, echo_model):
    path = echo_model(("x", "float32", (3,)), custom_ops=("First", "Second"))
    message = cli("build", path, "--cpu", "cortex-m4").refusal()
    assert "First" in message
    assert "Second" in message


def test_floats_in_software_get_a_note_where_an_fpu_could_help(cli):
    model = parsed("g (float[3] x) => (float[3] y) { y = Mul(x, x) }")
    Path("m.onnx").write_bytes(model.SerializeToString())
    assert "--float-abi hard" in cli("build", "m.onnx", "--cpu", "cortex-m4").err
    assert not cli("build", "m.onnx", "--cpu", "cortex-m4", "--float-abi", "hard").err
    assert not cli("build", "m.onnx", "--cpu", "cortex-m0plus").err


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Div"])
def test_the_report_says_whether_floats_are_computed_in_software(cli, op):
    model = parsed(f"g (float[3] x, float[3] z) => (float[3] y) {{ y = {op}(x, z) }}")
    Path("m.onnx").write_bytes(model.SerializeToString())
    for cpu, in_software in (("cortex-m4", True), ("rv32imc", True), ("rv32imafc", False)):
        words = ("build", "m.onnx", "--cpu", cpu)
        assert cli(*words, "--json").json()["software_floats"] == in_software
        assert ("computed in software" in cli(*words).out) == in_software


def test_a_miss_writes_nothing(cli, echo_model):
    path = echo_model(("x", "float32", (30,)))
    message = cli("build", path, "--cpu", "rv32imc", "--ram", "16", "--flash", "2").refusal()
    assert "RAM is" in message
    assert "flash is" in message
    assert list(Path().iterdir()) == [Path(path.name)]
