"""Subgraphs, variables, signatures and shapes that depend on data, against LiteRT."""

import numpy as np
import pytest

import nnkiln
from nnkiln.api import graph_at
from support import engines
from support.outside import package
from support.subgraphs import Body, copies, counted_loop, file_of, int32, starting_at
from support.targets import TARGETS
from support.tflite_models import Signature, Tensor, const

pytestmark = pytest.mark.parametrize("target", TARGETS)


def interpreter(data):
    module = package("ai_edge_litert.interpreter")
    kernels = module.OpResolverType.BUILTIN_REF
    made = module.Interpreter(model_content=data, experimental_op_resolver_type=kernels)
    made.allocate_tensors()
    return made


def assert_calls_match(data, target, calls):
    run, theirs = nnkiln.compile(data, target=target), interpreter(data)
    for inputs in calls:
        for detail, array in zip(theirs.get_input_details(), inputs, strict=True):
            theirs.set_tensor(detail["index"], array)
        theirs.invoke()
        expected = [theirs.get_tensor(detail["index"]) for detail in theirs.get_output_details()]
        engines.assert_same(run(*inputs), expected)
    return run


def core_ops(data):
    return [node.op for node in graph_at(nnkiln.load(data), "core").walk()]


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def test_a_loop_whose_count_is_an_input(target):
    main = Body(Tensor("int32"), Tensor("float32", (2, 8)))

    def step(body, _, x, weights):
        return body.op("FULLY_CONNECTED", [x, weights, None], kind="FullyConnected"), weights

    weights = const(floats(8, 8) / 3)
    subgraphs, (y, _) = counted_loop(main, main.inputs[0], [main.inputs[1], weights], step)
    data = file_of(main.giving(y), *subgraphs)
    assert_calls_match(data, target, [(np.array(n, np.int32), floats(2, 8)) for n in (3, 0, 7)])
    assert "while" in core_ops(data)


@pytest.mark.parametrize("skipped", [1, 0], ids=["replaces", "inserts"])
def test_rows_that_are_set_by_slicing_and_joining(target, skipped):
    """The first form is how Keras exports a recurrent layer (tensorflow/tflite-micro#3674)."""
    main = Body(Tensor("float32", (5, 3)), Tensor("float32", (1, 3)))

    def step(body, index, rows, row):
        row = body.op("ADD", [row, row])
        here = body.op("RESHAPE", [index, int32(1)], shape=(1,))
        after = body.op(
            "RESHAPE", [body.op("ADD", [index, const(skipped, "int32")]), int32(1)], shape=(1,)
        )
        head = body.op("SLICE", [rows, int32(0, 0), body.concat(here, int32(-1), shape=(2,))])
        tail = body.op("SLICE", [rows, body.concat(after, int32(0), shape=(2,)), int32(-1, -1)])
        head.free_axes = tail.free_axes = (0,)
        return body.concat(head, row, tail), row

    subgraphs, (rows, _) = counted_loop(main, const(4, "int32"), main.inputs, step)
    data = file_of(main.giving(rows), *subgraphs)
    assert_calls_match(data, target, [(floats(5, 3), floats(1, 3))])
    assert ("dynamic_update_slice" in core_ops(data)) == bool(skipped)


@pytest.mark.parametrize("amounts", [[0] * 1100, [2**30] * 4], ids=["long", "wrapping"])
def test_a_row_whose_index_comes_from_many_sums(target, amounts):
    main = Body(Tensor("float32", (3,)), Tensor("float32", (1,)))

    def step(body, index, rows, row):
        here = body.op("RESHAPE", [index, int32(1)], shape=(1,))
        for amount in amounts:
            here = body.op("ADD", [here, int32(amount)])
        head = body.op("SLICE", [rows, int32(0), here])
        tail = body.op("SLICE", [rows, body.op("ADD", [here, int32(1)]), int32(-1)])
        return body.concat(head, row, tail), row

    subgraphs, (rows, _) = counted_loop(main, const(2, "int32"), main.inputs, step)
    run = nnkiln.compile(file_of(main.giving(rows), *subgraphs), target=target)
    assert run([1, 2, 3], [9]).tolist() == [9, 9, 3]


def test_a_loop_over_a_size_that_depends_on_data_is_not_unrolled(target):
    main = Body(Tensor("bool", (4,)))
    positions = main.op("WHERE", main.inputs, "int64", (1, 1))

    def step(body, _, x):
        return [body.op("ADD", [x, const(1, "int64")])]

    subgraphs, results = counted_loop(main, const(4100, "int32"), [positions], step)
    run = nnkiln.compile(file_of(main.giving(*results), *subgraphs), target=target)
    assert run([True, False, True, False]).tolist() == [[4100], [4102]]


def test_a_handle_is_given_for_a_tensor(target):
    main, inner = Body(Tensor("bool")), Body(Tensor("float32"))
    results = main.branch(main.inputs[0], [main.handle()], [Tensor("float32")], otherwise=1)
    data = file_of(main.giving(*results), inner.giving(inner.op("ABS", inner.inputs)))
    with pytest.raises(nnkiln.GraphError, match="is float32, but is given a handle"):
        nnkiln.compile(data, target=target)


def test_a_loop_that_grows_for_as_long_as_an_input_says(target):
    main = Body(Tensor("int32"), Tensor("float32", (2,)))
    subgraphs, (y,) = counted_loop(
        main, main.inputs[0], main.inputs[1:], lambda b, _, x: [b.concat(x, x)]
    )
    calls = [(np.array(n, np.int32), floats(2)) for n in (2, 0, 3, 2)]
    assert_calls_match(file_of(main.giving(y), *subgraphs), target, calls)


@pytest.mark.parametrize("same_shapes", [True, False])
def test_branches(target, same_shapes):
    main = Body(Tensor("bool", (1,)), Tensor("float32", (3,)))
    then, otherwise = Body(*copies(main.inputs[1:])), Body(*copies(main.inputs[1:]))
    twice = otherwise.inputs * 2
    other = otherwise.op("MUL", twice) if same_shapes else otherwise.concat(*twice, shape=(6,))
    (y,) = main.branch(main.inputs[0], main.inputs[1:], copies(main.inputs[1:]))
    data = file_of(
        main.giving(main.op("ADD", [y, y])),
        then.giving(then.op("ADD", then.inputs * 2)),
        otherwise.giving(other),
    )
    assert_calls_match(data, target, [(np.array([c]), floats(3)) for c in (True, False, True)])
    assert ("if" in core_ops(data)) == same_shapes


def test_a_variable_changes_inside_a_loop_and_is_reset(target):
    main = Body(Tensor("int32"), Tensor("float32", (3,)))
    main.ops("CALL_ONCE", [], [], "CallOnce", init_subgraph_index=3)
    subgraphs, _ = counted_loop(
        main, main.inputs[0], main.inputs[1:], lambda b, _, x: [b.add_to_variable(x)]
    )
    total = main.op("READ_VARIABLE", [main.handle()], "float32", (3,))
    data = file_of(main.giving(total), *subgraphs, starting_at(const([1, 2, 3], "float32")))
    run = assert_calls_match(data, target, [(np.array(n, np.int32), floats(3)) for n in (2, 0, 3)])
    run.reset()
    assert run(0, floats(3)).tolist() == [1, 2, 3]


def test_a_variable_is_first_met_inside_a_branch(target):
    main, then = Body(Tensor("bool"), Tensor("int32", (2,))), Body(Tensor("int32", (2,)))
    otherwise = Body(Tensor("int32", (2,)))
    results = main.branch(main.inputs[0], main.inputs[1:], copies(main.inputs[1:]))
    added = then.giving(then.add_to_variable(then.inputs[0]))
    run = nnkiln.compile(
        file_of(main.giving(*results), added, otherwise.giving(*otherwise.inputs)), target=target
    )
    assert [run(c, [1, 2]).tolist() for c in (True, False, True)] == [[1, 2], [1, 2], [2, 4]]


def test_a_failure_after_a_stop_leaves_the_variables_unchanged(target):
    main = Body(Tensor("int32", (2,)), Tensor("int32", (2,)))
    y = main.op("RESHAPE", [main.add_to_variable(main.inputs[0]), main.inputs[1]])
    run = nnkiln.compile(file_of(main.giving(y)), target=target)
    assert run([1, 2], [1, 2]).tolist() == [[1, 2]]
    with pytest.raises(nnkiln.Error, match="cannot become"):
        run([10, 10], [3, 3])
    assert run([1, 2], [1, 2]).tolist() == [[2, 4]]


def test_signatures_have_their_own_names_and_share_variables(target):
    add, read = Body(Tensor("float32", (2,), name="x:0")), Body(Tensor("float32", (2,)))
    for body in (add, read):
        body.ops("CALL_ONCE", [], [], "CallOnce", init_subgraph_index=2)
    total = add.add_to_variable(add.inputs[0])
    scaled = read.op(
        "MUL", [read.op("READ_VARIABLE", [read.handle()], "float32", (2,)), *read.inputs]
    )
    signatures = {
        "add": Signature({"amount": add.inputs[0]}, {"total": total}),
        "read": Signature({"factor": read.inputs[0]}, {"scaled": scaled}, subgraph=1),
    }
    start = starting_at(const([10, 20], "float32"))
    data = file_of(add.giving(total), read.giving(scaled), start, signatures=signatures)
    assert nnkiln.load(data).signatures == ("add", "read")
    adder = nnkiln.compile(data, target=target, signature="add")
    reader, theirs, x = adder.for_signature("read"), interpreter(data), floats(2)
    for run, key, name in [(reader, "read", "factor"), (adder, "add", "amount")] * 2:
        np.testing.assert_equal(run.run({name: x}), theirs.get_signature_runner(key)(**{name: x}))
    with pytest.raises(nnkiln.OptionError, match="'add', 'read'"):
        nnkiln.compile(data, target=target, signature="serving_default")


def test_a_composite_runs_through_its_decomposition(target):
    main, inner = Body(Tensor("float32", (4,))), Body(Tensor("float32", (4,)))
    options = {"name": "example.square", "decomposition_subgraph_index": 1}
    y = main.ops(
        "STABLEHLO_COMPOSITE", main.inputs, copies(main.inputs), "StableHLOComposite", **options
    )
    data = file_of(main.giving(*y), inner.giving(inner.op("MUL", inner.inputs * 2)))
    x = floats(4)
    np.testing.assert_array_equal(nnkiln.compile(data, target=target)(x), x * x)


def test_an_input_that_holds_a_shape(target):
    main = Body(Tensor("float32", (12,)), Tensor("int32", (2,)))
    y = main.op("SOFTMAX", [main.op("RESHAPE", main.inputs)], kind="Softmax", beta=1.0)
    shapes = [np.array(shape, np.int32) for shape in [(3, 4), (2, -1), (3, 4)]]
    run = assert_calls_match(file_of(main.giving(y)), target, [(floats(12), s) for s in shapes])
    assert run.output_shapes == (None,)
    with pytest.raises(nnkiln.Error, match=r"node 0 \(RESHAPE\).*cannot become \[5, 5\]"):
        run(floats(12), np.array([5, 5], np.int32))


def test_operators_after_a_size_that_depends_on_data(target):
    main = Body(Tensor("float32", (9,)))
    positive = main.op("GREATER", [*main.inputs, const(0, "float32")], "bool")
    chosen = main.op("GATHER_ND", [*main.inputs, main.op("WHERE", [positive], "int64", (1, 1))])
    data = file_of(main.giving(main.op("MUL", [chosen, chosen]), positive))
    assert_calls_match(data, target, [(floats(9) + shift,) for shift in (0, 0.5, 9, 0)])


def test_every_blocker_of_a_subgraph_is_listed(target):
    main, then = Body(Tensor("bool"), Tensor("float32")), Body(Tensor("float32"))
    results = main.branch(main.inputs[0], main.inputs[1:], [Tensor("float32")], otherwise=1)
    inner = then.giving(then.op("SKIP_GRAM", [then.op("LSH_PROJECTION", then.inputs)]))
    with pytest.raises(nnkiln.UnsupportedError) as refusal:
        nnkiln.compile(file_of(main.giving(*results), inner), target=target)
    assert refusal.value.blockers == (
        "operator LSH_PROJECTION: node 0 of subgraph 1",
        "operator SKIP_GRAM: node 1 of subgraph 1",
    )
