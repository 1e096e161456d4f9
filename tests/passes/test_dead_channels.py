import numpy as np
import pytest

from nnkiln.core.builder import Builder
from nnkiln.core.evaluate import evaluate
from nnkiln.core.verify import verify
from nnkiln.errors import ExecutionError
from nnkiln.ir.graph import constant
from nnkiln.ir.types import FLOAT32, INT8, INT16, INT32, INT64, UINT8, limits
from nnkiln.passes.dead_channels import drop_dead_channels, has_empty_filters
from nnkiln.targets.native.devices import DEVICES
from nnkiln.targets.native.forms import legal_form
from support.native import assert_matches_reference

ALL = slice(None)


class Net:
    """Quantised layers with random weights. Every tensor has the least value as its zero point."""

    def __init__(self, seed=0, dtype=INT8):
        self.b, self.rng, self.dtype = Builder(), np.random.default_rng(seed), dtype
        self.zero = limits(dtype)[0]
        self.weight_zp = 131 if dtype == UINT8 else 0
        self.x = self.b.input(dtype, (1, 4, 5, 4))

    def conv(self, x, channels=8, *, empty=(), unread=(), bias=None, size=1, groups=1):
        weights = self._weights(channels, size, size, x.shape[3] // groups)
        weights[empty, ...] = weights[..., unread] = self.weight_zp
        return self._layer("conv2d", x, weights, channels, bias, size // 2)

    def depthwise(self, x, *, empty=(), bias=None, pad=1, multiplier=1):
        weights = self._weights(3, 3, x.shape[3], multiplier)
        weights[:, :, empty] = self.weight_zp
        return self._layer("depthwise_conv2d", x, weights, x.shape[3] * multiplier, bias, pad)

    def add(self, x, y):
        b = self.b
        total = b.op("add", b.cast(x, INT32), b.cast(y, INT32))
        return b.cast(b.op("arithmetic_right_shift", total, 1), self.dtype)

    def _weights(self, *shape):
        return self.rng.choice([-90, -41, -7, 5, 37, 96], shape) + self.weight_zp

    def _layer(self, op, x, weights, channels, bias, pad):
        biases = self.rng.integers(2000, 20000, channels)
        for channel, value in (bias or {}).items():
            biases[channel] = value
        operands = x, constant(weights, self.dtype), constant(biases, INT32)
        zeros = {"input_zp": self.zero, "weight_zp": self.weight_zp}
        sums = self.b.op(op, *operands, pad=(pad,) * 4, **zeros)
        scale = constant(self.rng.integers(2**30, 2**31, channels), INT32), constant(39, INT8)
        return self.b.op(
            "rescale", sums, *scale, dtype=self.dtype, rounding="double", output_zp=self.zero
        )


def widths(graph):
    return [node.output.shape[3] for node in graph.nodes if node.op == "conv2d"]


def checked(graph, multiple=1):
    """The graph without its dead channels, once it has given the same results."""
    dropped = drop_dead_channels(graph, multiple)
    verify(dropped)
    rng = np.random.default_rng(0)
    (x,) = graph.inputs
    low, high = limits(x.dtype)
    for data in (rng.integers(low, high + 1, x.shape), rng.choice([low, high], x.shape)):
        inputs = [data.astype(x.dtype)]
        for y, wanted in zip(evaluate(dropped, inputs), evaluate(graph, inputs), strict=True):
            np.testing.assert_array_equal(y, wanted, strict=True)
    return dropped


def widths_after(net, *outputs, multiple=1):
    return widths(checked(net.b.graph(*outputs), multiple))


@pytest.fixture(params=[INT8, UINT8], ids=str)
def net(request):
    return Net(dtype=request.param)


def test_a_graph_with_nothing_to_drop_is_returned(net):
    graph = net.b.graph(net.conv(net.depthwise(net.conv(net.x))))
    assert drop_dead_channels(graph) is graph
    assert not has_empty_filters(graph)


def test_empty_filters_become_bias(net):
    y = net.conv(net.conv(net.x, empty=[1, 6]))
    assert has_empty_filters(net.b.graph(y))
    assert widths_after(net, y) == [6, 8]


def test_the_quick_test_ignores_what_could_not_be_dropped(net):
    x = net.conv(net.x, 10, empty=[1, 6])
    graph = net.b.graph(net.conv(x))
    assert [has_empty_filters(graph, multiple) for multiple in (4, 5, 16)] == [True, False, False]
    assert not has_empty_filters(net.b.graph(x))


def test_channels_that_always_saturate_become_bias(net):
    assert widths_after(net, net.conv(net.conv(net.x, bias={0: 10**7, 3: -(10**7)}))) == [6, 8]


def test_sums_that_may_wrap_do_not_count_as_saturated(net):
    near_the_ends = {0: 2**31 - 1, 1: -(2**31), 2: 2**31 - 1, 3: -(2**31)}
    y = net.conv(net.conv(net.x, bias=near_the_ends, size=3))
    assert widths_after(net, y) == [8, 8]


@pytest.mark.parametrize(("pad", "kept"), [(0, 6), (1, 7)])
def test_a_constant_passes_padding_only_if_it_is_the_padding(net, pad, kept):
    x = net.conv(net.x, empty=[0, 1], bias={0: -1, 1: 20000})
    y = net.depthwise(x, pad=pad, bias={1: 30000})
    assert widths_after(net, net.conv(y)) == [kept, 8]
    assert widths_after(net, net.conv(x, size=1 + 2 * pad)) == [kept, 8]


def test_death_spreads_both_ways(net):
    x = net.conv(net.conv(net.x), 2, unread=[0, 1, 2])
    assert widths_after(net, net.conv(net.conv(x), unread=ALL)) == [1, 1, 1, 8]
    x = net.conv(net.x, empty=ALL)
    assert widths_after(net, net.conv(net.conv(net.conv(x)))) == [1, 1, 1, 8]


def test_an_empty_depthwise_filter_frees_both_sides(net):
    assert widths_after(net, net.conv(net.depthwise(net.conv(net.x), empty=[2]))) == [7, 8]


@pytest.mark.parametrize(("multiple", "kept"), [(1, 5), (4, 8), (8, 8), (16, 11)])
def test_the_count_is_rounded_up(net, multiple, kept):
    y = net.conv(net.conv(net.x, 11), unread=[0, 2, 4, 6, 8, 10])
    assert widths_after(net, y, multiple=multiple) == [kept, 8]


def test_a_channel_stays_for_any_of_its_readers(net):
    x = net.conv(net.x)
    assert widths_after(net, net.conv(x, unread=[0, 1]), net.conv(x, unread=[1, 2])) == [7, 8, 8]


def test_both_sides_of_a_residual_keep_the_same_channels(net):
    x = net.conv(net.x, empty=[0, 1])
    y = net.conv(net.conv(x, 5), empty=[1, 2])
    assert widths_after(net, net.conv(net.add(x, y))) == [7, 5, 7, 8]


def test_an_output_keeps_its_channels_and_their_values(net):
    x = net.conv(net.conv(net.x, empty=[3]), empty=[0])
    assert widths_after(net, x, net.conv(net.depthwise(x), unread=[1])) == [7, 8, 8]


def test_groups_keep_their_channels(net):
    x = net.conv(net.conv(net.x, empty=[0]), groups=2, empty=[1])
    assert widths_after(net, net.conv(x)) == [8, 8, 8]


def test_floats_stay_since_zero_times_infinity_is_nan():
    b = Builder()
    y = b.input(FLOAT32, (1, 2, 2, 4))
    for _ in range(2):
        y = b.op("conv2d", y, constant(np.zeros((4, 1, 1, 4)), FLOAT32), constant([1], FLOAT32))
    graph = b.graph(y)
    assert drop_dead_channels(graph) is graph


def test_wide_sums_and_single_biases():
    b = Builder()
    y = b.input(INT16, (1, 2, 2, 3))
    for weights in ([[1, 2, 3], [0, 0, 0], [-4, 5, 6]], [[7, 8, 9], [1, -2, 3]]):
        filters = constant(np.array(weights)[:, None, None], INT8)
        sums = b.op("conv2d", y, filters, constant([900], INT64))
        scale = constant(2**14, INT16), constant(18, INT8)
        y = b.op("rescale", sums, *scale, dtype=INT16, rounding="single")
    assert widths(checked(b.graph(y))) == [2, 2]


@pytest.mark.parametrize("op", ["intdiv", "rescale"])
def test_a_failure_in_an_unread_channel_remains(op):
    net = Net()
    b, faulty = net.b, constant([-1 if op == "rescale" else 0] + [1] * 7, INT32)
    x = b.cast(net.conv(net.x), INT32)
    if op == "rescale":
        x = b.op(op, x, faulty, constant(0, INT8), dtype=INT32, rounding="single")
    else:
        x = b.op(op, x, faulty)
    graph = drop_dead_channels(b.graph(net.conv(b.cast(x, INT8), unread=[0])))
    with pytest.raises(ExecutionError):
        evaluate(graph, [np.zeros(net.x.shape, INT8)])


def noise(net, *shape):
    low, high = limits(net.dtype)
    return constant(net.rng.integers(low, high + 1, shape), net.dtype)


def padded(net, x, fill):
    return net.b.op("pad", x, constant([fill], net.dtype), padding=((0, 0), (1, 0), (0, 1), (0, 0)))


def pooled(net, x, op):
    return net.b.op(op, x, kernel=(2, 2), pad=(0, 1, 1, 0))


def summed(net, x):
    total = net.b.op("reduce_sum", net.b.cast(x, INT32), axis=1)
    scale = constant(0.2, FLOAT32), constant(0, INT8)
    return net.b.op("rescale", total, *scale, dtype=net.dtype, rounding="float32_even")


KEEP_CONSTANTS = {
    "average": lambda net, x: pooled(net, x, "avg_pool2d"),
    "clamp": lambda net, x: net.b.op("clamp", x, low=net.zero + 3, high=net.zero + 200),
    "peak": lambda net, x: pooled(net, x, "max_pool2d"),
    "per channel": lambda net, x: net.add(noise(net, x.shape[3]), x),
    "reshape": lambda net, x: net.b.reshape(x, (1, 1, x.shape[1] * x.shape[2], x.shape[3])),
    "sum": summed,
    "table": lambda net, x: net.b.op("table", x, noise(net, 256)),
    "transpose": lambda net, x: net.b.transpose(x, (0, 2, 1, 3)),
}
VARY_BY_PIXEL = {
    "pad": lambda net, x: padded(net, x, net.zero),
    "per element": lambda net, x: net.add(x, noise(net, *x.shape)),
    "per pixel": lambda net, x: net.add(x, noise(net, *x.shape[:3], 1)),
}
MIX_CHANNELS = {
    "multiplier": lambda net, x: net.depthwise(x, multiplier=2),
    "peak of channels": lambda net, x: net.add(x, net.b.op("reduce_max", x, axis=3)),
    "reverse": lambda net, x: net.b.op("reverse", x, axis=3),
    "swap": lambda net, x: net.b.transpose(x, (0, 1, 3, 2)),
}
BETWEEN = KEEP_CONSTANTS | VARY_BY_PIXEL | MIX_CHANNELS


@pytest.mark.parametrize("name", BETWEEN)
def test_channels_are_followed_through_what_keeps_them_apart(net, name):
    y = net.conv(BETWEEN[name](net, net.conv(net.x, 5, empty=[0])), unread=[1, 2])
    kept = 2 if name in KEEP_CONSTANTS else 3 if name in VARY_BY_PIXEL else 5
    assert widths_after(net, y) == [kept, 8]


def random_graph(seed):
    net = Net(seed, (INT8, UINT8)[seed % 2])
    rng = net.rng

    def some(count):
        return np.flatnonzero(
            rng.random(count) < rng.choice([0, 0.2, 0.5, 1], p=[0.3, 0.3, 0.37, 0.03])
        )

    def conv(x, channels, groups=1):
        bias = {k: rng.choice([-(10**7), -1, 10**7, 2**31 - 9]) for k in some(channels)[:2]}
        dead = {"empty": some(channels), "unread": some(x.shape[3] // groups)}
        return net.conv(x, channels, bias=bias, size=int(rng.choice([1, 3])), groups=groups, **dead)

    def any_conv(x):
        return conv(x, int(rng.choice([1, 5, 8, 12])))

    steps = [
        any_conv,
        any_conv,
        lambda x: conv(x, 8, groups=2 - x.shape[3] % 2),
        lambda x: net.depthwise(x, empty=some(x.shape[3])[:2], pad=int(min(x.shape[1:3]) < 4)),
        lambda x: net.depthwise(x),
        lambda x: net.add(x, conv(any_conv(x), x.shape[3])),
        lambda x: net.add(conv(x, 1), x),
        *[lambda x: BETWEEN[rng.choice(list(BETWEEN))](net, x)] * 3,
    ]
    tensors = [any_conv(net.x)]
    for _ in range(rng.integers(1, 7)):
        tensors.append(steps[rng.integers(len(steps))](tensors[-1]))
    branches = [x if rng.random() < 0.4 else any_conv(x) for x in tensors if rng.random() < 0.2]
    return net.b.graph(any_conv(tensors[-1]), *branches)


@pytest.mark.parametrize("multiple", [1, 4])
def test_random_graphs_keep_their_results(multiple):
    shrunk = 0
    for seed in range(100 * multiple, 100 * multiple + 80):
        graph = random_graph(seed)
        dropped = checked(graph, multiple)
        for before, after in zip(widths(graph), widths(dropped), strict=True):
            assert after == before or (after < before and after % multiple == 0)
        shrunk += dropped is not graph
    assert shrunk > 30


@pytest.mark.parametrize(("name", "kept"), [("cortex-m4", 12), ("armv8-a", 16), ("x86-64-v3", 16)])
def test_native_code_keeps_what_suits_its_lanes(name, kept):
    net, cpu = Net(), DEVICES[name]
    x = net.conv(net.x, 32, empty=range(23), bias=dict.fromkeys(range(23), -1))
    graph = net.b.graph(net.conv(net.depthwise(x)))
    assert widths(legal_form(graph, cpu)) == [kept, 8]
    assert_matches_reference(graph, cpu.emulated(), [noise(net, *net.x.shape).data])
