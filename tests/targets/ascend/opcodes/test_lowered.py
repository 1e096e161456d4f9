"""The opcodes that are lowered, are markers or are refused."""

from dataclasses import replace

import numpy as np
import pytest

from nnkiln.errors import Error, FormatError
from nnkiln.targets.ascend.opcodes import OPCODES
from nnkiln.targets.ascend.tiles import DTYPES
from support.ascend_programs import assert_same, convolved, executed, perform, placed, sample

X, Y, Z = sample("f32", (3, 6, 10)), sample("f32", (3, 6, 10), 1), sample("f32", (3, 6, 10), 2)
ROWS = sample("f32", (3, 70))
ORDER = np.int32(np.argsort(ROWS, kind="stable"))
REVERSE_ORDER = np.int32(np.argsort(-ROWS, kind="stable"))
MAPS = sample("f16", (2, 35, 3, 4))
# Too small for any operand here, so that a copy takes many trips through it.
SCRATCH = placed("UB u8", (200,))
LARGE_SCRATCH = placed("UB u8", (8192,))
CASES = {}


def case(name, expected, outputs, *inputs, **attrs):
    """An output that is only a kind gets the shape of what is expected of it."""
    expected = expected if isinstance(expected, list) else [expected]
    outputs = [
        placed(each, expected[i].shape) if isinstance(each, str) else each
        for i, each in enumerate(outputs)
    ]
    CASES[f"{name}-{len(CASES)}"] = name, expected, outputs, inputs, attrs


def replaced(array, where, values):
    array = array.copy()
    array[where] = values
    return array


def moves():
    in_gm, in_ub, middle = placed("GM f32", X), placed("UB f32", X), np.s_[1:3, 2:5, :8]
    case("CONVERT", X, ["UB f32"], in_gm)
    case("CONVERT", X[0], ["L0B f32 zn"], placed("L1 f32 nz", X[0]))
    case("CONVERT", X[0], ["UB f32 nz"], placed("UB f32", X[0]))
    case("CONVERT", MAPS, ["L1 f16 nc1hwc0"], placed("GM f16", MAPS))
    case(
        "VIEW",
        MAPS[:, 16:20],
        ["GM f16", SCRATCH],
        placed("GM f16 nc1hwc0", MAPS),
        offset=(0, 16, 0, 0),
    )
    case("DUPLICATE", X, ["GM f32", SCRATCH], in_gm)
    case("REGISTER_COPY", X, ["UB f32"], in_ub)
    case("FAKE_TRANS", MAPS, ["GM f16 nc1hwc0", placed("UB u8", (512,))], placed("GM f16", MAPS))
    case("FAKE_TRANS", MAPS, ["GM f16", SCRATCH], placed("GM f16 nc1hwc0", MAPS))
    for source in (in_gm, in_ub):
        case("VIEW", X[middle], ["UB f32"], source, offset=(1, 2, 0))
        case("VIEW_TYPE", X.view(np.uint16), ["UB u16"], source)
        case("VIEW_TYPE", X.view(np.int64), ["UB i64"], source)
        case("RESHAPE", X.reshape(18, 10), ["UB f32"], source)
        case("RESHAPE", X.reshape(4, 45), ["GM f32", SCRATCH], source)
    case("RESHAPE", X.reshape(4, 45), ["UB f32", placed("GM u8", (720,))], in_ub)
    gapped = placed("GM f32", X, view=((18, 8), (10, 1)))
    case("RESHAPE", X[..., :8].reshape(9, 16), ["GM f32", SCRATCH], gapped)
    whole, part = placed("GM f32", X), placed("UB f32", Y[middle])
    case("ASSEMBLE", replaced(X, middle, Y[middle]), [whole], part, offset=(1, 2, 0))
    case("ASSEMBLE_SSA", replaced(X, middle, Y[middle]), [whole], part, whole, offset=(1, 2, 0))
    others = placed("GM f32", Y), placed("GM f32", Z)
    case("ATOMIC_RMW", np.maximum(X, Y), [whole, SCRATCH], others[0], atomic="max")
    case("REDUCE_ACC", X + Y + Z, ["GM f32", SCRATCH], in_gm, *others)
    case("REDUCE_ACC", X + Y + Z, [whole, SCRATCH], *others, whole)
    parts = in_ub, placed("UB f32", Y)
    case("CONCAT", np.hstack([X, Y]), ["UB f32"], *parts, axis=1)
    case("CONCAT", np.dstack([X, Y]), ["UB f32", placed("GM u8", (1440,))], *parts, axis=-1)
    parts = [placed("L1 f16 nc1hwc0", each) for each in np.split(MAPS, [16], 1)]
    case("CUBE_CONCAT_C", MAPS, ["L1 f16 nc1hwc0"], *parts)
    case("CUBE_CONCAT_C", MAPS, ["GM f16 nc1hwc0"], *parts)


def products():
    a, b = sample("f32", (5, 19)), sample("f32", (19, 21))
    outputs = ["L0C f32 acc", placed("L0A f32 zz", a.shape), placed("L0B f32 zn", b.shape)]
    case("AT_MUL_B", a @ b, outputs, placed("L1 f32 nz", a.T), placed("L1 f32 nz", b))
    case("AT_MUL_BT", a @ b, outputs, placed("L1 f32 nz", a.T), placed("L1 f32 nz", b.T))
    sums, spread = sample("f32", (6, 12)), np.zeros((1, 3, 4, 6), np.float32)
    for c, y, x in np.ndindex(3, 4, 6):
        spread[0, c, y, x] = sums[y // 2 * 3 + x // 2, (y % 2 * 2 + x % 2) * 3 + c]
    case("CUBE_CONV_D2S", spread, ["GM f32"], placed("L0C f32 acc", sums))


def convolutions():
    scratch = [placed("L0C f32 acc", (16, 16)), placed("L0A f16 zz", (16, 80))]
    scratch.append(placed("L0B f16 zn", (80, 16)))
    images, weights = sample("f16", (2, 19, 7, 6)), sample("f16", (18, 19, 3, 2))
    window = {"strides": (2, 1), "dilations": (1, 2), "padding": (1, 1, 2, 0)}
    plain, bias = np.float32(convolved(images, weights, **window)), sample("f32", (18,))
    inputs = placed("L1 f16 nc1hwc0", images), placed("L1 f16 fractal_z", weights)
    active = np.maximum(plain + bias[:, None, None], 0)
    outputs = ["GM f32 nc1hwc0", *scratch]
    case("CONV2D", active, outputs, *inputs, placed("BT f32", bias), relu=True, **window)
    addend = placed("GM f32", sample("f32", plain.shape))
    case("CONV_ADD", plain + addend.values, [addend, *scratch], *inputs, addend, **window)

    images, weights = sample("f16", (1, 19, 4, 3, 3)), sample("f16", (3, 19, 2, 2, 2))
    window = {"strides": (2, 1, 1), "dilations": (2, 1, 1), "padding": (1, 2, 0, 1, 1, 0)}
    inputs = placed("L1 f16 ndc1hwc0", images), placed("L1 f16 fractal_z_3d", weights)
    expected = np.float32(convolved(images, weights, **window))
    case("CONV3D", expected, ["GM f32 ndc1hwc0", *scratch], *inputs, **window)


def selections():
    rows, pair = placed("UB f32", ROWS), ["UB f32", "UB i32", LARGE_SCRATCH]
    for descending, order in ((True, REVERSE_ORDER), (False, ORDER)):
        best = [np.take_along_axis(ROWS, order, 1)[:, :5], order[:, :5]]
        for algorithm in ("merge", "radix"):
            case("TOPK", best, pair, rows, descending=descending, algorithm=algorithm)
        case("ARGSORT", order, pair[1:], rows, descending=descending)
    columns, pair = placed("GM f32", ROWS.T), ["GM f32", "GM i32", LARGE_SCRATCH]
    case("SORT_UB", [np.sort(ROWS).T, ORDER.T], pair, columns, axis=0, descending=False)
    for name, search in (("ROWARGMAX_SINGLE", np.argmax), ("ROWARGMIN_SINGLE", np.argmin)):
        for axis in (0, -1):
            found = np.int32(search(ROWS, axis, keepdims=True))
            case(name, found, ["UB i32", LARGE_SCRATCH], rows, axis=axis)
    case("GATHER_MASK_BUILDIN", ROWS[:, 1::2], ["UB f32"], rows, pattern=2)
    places = placed("UB i32", np.int32([[4], [0], [69]]))
    marked = replaced(ROWS, ([0, 1, 2], [4, 0, 69]), 99)
    case("SCATTER_SCALAR", marked, ["UB f32"], rows, places, axis=1, scalar=99.0)
    updates = placed("UB f32", Y[:2]), placed("UB i32", np.int32([2, 0]))
    case("SCATTER_UPDATE", np.stack([Y[1], X[1], Y[0]]), [placed("UB f32", X)], *updates)


for enter in (moves, products, convolutions, selections):
    enter()


def of_kind(kind):
    return sorted(name for name, row in OPCODES.items() if row.kind == kind)


def test_every_lowered_opcode_has_a_case():
    assert sorted({name for name, *_ in CASES.values()}) == of_kind("lowered")


@pytest.mark.parametrize("key", CASES)
def test_values_in_any_order_of_the_pipes(key):
    name, expected, outputs, inputs, attrs = CASES[key]
    for seed in range(2):
        found = perform(name, outputs, *inputs, seed=seed, **attrs)
        for each, wanted in zip(found, expected, strict=False):
            assert_same(each, wanted)


@pytest.mark.parametrize("name", ["VIEW", "VIEW_TYPE", "RESHAPE", "ASSEMBLE", "REGISTER_COPY"])
def test_an_alias_becomes_nothing(name):
    shared = placed("UB f32", X)
    execution, _ = executed(name, [shared], shared)
    assert execution.program.tasks[0].instructions == ()


@pytest.mark.parametrize("name", of_kind("marker"))
def test_a_marker_stays_and_changes_nothing(name):
    memory = OPCODES[name].outputs.replace("?", "|").split("|")[0]
    outputs = [placed(f"{memory} f32", ROWS[:1])] if memory else []
    inputs = outputs if name == "HUB" else []
    execution, places = executed(name, outputs, *inputs, chip="950")
    assert [it.opcode.name for it in execution.program.tasks[0].instructions] == [name]
    for each in places:
        assert_same(execution.memories.read(*each), ROWS[:1])


@pytest.mark.parametrize("name", of_kind("refused"))
def test_a_call_or_a_fused_group_is_refused(name):
    with pytest.raises(FormatError, match=f"{name} has no meaning in a scheduled program"):
        perform(name, [placed("UB f32", X.shape)], placed("UB f32", X))


SHARED = placed("GM f32", X)
LONG = placed("GM f32", (10**4,))


@pytest.mark.parametrize(
    ("name", "outputs", "inputs", "attrs", "message"),
    [
        ("HUB", [placed("GM f32", X)], [SHARED], {}, "moves no data"),
        ("DUPLICATE", [placed("GM f32", X)], [SHARED], {}, "need a scratch tile in UB"),
        ("DUPLICATE", [LONG, placed("UB u8", (1,))], [placed("GM f32", (10**4,))], {}, "bytes"),
        ("DUPLICATE", [LONG, placed("UB u8", (4,))], [placed("GM f32", (10**4,))], {}, "larger"),
        ("ATOMIC_RMW", [SHARED, SCRATCH], [SHARED], {}, "overlap"),
        ("CONVERT", [placed("L0A f32 zz", (8, 8))], [placed("GM f32", (8, 8))], {}, "no copy"),
        ("CONVERT", [placed("L1 f32", X)], [placed("UB f32", X)], {}, "runs on an aiv core"),
        ("VIEW", [placed("UB f32", Y)], [SHARED], {"offset": (0, 1, 0)}, "reaches outside"),
        ("VIEW", [placed("UB f32", Y)], [SHARED], {"offset": (0,)}, "must have 3 axes"),
        ("RESHAPE", [placed("UB f32", (180,))], [placed("UB f32", X)], {}, "scratch tile in GM"),
        ("CONCAT", [placed("UB f32", X)], [placed("UB f32", Y)] * 2, {}, "fill 6 of 3"),
        ("ARGSORT", [placed("UB i32", X.shape), SCRATCH], [placed("UB f32", X)], {}, "needs 1128"),
    ],
)
def test_refusal(name, outputs, inputs, attrs, message):
    with pytest.raises(FormatError, match=message):
        perform(name, outputs, *inputs, **attrs)


def changed(operand, random):
    tile = operand.tile
    shape = list(tile.shape)
    shape[random.integers(len(shape))] = int(random.integers(1, 40))
    options = (
        {"shape": tuple(shape)},
        {"shape": tile.shape[1:]},
        {"shape": (2, *tile.shape)},
        {"dtype": list(DTYPES.values())[random.integers(len(DTYPES))]},
        {"layout": "nz" if len(shape) == 2 else "nd"},
    )
    return operand._replace(tile=replace(tile, **random.choice(options)), values=None, view=None)


@pytest.mark.parametrize("key", CASES)
def test_a_mistaken_operand_is_an_error_and_no_crash(key):
    name, _, outputs, inputs, attrs = CASES[key]
    random = np.random.default_rng(list(key.encode()))
    for _ in range(4):
        operands = [*outputs, *inputs]
        which = random.integers(len(operands))
        operands[which] = changed(operands[which], random)
        try:
            found = perform(name, operands[: len(outputs)], *operands[len(outputs) :], **attrs)
        except Error as error:
            assert str(error)
        else:
            assert found[0].shape == operands[0].tile.shape
