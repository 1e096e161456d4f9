"""The operators that move elements, against ONNX Runtime, onnx's evaluator or NumPy."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import nnkiln
from nnkiln.layers.lowering import lower
from support.onnx_models import Stored, agrees, in_evaluator, matches, model, one_node, ours
from support.targets import TARGETS

LAST, FIRST = 2**63 - 1, -(2**63)


def counting(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def ints(*values):
    return Stored(np.array(values, np.int64))


def number(value, dtype=np.int64):
    return Stored(np.array(value, dtype))


def case(op, *operands, **options):
    return pytest.param(op, operands, options, id=op)


def core_ops(built):
    return [node.op for node in lower(nnkiln.load(built.SerializeToString()).graph).nodes]


X, TABLE = counting(2, 3, 4), counting(3, 4)
EVALUATOR = {"engine": in_evaluator}

CASES = [
    case("Shape", X, start=-9, end=-1),
    case("Size", X),
    case("Reshape", X, ints(0, -1)),
    case("Reshape", X, np.array([4, 6])),
    case("Reshape", counting(0, 3, 4), np.array([0, -1]), engine=lambda *_: [counting(0, 12)]),
    case("Reshape", counting(0, 3), ints(3, 0), allowzero=1),
    case("Flatten", X, axis=-1),
    case("Squeeze", counting(1, 3, 1), axes=[-1], opset=11),
    case("Squeeze", counting(1, 3, 1)),
    case("Unsqueeze", X, ints(-1, 0, 2)),
    case("Dropout", X, number(0.5, np.float32), number(False, bool), outputs=2),
    case("Transpose", X),
    case("Concat", X, counting(2, 0, 4), X, axis=-2),
    case("Split", counting(7), outputs=3, num_outputs=3),
    case("Split", X, outputs=3, split=[1, 0, 3], axis=2, opset=11),
    case("Slice", X, starts=[1, -3], ends=[99, -1], axes=[0, 2], opset=9),
    case("Slice", counting(10), ints(0), ints(5), ints(0), ints(-1)),
    case("Slice", counting(10), ints(-99), ints(FIRST), ints(0), ints(-1)),
    case("Slice", counting(10), ints(LAST), ints(FIRST), None, ints(-3)),
    case("Slice", counting(10), ints(2), ints(LAST), None, ints(LAST)),
    case("Slice", X, np.array([1, 1], np.int32), np.array([2, 9], np.int32)),
    case("Pad", TABLE, pads=[1, 0, 0, 2], value=1.5, opset=7),
    case("Pad", X, ints(-1, 2, 1, -3), number(7, np.float32), ints(1, -1)),
    case("Pad", TABLE, ints(1, -1, 0, 2), mode="reflect"),
    case("Expand", counting(3, 1), ints(2, 1, 4)),
    case("Expand", counting(3, 1), ints(0)),
    case("Tile", TABLE, ints(2, 3)),
    case("ConstantOfShape", ints(2, 3), value=numpy_helper.from_array(np.array([7], np.int8))),
    case("ConstantOfShape", ints()),
    case("Range", *(number(x, np.int16) for x in (10, -3, -4))),
    case("Range", *(number(x, np.float32) for x in (0.5, 2, 0.1))),
    case("Range", number(5), number(1), number(1)),
    case("EyeLike", TABLE, k=-1, dtype=TensorProto.INT64),
    case("Trilu", X, np.array(-1), upper=0),
    case("Trilu", X > 3, number(99)),
    case("OneHot", np.array([[-1, 3], [-4, 0]]), number(3), np.float32([2, 5]), axis=1),
    case("OneHot", np.float32([1.7, 0]), number(3.5, np.float32), np.float32([0, 1])),
    case("DepthToSpace", counting(2, 8, 2, 3), blocksize=2),
    case("DepthToSpace", counting(2, 8, 2, 3), blocksize=2, mode="CRD"),
    case("SpaceToDepth", counting(2, 3, 4, 6), blocksize=2),
    case("SpaceToDepth", counting(2, 3, 4, 6), blocksize=2, mode="CRD", opset=28, **EVALUATOR),
    case("ReverseSequence", X, np.array([3, 0]), batch_axis=0, time_axis=1),
    case("Gather", X, np.array([[-1, 0], [2, -3]], np.int32), axis=1),
    case("Gather", X, ints(3, 1), axis=-1),
    case("Gather", X, ints(1, 1, 0)),
    case("Gather", X, ints()),
    case("GatherElements", TABLE, np.array([[-1, 0], [1, -3], [0, 0], [2, 2]])),
    case("GatherND", TABLE, np.array([[-1, -1], [0, -2]])),
    case("GatherND", X, np.array([[[-1], [0]], [[1], [1]]]), batch_dims=1),
    case("Scatter", TABLE, np.array([[1, 0]]), -counting(1, 2), axis=1, opset=9),
    case("ScatterElements", TABLE, np.array([[-1, 0], [2, 0]]), counting(2, 2), reduction="add"),
    case("ScatterElements", TABLE > 5, np.array([[0], [0]]), counting(2, 1) < 1, reduction="add"),
    case("ScatterND", X, np.array([[-1, -3], [1, 0]]), counting(2, 4), reduction="mul"),
    case("TensorScatter", X, -X[:, :2], np.array([5, 0]), mode="circular", opset=24, **EVALUATOR),
    case("TensorScatter", X[None], -X[None, :, :2], opset=24, **EVALUATOR),
    case("TopK", X % 3, outputs=2, k=2, axis=1, opset=9),
    case("TopK", np.array([0, FIRST, LAST, 0]), ints(3), outputs=2, largest=0),
    case("TopK", np.array([[2.0, -1, 2], [0, 0, -5]]), ints(2), outputs=2, largest=0),
    case("NonZero", X % 5),
    case("NonZero", counting(2, 0)),
    case("Compress", X, np.array([True, False, True]), axis=-1),
    case("Compress", X, np.zeros(5, bool)),
    case("Unique", np.array([2, 1, 1, FIRST, 4, 2, 9]), outputs=4, sorted=0),
    case("Unique", X * X % 5, outputs=4),
    case("Unique", np.int8([[1, 0, 1, 1], [2, 5, -3, 2], [0, 0, 0, 0]]), outputs=4, axis=1),
    case("Unique", np.float32([3]), outputs=4),
]


@pytest.mark.parametrize(("op", "operands", "options"), CASES)
def test_operator(op, operands, options):
    agrees(op, *operands, **options)


@pytest.mark.parametrize("seed", range(5))
def test_random_slices(seed):
    rng = np.random.default_rng(seed)
    starts, ends = rng.integers(-9, 10, (2, 3))
    steps = rng.integers(1, 4, 3) * np.where(starts % 7 <= ends % 7, 1, -1)
    agrees("Slice", counting(7, 7, 7), *map(Stored, (starts, ends, rng.permutation(3), steps)))


def test_an_empty_part_of_another_shape_is_left_out():
    built, inputs = one_node("Concat", counting(0, 0), TABLE, axis=1)
    for end in (*built.graph.input, *built.graph.output):
        end.CopyFrom(helper.make_tensor_value_info(end.name, TensorProto.FLOAT, [None, None]))
    matches(built, inputs)


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_pads_of_any_width_are_numpys(mode):
    x, margins = counting(1, 3, 4, 2), [(2, 1), (7, 5), (3, 0), (0, 6)]
    built, inputs = one_node("Pad", x, Stored(np.array(margins).T.ravel()), mode=mode)
    matches(built, inputs, lambda *_: [np.pad(x, margins, mode)])


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_the_mean_of_integers_is_exact(dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    data, updates = np.array([high, low, 5], dtype), np.array([high, high - 1, low + 1], dtype)
    built, inputs = one_node(
        "ScatterElements", data, np.array([0, 0, 1]), updates, reduction="mean", opset=29
    )
    matches(built, inputs, lambda *_: [np.array([(3 * high - 1) // 3, low, 5], dtype)])


@pytest.mark.parametrize("is_centred", [0, 1])
def test_suppression(is_centred):
    rng = np.random.default_rng(is_centred)
    boxes, scores = rng.random((2, 12, 4), np.float32), rng.random((2, 3, 12), np.float32)
    boxes[0, 0], scores[0, 0, 0], scores[0, 1] = 0, 2, 0  # a box without area, and an empty class
    limits = ints(5), np.float32([0.2]), np.float32([0.3])
    agrees("NonMaxSuppression", boxes, scores, *limits, center_point_box=is_centred)


def window(start):
    nodes = [
        helper.make_node("Add", ["i", "three"], ["j"]),
        *(helper.make_node("Unsqueeze", [x, "zero"], [f"{x}1"]) for x in "ij"),
        helper.make_node("Concat", ["zero", "i1"], ["starts"], axis=0),
        helper.make_node("Concat", ["last", "j1"], ["ends"], axis=0),
        helper.make_node("Slice", ["x", "starts", "ends"], ["y"]),
        helper.make_node("Range", ["i", "j", "one"], ["places"]),
    ]
    inputs = {"x": counting(2, 8), "i": np.array(start)}
    stored = {"three": 3, "one": 1, "zero": [0], "last": [LAST]}
    return model(nodes, inputs, ["y", "places"], stored), inputs


@pytest.mark.parametrize("start", [5, -8, -4])
def test_a_moving_window_is_one_program(start):
    built, inputs = window(start)
    assert "dynamic_slice" in core_ops(built)
    matches(built, inputs)


@pytest.mark.parametrize("start", [6, -3, -9, LAST])
def test_a_moving_window_that_the_edge_cuts_short_fails(start):
    with pytest.raises(nnkiln.ExecutionError, match="must begin from 0 to 5"):
        ours(*window(start))


def test_a_loop_that_slices_at_its_counter_stays_a_loop():
    def declared(*names):
        kinds = {"i": TensorProto.INT64, "go": TensorProto.BOOL}
        return [helper.make_tensor_value_info(x, kinds.get(x, 1), None) for x in names]

    nodes = [
        helper.make_node("Unsqueeze", ["i", "zero"], ["turn"]),
        helper.make_node("Mul", ["turn", "two"], ["start"]),
        helper.make_node("Add", ["start", "two"], ["end"]),
        helper.make_node("Slice", ["x", "start", "end"], ["pair"]),
        helper.make_node("Add", ["sum", "pair"], ["more"]),
    ]
    body = helper.make_graph(nodes, "body", declared("i", "go", "sum"), declared("go", "more"))
    loop = helper.make_node("Loop", ["turns", "", "nothing"], ["y"], body=body)
    inputs = {"x": counting(12), "turns": np.array(5)}
    stored = {"zero": [0], "two": [2], "nothing": np.zeros(2, np.float32)}
    built = model([loop], inputs, declared("y"), stored)
    assert "while" in core_ops(built)
    matches(built, inputs, lambda *_: [inputs["x"][:10].reshape(5, 2).sum(0)])


def test_evenly_spaced_indices_are_a_slice():
    assert core_ops(one_node("Gather", X, ints(-2, -1), axis=1)[0]) == ["slice"]


@pytest.mark.parametrize("condition", [TABLE % 3, Stored(TABLE % 3)], ids=["input", "stored"])
def test_what_non_zero_finds_can_be_used(condition):
    is_stored = isinstance(condition, Stored)
    nodes = [
        helper.make_node("NonZero", ["condition"], ["columns"]),
        helper.make_node("Transpose", ["columns"], ["rows"]),
        helper.make_node("GatherND", ["x", "rows"], ["y"]),
    ]
    inputs = {"x": TABLE} if is_stored else {"x": TABLE, "condition": condition}
    built = model(nodes, inputs, ["y"], {"condition": condition.array} if is_stored else {})
    assert ("gather" in core_ops(built)) == is_stored
    matches(built, inputs)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("op", "operands", "options"),
    [
        case("Gather", TABLE, np.array([-4])),
        case("GatherElements", TABLE, np.array([[3]])),
        case("GatherND", TABLE, np.array([[0, 4]])),
        case("ScatterND", TABLE, np.array([[1, -5]]), counting(1)),
        case("TensorScatter", X, X[:, :2], np.array([0, 2]), opset=24),
    ],
)
def test_an_index_out_of_range_fails(op, operands, options, target):
    with pytest.raises(nnkiln.ExecutionError, match=r"outside|from 0 to 1"):
        ours(*one_node(op, *operands, **options), target)


BROKEN = {
    "cannot become": case("Reshape", X, ints(-1, -1)),
    "copies a size": case("Reshape", X, ints(1, 1, 24, 0)),
    "does not have size 1": case("Squeeze", X, ints(0)),
    "name one twice": case("Unsqueeze", X, ints(0, -5)),
    "include 0": case("Slice", X, ints(0), ints(1), None, ints(0)),
    "equally many": case("Slice", X, ints(0), ints(1, 1)),
    "cannot be cut": case("Split", X, ints(1, 2), outputs=2),
    "remove more": case("Pad", counting(3), ints(-2, -2)),
    "is empty": case("Pad", counting(0), ints(1, 1), mode="edge"),
    "do not broadcast": case("Expand", X, ints(5)),
    "which has over": case("ConstantOfShape", ints(2**20, 2**20)),
    "delta is 0": case("Range", number(0), number(1), number(0)),
    "too many elements": case("Range", *(number(x, np.float32) for x in (0, np.nan, 1))),
    "k is 5": case("TopK", X, ints(5), outputs=2),
    "training mode": case("Dropout", X, None, number(True, bool)),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_node_is_refused(message):
    op, operands, options = BROKEN[message].values
    built, inputs = one_node(op, *operands, **options)
    for y in built.graph.output:
        y.CopyFrom(helper.make_tensor_value_info(y.name, TensorProto.FLOAT, None))
    with pytest.raises(nnkiln.Error, match=message):
        ours(built, inputs)
