import numpy as np
import pytest

from nnkiln.core.builder import Builder
from nnkiln.core.control import composite
from nnkiln.core.evaluate import evaluate
from nnkiln.core.verify import verify
from nnkiln.ir.graph import constant
from nnkiln.ir.types import FLOAT32, INT8
from nnkiln.passes.transposes import cancel_transposes, moved_elements

THERE, BACK = (0, 3, 1, 2), (0, 2, 3, 1)
RNG = np.random.default_rng(0)
TABLE = constant(RNG.normal(size=256), FLOAT32)
# Each takes a tensor of any shape with four axes.
STEPS = {
    "unary": lambda b, x: b.op("tanh", x),
    "number": lambda b, x: b.op("sub", 2, x),
    "by channel": lambda b, x: b.op(
        "mul", x, constant(RNG.normal(size=(x.shape[1], 1, 1)), FLOAT32)
    ),
    "residual": lambda b, x: b.op("add", x, b.op("clamp", x, low=0, high=1)),
    "reduction": lambda b, x: b.op("sub", x, b.op("reduce_max", x, axis=1)),
    "select": lambda b, x: b.op("select", b.op("greater", x, 0), x, 0.5),
    "table": lambda b, x: b.op("table", b.cast(x, INT8), TABLE),
    "pad": lambda b, x: b.op("pad", x, 1, padding=((0, 0), (0, 1), (2, 0), (0, 0))),
    "slice": lambda b, x: b.op(
        "slice", x, start=(0, 1, 0, 0), size=(x.shape[0], x.shape[1] - 1, *x.shape[2:])
    ),
    "concat": lambda b, x: b.op("concat", x, b.op("abs", x), axis=1),
    "tile": lambda b, x: b.op("tile", x, multiples=(1, 1, 2, 1)),
    "reverse": lambda b, x: b.op("reverse", x, axis=3),
    "cumsum": lambda b, x: b.op("cumsum", x, axis=2),
}


def checked(graph):
    result = cancel_transposes(graph)
    verify(result)
    inputs = [RNG.normal(size=x.shape).astype(x.dtype) for x in graph.inputs]
    for got, wanted in zip(evaluate(result, inputs), evaluate(graph, inputs), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
    return result


@pytest.mark.parametrize("name", STEPS)
def test_a_pair_cancels_around(name):
    b = Builder()
    y = STEPS[name](b, b.transpose(b.input(FLOAT32, (2, 3, 4, 5)), THERE))
    assert moved_elements(checked(b.graph(b.transpose(y, BACK)))) == 0


def test_a_transpose_goes_to_where_the_tensor_is_smallest():
    b = Builder()
    x = b.transpose(b.input(FLOAT32, (2, 3, 4, 5)), THERE)
    assert moved_elements(checked(b.graph(b.op("reduce_sum", x, axis=2)))) == 2 * 4 * 5
    assert moved_elements(checked(b.graph(STEPS["tile"](b, x)))) == x.type.size


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_an_image_is_transposed_before_it_is_enlarged(mode):
    b = Builder()
    x = b.input(FLOAT32, (2, 3, 4, 5))
    y = b.op("resize", x, mode=mode, scale=(4, 2, 3, 1), offset=(-1, 0), border=(1, 2))
    assert moved_elements(checked(b.graph(b.transpose(b.op("tanh", y), THERE)))) == x.type.size


def test_subgraphs_are_treated_too():
    def body(b, x):
        return b.transpose(b.op("exp", b.transpose(x, THERE)), BACK)

    b = Builder()
    graph = b.graph(composite(b, "pair", body, b.input(FLOAT32, (2, 3, 4, 5))))
    assert [node.op for node in checked(graph).walk()] == ["composite", "exp"]


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_keep_their_results_and_get_no_worse(seed):
    rng, b = np.random.default_rng(seed), Builder()
    made = [b.input(FLOAT32, rng.integers(1, 5, 4).tolist())]
    for _ in range(12):
        x = made[-1 - rng.integers(min(len(made), 3))]
        peers = [y for y in made if y.shape == x.shape]
        choice = rng.random()
        if choice < 0.4 or not x.type.size:
            made.append(b.transpose(x, [THERE, BACK, rng.permutation(4).tolist()][rng.integers(3)]))
        elif choice < 0.55:
            made.append(b.op("add", x, peers[rng.integers(len(peers))]))
        elif choice < 0.65:
            made.append(b.op("add", x, b.input(FLOAT32, x.shape[rng.integers(5) :])))
        else:
            made.append(STEPS[rng.choice([*STEPS])](b, x))
    graph = b.graph(made[-1], made[rng.integers(len(made))])
    assert moved_elements(checked(graph)) <= moved_elements(graph)
