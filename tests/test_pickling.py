"""Models, executables and errors travel between processes, and compile where they land."""

import copy
import multiprocessing
import pickle
import platform
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import helper

import nnkiln
from nnkiln.demo import MODEL
from nnkiln.ir.graph import ABSENT, Graph, Node, Value
from nnkiln.ir.module import Module
from nnkiln.ir.types import FLOAT32, TensorType
from nnkiln.targets.ascend.simulator.execution import Deadlock
from support import onnx_models, v0_programs
from support.tflite_models import Operator, Signature, Subgraph, Tensor, const, model

X = np.float32([[1, -2, 3, 4]])
WEIGHTS = np.arange(16, dtype=np.float32).reshape(4, 4)
OLDEST_CPU = "x86-64" if platform.machine() == "x86_64" else "armv8-a"


def travelled(thing):
    return pickle.loads(pickle.dumps(thing))


def out_of_band(thing):
    """As Ray sends it: the arrays arrive as read-only views."""
    buffers = []
    data = pickle.dumps(thing, 5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[bytes(buffer) for buffer in buffers])


def product():
    """Without a bias, which is an operand that the file leaves out."""
    x, y = Tensor("float32", (1, 4), name="x"), Tensor("float32", (1, 4))
    return model([Operator("FULLY_CONNECTED", [x, const(WEIGHTS.T), None], [y], "FullyConnected")])


def open_product():
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    built = onnx_models.model(nodes, {"x": X}, ["y"], {"w": WEIGHTS})
    return onnx_models.with_shapes(built, x=["rows", 4], y=None)


def accumulator():
    """A total that starts at 10, with the signatures "add" and "scale"."""

    def opened():
        handle = Tensor("resource")
        return handle, Operator("VAR_HANDLE", [], [handle], "VarHandle", {"shared_name": "total"})

    def updating(op):
        (handle, opening), (x, old, new) = opened(), (Tensor("float32", (1, 4)) for _ in range(3))
        steps = [
            Operator("CALL_ONCE", [], [], "CallOnce", {"init_subgraph_index": 2}),
            opening,
            Operator("READ_VARIABLE", [handle], [old]),
            Operator(op, [old, x], [new]),
            Operator("ASSIGN_VARIABLE", [handle, new], []),
        ]
        return Subgraph(steps, [x], [new])

    handle, opening = opened()
    start = Operator("ASSIGN_VARIABLE", [handle, const([[10] * 4], "float32")], [])
    add, scale = updating("ADD"), updating("MUL")
    signatures = {
        key: Signature({"x": graph.inputs[0]}, {"total": graph.outputs[0]}, subgraph=index)
        for index, (key, graph) in enumerate({"add": add, "scale": scale}.items())
    }
    others = [scale, Subgraph([opening, start], [], [])]
    return model(add.operators, add.inputs, add.outputs, others, signatures)


@pytest.mark.parametrize(
    "format", ["tflite", "circle", "tosa", "spv", "vgf", "kmodel", "emod", "tile"]
)
def test_every_format_travels_without_its_file(tmp_path, format):
    path = tmp_path / f"product.{format}"
    nnkiln.load(product()).save(path)
    original = nnkiln.load(path)
    target = original.code.target if original.code else "native"
    pickled = pickle.dumps((original, nnkiln.compile(original, target=target)))
    path.unlink()
    loaded, run = pickle.loads(pickled)
    assert (loaded.name, loaded.format, loaded.inputs) == (path.name, format, original.inputs)
    assert_array_equal(run(X), X @ WEIGHTS)


def test_a_model_that_travelled_writes_the_same_file(tmp_path):
    original = nnkiln.load(MODEL)
    original.save(tmp_path / "a.tflite")
    for arrived in (travelled(original), out_of_band(original), copy.deepcopy(original)):
        arrived.save(tmp_path / "b.tflite")
        assert (tmp_path / "a.tflite").read_bytes() == (tmp_path / "b.tflite").read_bytes()


def test_constants_stay_read_only_and_absent_operands_absent():
    (node,) = pickle.loads(pickle.dumps(nnkiln.load(product()), 2)).graph.nodes
    assert not node.inputs[1].data.flags.writeable
    assert node.inputs[2] is ABSENT


def test_a_quantised_result_travels():
    small = nnkiln.quantize(nnkiln.load(product()), [X, -X])
    arrived = travelled(small)
    assert (arrived.inputs, arrived.notes) == (small.inputs, small.notes)
    x = X.astype(small.inputs[0].dtype)
    assert_array_equal(nnkiln.compile(arrived)(x), nnkiln.compile(small, target="reference")(x))


def test_a_start_from_the_cache_takes_its_external_data_along(tmp_path, monkeypatch):
    monkeypatch.setenv("NNKILN_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "product.onnx"
    onnx.save(open_product(), path, save_as_external_data=True, location="w", size_threshold=0)
    assert (tmp_path / "w").read_bytes() == WEIGHTS.tobytes()
    _, second = (nnkiln.compile(path, shapes={"x": (3, 4)}) for _ in range(2))
    pickled = pickle.dumps(second)
    shutil.rmtree(tmp_path)
    run = pickle.loads(pickled)
    assert run.output_shapes == ((3, 4),)
    assert_array_equal(run(X), X @ WEIGHTS)


def test_open_shapes_stay_open():
    run = travelled(nnkiln.compile(open_product().SerializeToString()))
    assert run.output_shapes == (None,)
    assert_array_equal(run(WEIGHTS), WEIGHTS @ WEIGHTS)


@pytest.mark.parametrize("target", ["native", "reference", "v0"])
@pytest.mark.parametrize("send", [travelled, out_of_band, copy.deepcopy])
def test_variables_keep_their_values_and_their_sharers(target, send):
    add = nnkiln.compile(accumulator(), signature="add", target=target)
    add(X)
    new_add, new_scale = send((add, add.for_signature("scale")))
    assert_array_equal(new_scale.run({"x": X})["total"], (10 + X) * X)
    assert_array_equal(new_add(X), (10 + X) * X + X)
    assert_array_equal(add(X), 10 + 2 * X)
    new_add.reset()
    assert_array_equal(new_scale(X), 10 * X)


def test_bytecode_keeps_its_buffers_and_its_limits():
    code = (
        "alloc_static [] i32[] {10} %0 | constant i32[] splat 1 %1 | add_i %0 %1 %0 | return [%0]"
    )
    data = v0_programs.assemble(v0_programs.function(code, [], [np.int32(0)]))
    counter = nnkiln.compile(data, target="v0")
    assert counter() == 11
    arrived = travelled(counter)
    assert (arrived(), arrived(), counter()) == (12, 13, 12)
    arrived.reset()
    assert arrived() == 11
    with pytest.raises(nnkiln.Error, match="2"):
        travelled(nnkiln.compile(data, target="v0", limits=nnkiln.Limits(steps=2)))()


def test_long_and_nested_graphs_need_no_recursion():
    def chain(count, **attrs):
        values = [Value(TensorType(FLOAT32, (1,))) for _ in range(count + 1)]
        nodes = (Node("NEG", (values[i],), (values[i + 1],), attrs) for i in range(count))
        return Graph((values[0],), tuple(nodes), (values[-1],))

    graph = chain(3000)
    for _ in range(500):
        graph = chain(1, body=graph)
    deep = nnkiln.Model("deep", "tflite", Module(graph))
    for arrived in (travelled(deep), copy.deepcopy(deep)):
        graphs = arrived.module.graphs()
        assert [len(each.nodes) for each in graphs] == [1] * 500 + [3000]
        assert graphs[-1].nodes[1].inputs[0] is graphs[-1].nodes[0].output


@pytest.mark.parametrize(
    "error",
    [
        nnkiln.FormatError("a.tflite: damaged"),
        nnkiln.UnsupportedError("it lacks:", ["this", "that"]),
        Deadlock({"cube": "a flag"}),
    ],
)
def test_errors_travel(error):
    arrived = travelled(error)
    assert (type(arrived), str(arrived), vars(arrived)) == (type(error), str(error), vars(error))


def test_the_options_travel_but_not_the_processor(monkeypatch):
    chosen = nnkiln.compile(product(), cpu=OLDEST_CPU)
    unchosen = nnkiln.compile(product())
    monkeypatch.setenv("NNKILN_CPU", "no-such-cpu")
    assert_array_equal(travelled(chosen)(X), X @ WEIGHTS)
    arrived = travelled(unchosen)
    with pytest.raises(nnkiln.OptionError, match="no-such-cpu"):
        arrived(X)


def test_another_process_compiles_for_its_own_processor(monkeypatch):
    digits = nnkiln.compile(MODEL, rounding="micro")
    x = np.random.default_rng(0).integers(-128, 128, digits.model.inputs[0].shape, np.int8)
    total = nnkiln.compile(accumulator())
    total(X)
    monkeypatch.setenv("NNKILN_CPU", OLDEST_CPU)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        expected = nnkiln.compile(MODEL, rounding="micro", target="reference")(x)
        assert_array_equal(pool.submit(digits, x).result(), expected)
        assert_array_equal(pool.submit(total, X).result(), 10 + 2 * X)
        arena_bytes = pool.submit(getattr, digits, "arena_bytes").result()
        assert arena_bytes == nnkiln.compile(MODEL, rounding="micro", cpu=OLDEST_CPU).arena_bytes
        with pytest.raises(nnkiln.InputError, match="must be int8"):
            pool.submit(digits, X).result()
