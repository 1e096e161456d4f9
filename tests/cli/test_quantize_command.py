import inspect
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from PIL import Image

import nnkiln
from nnkiln.demo import MODEL
from nnkiln.quantization import STEPS

RNG = np.random.default_rng(0)
WEIGHT = RNG.normal(size=(400, 3, 1, 1)).astype(np.float32)
DATA = RNG.uniform(-1, 1, (12, 3, 3, 3)).astype(np.float32)
UNTUNED = ["--calibration=minmax", *(f"--skip={step}" for step in STEPS)]


def expected(x):
    return np.einsum("oc,nchw->nohw", WEIGHT[:, :, 0, 0], x)


def write_model(path, shape):
    graph = helper.make_graph(
        [helper.make_node("Conv", ["x", "w"], ["y"])],
        "pointwise",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(WEIGHT, "w")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)


@pytest.fixture
def quantize(cli):
    write_model("float.onnx", ["batch", 3, 3, 3])
    np.save("data.npy", DATA)
    return lambda *words, model="float.onnx": cli("quantize", model, "-o", "out.tflite", *words)


@pytest.mark.parametrize("layout", [(), ("--layout", "nhwc")])
def test_the_report_describes_the_file(quantize, layout):
    report = quantize("data.npy", "--json", *layout, *UNTUNED).json()
    assert report["source"]["bytes"] == Path("float.onnx").stat().st_size
    assert report["destination"]["bytes"] == Path("out.tflite").stat().st_size

    (x,), (y,) = report["inputs"], report["outputs"]
    assert (x["dtype"], y["dtype"]) == ("int8", "int8")
    order = (0, 2, 3, 1) if layout else (0, 1, 2, 3)
    stored = np.clip(np.rint(DATA / x["scale"]) + x["zero_point"], -128, 127).astype(np.int8)
    run = nnkiln.compile("out.tflite", target="reference")
    got = np.concatenate([run(each[None]) for each in stored.transpose(order)]).astype(float)
    wanted = expected(DATA).transpose(order)
    noise = (got - y["zero_point"]) * y["scale"] - wanted
    (output,) = report["check"]["outputs"]
    snr_db = 20 * np.log10(np.linalg.norm(wanted) / np.linalg.norm(noise))
    assert output["snr_db"] == pytest.approx(snr_db, abs=0.05)
    assert (snr_db > 30, report["check"]["samples"]) == (True, 12)


def test_pictures_are_prepared_alike_from_python(quantize):
    Path("photos").mkdir()
    for index in range(4):
        Image.new("RGB", (5 + index, 5), (255, 85 * index, 0)).save(f"photos/{index}.png")
    write_model("float.onnx", [1, 3, 2, 2])
    outcome = quantize("photos", "--range", "-1,1", "--calibration", "minmax")
    assert outcome.err.splitlines() == [
        "note: 0.png: 5x5 image stretched bilinearly to 2x2, RGB, NCHW",
        "note: 0.png: pixels scaled to -1..1",
    ]
    assert re.search(r"input +x +int8\[1,3,2,2\] +0.00784314 ", outcome.out)
    assert "on 4 samples: signal-to-noise ratio" in outcome.out
    photos = nnkiln.load_samples("photos", range=(-1, 1))
    nnkiln.quantize("float.onnx", photos, calibration="minmax").save("python.tflite")
    assert Path("python.tflite").read_bytes() == Path("out.tflite").read_bytes()


@pytest.mark.parametrize(
    ("words", "dtype", "said"),
    [
        (["data.npy", "--scheme", "int16x8"], "int16", "int16x8"),
        (["data.npy", "--io", "float"], "float32", "12 samples"),
        (["data.npy", "--keep", "Conv"], "int8", "stays float"),
        (["--scheme", "dynamic"], "float32", "a random input"),
        (["data.npy", "--scheme", "float16"], "float32", "12 samples"),
    ],
)
def test_options(quantize, words, dtype, said):
    outcome = quantize(*words, *UNTUNED)
    assert said in outcome.out, outcome.err
    assert nnkiln.load("out.tflite").inputs[0].dtype == dtype


def test_the_size_includes_external_data(quantize):
    onnx.save(onnx.load("float.onnx"), "split.onnx", save_as_external_data=True, location="w.bin")
    report = quantize("--scheme", "float16", "--json", model="split.onnx").json()
    assert report["source"]["bytes"] == Path("split.onnx").stat().st_size + WEIGHT.nbytes


def test_steps_can_be_skipped(quantize):
    def tried(*words):
        return {each["step"] for each in quantize("data.npy", "--json", *words).json()["trials"]}

    assert tried() - tried("--skip", "bias") == {"bias"}


def test_every_option_of_the_function_is_one_of_the_command(cli):
    names = set(inspect.signature(nnkiln.quantize).parameters)
    names -= {"model", "samples", "progress", "on_trial"}
    offered = set(re.findall(r"--(?:no-)?([\w-]+)", cli("quantize", "--help").out))
    repeated = {"shapes": "shape", "limits": "limit"}
    assert {repeated.get(name, name).replace("_", "-") for name in names} <= offered


def test_open_sizes_are_asked_for(quantize):
    write_model("open.onnx", ["batch", 3, "height", "width"])
    assert "--shape x=batch,3,height,width" in quantize("data.npy", model="open.onnx").refusal()
    report = quantize(
        "data.npy", "--shape", "4,3,3,3", "--json", *UNTUNED, model="open.onnx"
    ).json()
    assert (report["inputs"][0]["shape"], report["check"]["samples"]) == ([4, 3, 3, 3], 3)


@pytest.mark.parametrize(
    ("model", "words", "cause"),
    [
        ("float.onnx", [], "needs samples"),
        ("float.onnx", ["absent"], "absent: no such file"),
        ("float.onnx", ["arrays"], "1.npy"),
        ("float.onnx", ["nan.npy"], "nan.npy[1]"),
        ("float.onnx", ["data.npy", "--keep", "absent"], "absent"),
        ("float.onnx", ["data.npy", "--range", "0,1"], "for images and audio"),
        ("float.onnx", ["data.npy", "-o", "out.onnx"], "must end in .tflite or .circle"),
        ("float.onnx", ["data.npy", "-o", "absent/out.tflite"], "cannot be written"),
        ("out.tflite", ["data.npy"], "the float model itself"),
        (MODEL, ["--scheme", "dynamic"], "quantised already"),
        (MODEL, ["--layout", "nhwc"], "only to ONNX"),
    ],
)
def test_a_failure_leaves_the_output_untouched(quantize, model, words, cause):
    Path("arrays").mkdir()
    np.save("arrays/0.npy", DATA[0])
    Path("arrays/1.npy").write_text("damaged")
    np.save("nan.npy", [DATA[0], DATA[1] * np.nan])
    Path("out.tflite").write_bytes(MODEL.read_bytes())
    before = sorted(Path().iterdir())
    assert cause in quantize(*words, model=model).refusal()
    assert Path("out.tflite").read_bytes() == MODEL.read_bytes()
    assert sorted(Path().iterdir()) == before
