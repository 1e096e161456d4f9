"""Quantises real models, and gives the files to LiteRT, TFLite Micro and Vela.

LiteRT's reference kernels must give nnkiln's bits, and TFLite Micro those of `rounding="micro"`.
Vela must leave no convolution on the CPU. The Circle and TOSA files must give the same bits again.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

import nnkiln

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import engines
from support.float_layers import PLAIN
from support.outside import SHARED
from support.tflite_models import schema, unpack

SMALL, LARGE = SHARED / "models", Path.home() / ".cache" / "nnkiln-yardstick"
# The least and the greatest value of each model's input.
MODELS = {
    SMALL / "mlperf_ad_f32.tflite": (-60, 0),
    SMALL / "mlperf_kws_hybrid.tflite": (-20, 20),
    SMALL / "mlperf_resnet_f32.tflite": (0, 255),
    SMALL / "mlperf_resnet_large_f32.tflite": (0, 255),
    SMALL / "mlperf_vww_f32.tflite": (0, 1),
    SMALL / "mobilenet_v1_025_224_f32.tflite": (-1, 1),
    SMALL / "mediapipe_face_detection_short_f16.tflite": (-1, 1),
    LARGE / "mobilenet_v2_224_f32.tflite": (-1, 1),
    LARGE / "resnet18_f32.onnx": (-2.1, 2.6),
}
CONVOLUTIONS = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"}


def inputs_for(shape: tuple[int, ...], low: float, high: float) -> list[np.ndarray]:
    """The photographs, for a model that takes pictures, and noise for any other."""
    if len(shape) != 4 or 3 not in (shape[1], shape[3]):
        units = list(np.random.default_rng(0).random((7, *shape)))
    else:
        size = shape[3:1:-1] if shape[1] == 3 else shape[2:0:-1]
        photos = (Image.open(path) for path in sorted(SMALL.glob("inputs/photo_*")))
        units = [np.asarray(photo.convert("RGB").resize(size))[None] / 255 for photo in photos]
        units = [each.transpose(0, 3, 1, 2) if shape[1] == 3 else each for each in units]
    return [(low + (high - low) * each).astype(np.float32) for each in units]


def stored(array: np.ndarray, tensor: nnkiln.TensorInfo) -> np.ndarray:
    bounds = np.iinfo(tensor.dtype)
    steps = np.rint(array / tensor.scale) + tensor.zero_point
    return np.clip(steps, bounds.min, bounds.max).astype(tensor.dtype)


def agrees(run: nnkiln.Executable, inputs: list[np.ndarray], expected: list[list]) -> bool:
    results = (run(x) for x in inputs)
    return all(
        np.array_equal(ours, theirs)
        for got, wanted in zip(results, expected, strict=True)
        for ours, theirs in zip(got if isinstance(got, tuple) else (got,), wanted, strict=True)
    )


def left_by_vela(home: Path, file: Path) -> Counter[str]:
    """The operators of Vela's file, but for the one that starts the NPU."""
    command = [home / "vela/bin/python", "-m", "ethosu.vela", file, "--output-dir", file.parent]
    command += ["--accelerator-config", "ethos-u55-128"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    compiled = unpack(file.with_name(f"{file.stem}_vela.tflite").read_bytes())
    names = {code: name for name, code in vars(schema().BuiltinOperator).items() if name.isupper()}
    codes = [max(each.builtinCode, each.deprecatedBuiltinCode) for each in compiled.operatorCodes]
    ops = (names[codes[each.opcodeIndex]] for each in compiled.subgraphs[0].operators)
    return Counter(op for op in ops if op != "CUSTOM")


def check(
    source: Path, scheme: str, options: argparse.Namespace, folder: Path
) -> tuple[dict[str, bool], str]:
    model = nnkiln.load(source)
    (tensor,) = model.inputs
    samples = inputs_for(tensor.shape, *MODELS[source])
    quantized = nnkiln.quantize(
        model, samples[2:], scheme=scheme, **(PLAIN if options.plain else {})
    )
    inputs = [stored(each, quantized.inputs[0]) for each in samples[:2]]
    file = folder / "model.tflite"
    quantized.save(file)
    expected = [engines.litert(file.read_bytes(), [x]) for x in inputs]
    runs = {rounding: nnkiln.compile(file, rounding=rounding) for rounding in engines.ENGINES}
    passed = {"LiteRT": agrees(runs["litert"], inputs, expected)}
    passed["all integer"] = all(
        y.dtype.kind == "i" for node in quantized.graph.nodes for y in node.outputs
    )
    if source.name.startswith("mlperf"):
        in_micro = [engines.micro(file.read_bytes(), [x]) for x in inputs]
        passed["Micro"] = agrees(runs["micro"], inputs, in_micro)
    for suffix in (".circle", ".tosa"):
        # No RESCALE rounds as LiteRT's int16 FULLY_CONNECTED does.
        rounding = "micro" if (suffix, scheme) == (".tosa", "int16x8") else "litert"
        nnkiln.load(file).save(other := file.with_suffix(suffix), rounding=rounding)
        wanted = list(runs[rounding].run({tensor.name: inputs[0]}).values())
        passed[suffix] = agrees(nnkiln.compile(other, target="reference"), inputs[:1], [wanted])
    if scheme != "int8":
        return passed, ""
    left = left_by_vela(options.home, file)
    passed["Vela"] = CONVOLUTIONS.isdisjoint(left)
    return passed, f"; on the CPU: {dict(left) or 'nothing'}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home", type=Path, default=Path(".conformance"), help="of Vela")
    parser.add_argument("--schemes", default="int8,int16x8")
    parser.add_argument("--plain", action="store_true", help="min-max ranges, and no tuning")
    parser.add_argument("patterns", nargs="*", default=["*"], help="of models' file names")
    options = parser.parse_args()
    failures = 0
    for source in (path for path in MODELS if any(map(path.match, options.patterns))):
        for scheme in options.schemes.split(","):
            try:
                with tempfile.TemporaryDirectory() as folder:
                    passed, remark = check(source, scheme, options, Path(folder))
            except (nnkiln.Error, RuntimeError, subprocess.CalledProcessError) as error:
                passed, remark = {str(error): False}, ""
            failures += not all(passed.values())
            marks = (f"{name} {'ok' if ok else 'FAILS'}" for name, ok in passed.items())
            print(f"{source.name}, {scheme}: {', '.join(marks)}{remark}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
