"""Loop and Scan, in terms of the layer op WHILE.

Its operands are the turn, the limit, the condition, what is carried, what is captured, and a store
for each scan output. A store is a tensor with a row for each turn, or a sequence if the loop has to
be unrolled.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.formats.onnx.operators.sequences import stacked
from nnkiln.formats.onnx.reader import PREFIX, UNTYPED
from nnkiln.formats.onnx.translation import Translation, onnx_structure
from nnkiln.ir.graph import ABSENT, Graph, Node, Value, constant
from nnkiln.ir.types import BOOL, INT32, INT64, DType, TensorType
from nnkiln.layers.common.axes import resolve_axis
from nnkiln.layers.scope import Items, Lowered, Scope, identity, structural, zeros
from nnkiln.layers.structure.control import subgraph
from nnkiln.layers.table import Sized, ValueNeeded

_NO_LIMIT = 2**63 - 1
# For a loop that may stop early. Beyond this its turns are counted before anything is stored.
_MOST_RESERVED_ELEMENTS = 1 << 22


@onnx_structure("Loop", "limit? condition? carried?...", "The body's condition always counts")
def loop(t: Translation) -> None:
    node, captured = t.node, t.integer("captured", 0)
    own = node.inputs[: len(node.inputs) - captured]
    limit, condition, *carried = (*own, *[ABSENT] * (2 - len(own)))
    limit = constant(_NO_LIMIT, INT64) if limit is ABSENT else limit
    condition = constant(True) if condition is ABSENT else condition
    node = replace(node, inputs=(limit, condition, *carried, *node.inputs[len(own) :]))
    body = subgraph(node, "body", len(node.inputs))
    if not len(carried) <= len(node.outputs) == len(body.outputs) - 1:
        raise GraphError(
            f"it carries {len(carried)} values and has {len(node.outputs)} results, "
            f"but its body gives {len(body.outputs)}"
        )
    _repeat(replace(t, node=node), body, len(carried))


def _repeat(t: Translation, body: Graph, carried: int) -> None:
    scope, node = t.scope, t.node
    limit = _single(scope, node.inputs[0], INT64, "limit")
    condition = _single(scope, node.inputs[1], BOOL, "condition")
    trial = _trial_turn(t, body, carried)
    stores: list[Lowered] = [Items()] * (len(node.outputs) - carried)
    if trial is None or stores:
        most = max(int(t.known(scope.tensor(node.inputs[0]), "limit").item()), 0)
    if trial is None:
        t.known(scope.tensor(node.inputs[1]), "condition")
    runs_out = trial is not None and _is_true(condition) and _is_true(trial[0])
    if trial is not None and stores:
        rows = trial[1 + carried :]
        if not runs_out and most * sum(max(y.type.size, 1) for y in rows) > _MOST_RESERVED_ELEMENTS:
            _count_first(t, body, carried)
            return
        stores = [constant(zeros(TensorType(y.dtype, (most, *y.shape)))) for y in rows]
    first = (constant(0, INT64), t.held(limit), t.held(condition), *node.inputs[2:])
    first += tuple(map(t.held, stores))
    last, tested, go_on = _untyped(len(first)), _untyped(len(first)), _untyped(1)
    test = Graph(tested, (Node("loop_test", tested[:3], go_on, origin=node.origin),), go_on)
    step = _turn(node, body, carried, keeps_condition=runs_out)
    attrs = {"cond": test, "body": step, "turn": int(trial is None)}
    turns = t.held(limit) if runs_out else last[0]
    results = (turns, *last[3 : 3 + carried], *last[len(first) - len(stores) :])
    ending = Node("loop_end", results, node.outputs, {"carried": carried}, node.origin)
    scope.pending.extendleft([ending, Node("WHILE", first, last, attrs, node.origin)])


def _trial_turn(t: Translation, body: Graph, carried: int) -> list[Value] | None:
    """What the body gives in any turn, or None if the turns differ in their shapes."""
    given = [t.scope.lookup(x) for x in t.node.inputs[2:]]
    if any(isinstance(x, Items) for x in given):
        return None
    b, operands = Builder(), [t.scope.tensor(x) for x in t.node.inputs[2:]]
    operands[:carried] = (b.input(x.dtype, x.shape) for x in operands[:carried])
    inner = t.scope.call(b, body, [b.input(INT64, ()), constant(True), *operands])
    try:
        results = [y for y in inner.finish(body.outputs) if isinstance(y, Value)]
    except ValueNeeded:
        return None
    pairs = zip(operands[:carried], results[1:], strict=False)
    return results if all((x.dtype, x.shape) == (y.dtype, y.shape) for x, y in pairs) else None


def _turn(node: Node, body: Graph, carried: int, keeps_condition: bool) -> Graph:
    """The body as WHILE takes it. The body's own condition is true whenever it runs."""
    turn, given_condition, *operands = body.inputs
    verdict, *results = body.outputs
    rows = results[carried:]
    limit, condition, *stores = _untyped(2 + len(rows))
    following, next_condition, *filled = advanced = _untyped(2 + len(rows))
    pairs = (x for pair in zip(stores, rows, strict=True) for x in pair)
    nodes = (
        identity([constant(True)], [given_condition], node.origin),
        *body.nodes,
        Node("loop_advance", (turn, verdict, *pairs), advanced, origin=node.origin),
    )
    state = (following, limit, condition if keeps_condition else next_condition)
    return Graph(
        (turn, limit, condition, *operands, *stores),
        nodes,
        (*state, *results[:carried], *operands[carried:], *filled),
    )


def _count_first(t: Translation, body: Graph, carried: int) -> None:
    """Run the loop once for the number of its turns, and again for its scan outputs."""
    node, (before, after, verdict) = t.node, _untyped(3)
    counting = Graph(
        (*body.inputs[:2], before, *body.inputs[2:]),
        (*body.nodes, Node("loop_advance", (before, body.outputs[0]), (after, verdict))),
        (verdict, after, *body.outputs[1 : 1 + carried]),
    )
    inputs = (*node.inputs[:2], constant(0, INT64), *node.inputs[2:])
    attrs = {**node.attrs, "body": counting.pruned()}
    count = Node(node.op, inputs, _untyped(1 + carried), attrs, node.origin)
    attrs = {**node.attrs, "body": replace(body, outputs=(constant(True), *body.outputs[1:]))}
    store = replace(node, inputs=(count.outputs[0], ABSENT, *node.inputs[2:]), attrs=attrs)
    t.scope.pending.extendleft([store, count])


@structural("loop_test")
def loop_test(scope: Scope, node: Node) -> list[Lowered]:
    turn, limit, condition = map(scope.tensor, node.inputs)
    below = scope.builder.op("greater", limit, turn)
    if below.data is not None:
        return [condition if below.data else below]
    return [below if _is_true(condition) else scope.builder.op("logical_and", below, condition)]


@structural("loop_advance")
def loop_advance(scope: Scope, node: Node) -> list[Lowered]:
    b, turn = scope.builder, scope.tensor(node.inputs[0])
    results: list[Lowered] = [
        b.op("add", turn, 1),
        _single(scope, node.inputs[1], BOOL, "body's condition"),
    ]
    for held, given in zip(node.inputs[2::2], node.inputs[3::2], strict=True):
        store, row = scope.lookup(held), scope.tensor(given)
        if isinstance(store, Items):
            results.append(Items((*store.members, given)))
        elif (rows := scope.tensor(held)).type.size:
            update, start = b.reshape(row, (1, *row.shape)), _corner(b, turn, len(rows.shape))
            results.append(b.op("dynamic_update_slice", rows, update, start))
        else:
            results.append(rows)
    return results


@structural("loop_end")
def loop_end(scope: Scope, node: Node) -> list[Lowered]:
    b, turns, carried = scope.builder, scope.tensor(node.inputs[0]), node.attrs["carried"]
    results = [scope.lookup(x) for x in node.inputs[1 : 1 + carried]]
    for held in node.inputs[1 + carried :]:
        store = scope.lookup(held)
        if isinstance(store, Items):
            if not store.members:
                raise UnsupportedError("with no turn to tell the shape of a scan output")
            results.append(stacked(b, [scope.tensor(x) for x in store.members], 0))
        elif turns.data is not None and turns.data.item() == scope.tensor(held).shape[0]:
            results.append(store)
        else:
            results.append(Sized(scope.tensor(held), b.cast(b.op("maximum", turns, 0), INT32)))
    return results


@onnx_structure("Scan", "operands?...", "Without opset 8's sequence lengths")
def scan(t: Translation) -> None:
    if t.opset < 9:
        _scan_batches(t)
        return
    node, scanned = t.node, t.integer("num_scan_inputs")
    body = subgraph(node, "body", len(node.inputs))
    own = len(node.inputs) - t.integer("captured")
    carried = own - scanned
    if not 0 < scanned <= own or not carried <= len(node.outputs) == len(body.outputs):
        raise GraphError("its operands and results do not match those of its body")
    orders = zip(node.inputs[carried:own], _orders(t, "input", scanned), strict=True)
    sources = [_turns_first(t, t.scope.tensor(x), *order) for x, order in orders]
    if len(lengths := {x.shape[0] for x in sources}) > 1:
        raise GraphError(f"its scan inputs have the different lengths {sorted(lengths)}")
    turn, condition, *wholes = _untyped(2 + scanned)
    take = Node("scan_rows", (turn, *wholes), body.inputs[carried:own], origin=node.origin)
    step = Graph(
        (turn, condition, *body.inputs[:carried], *wholes, *body.inputs[own:]),
        (take, *body.nodes),
        (condition, *body.outputs),
    )
    inputs = (constant(lengths.pop(), INT64), ABSENT, *node.inputs[:carried])
    inputs += (*map(t.held, sources), *node.inputs[own:])
    stores = _untyped(len(node.outputs) - carried)
    attrs = {"body": step, "captured": len(node.inputs) - carried}
    repeat = Node(PREFIX + "Loop", inputs, (*node.outputs[:carried], *stores), attrs, node.origin)
    arrange = Node("scan_end", stores, node.outputs[carried:], node.attrs, node.origin)
    t.scope.pending.extendleft([arrange, repeat])


def _scan_batches(t: Translation) -> None:
    """In opset 8 every operand has a batch axis first. That is one more Scan around the Scan."""
    node, body = t.node, t.node.attrs.get("body")
    if node.inputs[:1] != (ABSENT,):
        raise UnsupportedError("with sequence lengths")
    operands, opset = node.inputs[1:], {"opset": 9, "captured": t.integer("captured")}
    attrs = opset | {"body": body, "num_scan_inputs": t.integer("num_scan_inputs")}
    attrs |= {"scan_input_directions": t.integers("directions", ())}
    inner = Node(node.op, _untyped(len(operands)), _untyped(len(node.outputs)), attrs, node.origin)
    attrs = opset | {"body": Graph(inner.inputs, (inner,), inner.outputs)}
    attrs |= {"num_scan_inputs": len(operands) - t.integer("captured")}
    t.scope.pending.appendleft(replace(node, inputs=operands, attrs=attrs))


@structural("scan_rows")
def scan_rows(scope: Scope, node: Node) -> list[Lowered]:
    b, (turn, *wholes) = scope.builder, map(scope.tensor, node.inputs)

    def row(x: Value) -> Value:
        if not x.type.size:
            return constant(zeros(TensorType(x.dtype, x.shape[1:])))
        start = _corner(b, turn, len(x.shape))
        return b.reshape(b.op("dynamic_slice", x, start, size=(1, *x.shape[1:])), x.shape[1:])

    return list(map(row, wholes))


@structural("scan_end")
def scan_end(scope: Scope, node: Node) -> list[Lowered]:
    t, results = Translation(scope, node), list[Lowered]()
    orders = _orders(t, "output", len(node.inputs))
    for store, (axis, is_backwards) in zip(map(scope.tensor, node.inputs), orders, strict=True):
        perms = list(range(1, len(store.shape)))
        perms.insert(resolve_axis(axis, store.shape), 0)
        ordered = t.op("reverse", store, axis=0) if is_backwards else store
        results.append(t.builder.transpose(ordered, perms))
    return results


def _orders(t: Translation, side: str, count: int) -> list[tuple[int, int]]:
    """The axis and the direction of each scan input or output."""
    axes, directions = (
        t.integers(f"scan_{side}_{name}", ()) or (0,) * count for name in ("axes", "directions")
    )
    if not len(axes) == len(directions) == count:
        raise GraphError(f"it needs an axis and a direction for each of {count} scan {side}s")
    return list(zip(axes, directions, strict=True))


def _turns_first(t: Translation, x: Value, axis: int, is_backwards: int) -> Value:
    axis = resolve_axis(axis, x.shape)
    moved = t.builder.transpose(x, [axis, *(i for i in range(len(x.shape)) if i != axis)])
    return t.op("reverse", moved, axis=0) if is_backwards else moved


def _corner(b: Builder, turn: Value, rank: int) -> Value:
    """Where that turn's row starts."""
    first = b.reshape(b.cast(turn, INT32), (1,))
    return b.op("concat", first, constant(np.zeros(rank - 1, INT32)), axis=0) if rank > 1 else first


def _single(scope: Scope, operand: Value, dtype: DType, role: str) -> Value:
    x = scope.tensor(operand)
    if (x.dtype, x.type.size) != (dtype, 1):
        raise GraphError(f"the {role} must be a single {dtype.name}, but is {x.type}")
    return scope.builder.reshape(x, ())


def _is_true(condition: Value) -> bool:
    return condition.data is not None and bool(condition.data.all())


def _untyped(count: int) -> tuple[Value, ...]:
    return tuple(Value(UNTYPED) for _ in range(count))
