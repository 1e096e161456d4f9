"""The files that the manual's examples name: the demo's model, and small stand-ins."""

import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
from onnx import helper

import nnkiln
from nnkiln.demo import MODEL, SAMPLE
from nnkiln.targets.machine import Options
from nnkiln.targets.stackvm import MACHINE as STACKVM
from support import onnx_models, tflite_models
from support.float_layers import PLAIN, SAME, file_of, layer, real, weights
from support.pypto_programs import two_stages
from support.tflite_models import Operator, Tensor
from support.v0_programs import assemble

ROOT = Path(__file__).resolve().parents[2]
CLASSES = 4

_SQUARE_ROOT = """
.function main (f32[2]) -> (f32[2])
    call_import host_sqrt, [%0], [%1]
    return [%1]
.import host_sqrt (f32[2]) -> (f32[2])
"""


def _float_tflite(circle=False):
    image = Tensor("float32", (1, 96, 96, 3), name="image", free_axes=(0,))
    operands = [image, weights(CLASSES, 1, 1, 3), weights(CLASSES)]
    operator = layer("CONV_2D", operands, "Conv2D", [real((1, 96, 96, CLASSES))], **SAME)
    return tflite_models.model([operator], circle=circle)


def _int8_tflite():
    return file_of(nnkiln.quantize(_float_tflite(), SAMPLE, **PLAIN))


def _custom_tflite():
    x, results = real((2, 3)), [real((2, 3)), real((2,))]
    return tflite_models.model([Operator("CUSTOM", [x], results, custom_code="SoftClip")])


def _onnx_classifier(shape=(1, 3, 8, 8)):
    nodes = [
        helper.make_node("Conv", ["x", "filters"], ["features"]),
        helper.make_node("GlobalAveragePool", ["features"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["logits"]),
    ]
    inputs = {"x": np.zeros((1, 3, 8, 8), np.float32)}
    built = onnx_models.model(
        nodes, inputs, ["logits"], {"filters": weights(CLASSES, 3, 1, 1).data}
    )
    return onnx_models.with_shapes(built, x=shape).SerializeToString()


def _onnx_of_tokens():
    inputs = dict.fromkeys(("ids", "mask", "segments"), np.zeros((1, 1), np.int64))
    built = onnx_models.model([helper.make_node("Max", list(inputs), ["y"])], inputs, ["y"])
    shapes = dict.fromkeys(inputs, (1, "length"))
    return onnx_models.with_shapes(built, **shapes).SerializeToString()


def _picture_as_npy():
    file = io.BytesIO()
    np.save(file, np.zeros((1, 8, 8, 1), np.int8))
    return file.getvalue()


def _stackvm_text(path):
    kmodel = path.with_suffix(".kmodel")
    nnkiln.load(MODEL).save(kmodel)
    path.write_text("\n".join(STACKVM.disassemble(kmodel.read_bytes(), Options())))


def _bytes_from(make):
    return lambda path: path.write_bytes(make())


def _converted(make):
    return lambda path: nnkiln.load(make()).save(path)


def _photos(path):
    path.mkdir()
    for name in ("1.png", "2.png"):
        shutil.copy(SAMPLE, path / name)


def _pypto_output(path):
    (path / "kernel").mkdir(parents=True)
    (path / "kernel/program.json").write_text(json.dumps(two_stages()))


def _each(names, write):
    return dict.fromkeys(names.split(), write)


WRITERS = {
    **_each("src/ examples/", lambda path: path.symlink_to(ROOT / path.name)),
    **_each("model.tflite kws.tflite keywords.tflite", _bytes_from(MODEL.read_bytes)),
    **_each("mobilenet.tflite", _bytes_from(MODEL.read_bytes)),
    **_each("keywords.kmodel keywords.emod", _converted(MODEL.read_bytes)),
    **_each("cat.png cat.jpg", _bytes_from(SAMPLE.read_bytes)),
    **_each("model.onnx network.onnx mobilenet.onnx resnet18.onnx", _bytes_from(_onnx_classifier)),
    "detector.onnx": _bytes_from(lambda: _onnx_classifier(("batch", 3, "height", "width"))),
    "minilm.onnx": _bytes_from(_onnx_of_tokens),
    "network.tflite": _converted(_onnx_classifier),
    "network.circle": _bytes_from(lambda: _float_tflite(circle=True)),
    "float.tflite": _bytes_from(_float_tflite),
    "int8.tflite": _bytes_from(_int8_tflite),
    "soft_clip.tflite": _bytes_from(_custom_tflite),
    "program.emod": _bytes_from(lambda: assemble(_SQUARE_ROOT)),
    "keywords.s": _stackvm_text,
    "input.npy": _bytes_from(_picture_as_npy),
    "labels.txt": lambda path: path.write_text("\n".join("abcdefghij")),
    "photos/": _photos,
    "output/": _pypto_output,
}


def provide(folder, commands):
    """Writes each file that `commands` names."""
    for name, write in WRITERS.items():
        if re.search(rf"(?<![\w/]){re.escape(name)}", commands):
            write(folder / name)
