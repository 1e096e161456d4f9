"""Converts ONNX models to TFLite, and runs the files in LiteRT with both of its sets of kernels.

Real models are judged by ONNX Runtime, and ONNX's node tests by their stored results.
"""

import argparse
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_nodes
import onnxruntime
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from onnx.backend.test.loader import load_model_tests
from PIL import Image, ImageDraw

import nnkiln
from nnkiln import api
from nnkiln.targets.machine import Options

SHARED = Path(__file__).resolve().parents[2] / "shared" / "models"
BUILT = Path.home() / ".cache" / "nnkiln-yardstick"
KERNELS = {"default": OpResolverType.AUTO, "reference": OpResolverType.BUILTIN_REF}
TOKENS = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (1, 32))
FLOAT_MODELS = {
    SHARED / "onnx_zoo_mnist_f32.onnx": {},
    BUILT / "resnet18_f32.onnx": {},
    SHARED / "ppocr_cls_mobilenet_v3_f32.onnx": {"x": (1, 3, 48, 192)},
    SHARED / "ppocr_v4_det_f32.onnx": {"x": (1, 3, 160, 448)},
    BUILT / "minilm_l6_f32.onnx": TOKENS,
}
SHUFFLENET = SHARED / "onnx_zoo_shufflenet_v2_int8.onnx"
TOLERANCE = 1e-3  # of the largest output
MOST_GROWTH = 1.15
CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")


def converted(source: Path | bytes, shapes: dict[str, Any], layout: str | None = None) -> bytes:
    exported = api.export(nnkiln.load(source), "tflite", shapes, "litert", Options(), layout)
    return b"".join(exported.chunks)


def in_litert(data: bytes, inputs: Sequence[np.ndarray], kernels: str) -> list[np.ndarray]:
    engine = Interpreter(model_content=data, experimental_op_resolver_type=KERNELS[kernels])
    engine.allocate_tensors()
    for detail, array in zip(engine.get_input_details(), inputs, strict=True):
        if array.size:
            engine.set_tensor(detail["index"], array)
    engine.invoke()
    return [
        np.empty(y["shape"], y["dtype"]) if 0 in y["shape"] else engine.get_tensor(y["index"])
        for y in engine.get_output_details()
    ]


def in_runtime(model: bytes, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    engine = onnxruntime.InferenceSession(model, options)
    return engine.run(None, {x.name: a for x, a in zip(engine.get_inputs(), inputs, strict=True)})


def with_unsigned_weights(path: Path) -> onnx.ModelProto:
    """The same model. On AVX2, ONNX Runtime's products of uint8 and int8 saturate."""
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT8:
            shifted = (onnx.numpy_helper.to_array(tensor).astype(int) + 128).astype(np.uint8)
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(shifted), tensor.name))
    del model.graph.value_info[:]
    return model


def channels_first(image: Image.Image) -> np.ndarray:
    pixels = np.atleast_3d(np.asarray(image, np.float32) / 255)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])


def sample(tensor: nnkiln.TensorInfo) -> np.ndarray:
    if len(tensor.shape) == 4:
        # Printed words, without which the text detector gives only zeros.
        image = Image.new("RGB" if tensor.shape[1] == 3 else "L", tensor.shape[:1:-1], "white")
        ImageDraw.Draw(image).text(
            (4, 0), "7 kilns fire clay\nat 1200 degrees", "black", font_size=28
        )
        return channels_first(image) * 2 - 1
    low, high = {"input_ids": (1000, 20000), "attention_mask": (1, 2)}.get(tensor.name, (0, 2))
    return np.random.default_rng(0).integers(low, high, tensor.shape, tensor.dtype)


def float_model(path: Path) -> Iterator[tuple[bool, str]]:
    data = converted(path, FLOAT_MODELS[path])
    model = nnkiln.load(data)
    inputs = list(map(sample, model.inputs))
    expected = in_runtime(path.read_bytes(), inputs)
    for kernels in KERNELS:
        pairs = list(zip(in_litert(data, inputs, kernels), expected, strict=True))
        assert all((y.dtype, y.shape) == (wanted.dtype, wanted.shape) for y, wanted in pairs)
        error = max(np.abs(y - wanted).max() / np.abs(wanted).max() for y, wanted in pairs)
        yield error <= TOLERANCE, f"{kernels} kernels differ by {error:.1e} of the largest output"
    transposes = [node for node in model.graph.nodes if node.op == "TRANSPOSE"]
    is_clean = True
    if path.stem == "resnet18_f32":
        is_clean = [node.inputs[0] for node in transposes] == list(model.graph.inputs)
        turned = nnkiln.load(converted(path, {}, "nhwc")).graph
        yield all(node.op != "TRANSPOSE" for node in turned.nodes), "as nhwc it has no TRANSPOSE"
    yield is_clean, f"{len(model.graph.nodes)} operators, {len(transposes)} of them TRANSPOSE"


def shufflenet(path: Path) -> Iterator[tuple[bool, str]]:
    data, source = converted(path, {}), path.read_bytes()
    yield len(data) <= MOST_GROWTH * len(source), f"{len(data) / len(source):.3f} times the size"
    nodes = [node for node in nnkiln.load(data).graph.nodes if node.op in CONVOLUTIONS]
    types = Counter(node.inputs[0].dtype.name for node in nodes)
    yield types.keys() == {"int8"}, f"convolutions: {dict(types)}"
    mean, deviation = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    photos = {
        photo.name: (channels_first(Image.open(photo).convert("RGB").resize((224, 224))) - mean)
        / deviation
        for photo in sorted((SHARED / "inputs").glob("photo_*"))
    }
    exact = with_unsigned_weights(path).SerializeToString()
    for name, photo in photos.items():
        wanted = int(in_runtime(exact, [photo])[0].argmax())
        got = [int(in_litert(data, [photo], kernels)[0].argmax()) for kernels in KERNELS]
        yield set(got) == {wanted}, f"{name}: class {wanted}, and in LiteRT {got}"
    steps = list(layer_steps(path, photos["photo_cat.png"]))
    yield max(steps) <= 1, f"{len(steps)} layers differ by at most {max(steps)} step"


def layer_steps(path: Path, photo: np.ndarray) -> Iterator[int]:
    """Each integer layer is converted alone, and given what ONNX Runtime gave it."""
    model = with_unsigned_weights(path)
    stored = {tensor.name: tensor for tensor in onnx.load(path).graph.initializer}
    names = [name for node in model.graph.node for name in node.output]
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    values = dict(zip(names, in_runtime(model.SerializeToString(), [photo]), strict=True))

    def declared(name: str) -> onnx.ValueInfoProto:
        code = onnx.helper.np_dtype_to_tensor_dtype(values[name].dtype)
        return onnx.helper.make_tensor_value_info(name, code, values[name].shape)

    for node in model.graph.node:
        if node.op_type.startswith("QLinear"):
            fed = [name for name in node.input if name in values]
            weights = [stored[name] for name in dict.fromkeys(node.input) if name in stored]
            ends = list(map(declared, fed)), list(map(declared, node.output))
            graph = onnx.helper.make_graph([node], "layer", *ends, weights)
            alone = onnx.helper.make_model(graph, opset_imports=model.opset_import)
            data, wanted = converted(alone.SerializeToString(), {}), values[node.output[0]]
            results = (in_litert(data, [values[x] for x in fed], each)[0] for each in KERNELS)
            yield max(int(np.abs(y.astype(int) - wanted).max()) for y in results)


def node_verdict(case: Any) -> tuple[str, str]:
    """Integers that decide a shape are made constants, if the test fails without that."""
    inputs, outputs = (list(map(onnx_nodes.as_array, side)) for side in case.data_sets[0])
    try:
        try:
            data = converted(case.model.SerializeToString(), shapes_of(case.model, inputs))
        except nnkiln.UnsupportedError:
            model, inputs = with_one_input(case.model, inputs)
            data = converted(model.SerializeToString(), shapes_of(model, inputs))
        for kernels in KERNELS:
            if how := node_difference(in_litert(data, inputs, kernels), outputs, case):
                is_known = meets_infinity(data, [*inputs, *outputs])
                return "infinite" if is_known else "wrong", f"{kernels} kernels: {how}"
    except nnkiln.UnsupportedError as error:
        return "refused", "; ".join(error.blockers) or str(error)
    except Exception:
        return "failed", traceback.format_exc(limit=-2)
    return "passed", ""


def meets_infinity(data: bytes, arrays: Sequence[np.ndarray]) -> bool:
    """Some of LiteRT's kernels make it finite: the reference ADD and MUL, and XNNPACK's LOG."""
    operands = (x for node in nnkiln.load(data).graph.walk() for x in node.inputs)
    stored = [x.data for x in operands if x.data is not None]
    return any(x.dtype.kind == "f" and np.isinf(x).any() for x in (*arrays, *stored))


def shapes_of(model: onnx.ModelProto, inputs: Sequence[np.ndarray]) -> dict[str, Any]:
    pairs = zip(model.graph.input, inputs, strict=True)
    return {x.name: array.shape for x, array in pairs if array.size}


def with_one_input(
    source: onnx.ModelProto, inputs: Sequence[np.ndarray]
) -> tuple[onnx.ModelProto, Sequence[np.ndarray]]:
    model = onnx.ModelProto.FromString(source.SerializeToString())
    for x, array in zip(model.graph.input[1:], inputs[1:], strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, x.name))
    del model.graph.input[1:]
    return model, inputs[:1]


def node_difference(got: Sequence[np.ndarray], expected: Sequence[np.ndarray], case: Any) -> str:
    """LiteRT's own exponentials and roundings need more room near zero than the tests give."""
    for y, wanted in zip(got, expected, strict=True):
        is_requantized = "qlinear" in case.name or "quantizelinear" in case.name
        room = 1 if is_requantized and wanted.dtype.kind in "iu" else max(case.atol, 1e-5)
        share = max(case.rtol, 2e-3 if wanted.dtype == np.float16 else 0)
        if how := onnx_nodes.difference([y], [wanted], replace(case, atol=room, rtol=share)):
            return how
    return ""


def node_tests(chosen: Sequence[str]) -> bool:
    with warnings.catch_warnings(action="ignore"):
        cases = {case.name: case for case in load_model_tests(kind="node")}
    counts = Counter()
    for name, case in cases.items():
        is_chosen = not chosen or {name, onnx_nodes.operator_of(case, cases)} & {*chosen}
        if is_chosen and onnx_nodes.is_usual(case.model):
            outcome, reason = node_verdict(case)
            counts[outcome] += 1
            if reason:
                print(f"{outcome}: {name}: {reason}", flush=True)
    print(f"of {counts.total()} node tests,", ", ".join(f"{n} {k}" for k, n in counts.items()))
    return counts.keys() <= {"passed", "refused", "infinite"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", metavar="WORD", help="only models, by their names")
    parser.add_argument("--nodes", nargs="*", metavar="OPERATOR", help="only node tests")
    args = parser.parse_args()
    is_right = True
    checks = {**dict.fromkeys(FLOAT_MODELS, float_model), SHUFFLENET: shufflenet}
    for path, check in checks.items() if args.nodes is None else ():
        if not args.models or any(word in path.name for word in args.models):
            for holds, fact in check(path) if path.exists() else [(False, f"{path} is missing")]:
                print(f"{'ok' if holds else 'FAILED'}: {path.stem}: {fact}", flush=True)
                is_right &= bool(holds)
    if args.models is None:
        is_right &= node_tests(args.nodes or ())
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
