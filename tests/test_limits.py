"""Each limit refuses early, says how to raise it, and can be raised."""

import json
import subprocess
import sys

import numpy as np
import pytest

import nnkiln
from nnkiln import Limits
from nnkiln.cli import main
from support import excessive_models as models

# For each limit: models, their arguments when past the default, and when past the low value.
CASES = {
    "tensor_bytes": ("negation", [(2 * models.NEARLY_4_GB,)], [(100,)], 399),
    "arena_bytes": ("sums", [models.NEARLY_4_GB], [100], 1199),
    "folded_bytes": ("doubling", [20], [8], 1000),
    "rank": ("negation", [(1,) * 17], [(1,) * 3], 2),
    "nodes": ("nested", [20, 2], [3, 2], 5),
    "nesting": ("nested", [33], [3], 2),
    "turns": ("growing", [10**9], [5], 4),
}
FORMATS = ["tflite", "onnx"]

UNDER_A_CAP = """
import json, resource, sys, time
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
import nnkiln.api, nnkiln.targets.native.compiling
for path in sys.argv[1:]:
    start = time.process_time()
    try:
        nnkiln.compile(path)
    except nnkiln.LimitError as error:
        print(json.dumps([path, str(error), time.process_time() - start]))
"""


def past_the_defaults(folder):
    """Writes the files, and returns the limit that each is past."""
    files = {
        f"{limit}.{format}": getattr(models, f"{format}_{kind}")(*arguments)
        for limit, (kind, arguments, _, _) in CASES.items()
        for format in FORMATS
    }
    files["folded_bytes.sparse.onnx"] = models.onnx_sparse(models.NEARLY_4_GB)
    files["file_bytes.external.onnx"] = models.onnx_external(20, 1 << 28)
    files |= {f"file_bytes.{format}": files[f"rank.{format}"] for format in FORMATS}
    for name, data in files.items():
        (folder / name).write_bytes(data)
    for name in ("weights.bin", "file_bytes.tflite", "file_bytes.onnx"):
        with (folder / name).open("ab") as file:
            file.truncate(20 << 30)  # It is a hole, and takes no room.
    return {str(folder / name): name.partition(".")[0] for name in files}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_refusals_need_less_than_2_gb(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    expected = past_the_defaults(tmp_path)
    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *expected], capture_output=True)
    assert done.stderr.decode() == ""
    messages = {path: text for path, text, _ in map(json.loads, done.stdout.splitlines())}
    print(done.stdout.decode())  # `pytest -s` shows the seconds that each took.
    for path, limit in expected.items():
        assert (
            f"{limit}={getattr(Limits(), limit):,}; raise it with --limit {limit}="
            in messages[path]
        )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("limit", CASES)
def test_a_model_past_a_low_limit_passes_a_higher_one(limit, format):
    kind, _, arguments, low = CASES[limit]
    data = getattr(models, f"{format}_{kind}")(*arguments)
    with pytest.raises(nnkiln.LimitError, match=f"{limit}={low:,};"):
        nnkiln.compile(data, limits=Limits(**{limit: low}))
    assert nnkiln.compile(data).arena_bytes > 0


@pytest.mark.parametrize("format", FORMATS)
def test_limits_go_up_to_their_ceilings(format):
    x = np.ones((1,) * 32, np.float32)
    data = getattr(models, f"{format}_negation")(x.shape)
    assert nnkiln.compile(data, limits=Limits(rank=32))(x).item() == -1
    data = getattr(models, f"{format}_nested")(64)
    assert nnkiln.compile(data, limits=Limits(nesting=64))(x.ravel()) == -1


def test_weights_and_external_data_count(tmp_path):
    data = models.onnx_external(2, 1000)
    (path := tmp_path / "m.onnx").write_bytes(data)
    np.ones(2000, np.float32).tofile(tmp_path / "weights.bin")
    size = len(data) + 8000
    with pytest.raises(nnkiln.LimitError, match=f"external data: {size:,} is over"):
        nnkiln.load(path, limits=Limits(file_bytes=size - 1))
    model = nnkiln.load(path, limits=Limits(file_bytes=size))
    with pytest.raises(nnkiln.LimitError, match="weight_bytes=3,999"):
        nnkiln.compile(model, limits=Limits(weight_bytes=3999))


WAYS_IN = {
    "compile": lambda model, _, **limits: nnkiln.compile(model, **limits),
    "build": lambda model, to, **limits: nnkiln.build(model, to, emit="c", **limits),
    "quantize": lambda model, _, **limits: nnkiln.quantize(model, [np.ones(100)], **limits),
    "compare": lambda model, _, **limits: nnkiln.compare(model, model, **limits),
    "save": lambda model, to, **limits: model.save(to / "m.tosa", **limits),
}


@pytest.mark.parametrize("way", WAYS_IN.values(), ids=WAYS_IN)
def test_a_model_keeps_its_limits_unless_others_are_given(way, tmp_path):
    model = nnkiln.load(models.tflite_negation((100,)), limits=Limits(tensor_bytes=399))
    with pytest.raises(nnkiln.LimitError, match="tensor_bytes=399"):
        way(model, tmp_path)
    way(model, tmp_path, limits=Limits())


def test_later_shapes_and_the_cache_respect_limits(tmp_path, monkeypatch):
    monkeypatch.setenv("NNKILN_CACHE", str(tmp_path / "cache"))
    data, x = models.onnx_negation(["N"]), np.ones(100, np.float32)
    nnkiln.compile(data)(x)
    for _ in ("cold", "warm"):
        run = nnkiln.compile(data, limits=Limits(tensor_bytes=399))
        with pytest.raises(nnkiln.LimitError):
            run(x)
        np.testing.assert_array_equal(run(x[:99]), -x[:99])


def test_the_commands_take_limits(tmp_path, capsys):
    (path := tmp_path / "m.tflite").write_bytes(models.tflite_negation((1000,)))
    command = ["convert", str(path), str(tmp_path / "m.tosa"), "--limit"]
    assert main([*command, "tensor_bytes=3K"]) == 2
    assert "tensor_bytes=3,072" in capsys.readouterr().err
    assert main([*command, "tensor_bytes=4K"]) == 0
    for wrong in ("size=1", "rank", "rank=0", "rank=33", "nodes=-1"):
        assert main([*command, wrong]) == 2


@pytest.mark.parametrize(
    "wrong", [{"depth": 0}, {"rank": True}, {"nodes": 1.5}, {"nodes": None}, {"seconds": np.nan}]
)
def test_a_limit_is_a_positive_number(wrong):
    with pytest.raises(nnkiln.OptionError, match="must be a positive"):
        Limits(**wrong)
