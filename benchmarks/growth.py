"""How the time and memory of compiling grow with a model. `scaling.py` runs these.

The models are made here: a list of layers is written as TFLite or ONNX, and NumPy computes it too.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from onnx import helper

TOPOLOGIES = ("chain", "residual", "long-lived")
FORMATS = ("tflite", "onnx")

# Prints the CPU seconds and the peak KiB that compiling adds to those of the imports.
PROBE = """
import json, os, re, sys, time
os.environ["NNKILN_CACHE"] = ""
import numpy as np
import nnkiln.api, nnkiln.formats.onnx, nnkiln.targets.native.compiling
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
path, memory, start = sys.argv[1], peak(), time.process_time()
run = nnkiln.compile(path, threads=1)
seconds = time.process_time() - start
y = run(np.load(path + ".npy"))
print(json.dumps([seconds, peak() - memory, y.tolist()]))
"""


class Layer(NamedTuple):
    """Tensor 0 is the input, and layer n gives tensor n + 1."""

    op: str  # "dense", "tanh" or "add"
    operands: tuple[int, ...]


class Cost(NamedTuple):
    seconds: float
    nbytes: int
    error: float  # the largest, as a share of the largest result


def layers_of(topology: str, count: int) -> list[Layer]:
    """A long-lived model adds each tensor of its first third to a sum in its last two."""
    layers = []
    for n in range(count):
        if topology == "residual" and n % 3 == 2:
            layers.append(Layer("add", (n, n - 2)))
        elif topology == "long-lived" and n >= count // 3 and n % 2:
            layers.append(Layer("add", (n, (count - n) // 2)))
        else:
            is_dense = n % (3 if topology == "residual" else 4 if n >= count // 3 else 2) == 0
            layers.append(Layer("dense" if is_dense else "tanh", (n,)))
    return layers


def weights_of(number: int, width: int) -> np.ndarray:
    """By output and input. Near the identity, so that the result depends on every layer."""
    weights = np.random.default_rng(number).random((width, width), np.float32) - np.float32(0.5)
    weights *= np.float32(0.05 / width**0.5)
    weights[np.diag_indices(width)] += 1
    return weights


def computed(layers: list[Layer], x: np.ndarray) -> np.ndarray:
    tensors = [x]
    for number, (op, operands) in enumerate(layers):
        first, *others = (tensors[each] for each in operands)
        if op == "dense":
            tensors.append(first @ weights_of(number, x.size).T)
        else:
            tensors.append(np.tanh(first) if op == "tanh" else first + others[0])
    return tensors[-1]


def write_onnx(path: Path, layers: list[Layer], width: int) -> None:
    """The weights are external data."""
    nodes, stored = [], []
    with path.with_suffix(".bin").open("wb") as file:
        for number, (op, operands) in enumerate(layers):
            names, options = [f"t{each}" for each in operands], {}
            if op == "dense":
                tensor = onnx.TensorProto(name=f"w{number}", dims=[width, width], data_type=1)
                tensor.data_location = onnx.TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value=Path(file.name).name)
                tensor.external_data.add(key="offset", value=str(file.tell()))
                file.write(weights_of(number, width).data)
                stored.append(tensor)
                names, options = [*names, tensor.name], {"transB": 1}
            spelt = "Gemm" if op == "dense" else op.capitalize()
            nodes.append(helper.make_node(spelt, names, [f"t{number + 1}"], **options))
    x, y = (helper.make_tensor_value_info(f"t{n}", 1, [1, width]) for n in (0, len(layers)))
    graph = helper.make_graph(nodes, "layers", [x], [y], stored)
    opsets = [helper.make_opsetid("", 21)]
    path.write_bytes(helper.make_model(graph, opset_imports=opsets).SerializeToString())


def write_tflite(path: Path, layers: list[Layer], width: int) -> None:
    """The weights come after the flatbuffer."""
    codes = {"dense": "FULLY_CONNECTED", "tanh": "TANH", "add": "ADD"}
    tensors = [_table("Tensor", shape=[1, width]) for _ in range(len(layers) + 1)]
    buffers, operators, start = [_table("Buffer")], [], 256 * len(layers) + 4096
    with path.open("wb") as file:
        file.seek(start)
        for number, (op, operands) in enumerate(layers):
            inputs = [*operands, len(tensors), -1] if op == "dense" else list(operands)
            if op == "dense":
                tensors.append(_table("Tensor", shape=[width, width], buffer=len(buffers)))
                buffers.append(_table("Buffer", offset=file.tell(), size=4 * width * width))
                file.write(weights_of(number, width).data)
            code = list(codes).index(op)
            operators.append(
                _table("Operator", opcodeIndex=code, inputs=inputs, outputs=[number + 1])
            )
        ends = {"inputs": [0], "outputs": [len(layers)]}
        graph = _table("SubGraph", tensors=tensors, operators=operators, **ends)
        numbers = [getattr(schema.BuiltinOperator, name) for name in codes.values()]
        used = [_table("OperatorCode", builtinCode=n, deprecatedBuiltinCode=n) for n in numbers]
        model = _table("Model", version=3, operatorCodes=used, subgraphs=[graph], buffers=buffers)
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        assert len(builder.Output()) <= start
        file.seek(0)
        file.write(builder.Output())


def _table(name: str, **fields):
    table = getattr(schema, f"{name}T")()
    vars(table).update(fields)
    return table


def cost_of(folder: Path, format: str, layers: list[Layer], width: int) -> Cost:
    path, x = folder / f"model.{format}", np.linspace(-1, 1, width, dtype=np.float32)[None]
    {"tflite": write_tflite, "onnx": write_onnx}[format](path, layers, width)
    np.save(f"{path}.npy", x)
    seconds, kib, y = json.loads(subprocess.check_output([sys.executable, "-c", PROBE, path]))
    expected = computed(layers, x)
    return Cost(seconds, kib << 10, float(np.abs(y - expected).max() / np.abs(expected).max()))


def depth(folder: Path) -> Iterator[tuple[str, str, bool]]:
    for format in FORMATS:
        for topology in TOPOLOGIES:
            few, many = (cost_of(folder, format, layers_of(topology, n), 16) for n in (1000, 10000))
            ratios = many.seconds / few.seconds, many.nbytes / few.nbytes
            text = (
                f"10,000 layers against 1,000: {many.seconds:.1f} s and {few.seconds:.2f} s of CPU "
                f"({ratios[0]:.1f}x), {many.nbytes >> 20} and {few.nbytes >> 20} MiB "
                f"({ratios[1]:.1f}x), error {many.error:.0e} (bars: 13x, 1e-3)"
            )
            yield f"{topology}.{format}", text, max(ratios) <= 13 and many.error < 1e-3


def weights(folder: Path) -> Iterator[tuple[str, str, bool]]:
    count, width = 36, 4096
    layers = [Layer("tanh" if n % 2 else "dense", (n,)) for n in range(2 * count)]
    nbytes = 4 * count * width**2
    for format in FORMATS:
        cost = cost_of(folder, format, layers, width)
        for path in folder.iterdir():
            path.unlink()
        text = (
            f"{nbytes / 1e9:.1f} GB of weights: {cost.seconds:.1f} s of CPU, "
            f"{cost.nbytes / nbytes:.2f}x their memory, error {cost.error:.0e} (bars: 2.5x, 1e-3)"
        )
        yield f"dense.{format}", text, cost.nbytes <= 2.5 * nbytes and cost.error < 1e-3
