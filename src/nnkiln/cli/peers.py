"""Other engines, for `bench --compare`. A timed call takes arrays in and gives arrays back."""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from nnkiln.cli.timing import Call
from nnkiln.ir.types import Array

_ONLY_FATAL = 4  # as ONNX Runtime's level of logging


@dataclass(frozen=True, slots=True)
class Peer:
    package: str  # as pip knows it
    load: Callable[[], ModuleType]
    prepare: Callable[[ModuleType, Path, Sequence[Array], int], Call]
    suits: Callable[[str], bool] = lambda format: True


def _import_litert() -> ModuleType:
    from ai_edge_litert import interpreter

    module: ModuleType = interpreter
    return module


def _prepare_litert(litert: ModuleType, path: Path, inputs: Sequence[Array], threads: int) -> Call:
    with warnings.catch_warnings(action="ignore"):
        interpreter = litert.Interpreter(model_path=str(path), num_threads=threads)
    feeds = []
    for detail, array in zip(interpreter.get_input_details(), inputs, strict=True):
        feeds.append((detail["index"], array))
        if tuple(detail["shape"]) != array.shape:
            interpreter.resize_tensor_input(detail["index"], array.shape)
    interpreter.allocate_tensors()
    results = [detail["index"] for detail in interpreter.get_output_details()]

    def call() -> object:
        for index, array in feeds:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in results]

    return call


def _import_openvino() -> ModuleType:
    # Importing OpenVINO sends a usage report, unless its telemetry package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    module: ModuleType = openvino
    return module


def _prepare_openvino(ov: ModuleType, path: Path, inputs: Sequence[Array], threads: int) -> Call:
    core = ov.Core()
    network = core.read_model(path)
    network.reshape({index: list(array.shape) for index, array in enumerate(inputs)})
    # Its default is bfloat16 on processors that have it, which is other work than ours.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    feeds = list(inputs)
    return lambda: request.infer(feeds, share_inputs=True)


def _import_onnxruntime() -> ModuleType:
    return importlib.import_module("onnxruntime")


def _prepare_onnxruntime(
    ort: ModuleType, path: Path, inputs: Sequence[Array], threads: int
) -> Call:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _ONLY_FATAL
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    feeds = dict(zip((x.name for x in session.get_inputs()), inputs, strict=True))
    return lambda: session.run(None, feeds)


PEERS = {
    "LiteRT": Peer("ai-edge-litert", _import_litert, _prepare_litert, lambda kind: kind != "onnx"),
    "ONNX Runtime": Peer(
        "onnxruntime", _import_onnxruntime, _prepare_onnxruntime, lambda kind: kind == "onnx"
    ),
    "OpenVINO": Peer("openvino", _import_openvino, _prepare_openvino),
}
