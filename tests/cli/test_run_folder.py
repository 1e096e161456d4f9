"""`nnkiln run MODEL FOLDER -o DIR`."""

import csv
import os
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from nnkiln.cli import scoring_on_ray
from support.tflite_models import Operator, Tensor, model


def fill(samples, root="samples"):
    for name, values in samples.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            np.save(file, np.float32(values))


def table():
    with Path("out/summary.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def saved(row):
    with np.load(Path("out", row["result"])) as archive:
        return [array.tolist() for array in archive.values()]


@pytest.fixture
def score(cli, echo_model):
    path = echo_model(("x", "float32", [3]))
    return lambda *words: cli("run", path, "samples", "-o", "out", "--target", "reference", *words)


def test_each_sample_gets_a_file_and_a_row_with_its_best_classes(score):
    fill({"10.npy": [1, 3, 2], "2.NPY": [0.5, -1, 0.25], "cats/é 1.npy": [0, 1, 2]})
    Path("names.txt").write_text("ant\n=SUM(A1)\n")
    outcome = score("--labels", "names.txt", "--top", "2")
    assert (outcome.status, outcome.out) == (0, "scored 3 of 3 samples; see out/summary.csv\n")
    assert outcome.err.count("taken to be the background") == 1
    assert Path("out/summary.csv").read_text(encoding="utf-8").splitlines() == [
        "sample,result,error,class 1,label 1,score 1,class 2,label 2,score 2",
        "2.NPY,2.NPY.npz,,0,background,0.5,2,'=SUM(A1),0.25",
        "10.npy,10.npy.npz,,1,ant,3,2,'=SUM(A1),2",
        "cats/é 1.npy,cats+é 1.npy.npz,,2,'=SUM(A1),2,1,ant,1",
    ]
    assert list(map(saved, table())) == [[[0.5, -1, 0.25]], [[1, 3, 2]], [[0, 1, 2]]]


def test_result_names_are_plain_and_differ_on_any_file_system(score):
    names = ["a/b", "a+b", "a%2Bb", "A/B", "é", "e\u0301", "-rf", "x\ny$(z)", os.fsdecode(b"\xff")]
    names += ["x" * 250, "x" * 251, f"{'é' * 100}/{'é' * 100}"]
    fill({f"{name}.npy": [index] * 3 for index, name in enumerate(names)})
    assert score().status == 0
    files = [row["result"] for row in table()]
    assert {path.name for path in Path("out").iterdir()} == {*files, "summary.csv"}
    assert len({unicodedata.normalize("NFC", name).lower() for name in files}) == len(names)
    assert {"%2Drf.npy.npz", "x%0Ay%24%28z%29.npy.npz", "%FF.npy.npz"} < set(files)
    assert sorted(saved(row)[0][0] for row in table()) == list(range(len(names)))


def test_bad_samples_are_named_and_the_rest_go_on(score):
    fill({name: [1, 2, 3] for name in ("a.npy", "b.npy", "e.npy")})
    assert score().status == 0
    Path("samples/b.npy").write_text("no array")
    fill({"c.npy": [1, 2]})
    Path("samples/d.npy").symlink_to("nowhere")
    outcome = score()
    assert (outcome.status, outcome.out) == (1, "scored 2 of 5 samples; see out/summary.csv\n")
    causes = {"b": "not a NumPy", "c": "does not fit", "d": "No such file"}
    for (name, cause), row in zip(causes.items(), table()[1:4], strict=True):
        assert f"samples/{name}.npy: {cause}" in outcome.err
        assert (row["result"], row["error"][: len(cause)]) == ("", cause)
    assert {path.stem for path in Path("out").iterdir()} == {"a.npy", "e.npy", "summary"}


def test_state_does_not_pass_from_one_sample_to_the_next(cli):
    x, old, new = (Tensor("float32", (1,)) for _ in range(3))
    handle, ten = Tensor("resource"), Tensor("float32", (1,), data=np.float32([10]))

    def opening(handle):
        return Operator("VAR_HANDLE", [], [handle], "VarHandle", {"shared_name": "total"})

    steps = [
        Operator("CALL_ONCE", [], [], "CallOnce", {"init_subgraph_index": 1}),
        opening(handle),
        Operator("READ_VARIABLE", [handle], [old]),
        Operator("ADD", [old, x], [new]),
        Operator("ASSIGN_VARIABLE", [handle, new], []),
    ]
    first = [opening(other := Tensor("resource")), Operator("ASSIGN_VARIABLE", [other, ten], [])]
    Path("total.tflite").write_bytes(model(steps, [x], [new], [first]))
    fill({"a.npy": [1], "b.npy": [2]})
    report = cli("run", "total.tflite", "samples", "-o", "out", "--json").json()
    assert [row["value"] for row in report["samples"]] == [11, 12]


def test_several_inputs_come_from_archives(cli, echo_model):
    path = echo_model(("a", "int32", [2, 2]), ("b", "float32", [1]))
    Path("samples").mkdir()
    np.savez("samples/one.npz", b=[0.5], a=[[1, 2], [3, 6]])
    assert cli("run", path, "samples", "-o", "out", "--target", "reference").status == 0
    (row,) = table()
    assert [row[key] for key in ("a min", "a mean", "a max", "b value")] == ["1", "3", "6", "0.5"]
    assert saved(row) == [[[1, 2], [3, 6]], [0.5]]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["samples"], "-o DIR"),
        (["samples", "-o", "samples/out"], "would pass for samples"),
        (["samples", "-o", "echo.tflite"], "cannot be made a folder"),
        (["samples", "-o", "out", "--range", "0,1"], "for images and audio"),
        (["samples/a.npy", "--ray"], "--ray scores a folder"),
        (["samples", "-o", "out", "--ray"], "pip install 'nnkiln[ray]'"),
    ],
)
def test_mistakes_in_the_job_stop_it(cli, echo_model, monkeypatch, words, cause):
    monkeypatch.setitem(sys.modules, "ray", None)
    fill({"a.npy": [1, 2, 3]})
    path = echo_model(("x", "float32", [3]))
    assert cause in cli("run", path, *words, "--target", "reference").refusal()
    assert not list(Path().glob("out/*"))


def test_a_local_cluster_is_private_whatever_the_environment_says(monkeypatch):
    environment = {"RAY_USAGE_STATS_ENABLED": "1"}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError), scoring_on_ray.scored_on_ray(None, []):
        pass
    assert environment == {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
