"""Small graphs of TOSA operators, and the way from a file to an edited file."""

import contextlib
import struct
import warnings

import nnkiln
from fuzz.formats import _tosa_edits
from fuzz.formats._editing import weighted_edit
from nnkiln.ir.graph import Graph, constant
from support.tosa_graphs import CASES, f32, flags, i32, like, node


def _control():
    """A loop that counts down, and in each turn a branch that adds to a variable."""
    start, tested, turn, less, end = (like(i32(0)) for _ in range(5))
    x, kept, carried, chosen, y, a, before, total, b = (like(f32([0, 0])) for _ in range(9))
    more, is_late, count = like(flags(0)), like(flags(0)), like(i32(0))
    adding = (
        node("VARIABLE_READ", [], [before], name="total"),
        node("ADD", [before, a], [total]),
        node("VARIABLE_WRITE", [total], [], name="total"),
    )
    branches = {"then_graph": Graph((a,), adding, (total,)), "else_graph": Graph((b,), (), (b,))}
    body = (
        node("SUB", [turn, constant(i32(1))], [less]),
        node("GREATER", [constant(i32(2)), less], [is_late]),
        node("COND_IF", [is_late, carried], [chosen], **branches),
    )
    test = (node("GREATER", [tested, constant(i32(0))], [more]),)
    blocks = {
        "cond_graph": Graph((tested, kept), test, (more,)),
        "body_graph": Graph((turn, carried), body, (less, chosen)),
    }
    nodes = (
        node("VARIABLE", [constant(f32([1, 2]))], [], name="total"),
        node("BITWISE_AND", [start, constant(i32(3))], [count]),
        node("WHILE_LOOP", [count, x], [end, y], **blocks),
    )
    return Graph((start, x), nodes, (end, y))


def seeds(write):
    """Of the graphs that the format can hold. Operators with attributes have more to go wrong."""
    graphs = [each.graph()[0] for each in CASES for _ in range(3 if each.attrs else 1)]
    files = []
    for graph in [*graphs, *[_control()] * 25]:
        with contextlib.suppress(nnkiln.UnsupportedError):
            files.append(write(graph))
    return files


def graph_mutation(read, write):
    def attempt(data, edit, rng):
        # Writers are only ever given checked graphs, and cannot spell every edited one.
        unspellable = LookupError, ValueError, OverflowError, TypeError, struct.error
        with (
            contextlib.suppress(nnkiln.Error, AssertionError, *unspellable),
            warnings.catch_warnings(action="ignore"),
        ):
            graph = edit(read(data), rng)
            return write(_tosa_edits.with_implied_shapes(graph) if rng.random() < 0.9 else graph)
        return None

    return weighted_edit(_tosa_edits.EDITS, attempt)
