"""Whatever is wrong with a file, the result is one of nnkiln's errors."""

import contextlib
import math
import os
import struct

import numpy as np
import pytest

import nnkiln
from support import engines
from support.layer_cases import FAMILIES
from support.outside import shared
from support.tflite_models import Operator, Tensor, const, model, one_operator, pack, schema, unpack

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ROUNDS = int(os.environ.get("NNKILN_TEST_ROUNDS", "20"))
TELLING_WORDS = [0, 1, 2, -1, 127, 2**15, 2**31 - 1, -(2**31), 0x7F800000, 0x7FC00000]


def addition():
    operands = [Tensor("float32", (2,), name="x"), const([1, 2], "float32", name="w")]
    return one_operator("ADD", operands, Tensor("float32", (2,), name="y"), "Add")


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.integers(1, 3)):
        position = int(rng.integers(8, len(data) - 4))
        if rng.random() < 0.5:
            data[position] = rng.integers(256)
        else:
            struct.pack_into("<i", data, position & ~3, rng.choice(TELLING_WORDS))
    return data


def run_if_small(data):
    run = nnkiln.compile(data, target="reference")
    inputs = sum(math.prod(info.shape) for info in run.model.inputs)
    outputs = sum(math.prod(shape or ()) for shape in run.output_shapes)
    if inputs < 10_000 and outputs < 1_000_000:
        run(*(np.ones(info.shape, info.dtype) for info in run.model.inputs))


def test_truncation_at_every_length():
    data = addition()
    for length in range(len(data)):
        # The last bytes are only the padding of a name.
        if any(data[length:]):
            with pytest.raises(nnkiln.FormatError):
                nnkiln.load(data[:length])


def test_truncation_of_a_real_model():
    data = shared("models/mlperf_kws_int8.tflite").read_bytes()
    for length in range(8, len(data) - 8, 211):
        with pytest.raises(nnkiln.FormatError, match="truncated"):
            nnkiln.load(data[:length])


@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_mutations_of_one_operator(family):
    rng = np.random.default_rng(list(str(family).encode()))
    data = min((family.case(turn).data for turn in range(2)), key=len)
    refused = 0
    for _ in range(ROUNDS):
        try:
            run_if_small(mutated(rng, data))
        except nnkiln.Error:
            refused += 1
    assert refused


def test_mutations_of_a_real_model_do_not_reach_an_earlier_load():
    rng = np.random.default_rng(0)
    data = bytearray(shared("models/tflm_hello_world_int8.tflite").read_bytes())
    run = nnkiln.compile(data, target="reference")
    inputs = engines.random_inputs(rng, run.model)
    expected = engines.litert(bytes(data), inputs)
    original = bytes(data)
    for _ in range(300):
        data[:] = mutated(rng, original)
        with contextlib.suppress(nnkiln.Error):
            run_if_small(data)
    engines.assert_same(run(*inputs), expected)


def tensor(index):
    return lambda file: file.subgraphs[0].tensors[index]


def operator(file):
    return file.subgraphs[0].operators[0]


def subgraph(file):
    return file.subgraphs[0]


INCONSISTENCIES = [
    (lambda file: file, "version", 2, "schema version 2"),
    (lambda file: file, "subgraphs", [], "subgraph 0, but has 0"),
    (subgraph, "inputs", [0, 0], "'x' is listed twice"),
    (subgraph, "inputs", [], "node 0 .ADD.: the operand 'x' has no data"),
    (subgraph, "operators", [], "the output 'y' has no data"),
    (subgraph, "outputs", [], "no outputs"),
    (operator, "inputs", [0, 9], "tensor 9, but has 3"),
    (operator, "inputs", [0, -2], "tensor -2"),
    (operator, "outputs", [1], "its result 'w' is a constant"),
    (operator, "opcodeIndex", 5, "operator code 5"),
    (tensor(1), "buffer", 7, "buffer 7"),
    (tensor(1), "shape", [3], "takes 12 bytes, but its buffer holds 8"),
    (tensor(0), "shape", [-5], "negative size"),
    (tensor(0), "shape", [1] * 100, "100 axes"),
    (tensor(0), "shape", [2**30] * 3, "impossibly large"),
    (tensor(0), "shape", [2**20] * 2, "over 2,147,483,647 elements"),
    (tensor(0), "type", 99, "unknown element type 99"),
]


@pytest.mark.parametrize(("part", "field", "value", "words"), INCONSISTENCIES)
def test_an_inconsistency_is_named(part, field, value, words):
    file = unpack(addition())
    setattr(part(file), field, value)
    with pytest.raises((nnkiln.FormatError, nnkiln.GraphError), match=words):
        nnkiln.compile(pack(file), target="reference")


def test_a_subgraph_that_calls_itself():
    x, y = Tensor("float32", (1,)), Tensor("float32")
    with pytest.raises(nnkiln.GraphError, match="subgraph 0 calls itself"):
        nnkiln.load(model([Operator("WHILE", [x], [y], "While")]))


def calling(indices):
    """Operators that call each of these subgraphs in turn."""
    tensors = [Tensor("float32") for _ in range(len(indices) + 1)]
    options = [{"name": "call", "decomposition_subgraph_index": index} for index in indices]
    return [
        Operator("STABLEHLO_COMPOSITE", [tensors[i]], [tensors[i + 1]], "StableHLOComposite", each)
        for i, each in enumerate(options)
    ]


@pytest.mark.parametrize(
    ("calls", "words"),
    [
        ([range(40, 0, -1), *([i + 1] for i in range(1, 40))], "nesting=32"),
        ([[i + 1] * 10 for i in range(12)], "nodes=250,000"),
    ],
    ids=["innermost first", "ten calls at each level"],
)
def test_shared_subgraphs_count_wherever_they_are_called(calls, words):
    main, *others = map(calling, calls)
    innermost = [Operator("ABS", [Tensor("float32")], [Tensor("float32")])]
    with pytest.raises(nnkiln.LimitError, match=words):
        nnkiln.load(model(main, subgraphs=[*others, innermost]))


def test_many_tables_that_share_one_long_vector():
    tensors = [Tensor("float32", (1,)) for _ in range(200)]
    tensors[0].name = "n" * 100_000
    data = bytearray(model([Operator("ADD_N", tensors, [Tensor("float32")])]))
    main = schema().Model.GetRootAs(data).Subgraphs(0)
    start = main._tab.Vector(main._tab.Offset(4))
    for index in range(len(tensors)):
        entry = start + 4 * index
        struct.pack_into("<I", data, entry, main.Tensors(0)._tab.Pos - entry)
    with pytest.raises(nnkiln.FormatError, match="tables overlap"):
        nnkiln.load(data)


@pytest.mark.parametrize("extension", ["kmodel", "emod", "tile"])
@pytest.mark.parametrize(("scale", "zero_point"), [(np.inf, 0), (np.nan, 0), (-1, 0), (1, 128)])
def test_a_scale_that_could_not_be_read_back_is_not_written(extension, scale, zero_point, tmp_path):
    x, y = (Tensor("int8", (2,), scale, zero_point, name=name) for name in "xy")
    source = nnkiln.load(one_operator("RESHAPE", [x, const([2], "int32")], y))
    with pytest.raises(nnkiln.GraphError, match=r"zero points of 'x' do not suit int8\[2\]"):
        source.save(tmp_path / f"model.{extension}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("extension", ["kmodel", "emod", "tile"])
@pytest.mark.parametrize(("dtype", "scale"), [("int8", 0), ("float32", 0), ("float32", 1)])
def test_a_scale_that_means_nothing_does_not_spoil_a_file(extension, dtype, scale, tmp_path):
    x, y = (Tensor(dtype, (2,), scale) for _ in range(2))
    path = tmp_path / f"model.{extension}"
    nnkiln.load(one_operator("RESHAPE", [x, const([2], "int32")], y)).save(path)
    assert nnkiln.load(path).outputs[0].dtype == dtype
