"""Whole random core graphs: small, but full of what the passes and the planner look for."""

import math
from dataclasses import replace

import numpy as np

from nnkiln.ir.graph import constant
from nnkiln.ir.types import FLOAT16, FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8, is_float, limits
from support.random_layers import CHANNELS, RandomLayers

MOST_ELEMENTS = 6000
MOST_CHANNELS = 100
# Their floats may differ from the reference's in the last bits, so no quantiser may follow.
ROUNDED_FREELY = {
    *("conv2d", "depthwise_conv2d", "transpose_conv2d", "matmul", "avg_pool2d", "resize"),
    *("reduce_sum", "cumsum", "sigmoid", "tanh", "exp"),
}
# The methods that grow a graph, and how often each is drawn.
IMAGE_LAYERS = {
    "convolution": 4,
    "three_by_three": 4,
    "pointwise": 3,
    "depthwise": 4,
    "pool": 3,
    "residual": 2,
    "padded_window": 2,
    "enlarged": 2,
}
ORDERLESS_STEPS = {
    "scaled": 5,
    "activation": 3,
    "combined": 5,
    "gated": 2,
    "reduced": 2,
    "joined": 4,
    "padded": 2,
    "sliced": 3,
    "mirrored": 1,
    "shuffled": 2,
    "with_unit_axes": 3,
    "in_another_type": 1,
}
OTHER_STEPS = {
    "transposed": 3,
    "regrouped": 2,
    "interleaved": 2,
    "multiplied": 3,
    "dense": 2,
    "converted": 3,
    "looked_up": 3,
    "overwritten": 2,
    "in_another_order": 5,
    "shuffled_channels_first": 2,
    "repeated": 8,
}
STEPS = IMAGE_LAYERS | ORDERLESS_STEPS | OTHER_STEPS


def random_graph(number):
    """The graph, and an array for each input."""
    random = RandomGraphs(number)
    graph = random.graph()
    return (with_shared_constants(graph) if random.between(0, 1) else graph), random.arrays


def with_shared_constants(graph):
    first = {}

    def shared(x):
        return x if x.data is None else first.setdefault((x.type, x.data.tobytes()), x)

    nodes = (replace(node, inputs=tuple(map(shared, node.inputs))) for node in graph.nodes)
    return replace(graph, nodes=tuple(nodes))


class RandomGraphs(RandomLayers):
    """A step takes a value of any shape and returns another. It may use any earlier `tensors`."""

    def __init__(self, *seed):
        super().__init__(*seed)
        # Weights are drawn apart from the structure, so that a layer can come again with new ones.
        (self.numbers,) = self.rng.spawn(1)
        self.tensors, self.outputs = [], []

    def graph(self):
        sides = (self.pick([1, 2, 3, 4, 5, 6, 7, 9]) for _ in range(2))
        shape = (self.pick([1, 1, 1, 2, 3]), *sides, self.pick(CHANNELS[:14]))
        self.tensors.append(self.input(self.pick([FLOAT32] * 4 + [INT8] * 3 + [UINT8]), shape))
        ends = []
        for _ in range(self.between(2, 4)):
            x = self.pick([self.tensors[-1]] * 4 + [self.pick(self.tensors)])
            ends = [*(end for end in ends if end is not x), self.grown(x, STEPS)]
        inner = [node.output for node in self.b.graph(*ends).nodes]
        for _ in range(self.pick([0, 0, 1, 2])):
            self.outputs.append(self.pick(self.pick([self.tensors, inner or ends])))
        return self.b.graph(*ends, *self.outputs)

    def grown(self, x, steps):
        """Steps that come out too large, or do not apply, are drawn again."""
        names = [name for name, weight in steps.items() for _ in range(weight)]
        while True:
            name, tensors, outputs = self.pick(names), self.tensors[:], self.outputs[:]
            y = getattr(self, name)(self.as_rank(x, 4) if name in IMAGE_LAYERS else x)
            if y is not None and y.type.size <= max(MOST_ELEMENTS, x.type.size):
                self.tensors.append(y)
                return y
            self.tensors, self.outputs = tensors, outputs

    def values(self, dtype, shape):
        structure, self.rng = self.rng, self.numbers
        array = super().values(dtype, shape)
        self.rng = structure
        return array

    def weights(self, dtype, shape):
        """Trained integers are mostly small, which lets faster instructions take them."""
        anywhere = self.values(dtype, shape)
        if is_float(dtype) or self.between(0, 2) == 0:
            return anywhere
        bell = self.numbers.normal(sum(limits(dtype)) / 2, self.pick([10, 20, 35]), shape)
        is_outlier = self.numbers.random(shape) < self.pick([0, 0.003, 0.03])
        return np.where(is_outlier, anywhere, bell.clip(*limits(dtype)).astype(dtype))

    def zero_point(self, dtype):
        """Mostly near the middle, or else little of a signal would be left after a few layers."""
        if is_float(dtype) or self.between(0, 3) == 0:
            return super().zero_point(dtype)
        return sum(limits(dtype)) // 2 + self.between(-20, 20)

    def rescaled(self, x, dtype, scale, rounding):
        return super().rescaled(x, dtype, scale * self.numbers.choice([1, 1, 0.9]), rounding)

    def axis(self, x):
        return self.between(0, len(x.shape) - 1)

    def order(self, x):
        usual = [(0, 3, 1, 2), (0, 2, 3, 1), (0, 2, 1, 3)] if len(x.shape) == 4 else []
        return self.pick([*usual, tuple(self.rng.permutation(len(x.shape)).tolist())])

    def divisor(self, size):
        proper = [n for n in range(2, size) if size % n == 0]
        return self.pick(proper or [1, size])

    def as_rank(self, x, rank):
        shape = [math.prod(x.shape[: 1 - rank]), *x.shape[1 - rank :]]
        while len(shape) < rank:
            shape.insert(self.between(0, len(shape) - 1), 1)
        kept = (*shape[:-1], min(shape[-1], MOST_CHANNELS))
        y = self.b.reshape(x, shape)
        return y if y.shape == kept else self.b.op("slice", y, start=(0,) * rank, size=kept)

    def partner(self, x, fits):
        """An earlier tensor of the same type whose shape fits, or None."""
        found = [y for y in self.tensors if y.dtype == x.dtype and y is not x and fits(y.shape)]
        return self.pick([*found * 3, None])

    def operand(self, dtype, shape):
        if self.between(0, 2):
            return constant(self.values(dtype, shape))
        return self.input(dtype, shape)

    def broadcast_shape(self, x):
        some = tuple(self.pick([1, size]) for size in x.shape)
        return self.pick([(), x.shape[-1:], x.shape[-1:], some, some[self.axis(x) :]])

    def with_operand(self, x):
        other = self.operand(x.dtype, self.broadcast_shape(x))
        return self.pick([(x, other), (other, x)])

    def is_exact(self, x):
        nodes = self.b.graph(x).nodes
        return not any(n.op in ROUNDED_FREELY and is_float(n.output.dtype) for n in nodes)

    def arithmetic(self, op, x, y):
        """On bytes as a quantised model does it: centred, widened and requantised."""
        if is_float(x.dtype) or op in ("maximum", "minimum"):
            return self.b.op(op, x, y)
        terms = [self.b.op("sub", self.b.cast(v, INT32), self.zero_point(v.dtype)) for v in (x, y)]
        scale, rounding = self.rng.uniform(0.5, 2), self.pick(["double", "double", "single"])
        if op == "mul":
            return self.rescaled(self.b.op(op, *terms), x.dtype, scale / 100, rounding)
        wide = (self.b.op("logical_left_shift", term, 20) for term in terms)
        terms = [self.rescaled(v, INT32, self.rng.uniform(0.2, 0.5), rounding) for v in wide]
        return self.rescaled(self.b.op(op, *terms), x.dtype, scale / 2**20, rounding)

    def window(self, x, dilates=True, same=False):
        """Large windows take long to compile, and so are rare."""
        while True:
            kernel, attrs = super().window(x, dilates, same)
            if math.prod(kernel) <= 9 or self.between(0, 5) == 0:
                return kernel, attrs

    def three_by_three(self, x):
        channels = self.pick([x.shape[3], self.pick(CHANNELS[:15])])
        pad = self.pick([(1, 1, 1, 1), (1, 1, 1, 1), (0, 2, 2, 1)])
        return self.weighted("conv2d", x, (channels, 3, 3, x.shape[3]), channels, {"pad": pad})

    def pointwise(self, x):
        channels = self.pick([x.shape[3], self.pick(CHANNELS[:19])])
        return self.weighted("conv2d", x, (channels, 1, 1, x.shape[3]), channels, {})

    def activated(self, sums, dtype, terms):
        """A batch normalisation may come between a float product and its activation."""
        if is_float(dtype) and self.between(0, 2) == 0:
            sums = self.scaled(sums)
        return super().activated(sums, dtype, terms)

    def padded_window(self, x):
        sides = [(self.between(0, 2), self.between(0, 2)) for _ in range(2)]
        y = self.b.op("pad", x, self.zero_point(x.dtype), padding=((0, 0), *sides, (0, 0)))
        return self.pick([self.convolution, self.depthwise, self.pool])(y)

    def enlarged(self, x):
        if self.between(0, 1):
            channels, side = self.pick(CHANNELS[:10]), self.between(2, 3)
            shape, attrs = (channels, side, side, x.shape[3]), {"stride": (2, self.between(1, 2))}
            return self.weighted("transpose_conv2d", x, shape, channels, attrs)
        first = self.b.transpose(x, (0, 2, 3, 1)) if self.between(0, 1) else x
        mode = self.pick(["nearest", "bilinear"]) if is_float(x.dtype) else "nearest"
        grid = {"scale": (4, 2, 4, 2), "offset": (-1, -1), "border": (1, 1)}
        y = self.b.op("resize", first, mode=mode, **grid)
        y = self.pick([y, self.combined(y)])
        return y if first is x or len(y.shape) != 4 else self.b.transpose(y, (0, 3, 1, 2))

    def scaled(self, x):
        for _ in range(self.between(1, 3) if is_float(x.dtype) else 1):
            op = self.pick(["add", "sub", "mul", "mul", "divide" if is_float(x.dtype) else "add"])
            numbers = self.values(x.dtype, self.broadcast_shape(x))
            if op == "divide":
                x = self.b.op(op, x, constant(numbers + np.copysign(0.5, numbers), x.dtype))
            else:
                x = self.arithmetic(
                    op, *self.pick([(x, constant(numbers)), (constant(numbers), x)])
                )
        return x

    def activation(self, x):
        b, (least, most) = self.b, (-2, 2) if is_float(x.dtype) else limits(x.dtype)
        margins = self.numbers.uniform(0, (most - least) / 2, 2)
        low, high = np.array([least + margins[0], most - margins[1]]).astype(x.dtype).tolist()
        ways = [
            lambda: b.op("clamp", x, low=low, high=high),
            lambda: b.op("select", b.op("greater", x, low), x, low),
            lambda: b.op("maximum", x, self.scaled(x)),
            lambda: b.op("minimum", *self.with_operand(x)),
        ]
        if self.is_exact(x):
            ways.append(
                lambda: b.op(
                    "select", b.op("greater", *self.with_operand(x)), *self.with_operand(x)
                )
            )
        if is_float(x.dtype):
            ways.append(lambda: b.op(self.pick(["abs", "negate", "sigmoid", "tanh"]), x))
        else:
            ways.append(lambda: b.op("table", x, constant(self.values(x.dtype, 256))))
        return self.pick(ways)()

    def combined(self, x):
        def broadcasts(shape):
            pairs = zip(shape[::-1], x.shape[::-1], strict=False)
            return all(a == b or 1 in (a, b) for a, b in pairs)

        other = self.partner(x, broadcasts) or self.pick(
            [self.activation, self.mirrored_in_place, lambda x: self.input(x.dtype, x.shape)]
        )(x)
        op = self.pick(["add", "add", "sub", "mul", "maximum", "minimum"])
        return self.arithmetic(op, *self.pick([(x, other), (other, x)]))

    def gated(self, x):
        """As in a softmax, a normalisation, or a squeeze and excitation."""
        summary = self.pick([self.activation, self.scaled])(self.reduced(x))
        return self.arithmetic(self.pick(["sub", "mul"]), x, summary)

    def reduced(self, x):
        op, axis = self.pick(["sum", "sum", "max", "min"]), self.axis(x)
        if op != "sum":
            return self.b.op(f"reduce_{op}", x, axis=axis)
        op, scale = self.pick(["reduce_sum"] * 4 + ["cumsum"]), 1 / x.shape[axis]
        if is_float(x.dtype):
            return self.b.op("mul", self.b.op(op, x, axis=axis), scale)
        centred = self.b.op("sub", self.b.cast(x, INT32), self.zero_point(x.dtype))
        return self.rescaled(self.b.op(op, centred, axis=axis), x.dtype, scale, "double")

    def joined(self, x):
        axis = self.pick([self.axis(x), len(x.shape) - 1])

        def lines_up(shape):
            others = (i for i in range(len(shape)) if i != axis)
            return len(shape) == len(x.shape) and all(shape[i] == x.shape[i] for i in others)

        def part():
            shape = (*x.shape[:axis], self.between(1, 5), *x.shape[axis + 1 :])
            ways = [
                self.activation,
                self.scaled,
                lambda x: x,
                lambda x: self.operand(x.dtype, shape),
            ]
            return self.partner(x, lines_up) or self.pick(ways)(x)

        parts = [part() for _ in range(self.pick([1, 1, 2]))]
        parts.insert(self.between(0, len(parts)), x)
        return self.b.op("concat", *parts, axis=axis)

    def padded(self, x):
        padding = tuple(self.pick([(0, 0)] * 4 + [(1, 1), (0, 1), (2, 0)]) for _ in x.shape)
        fill = self.pick([self.zero_point(x.dtype), self.operand(x.dtype, ())])
        return self.b.op("pad", x, fill, padding=padding)

    def sliced(self, x):
        start = tuple(self.pick([0, 0, self.between(0, size // 2)]) for size in x.shape)
        rests = (size - first for size, first in zip(x.shape, start, strict=True))
        size = tuple(self.pick([rest, rest, self.between(-(-rest // 2), rest)]) for rest in rests)
        return self.b.op("slice", x, start=start, size=size)

    def mirrored_in_place(self, x):
        return self.b.op("reverse", x, axis=self.axis(x))

    def mirrored(self, x):
        multiples = tuple(self.pick([1, 1, 2]) for _ in x.shape)
        return self.pick([self.mirrored_in_place(x), self.b.op("tile", x, multiples=multiples)])

    def shuffled(self, x, axis=None):
        axis = self.axis(x) if axis is None else axis
        groups = self.divisor(x.shape[axis])
        parts = (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
        order = (*range(axis), axis + 1, axis, *range(axis + 2, len(parts)))
        return self.b.reshape(self.b.transpose(self.b.reshape(x, parts), order), x.shape)

    def with_unit_axes(self, x):
        shape = [size for size in x.shape if size != 1]
        for _ in range(self.between(0 if shape else 1, max(4 - len(shape), 1))):
            shape.insert(self.between(0, len(shape)), 1)
        then = self.pick(
            [self.scaled, self.activation, self.combined, self.reduced, self.transposed]
        )
        return then(self.b.reshape(x, shape))

    def transposed(self, x):
        return self.b.transpose(x, self.order(x))

    def regrouped(self, x):
        axis = self.axis(x)
        size = math.prod(x.shape[axis : axis + 2])
        first = self.divisor(size)
        middle = self.pick([(size,), (first, size // first)])
        return self.b.reshape(x, (*x.shape[:axis], *middle, *x.shape[axis + 2 :]))

    def interleaved(self, x):
        """A short axis becomes the last, as when planes are made pixels."""
        planes = [x, *(self.activation(x) for _ in range(self.between(1, 3)))]
        axis = self.pick([0, len(x.shape)])
        shape = (*x.shape[:axis], 1, *x.shape[axis:])
        y = self.b.op("concat", *(self.b.reshape(plane, shape) for plane in planes), axis=axis)
        return y if axis else self.b.transpose(y, (*range(1, len(shape)), 0))

    def multiplied(self, x):
        """By weights, or as in attention by a tensor like itself."""
        a = self.as_rank(x, 3)
        if self.between(0, 1):
            return self.product(a)
        other = self.b.transpose(self.pick([a, self.activation(a)]), (0, 2, 1))
        a, other = self.pick([(a, other), (other, a)])
        zeros = {"a_zp": self.zero_point(a.dtype), "b_zp": self.zero_point(a.dtype)}
        sums = self.b.op("matmul", a, other, dtype=a.dtype if is_float(a.dtype) else INT32, **zeros)
        return self.activated(sums, a.dtype, a.shape[2] ** 2 if is_float(a.dtype) else a.shape[2])

    def dense(self, x):
        """The last axes, perhaps exchanged first, are flattened into the channels."""
        kept = self.axis(x)
        order = (*range(kept), *(kept + self.rng.permutation(len(x.shape) - kept)).tolist())
        depth, channels = math.prod(x.shape[kept:]), self.pick(CHANNELS[:14])
        rows = self.b.reshape(self.b.transpose(x, order), (1, 1, x.type.size // depth, depth))
        weights = (channels, 1, 1, depth)
        y = self.weighted("conv2d", rows, weights, channels, {})
        return self.b.reshape(y, (*x.shape[:kept], channels))

    def converted(self, x):
        """Quantised, dequantised or requantised."""
        b, dtype = self.b, self.pick([INT8, INT8, UINT8])
        if not is_float(x.dtype):
            if self.between(0, 1):
                return self.rescaled(x, dtype, self.rng.uniform(0.4, 1.2), "double")
            if self.between(0, 3) == 0:
                return b.op("table", x, constant(self.values(FLOAT32, 256)))
            centred = b.op("sub", b.cast(x, INT32), self.zero_point(x.dtype))
            return b.op("mul", b.cast(centred, FLOAT32), self.rng.uniform(0.01, 0.03))
        if not self.is_exact(x):
            return None
        steps = b.op("divide", x, self.rng.uniform(0.01, 0.05))
        whole = b.op("cast", steps, dtype=INT32, rounding=self.pick(["even", "away"]))
        low, high = limits(dtype)
        shifted = b.op("add", whole, self.zero_point(dtype))
        return b.cast(b.op("clamp", shifted, low=low, high=high), dtype)

    def in_another_type(self, x):
        if not is_float(x.dtype):
            return None
        dtype = self.pick([FLOAT64, FLOAT16]) if self.is_exact(x) else FLOAT64
        bounded = self.b.op("clamp", x, low=-8.0, high=8.0)
        return self.b.cast(self.scaled(self.b.cast(bounded, dtype)), x.dtype)

    def overwritten(self, x):
        """These work in place if nothing else reads their operand."""
        if self.between(0, 1):
            start = self.labels(INT32, (len(x.shape),), -1, 3)
            return self.b.op("dynamic_update_slice", x, self.scaled(self.sliced(x)), start)
        rows, count = self.as_rank(x, 3), self.between(1, 3)
        indices = self.labels(INT32, (rows.shape[0], count), 0, rows.shape[1] - 1)
        updates = self.pick([self.scaled, self.activation])(self.b.op("gather", rows, indices))
        return self.b.op(
            "scatter", rows, indices, updates, combine=self.pick(["replace", "maximum"])
        )

    def looked_up(self, x):
        """Adds an embedding: rows that are gathered, or a product with one-hot rows."""
        if not is_float(x.dtype) or x.shape[-1] > MOST_CHANNELS:
            return None
        rows, channels, classes = math.prod(x.shape[:-1]), x.shape[-1], self.between(1, 9)
        if self.between(0, 2) == 0:
            indices = self.labels(INT32, (1, rows), 0, classes - 1)
            found = self.b.op("gather", self.operand(x.dtype, (1, classes, channels)), indices)
        else:
            hot = self.b.reshape(self.one_hot(rows, classes), (1, 1, rows, classes))
            found = self.weighted("conv2d", hot, (channels, 1, 1, classes), channels, {})
        found = self.pick([self.scaled, self.activation])(self.b.reshape(found, x.shape))
        return self.b.op("add", x, found)

    def labels(self, dtype, shape, least, most):
        self.arrays.append(self.numbers.integers(least, most, shape, dtype, endpoint=True))
        return self.b.input(dtype, shape)

    def one_hot(self, rows, classes):
        """Some labels are out of range, and sometimes it is only nearly one-hot."""
        dtype, first = self.pick([INT32, INT64, INT8]), self.pick([0, 0, 3, -2])
        labels = self.labels(dtype, (rows, 1), first - 1, first + classes)
        places = constant(first + np.arange(classes) * self.pick([1, 1, 1, 2]), dtype)
        is_hot = self.b.op("equal", *self.pick([(labels, places), (places, labels)]))
        on, off = (constant(n, FLOAT32) for n in self.pick([(1, 0), (1, 0), (0, 1), (2, 0)]))
        return self.pick([self.b.cast(is_hot, FLOAT32), self.b.op("select", is_hot, on, off)])

    def in_another_order(self, x):
        """As a channels-first model has it, between two transposes that may cancel."""
        order = self.order(x)
        y = self.b.transpose(x, order)
        self.tensors.append(y)
        for _ in range(self.between(1, 2)):
            y = self.grown(y, ORDERLESS_STEPS)
        back = np.argsort(order).tolist()
        return self.b.transpose(y, back) if len(y.shape) == len(order) else y

    def shuffled_channels_first(self, x):
        y = self.b.transpose(self.as_rank(x, 4), (0, 3, 1, 2))
        y = self.b.op("concat", y, self.scaled(y), axis=1) if self.between(0, 1) else y
        return self.b.transpose(self.shuffled(y, 1), (0, 2, 3, 1))

    def repeated(self, x):
        """One step twice, with new weights or equal ones, in a row or side by side."""
        steps = self.pick(
            [IMAGE_LAYERS, IMAGE_LAYERS, ORDERLESS_STEPS | {"multiplied": 8, "converted": 8}]
        )
        generators = self.pick([[self.rng]] * 3 + [[self.rng, self.numbers]])
        other = self.partner(x, lambda shape: shape == x.shape) or x
        states = [each.bit_generator.state for each in generators]
        first = self.grown(x, steps)
        for each, state in zip(generators, states, strict=True):
            each.bit_generator.state = state
        if first.type == x.type and self.between(0, 1):
            return self.grown(first, steps)
        second = self.grown(other, steps)
        if first.type == second.type and self.between(0, 1):
            return self.b.op("concat", first, second, axis=self.axis(first))
        self.outputs.append(first)
        return second
