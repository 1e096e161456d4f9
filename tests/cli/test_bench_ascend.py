import json

import pytest

from nnkiln.demo import MODEL

COPY = """.chip {chip}
.input "x" GM(0, f32[4,8])
.task "copy" aiv0
    UB_COPY_IN UB(0, f32[4,8]) <- GM({address}, f32[4,8]) ; copy\x1b[2J
"""


@pytest.fixture
def tile_file(tmp_path):
    def write(chip="910b", address=0):
        (tmp_path / "copy.tile").write_text(COPY.format(chip=chip, address=address))
        return "copy.tile"

    return write


def test_a_model_gets_an_estimate_by_layer_and_a_trace(cli, tmp_path):
    (report,) = cli("bench", MODEL, "--target", "ascend", "--trace", "t.json", "--json").json()
    assert report["chip"] == "910b"
    assert report["calibrated"]
    assert not report["ran_on_hardware"]
    layers = report["layers"]
    total = report["launch_cycles"] + sum(layer["cycles"] for layer in layers)
    assert total == pytest.approx(report["cycles"], abs=len(layers))
    assert any("CONV_2D" in layer["name"] for layer in layers)
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    end = max(event["ts"] + event["dur"] for event in events if event["ph"] == "X")
    assert end == pytest.approx(report["microseconds"], abs=1e-3)


@pytest.mark.parametrize(("chip", "time"), [("950", " us)"), ("kirin9030", "is not published")])
def test_a_program_is_estimated_for_its_own_chip_with_the_caveats(cli, tile_file, chip, time):
    text = cli("bench", tile_file(chip)).out
    assert f"cycles on {chip} (" in text
    assert time in text
    assert "Nothing ran on hardware" in text
    assert "950 and kirin9030 are uncalibrated" in text
    assert "copy\\x1b" in text


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--chip", "950"], "the program is for 910b"),
        (["--compare"], "--compare does not apply"),
        (["--trace", "t.json", "copy.tile"], "--trace takes one model"),
        (["--trace", "absent/t.json"], "absent"),
    ],
)
def test_options_that_do_not_fit_are_refused(cli, tile_file, words, cause):
    assert cause in cli("bench", tile_file(), *words).refusal()


def test_a_faulty_program_leaves_no_trace(cli, tile_file, tmp_path):
    assert "copy.tile" in cli("bench", tile_file(address=4096), "--trace", "t.json").refusal()
    assert not (tmp_path / "t.json").exists()


def test_other_targets_have_no_trace(cli):
    refusal = cli("bench", MODEL, "--target", "reference", "--trace", "t.json").refusal()
    assert "only to the targets 'native' and 'ascend'" in refusal
