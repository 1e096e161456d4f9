import numpy as np
import pytest

from nnkiln.core.evaluate import evaluate
from nnkiln.core.text import from_text, to_text
from nnkiln.core.verify import verify
from nnkiln.passes.constant_folding import fold_constants
from nnkiln.passes.simplification import simplify

CONVOLUTION = "int8[1,2,2,3](1), int32[1](5), input_zp=4"
PADDING = "padding=((0, 0), (1, 0), (0, 2), (0, 0))"
CROP = "%a = slice(%x, start=(0, 0, 0, 0), size=(1, 2, 3, 3))"
PRODUCT = f"%a = conv2d(%x, {CONVOLUTION})"
SCALE = 'int32(3), int8(4), dtype=int8, rounding="single"'
# What is done to %x: int8[1,2,4,3], before and after.
EXAMPLES = {
    "reshapes": (
        "%a = reshape(%x, shape=(24,)) ; %y = reshape(%a, shape=(6, 4))",
        "%y = reshape(%x, shape=(6, 4))",
    ),
    "transposes": (
        "%a = transpose(%x, perms=(0, 3, 1, 2)) ; "
        "%b = transpose(%a, perms=(0, 2, 3, 1)) ; %y = abs(%b)",
        "%y = abs(%x)",
    ),
    "transposes around a reshape": (
        "%a = transpose(%x, perms=(0, 2, 1, 3)) ; %b = reshape(%a, shape=(4, 2, 3)) ; "
        "%y = transpose(%b, perms=(0, 2, 1))",
        "%a = transpose(%x, perms=(0, 2, 3, 1)) ; %y = reshape(%a, shape=(4, 3, 2))",
    ),
    "unit axes": ("%y = transpose(%x, perms=(1, 2, 0, 3))", "%y = reshape(%x, shape=(2, 4, 1, 3))"),
    "slices": (
        "%a = slice(%x, start=(0, 1, 1, 0), size=(1, 1, 3, 3)) ; "
        "%y = slice(%a, start=(0, 0, 1, 1), size=(1, 1, 2, 2))",
        "%y = slice(%x, start=(0, 1, 2, 1), size=(1, 1, 2, 2))",
    ),
    "overlapping clamps": (
        "%a = clamp(%x, low=-50, high=10) ; %y = clamp(%a, low=0, high=90)",
        "%y = clamp(%x, low=0, high=10)",
    ),
    "disjoint clamps": (
        "%a = clamp(%x, low=-50, high=10) ; %y = clamp(%a, low=20, high=90)",
        "%y = clamp(%x, low=20, high=20)",
    ),
    "idle ops": (
        "%a = clamp(%x, low=-128, high=127) ; %b = cast(%a, dtype=int8) ; %y = abs(%b)",
        "%y = abs(%x)",
    ),
    "a pad with the zero point": (
        f"%a = pad(%x, int8(4), {PADDING}) ; %y = conv2d(%a, {CONVOLUTION})",
        f"%y = conv2d(%x, {CONVOLUTION}, pad=(1, 0, 0, 2))",
    ),
    "a pad with another value": (
        f"%a = pad(%x, int8(0), {PADDING}) ; %y = conv2d(%a, {CONVOLUTION})",
    )
    * 2,
    "a crop of what no window reaches": (
        f"{CROP} ; %y = max_pool2d(%a, kernel=(1, 1), stride=(1, 2))",
        "%y = max_pool2d(%x, kernel=(1, 1), stride=(1, 2))",
    ),
    "a crop of a window": (f"{CROP} ; %y = conv2d(%a, {CONVOLUTION})",) * 2,
    "a crop before padding": (
        f"{CROP} ; %y = conv2d(%a, {CONVOLUTION}, pad=(0, 0, 0, 1), stride=(1, 2))",
    )
    * 2,
    "a reshape before a product is finished": (
        f"{PRODUCT} ; %b = reshape(%a, shape=(3, 1)) ; %c = rescale(%b, {SCALE}) ; "
        "%y = clamp(%c, low=0, high=90)",
        f"{PRODUCT} ; %b = rescale(%a, {SCALE}) ; %c = clamp(%b, low=0, high=90) ; "
        "%y = reshape(%c, shape=(3, 1))",
    ),
    "a reshape that makes the channels": (
        f"{PRODUCT} ; %b = reshape(%a, shape=(1, 3)) ; "
        '%y = rescale(%b, int32[3](1, 2, 3), int8(4), dtype=int8, rounding="single")',
    )
    * 2,
    "constants": ("%a = add(int8(3), int8(4)) ; %y = sub(%x, %a)", "%y = sub(%x, int8(7))"),
    "nothing": (
        "%a = slice(%x, start=(0, 0, 0, 0), size=(1, 0, 4, 3)) ; "
        "%b = concat(%x, %a, axis=1) ; %y = abs(%b)",
        "%y = abs(%x)",
    ),
}


def graph_of(statements):
    return from_text(
        "graph main(%x: int8[1,2,4,3]) {\n" + statements.replace(";", "\n") + "\nreturn %y\n}"
    )


def outline(graph):
    return [(node.op, node.attrs, [x.type for x in node.inputs]) for node in graph.nodes]


@pytest.mark.parametrize(("before", "after"), EXAMPLES.values(), ids=EXAMPLES)
def test_examples(before, after):
    graph = graph_of(before)
    simpler = simplify(fold_constants(graph))
    verify(simpler)
    assert outline(simpler) == outline(graph_of(after)), to_text(simpler)
    x = np.random.default_rng(0).integers(-128, 128, (1, 2, 4, 3), np.int8)
    np.testing.assert_array_equal(evaluate(simpler, [x]), evaluate(graph, [x]))
