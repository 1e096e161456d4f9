"""If, Loop and Scan, sequences and optionals, against ONNX Runtime."""

import numpy as np
import pytest

import nnkiln
from nnkiln.api import graph_at
from support.onnx_models import in_runtime, matches, ours
from support.onnx_text import parsed
from support.targets import TARGETS

X = np.random.default_rng(0).standard_normal((4, 3), np.float32)
YES, NO = np.array(True), np.array(False)


def core_ops(built):
    graph = graph_at(nnkiln.load(built.SerializeToString()), "core")
    return [node.op for node in graph.walk()]


def matches_on_each(built, *calls):
    """One executable takes all the calls, so what it specialised on must not go stale."""
    for target in TARGETS:
        run = nnkiln.compile(built.SerializeToString(), target=target).run
        for inputs in calls:
            for y, wanted in zip(run(inputs).values(), in_runtime(built, inputs), strict=True):
                np.testing.assert_allclose(y, wanted, 1e-5, 1e-6, strict=True)


def branches(then, otherwise):
    return parsed(f"""g (bool c, float[?,?] x) => (float[] y) {{
        y = If(c) <then_branch = t () => (float[] a) {{ {then} }},
                   else_branch = e () => (float[] b) {{ {otherwise} }}>
    }}""")


def test_if_is_a_core_branch():
    built = branches("a = Neg(x)", "b = Add(x, x)")
    assert "if" in core_ops(built)
    matches_on_each(built, {"c": YES, "x": X}, {"c": NO, "x": X})


def test_branches_of_different_shapes():
    built = branches("a = Transpose(x)", "b = Concat <axis = 0> (x, x)")
    matches_on_each(built, {"c": YES, "x": X}, {"c": NO, "x": X})


@pytest.mark.parametrize("is_then", [True, False])
def test_a_branch_that_does_not_fit_fails_only_if_taken(is_then):
    square, plain = "{} = MatMul(x, x)", "{} = Neg(x)"
    then, otherwise = (square, plain) if is_then else (plain, square)
    built = branches(then.format("a"), otherwise.format("b"))
    matches_on_each(built, {"c": np.array(not is_then), "x": X}, {"c": YES, "x": X[:3]})
    for target in TARGETS:
        with pytest.raises(nnkiln.ExecutionError, match=r"cannot run on these shapes.*MatMul"):
            ours(built, {"c": np.array(is_then), "x": X}, target)


def test_no_branch_fits():
    with pytest.raises(nnkiln.InputError, match="MatMul"):
        ours(branches("a = MatMul(x, x)", "b = MatMul(x, x)"), {"c": YES, "x": X})


def doubling(operands):
    return parsed(f"""g (int64 n, bool c, float[2] x, float top) => (float[2] y, float[?,2] all)
    <int64 five = {{5}}> {{
        y, all = Loop({operands}, x) <body = b (int64 i, bool go, float[2] v)
                                            => (bool on, float[2] w, float[2] row) {{
            w = Add(v, v)
            turn = Cast <to = 1> (i)
            row = Add(w, turn)
            most = ReduceMax <keepdims = 0> (w)
            on = Less(most, top)
        }}>
    }}""")


@pytest.mark.parametrize("operands", ["n, c", "five, c", '"", c', 'n, ""'])
def test_a_loop_that_stops_early(operands):
    calls = [(9, True, 20), (2, True, 20), (9, True, 3), (9, False, 3), (-1, True, 3)]
    inputs = (
        {"n": np.array(n), "c": np.array(c), "x": np.float32([1, -2]), "top": np.array(top, "f4")}
        for n, c, top in calls
    )
    matches_on_each(doubling(operands), *inputs)


def test_a_counted_loop_inside_another_is_core_control_flow():
    built = parsed("""g (int64 n, float[4,3] x) => (float[3] y, float[4,3] all)
    <int64 four = {4}, float[3] zero = {0, 0, 0}> {
        y, all = Loop(four, "", zero) <body = b (int64 i, bool go, float[3] v)
                                             => (bool on, float[3] w, float[3] seen) {
            on = Identity(go)
            row = Gather(x, i)
            w = Loop(n, "", v) <body = c (int64 j, bool more, float[3] u)
                                      => (bool again, float[3] sum) {
                again = Identity(more)
                sum = Add(u, row)
            }>
            seen = Neg(w)
        }>
    }""")
    assert core_ops(built).count("while") == 2
    matches_on_each(built, *({"n": np.array(n), "x": X} for n in (3, 0)))


def test_a_loop_whose_shapes_grow_is_unrolled():
    built = parsed("""g (int64 n, float[4,3] x) => (float[?,3] y, float[?] all) {
        y, all = Loop(n, "", x) <body = b (int64 i, bool go, float[?,3] v)
                                       => (bool on, float[?,3] w, float sum) {
            on = Identity(go)
            w = Concat <axis = 0> (v, x)
            sum = ReduceSum <keepdims = 0> (w)
        }>
    }""")
    matches_on_each(built, *({"n": np.array(n), "x": X} for n in (3, 1)))
    with pytest.raises(nnkiln.UnsupportedError, match="no turn to tell the shape"):
        ours(built, {"n": np.array(0), "x": X})


@pytest.mark.parametrize(
    "attributes",
    [
        "scan_input_directions = [0, 1], scan_input_axes = [0, 1]",
        "scan_input_axes = [0, -1], scan_output_axes = [-1], scan_output_directions = [1]",
    ],
)
def test_scan(attributes):
    built = parsed(f"""g (float[3] s, float[4,3] x, float[3,4] z) => (float[3] y, float[?,?] all) {{
        y, all = Scan(s, x, z) <num_scan_inputs = 2, {attributes},
                body = b (float[3] v, float[3] p, float[3] q) => (float[3] w, float[3] row) {{
            product = Mul(v, p)
            w = Add(product, q)
            row = Sub(w, s)
        }}>
    }}""")
    assert "while" in core_ops(built)
    matches(built, {"s": X[0], "x": X, "z": X.reshape(3, 4)})


def test_scan_of_opset_8_has_a_batch_axis():
    text = """g (float[2,2] s, float[2,3,2] x) => (float[2,2] y, float[2,3,2] all) {
        y, all = Scan("", s, x) <num_scan_inputs = 1, directions = [1],
                body = b (float[2] v, float[2] p) => (float[2] w, float[2] row) {
            w = Add(v, p)
            row = Neg(w)
        }>
    }"""
    matches(parsed(text, opset=8), {"s": X[:2, :2], "x": X.reshape(2, 3, 2)})


def test_sequences_outlast_a_stop_for_a_position():
    built = parsed("""g (float[4,3] x, int64 at) => (float[] y, float[] z, int64 n, float[] w)
    <int64 three = {3}, int64 back = {-2}> {
        rows = SplitToSequence <keepdims = 0> (x)
        row = SequenceAt(rows, at)
        fewer = SequenceErase(rows)
        more = SequenceInsert(fewer, row, back)
        y = ConcatFromSequence <axis = -1, new_axis = 1> (more)
        parts = SplitToSequence(x, three)
        same = Identity(parts)
        z = SequenceAt(same, at)
        n = SequenceLength(fewer)
        mapped = SequenceMap(parts, row) <body = b (float[] p, float[] q) => (float[] r) {
            r = Mul(p, q)
        }>
        w = ConcatFromSequence <axis = 0> (mapped)
    }""")
    matches_on_each(built, *({"x": X, "at": np.array(at)} for at in (1, -2)))
    with pytest.raises(nnkiln.Error, match=r"a sequence of 4 has no position \[4\]"):
        ours(built, {"x": X, "at": np.array(4)})


def test_a_list_that_a_loop_and_a_branch_append_to():
    built = parsed("""g (int64 n, bool c, float[4,3] x) => (float[] y) {
        none = SequenceEmpty()
        rows = Loop(n, "", none) <body = b (int64 i, bool go, seq(float[]) s)
                                         => (bool on, seq(float[]) longer) {
            on = Identity(go)
            row = Gather(x, i)
            longer = SequenceInsert(s, row)
        }>
        chosen = If(c) <then_branch = t () => (seq(float[]) a) { a = SequenceErase(rows) },
                        else_branch = e () => (seq(float[]) b) { b = Identity(rows) }>
        y = ConcatFromSequence <axis = 0> (chosen)
    }""")
    matches_on_each(
        built, {"n": np.array(3), "c": YES, "x": X}, {"n": np.array(2), "c": NO, "x": X}
    )


def test_optionals():
    built = parsed("""g (float[4,3] x) => (bool has, bool lacks, float[4,3] y) {
        full = Optional(x)
        empty = Optional()
        has = OptionalHasElement(full)
        lacks = OptionalHasElement(empty)
        y = OptionalGetElement(full)
    }""")
    (empty,) = (node for node in built.graph.node if not node.input)
    empty.attribute.add(name="type", type=13, tp=built.graph.input[0].type)
    matches(built, {"x": X})


@pytest.mark.parametrize(
    ("output", "message"),
    [("seq(float[]) y", "inputs or outputs of the type"), ("float[] y", "given a sequence")],
)
def test_a_sequence_cannot_leave_the_model(output, message):
    with pytest.raises(nnkiln.Error, match=message):
        ours(parsed(f"g (float[4,3] x) => ({output}) {{ y = SequenceConstruct(x) }}"), {"x": X})
