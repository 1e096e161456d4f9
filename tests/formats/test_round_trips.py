"""Models survive the way from .tflite to .circle and back."""

import io
import zipfile

import pytest

import nnkiln
from nnkiln import formats
from nnkiln.seeded import seeded_inputs
from support import engines
from support.file_contents import contents
from support.layer_cases import FAMILIES
from support.outside import SHARED, shared
from support.tflite_models import is_circle, schema, unpack

REAL_MODELS = sorted(path.stem for path in SHARED.glob("models/*.tflite")) or ["mlperf_kws_int8"]
# LiteRT cannot run these as they are: one has MediaPipe's own operators, and the other has biases
# with the axis of their filter, which the writer repairs.
NOT_IN_LITERT = ("mediapipe_face_landmark_attention_f16", "tflm_person_detect_int8")
NEEDS_DEFAULT_KERNELS = ("mediapipe_selfie_segmentation_f16",)


def converted(data, format):
    return formats.to_bytes(nnkiln.load(data).module, format)


def assert_identical(got, expected):
    assert [(y.dtype, y.shape, y.tobytes()) for y in got] == [
        (y.dtype, y.shape, y.tobytes()) for y in expected
    ]


def round_trip(data):
    """Checks both files with their makers' bindings, and returns the .tflite."""
    circle = converted(data, "circle")
    tflite = converted(circle, "tflite")
    assert (circle[4:8], tflite[4:8]) == (b"CIR0", b"TFL3")
    assert contents(circle) == contents(tflite) == contents(data)
    assert converted(data, "tflite") == tflite
    assert converted(tflite, "circle") == circle
    return tflite


def holds(format, data):
    try:
        converted(data, format)
    except nnkiln.UnsupportedError:
        return False
    return True


@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_one_operator(family):
    case = family.case(0)
    if is_circle(case.data):
        assert contents(converted(case.data, "circle")) == contents(case.data)
        return
    if not holds("tflite", case.data):
        with pytest.raises(RuntimeError):
            engines.litert(case.data, case.inputs)
        assert contents(converted(case.data, "circle")) == contents(case.data)
        return
    if holds("circle", case.data):
        result = round_trip(case.data)
    else:
        result = converted(case.data, "tflite")
        assert contents(result) == contents(case.data)
        assert {"INT2", "FLOAT8_E4M3FN", "FLOAT8_E5M2"} & type_names(case.data)
    if case.expected is None:
        expected = engines.litert(case.data, case.inputs)
        assert_identical(engines.litert(result, case.inputs), expected)


def type_names(data):
    codes = {tensor.type for graph in unpack(data).subgraphs for tensor in graph.tensors}
    return {
        name for name, code in vars(schema().TensorType).items() if name.isupper() and code in codes
    }


@pytest.mark.parametrize("name", REAL_MODELS)
def test_real_model(name):
    data = shared(f"models/{name}.tflite").read_bytes()
    result = round_trip(data)
    assert associated_files(result) == associated_files(data)
    if name in NOT_IN_LITERT:
        return
    inputs = seeded_inputs(nnkiln.load(data).inputs)
    kernels = "AUTO" if name in NEEDS_DEFAULT_KERNELS else "BUILTIN_REF"
    assert_identical(engines.litert(result, inputs, kernels), engines.litert(data, inputs, kernels))


def test_micro_runs_the_model_that_litert_refuses():
    data = shared("models/tflm_person_detect_int8.tflite").read_bytes()
    inputs = seeded_inputs(nnkiln.load(data).inputs)
    result = converted(converted(data, "circle"), "tflite")
    assert_identical(engines.micro(result, inputs), engines.micro(data, inputs))


def associated_files(data):
    if not zipfile.is_zipfile(io.BytesIO(data)):
        return {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}
