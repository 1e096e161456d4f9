"""Cases for the StackVM's compiler, and their judge: for our interpreter and for nncase's."""

from dataclasses import replace

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.core.evaluate import evaluate
from nnkiln.ir.graph import Origin, constant
from nnkiln.ir.types import is_float
from nnkiln.passes.flattening import inline_composites
from support import core_cases
from support.core_cases import F32, I8, I32, Case

# The machine's maxima over many elements skip NaN, and start from the least finite float.
_FINITE_ONLY = ("argmax", "max_pool2d", "reduce_max", "reduce_min")
_TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}


def _prepared(case):
    nodes = tuple(replace(node, origin=Origin(0, node.op)) for node in case.graph.nodes)
    inputs = case.inputs
    if case.op in _FINITE_ONLY and is_float(inputs[0].dtype):
        inputs = (np.where(np.isfinite(inputs[0]), inputs[0], 0).astype(inputs[0].dtype),)
    return Case(case.name, inline_composites(replace(case.graph, nodes=nodes)), inputs)


def _next(rng, b, x, earlier):
    """One more op on a float tensor of rank 4."""
    axis, (_, height, width, channels) = int(rng.integers(4)), x.shape
    peers = [y for y in earlier if y.shape == x.shape]
    peer = peers[rng.integers(len(peers))]

    def weights(*shape):
        return constant(rng.normal(0, 0.4, shape), F32)

    def box():
        start = [int(rng.integers(n)) // 2 for n in x.shape]
        return {"start": tuple(start), "size": tuple(np.subtract(x.shape, start).tolist())}

    def resized():
        half = int(rng.integers(2))
        grid = {"scale": (4, 2, 4, 2), "offset": (-half,) * 2, "border": (2 - half,) * 2}
        return b.op("resize", x, mode=str(rng.choice(["nearest", "bilinear"])), **grid)

    pad = {"pad": (1, 1, 1, 1)}
    choices = [
        lambda: b.op("conv2d", x, weights(3, 3, 3, channels), weights(3), **pad),
        lambda: b.op("conv2d", x, weights(channels, 1, 1, channels), weights(channels)),
        lambda: b.op("depthwise_conv2d", x, weights(3, 3, channels, 1), weights(1), **pad),
        lambda: b.op(str(rng.choice(["max_pool2d", "avg_pool2d"])), x, kernel=(3, 3), **pad),
        lambda: b.op("clamp", x, low=-0.5, high=1.5),
        lambda: b.op(str(rng.choice(["add", "mul", "maximum"])), x, peer),
        lambda: b.op("sub", weights(*x.shape[axis:]), x),
        lambda: b.op("sub", x, b.op(str(rng.choice(["reduce_sum", "reduce_max"])), x, axis=axis)),
        lambda: b.op("concat", x, peer, axis=axis),
        lambda: b.transpose(x, rng.permutation(4).tolist()),
        lambda: b.reshape(x, rng.permutation(x.shape).tolist()),
        lambda: b.reshape(x, (x.shape[0], 1, height * width, channels)),
        lambda: b.op("slice", x, **box()),
        lambda: b.op("pad", x, 0.5, padding=tuple(map(tuple, rng.integers(0, 2, (4, 2)).tolist()))),
        lambda: b.op("tile", x, multiples=tuple(1 + (n == axis) for n in range(4))),
        lambda: b.op("cumsum", x, axis=axis),
        lambda: b.op("reverse", x, axis=axis),
        resized,
    ]
    return choices[rng.integers(len(choices))]()


def network(seed):
    """A random chain that changes layout often, reuses earlier values and has several outputs."""
    rng, b = np.random.default_rng(seed), Builder(Origin(0, "network"))
    x = rng.normal(size=rng.integers(1, 5, 4)).astype(F32)
    made = [b.input(F32, x.shape)]
    for _ in range(7):
        made.append(_next(rng, b, made[-1], made))
    return Case(f"network-{seed}", b.graph(made[-1], made[rng.integers(8)]), (x,))


def quantised_layer(rounding):
    rng, b = np.random.default_rng(1), Builder(Origin(0, "layer"))
    x = rng.integers(-128, 128, (1, 6, 6, 8)).astype(I8)
    weights = constant(rng.integers(-127, 128, (4, 3, 3, 8)), I8)
    bias = constant(rng.integers(-999, 999, 4), I32)
    sums = b.op("conv2d", b.input(I8, x.shape), weights, bias, pad=(1, 1, 1, 1), input_zp=-7)
    scale = constant(rng.integers(2**30, 2**31, 4), I32), constant(41, I8)
    y = b.op("rescale", sums, *scale, dtype=I8, rounding=rounding, output_zp=3)
    return Case(f"quantised-{rounding}", b.graph(y), (x,))


def swapping_loop():
    """The loop exchanges two tensors, and reads a third that must outlive its temporaries."""

    def graph(body):
        b = Builder(Origin(0, "while"))
        return b.graph(*body(b, *(b.input(F32, shape) for shape in [(), *[(2, 2)] * 3])))

    def turn(b, count, x, y, step):
        moved = b.op("sin", b.op("cos", b.op("add", b.transpose(x, (1, 0)), step)))
        return b.op("sub", count, 1), y, b.op("add", moved, x)

    def whole(b, count, x, y, step):
        condition = graph(lambda b, count, *_: [b.op("greater", count, 0)])
        operands = count, x, y, b.op("exp", step)
        return b.results("while", *operands, condition=condition, body=graph(turn))

    tensors = np.random.default_rng(2).normal(size=(3, 2, 2)).astype(F32)
    return Case("while-swapping", graph(whole), (np.array(5, F32), *tensors))


OPS = [_prepared(case) for case in core_cases.CASES if case.op not in ("variable", "assign")]
GRAPHS = [*map(network, range(60)), *map(quantised_layer, ("single", "double")), swapping_loop()]


def fault(case, outputs, is_approximate):
    """What is wrong with the outputs, or None. A kmodel's bools are bytes."""
    for got, wanted in zip(outputs, evaluate(case.graph, case.inputs), strict=True):
        if got.shape != wanted.shape or got.itemsize != wanted.itemsize:
            return f"{got.dtype}{got.shape} for {wanted.dtype}{wanted.shape}"
        got = got.view(wanted.dtype)
        if is_float(wanted.dtype):
            share = _TOLERANCES.get(wanted.dtype.name, 0)
            got, wanted = got.astype(np.float64), wanted.astype(np.float64)
            is_sum = case.graph.nodes and case.op not in ("exp", "pow", "divide", "reciprocal")
            size = np.abs(wanted[np.isfinite(wanted)]).max(initial=1) if is_sum else 0
            same = np.isclose(got, wanted, rtol=share, atol=share * size, equal_nan=True)
        elif is_approximate:
            size = np.abs(wanted.astype(np.float64)).max(initial=0)
            same = np.isclose(got.astype(np.float64), wanted, rtol=0, atol=1 + 1e-6 * size)
        else:
            same = got == wanted
        if not same.all():
            return f"{got[~same][:3]} for {wanted[~same][:3]}"
    return None
