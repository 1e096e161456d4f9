"""Random layers of core ops, with awkward sizes and extreme values."""

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import constant
from nnkiln.ir.types import FLOAT32, INT8, INT32, UINT8, is_float, limits

DTYPES = [FLOAT32, INT8, UINT8]
# Around the edges of vectors and of panels
CHANNELS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 40, 48, 64, 65, 72, 96, 130]


class RandomLayers:
    """Grows a graph. Each method takes a value and returns another of the same element type."""

    def __init__(self, *seed):
        self.rng = np.random.default_rng(seed)
        self.b = Builder()
        self.arrays = []

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def values(self, dtype, shape):
        if is_float(dtype):
            return self.rng.normal(size=shape).astype(dtype)
        ends = limits(dtype)
        spread = self.rng.integers(*ends, shape, endpoint=True)
        extreme = self.rng.random(shape) < self.pick([0, 0.1, 1])
        return np.where(extreme, self.rng.choice(ends, shape), spread).astype(dtype)

    def weights(self, dtype, shape):
        return self.values(dtype, shape)

    def zero_point(self, dtype):
        return 0 if is_float(dtype) else self.pick([*limits(dtype), self.between(*limits(dtype))])

    def input(self, dtype, shape):
        self.arrays.append(self.values(dtype, shape))
        return self.b.input(dtype, shape)

    def image(self, dtype):
        sides = (self.pick([1, 2, 3, 5, 7, 8, 13, 20]) for _ in range(2))
        return self.input(dtype, (self.pick([1, 1, 2]), *sides, self.pick(CHANNELS)))

    def window(self, x, dilates=True, same=False):
        """A kernel's size, and attributes with which it fits the image."""
        kernel, stride, dilation, pad = [], [], [], []
        for size in x.shape[1:3]:
            kernel.append(self.pick([1, 1, 2, 3, 3, 3, 5, 7]))
            stride.append(1 if same else self.pick([1, 1, 2, 3]))
            dilation.append(self.pick([1, 1, 1, 2, 3]) if dilates else 1)
            reach = (kernel[-1] - 1) * dilation[-1]
            before = self.between(0, reach)
            after = reach - before if same else self.between(0, reach)
            pad += [before, max(after, reach + 1 - size - before)]
        attrs = {"stride": tuple(stride), "pad": tuple(pad)}
        return tuple(kernel), attrs | ({"dilation": tuple(dilation)} if dilates else {})

    def convolution(self, x, same=False):
        kernel, attrs = self.window(x, same=same)
        depth = x.shape[3]
        groups = self.pick([1, 1, 1, *(n for n in (2, 3) if depth % n == 0)])
        channels = depth if same else groups * self.pick(CHANNELS[:18])
        return self.weighted("conv2d", x, (channels, *kernel, depth // groups), channels, attrs)

    def depthwise(self, x, same=False):
        kernel, attrs = self.window(x, same=same)
        multiplier = 1 if same or x.shape[3] > 40 else self.pick([1, 1, 1, 2, 3])
        shape = (*kernel, x.shape[3], multiplier)
        return self.weighted("depthwise_conv2d", x, shape, x.shape[3] * multiplier, attrs)

    def pool(self, x):
        kernel, attrs = self.window(x, dilates=False)
        if self.between(0, 4) == 0:
            kernel, attrs = x.shape[1:3], {}
        if self.between(0, 1):
            return self.b.op("max_pool2d", x, kernel=kernel, **attrs)
        zeros = {"input_zp": self.zero_point(x.dtype), "output_zp": self.zero_point(x.dtype)}
        return self.b.op("avg_pool2d", x, kernel=kernel, **attrs, **zeros)

    def product(self, a):
        shape = (a.shape[0], a.shape[2], self.pick(CHANNELS))
        is_weights = self.between(0, 1)
        b = constant(self.values(a.dtype, shape)) if is_weights else self.input(a.dtype, shape)
        zeros = {"a_zp": self.zero_point(a.dtype), "b_zp": self.zero_point(a.dtype)}
        sums = self.b.op("matmul", a, b, dtype=a.dtype if is_float(a.dtype) else INT32, **zeros)
        return self.activated(sums, a.dtype, a.shape[2])

    def residual(self, x):
        y = self.pick([self.convolution, self.depthwise])(x, same=True)
        if is_float(x.dtype):
            return self.b.op("add", x, y)
        terms = []
        for term in (x, y):
            centred = self.b.op("sub", self.b.cast(term, INT32), self.zero_point(x.dtype))
            shifted = self.b.op("logical_left_shift", centred, 20)
            terms.append(self.rescaled(shifted, INT32, self.rng.uniform(0.1, 0.5), "double"))
        scale = self.rng.uniform(1, 3) / 2**20
        return self.rescaled(self.b.op("add", *terms), x.dtype, scale, "double")

    def rearranged(self, x):
        b, axis = self.b, self.between(1, 3)
        start = tuple(self.between(0, size // 2) for size in x.shape)
        padding = ((0, 0), *((self.between(0, 2), self.between(0, 1)) for _ in range(3)))
        size = tuple(n - first for n, first in zip(x.shape, start, strict=True))
        ways = [
            lambda: b.op("concat", x, self.depthwise(x, same=True), axis=axis),
            lambda: b.op("pad", x, self.zero_point(x.dtype), padding=padding),
            lambda: b.op("reverse", x, axis=axis),
            lambda: b.op("slice", x, start=start, size=size),
            lambda: b.op("tile", x, multiples=(1, self.between(1, 2), self.between(1, 2), 1)),
            lambda: b.reshape(x, (1, x.shape[2], x.shape[0] * x.shape[1], x.shape[3])),
            lambda: b.transpose(x, self.pick([(0, 2, 1, 3), (0, 1, 3, 2)])),
        ]
        return self.pick(ways)()

    def activated(self, sums, dtype, terms):
        if is_float(dtype):
            y, (low, high) = self.b.op("mul", sums, terms**-0.5), (0.0, self.pick([6.0, np.inf]))
        else:
            channels = self.pick([(), sums.shape[-1:]])
            spread = self.pick([1, 1, 1, 12])
            scale = 2 ** self.rng.uniform(-spread, spread, channels) / (200 * terms**0.5)
            roundings = ["double"] * 4 + ["single", "float64_away", "float32_even"]
            y = self.rescaled(sums, dtype, scale, self.pick(roundings))
            low, high = sorted(self.between(*limits(dtype)) for _ in range(2))
        return self.b.op("clamp", y, low=low, high=high) if self.between(0, 2) == 0 else y

    def rescaled(self, x, dtype, scale, rounding):
        if rounding.startswith("float"):
            multiplier, shift = constant(scale, rounding.split("_")[0]), constant(0, INT8)
        else:
            mantissa, exponent = np.frexp(scale)
            multiplier, shift = constant(mantissa * 2**31, INT32), constant(31 - exponent, INT8)
        zero = 0 if dtype == INT32 else self.zero_point(dtype)
        options = {"dtype": dtype, "rounding": rounding, "output_zp": zero}
        return self.b.op("rescale", x, multiplier, shift, **options)

    def weighted(self, op, x, shape, channels, attrs):
        weights = constant(self.weights(x.dtype, shape))
        if is_float(x.dtype):
            bias = constant(self.values(x.dtype, channels))
        else:
            bias = constant(self.rng.integers(-20_000, 20_000, channels), INT32)
            weight_zero = self.zero_point(UINT8) if x.dtype == UINT8 else 0
            attrs |= {"input_zp": self.zero_point(x.dtype), "weight_zp": weight_zero}
        sums = self.b.op(op, x, weights, bias, **attrs)
        return self.activated(sums, x.dtype, weights.type.size // channels)
