import json
from pathlib import Path

import numpy as np
import pytest

from support.tflite_models import Operator, Tensor, const, model


@pytest.fixture
def compare(cli):
    """Compares a model that multiplies by 1 with one that multiplies by 1.25."""
    for name, factor in (("a", 1), ("b", 1.25)):
        x, y = Tensor("float32", (1, 4), name="x"), Tensor("float32", (1, 4), name="y\x1b<b>")
        product = Operator("MUL", [x, const([factor], "float32")], [y], "Mul")
        Path(f"{name}.tflite").write_bytes(model([product]))
    return lambda *words: cli("compare", "a.tflite", "b.tflite", "--target", "reference", *words)


def test_the_report_names_the_layer_and_says_that_inputs_are_random(compare):
    outcome = compare()
    assert outcome.status == 0
    assert "first to differ: 0 MUL y\\x1b<b>" in outcome.out
    assert "12.0 dB" in outcome.out
    assert "8 seeded random samples" in outcome.out
    assert "no samples were given" in outcome.err


@pytest.mark.parametrize(("tolerance", "status"), [(0.26, 0), (0.24, 1), (-1, 2)])
def test_the_tolerance_sets_the_exit_status(compare, tolerance, status):
    assert compare("--tolerance", tolerance).status == status


def test_json_has_the_graph_the_options_of_each_side_and_both_accuracies(compare):
    np.save("samples.npy", np.eye(4, dtype=np.float32))
    Path("truth.txt").write_text("ant\nbee\ncat\nant\n")
    Path("labels.txt").write_text("ant\nbee\ncat\ndog\n")
    words = "samples.npy --truth truth.txt --labels labels.txt --rounding litert,micro --json"
    report = compare(*words.split()).json()
    assert [(report[x]["rounding"], report[x]["accuracy"]) for x in "ab"] == [
        ("litert", 0.75),
        ("micro", 0.75),
    ]
    assert [(x["operator"], x["shape"], x["inputs"]) for x in report["layers"]] == [
        ("INPUT", [1, 4], []),
        ("MUL", [1, 4], [0]),
    ]


def test_a_page_is_written_even_beyond_the_tolerance_but_not_after_a_mistake(compare):
    assert "no such file" in compare("absent", "--html", "page.html").refusal()
    assert not Path("page.html").exists()
    outcome = compare("--html", "page.html", "--tolerance", 0, "--json")
    assert (outcome.status, json.loads(outcome.out)["is_within"]) == (1, False)
    assert "MUL" in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [("--cpu a,b,c", "more than one value"), ("--range 0,1", "prepare SAMPLES")],
)
def test_a_mistake_is_named(compare, words, message):
    assert message in compare(*words.split()).refusal()
