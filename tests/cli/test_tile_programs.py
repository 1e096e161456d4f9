"""The commands on Ascend's tile programs."""

import re
from pathlib import Path

import numpy as np
import pytest

import nnkiln
import nnkiln.demo

DEMO = Path(nnkiln.demo.__file__).parent
MANUAL = (Path(__file__).parents[2] / "docs" / "ascend.md").read_text("utf-8")
DOUBLING = re.search(r"```text file=double.tile\n(\.chip.*?)```", MANUAL, re.DOTALL)[1]
X = np.arange(32, dtype=np.float32).reshape(4, 8)


@pytest.fixture
def doubling(cli):
    Path("double.tile").write_text(DOUBLING)
    np.save("x.npy", X)
    return "double.tile"


@pytest.mark.parametrize("chip", ["910b", "950", "KIRIN9030"])
def test_a_model_is_converted_checked_listed_and_run(cli, chip):
    report = cli("convert", DEMO / "digits.tflite", "d.tile", "--chip", chip, "--json").json()
    assert report["checks"][0]["largest_difference"] == 0
    assert cli("inspect", "d.tile", "--json").json()["details"]["chip"] == chip.lower()
    assert cli("check", "d.tile", "--json").json()["findings"] == []
    assert cli("disasm", "d.tile").out == Path("d.tile").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("comments", [1, 100])
def test_a_text_as_editors_save_it_runs(cli, doubling, encoding, comments):
    text = "; doubles x\n" * comments + DOUBLING.replace("MULS", "muls").replace(".chip", ".CHIP")
    Path("SAVED.TILE").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert cli("asm", "SAVED.TILE", "-o", "normal.tile").status == 0
    for name in ("SAVED.TILE", "normal.tile"):
        assert cli("run", name, "x.npy", "-o", "y.npy").status == 0
        np.testing.assert_array_equal(np.load("y.npy"), 2 * X)


def test_check_names_the_flag_that_is_missing(cli):
    Path("racy.tile").write_text(re.sub(r".*source=V.*\n", "", DOUBLING))
    outcome = cli("check", "racy.tile")
    assert outcome.status == 1
    assert all(word in outcome.out for word in ("MULS", "UB_COPY_OUT", "source=V, target=MTE3"))


def test_the_debugger_shows_the_operands_and_the_buffers(cli, doubling):
    commands = "break muls; continue; save operand0 a.npy; step; save wrote0 b.npy; continue"
    outcome = cli("debug", doubling, "x.npy", "-c", commands)
    assert "function double, offset 3: MULS" in outcome.out
    assert outcome.out.endswith("y = float32[4,8] 0.0 2.0 4.0 6.0 8.0 10.0 ...\n")
    np.testing.assert_array_equal([np.load("a.npy"), np.load("b.npy")], [X, 2 * X])


def test_a_chip_that_does_not_apply_is_refused(cli, doubling):
    model, picture = DEMO / "digits.tflite", DEMO / "sample.png"
    assert "is for 910b" in cli("run", doubling, "x.npy", "--chip", "950").refusal()
    assert "only to the target 'ascend'" in cli("run", model, picture, "--chip", "950").refusal()
    assert (
        "only to the target 'ascend'" in cli("convert", model, "d.emod", "--chip", "950").refusal()
    )
    with pytest.raises(nnkiln.OptionError, match="'910b', '950', 'kirin9030'"):
        nnkiln.compile(model, target="ascend", chip="310")
