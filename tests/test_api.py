import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnkiln
from nnkiln import pipeline
from nnkiln.api import graph_at
from support.targets import TARGETS
from support.tflite_models import Operator, Tensor, const, model, one_operator

X = np.arange(-3, 3, dtype=np.float32).reshape(2, 3)


def relu(dtype="float32", shape=(2, 3), free_axes=(), **quantization):
    x = Tensor(dtype, shape, name="x", free_axes=free_axes, **quantization)
    return one_operator("RELU", [x], Tensor(dtype, shape, name="y", **quantization))


def sum_and_difference():
    a, b = (Tensor("float32", (1, 3), name=name, free_axes=(0,)) for name in "ab")
    total, difference = Tensor("float32", name="sum"), Tensor("float32", name="difference")
    operators = [Operator("ADD", [a, b], [total]), Operator("SUB", [a, b], [difference])]
    return model(operators, outputs=[total, difference])


@pytest.fixture(params=TARGETS)
def build(request):
    return lambda data, **options: nnkiln.compile(data, target=request.param, **options)


def test_a_model_describes_its_inputs_and_outputs():
    quantised = nnkiln.load(relu("int8", free_axes=(0,), scale=0.5, zero_point=-3))
    assert quantised.inputs == (nnkiln.TensorInfo("x", (2, 3), np.int8, 0.5, -3, (0,)),)
    assert nnkiln.load(relu()).outputs == (nnkiln.TensorInfo("y", (2, 3), np.float32, None, None),)
    assert quantised.blockers() == ()


def test_missing_and_repeated_names_become_unique():
    operands = [Tensor("float32", (1,), name="x") for _ in range(2)]
    loaded = nnkiln.load(one_operator("ADD", operands, Tensor("float32")))
    assert [info.name for info in (*loaded.inputs, *loaded.outputs)] == ["x", "x_1", "output_0"]


def test_every_kind_of_source(tmp_path):
    data, path = relu(), tmp_path / "relu.tflite"
    path.write_bytes(data)
    for source in (path, str(path), data, bytearray(data), memoryview(data), nnkiln.load(path)):
        np.testing.assert_array_equal(nnkiln.compile(source, target="reference")(X), X.clip(0))


def test_sources_that_cannot_be_read(tmp_path):
    sources = {tmp_path / "absent": "No such file", tmp_path: "directory", 7: "int", "a\0b": "NUL"}
    for source, words in sources.items():
        with pytest.raises(nnkiln.FormatError, match=words):
            nnkiln.load(source)


def test_several_outputs_by_position_and_by_name(build):
    run = build(sum_and_difference())
    a, b = X[:1], X[1:]
    np.testing.assert_array_equal(run(a, b), (a + b, a - b))
    np.testing.assert_equal(run.run({"b": b, "a": a}), {"sum": a + b, "difference": a - b})
    assert list(build(relu()).run({"x": X})) == ["y"]


def test_outputs_belong_to_the_caller(build):
    x, fixed = Tensor("float32", (2, 3)), const(X)
    run = build(model([], inputs=[x], outputs=[x, fixed, x]))
    given = X.copy()
    for output in run(given):
        np.testing.assert_array_equal(output, X)
        output[...] = 9
    run.reset()
    np.testing.assert_array_equal(run(given), (X, X, X))


def test_arrays_in_any_layout_and_python_numbers(build):
    class Subclass(np.ndarray):
        pass

    run = build(relu())
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    strided = np.repeat(X, 2, axis=1)[:, ::2]
    arrays = (np.asfortranarray(X), strided, unaligned, X.astype(">f4"), X.view(Subclass))
    for given in (*arrays, memoryview(X), X.tolist(), X.astype(int).tolist(), list(X)):
        result = run(given)
        assert type(result) is np.ndarray
        np.testing.assert_array_equal(result, X.clip(0), strict=True)


def test_scalars_and_lists_that_lose_nothing(build):
    scalar = build(relu(shape=()))
    assert scalar(0.1) == scalar(np.float32(0.1)) == np.float32(0.1)
    assert build(relu("int8", (2,), scale=1.0))([-128, 127.0]).tolist() == [0, 127]


BAD_INPUTS = [
    ((), r"one argument for each of its inputs \['x'\], but got 0"),
    ((X, X), "but got 2"),
    (({"x": X},), r"use run\(\)"),
    (
        (np.zeros((1, 2), np.float32),),
        "is float32; it is quantised with scale 0.5 and zero point -3",
    ),
    ((np.zeros((1, 2), np.uint8),), "'x' must be int8, but is uint8; .* from -128 to 127"),
    (([[0.5, 1]],), "holds values that int8 cannot; it is quantised"),
    (([[128, 1]],), "holds values that int8 cannot"),
    (([[float("nan"), 1]],), "holds values that int8 cannot"),
    (([[1], [1, 2]],), "cannot be made into an array"),
    (("cat.png",), "is a str"),
    ((None,), "is a NoneType"),
    ((np.zeros(2, np.int8),), r"must be int8\[1,2\], but has the shape \[2\]; add the batch axis"),
    ((np.zeros((3, 2), np.int8),), r"compile with shapes=\{'x': \(3, 2\)\}"),
]


def test_bad_inputs(build):
    run = build(relu("int8", (1, 2), scale=0.5, zero_point=-3))
    for inputs, words in BAD_INPUTS:
        with pytest.raises(nnkiln.InputError, match=f"^<bytes>: .*{words}"):
            run(*inputs)
    for inputs in ({}, {"x": X, "z": X}, X):
        with pytest.raises(nnkiln.InputError, match=r"a dict with the keys \['x'\]"):
            run.run(inputs)


def test_float64_arrays_are_not_narrowed_silently(build):
    with pytest.raises(nnkiln.InputError, match=r"is float64; .*astype\(np.float32\)"):
        build(relu())(X.astype(np.float64))


def test_free_axes_follow_each_call(build):
    run = build(sum_and_difference())
    for rows in (1, 4, 2, 4, 1):
        a = np.ones((rows, 3), np.float32)
        np.testing.assert_array_equal(run(a, X[:1])[0], a + X[:1], strict=True)
    with pytest.raises(nnkiln.InputError, match=r"'a' \[4, 3\], 'b' \[2, 3\]: node 0 \(ADD\)"):
        run(np.ones((4, 3), np.float32), X)
    with pytest.raises(nnkiln.InputError, match=r"must be float32\[\?,3\]"):
        run(X[:, :2], X)


def test_given_shapes_replace_the_stored_ones(build):
    run = build(relu(), shapes={"x": [3, np.int64(2)]})
    np.testing.assert_array_equal(run(X.T), X.T.clip(0))


def test_threads_may_call_with_different_shapes(build):
    run = build(relu(free_axes=(0,)), threads=4)
    inputs = [np.full((1 + turn % 3, 3), turn, np.float32) for turn in range(200)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(run, inputs), strict=True):
            np.testing.assert_array_equal(y, x, strict=True)


def test_only_the_latest_specialisations_are_kept(monkeypatch):
    compiled, reference = [], pipeline.TARGETS["reference"]

    def counted(graph, settings, state):
        compiled.append(graph.inputs[0].shape[0])
        return reference(graph, settings, state)

    monkeypatch.setitem(pipeline.TARGETS, "reference", counted)
    run = nnkiln.compile(relu(shape=(1,), free_axes=(0,)), target="reference")
    for size in (*range(1, 41), 39, 40, 1):
        run(np.zeros(size, np.float32))
    assert compiled == [*range(1, 41), 1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": "gpu"}, "'native', 'reference'.*not 'gpu'"),
        ({"target": ["native"]}, "target must be one of"),
        ({"rounding": "tflm"}, "'litert', 'micro', not 'tflm'"),
        *(({"threads": threads}, "positive integer") for threads in (0, -1, 1.5, True, "2")),
        ({"cpu": 3}, "name of a processor"),
        ({"cpu": "z80"}, "z80"),
        ({"cpu": "x86-64-v3", "target": "reference"}, "only to the target 'native'"),
        ({"shapes": (2, 3)}, "must be a dict"),
        ({"shapes": {"z": (2, 3)}}, "one of 'x', not 'z'"),
        *(({"shapes": {"x": s}}, "2 positive integers") for s in (6, (6,), (0, 3), (2.0, 3), "23")),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(nnkiln.OptionError, match=words):
        nnkiln.compile(relu(), **options)


def test_the_environment_gives_the_default_cpu(monkeypatch):
    monkeypatch.setenv("NNKILN_CPU", "z80")
    np.testing.assert_array_equal(nnkiln.compile(relu(), target="reference")(X), X.clip(0))
    with pytest.raises(nnkiln.OptionError, match="z80"):
        nnkiln.compile(relu())


def test_the_graph_at_each_stage():
    loaded = nnkiln.load(relu())
    ops = {stage: [node.op for node in graph_at(loaded, stage).nodes] for stage in pipeline.STAGES}
    assert list(ops) == ["layers", "core", "optimized"]
    assert (ops["layers"], ops["core"]) == (["RELU"], ["clamp"])
    assert graph_at(loaded, "optimized", shapes={"x": (5, 3)}).outputs[0].shape == (5, 3)
    with pytest.raises(nnkiln.OptionError, match="'layers', 'core', 'optimized'"):
        graph_at(loaded, "final")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
@pytest.mark.parametrize("large", ["output", "variable"])
def test_running_out_of_memory_is_an_error_like_any_other(build, large):
    x, y = Tensor("int64", (1,)), Tensor("int64", (2**31 - 1,))
    if large == "output":
        data = one_operator("BROADCAST_TO", [x, const(y.shape, "int32")], y)
    else:
        data = one_operator("ADD", [x, Tensor("int64", y.shape, is_variable=True)], y)
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (15 << 30, before[1]))
    try:
        with pytest.raises(nnkiln.ExecutionError, match="allocate"):
            build(data, limits=nnkiln.Limits(tensor_bytes=1 << 40, arena_bytes=1 << 40))(
                np.ones(1, np.int64)
            )
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
