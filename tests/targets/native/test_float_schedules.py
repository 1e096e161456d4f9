"""Forms that are chosen only for speed: each is taken, and gives what the reference gives."""

from dataclasses import replace

import pytest

from nnkiln.ir.graph import constant
from nnkiln.ir.types import FLOAT32, INT8
from nnkiln.passes.fusion import fuse
from nnkiln.passes.repetitions import broadcast_repetitions
from nnkiln.targets.native import build_image
from nnkiln.targets.native.legalization import legalize
from nnkiln.targets.native.planning import plan_actions
from nnkiln.targets.native.processors import host
from nnkiln.targets.native.samples import sample_by_sample
from support.native import assert_matches_reference, every_processor
from support.random_layers import RandomLayers


def schedules(graph, cpu):
    return [call.schedule for call in plan_actions(fuse(legalize(graph)), cpu)]


@every_processor
def test_large_weights_under_few_pixels_are_prefetched(cpu):
    random = RandomLayers(0)
    x = random.input(FLOAT32, (1, 1, 29, 300))
    graph = random.b.graph(random.weighted("conv2d", x, (250, 1, 1, 300), 250, {}))
    assert "llvm.prefetch" in build_image(graph, cpu).text
    assert_matches_reference(graph, cpu, random.arrays)


@pytest.mark.parametrize("dtype", [FLOAT32, INT8], ids=str)
def test_tiles_of_a_dilated_window_interleave(dtype):
    gaps = set()
    for seed in range(8):
        random = RandomLayers(seed)
        down, across = dilation = random.pick([(2, 2), (4, 4), (3, 2), (1, 5)])
        size = random.pick([8, 13, 17, 19]), random.pick([9, 16, 23, 33])
        x = random.input(dtype, (random.pick([1, 2]), *size, 64))
        attrs = {"dilation": dilation, "pad": (down, down, across, across)}
        graph = random.b.graph(random.weighted("depthwise_conv2d", x, (3, 3, 64, 1), 64, attrs))
        gaps.update(schedules(graph, host())[-1].gaps)
        assert_matches_reference(graph, host(), random.arrays)
    assert max(gaps) > 1


@pytest.mark.parametrize("stride", [(1, 1), (2, 2)])
def test_a_spread_pixel_is_multiplied_once(stride):
    random = RandomLayers(1)
    b = random.b
    first, last = (random.input(FLOAT32, (2, 1, 1, channels)) for channels in (5, 3))
    parts = (
        b.op("tile", first, multiples=(1, 6, 7, 1)),
        random.input(FLOAT32, (2, 6, 7, 9)),
        b.op("resize", last, mode="bilinear", scale=(6, 1, 7, 1), offset=(0, 0), border=(5, 6)),
    )
    x = b.op("concat", *parts, axis=3)
    graph = b.graph(random.weighted("conv2d", x, (11, 1, 1, 17), 11, {"stride": stride}))
    read = {node.inputs[0].shape for node in legalize(graph).nodes if node.op == "conv2d"}
    assert read == {(2, 1, 1, 8), (2, 6, 7, 9)}
    assert_matches_reference(graph, host(), random.arrays)


@pytest.mark.parametrize(
    ("scale", "offset", "border"), [((8, 1), 0, 0), ((8, 2), -3, 3), ((6, 2), -2, 0)]
)
def test_a_large_enlargement_is_not_copied(scale, offset, border):
    random = RandomLayers(2)
    x = random.input(FLOAT32, (1, 17, 19, 64))
    attrs = {"scale": scale * 2, "offset": (offset, offset), "border": (border, border)}
    graph = random.b.graph(random.b.op("resize", x, mode="bilinear", **attrs))
    assert legalize(graph).nodes[-1].op == "concat"
    assert_matches_reference(graph, host(), random.arrays)


@pytest.mark.parametrize("dtype", [FLOAT32, INT8], ids=str)
def test_a_batch_that_spills_goes_a_sample_at_a_time(dtype):
    random, cpu = RandomLayers(3), replace(host(), l2_bytes=32 << 10)
    b = random.b

    def layer(op, x, weights, channels, **attrs):
        y = random.weighted(op, x, weights, channels, attrs)
        return y if dtype == FLOAT32 else b.cast(b.op("arithmetic_right_shift", y, 9), dtype)

    narrow = layer("conv2d", random.input(dtype, (5, 14, 15, 2)), (3, 1, 1, 2), 3)
    wide = layer("conv2d", narrow, (40, 1, 1, 3), 40)
    small = layer("depthwise_conv2d", wide, (3, 3, 40, 1), 40, stride=(4, 4), pad=(1, 1, 1, 1))
    graph = b.graph(layer("conv2d", small, (7, 1, 1, 40), 7), narrow)
    looped = sample_by_sample(graph, cpu)
    assert [node.op for node in looped.nodes if node.op in ("while", "conv2d")] == [
        "while",
        "conv2d",
    ]
    assert sample_by_sample(graph, replace(cpu, threads=2)) is graph
    assert_matches_reference(graph, cpu, random.arrays)


@every_processor
def test_planes_become_pixels_a_vector_at_a_time(cpu):
    for channels in (2, 3, 4):
        random = RandomLayers(channels)
        b = random.b
        x = b.transpose(random.input(FLOAT32, (2, channels, 3, 19)), (0, 2, 3, 1))
        graph = b.graph(b.op("mul", x, random.input(FLOAT32, (channels,))))
        assert schedules(graph, cpu)[0].within == (3, channels)
        assert_matches_reference(graph, cpu, random.arrays)


def test_a_transposed_convolution_clamps_its_own_sums():
    random = RandomLayers(4)
    x = random.input(FLOAT32, (1, 5, 6, 7))
    weights, bias = (constant(random.values(FLOAT32, shape)) for shape in ((9, 3, 3, 7), 9))
    y = random.b.op("transpose_conv2d", x, weights, bias, stride=(2, 2))
    graph = random.b.graph(random.b.op("clamp", y, low=0.0, high=1.0))
    assert [node.op for node in legalize(graph).nodes][:2] == ["conv2d", "clamp"]
    assert_matches_reference(graph, host(), random.arrays)


@pytest.mark.parametrize("dtype", [FLOAT32, INT8], ids=str)
def test_repeated_rows_are_read_where_they_lie(dtype):
    random = RandomLayers(5)
    b = random.b
    attrs = {"scale": (4, 2, 4, 2), "offset": (-1, -1), "border": (1, 1)}
    y = b.op("resize", random.input(dtype, (2, 3, 5, 9)), mode="nearest", **attrs)
    for shape in ((2, 6, 10, 9), (2, 1, 1, 9), (6, 1, 1), (9,)):
        y = b.op("add", b.cast(y, FLOAT32), random.input(FLOAT32, shape))
    graph = b.graph(b.op("sub", y, constant(random.values(FLOAT32, (6, 10, 1)))))
    nodes = broadcast_repetitions(fuse(legalize(graph))).nodes
    assert [node.output.shape for node in nodes if node.op == "composite"] == [(2, 3, 2, 10, 9)]
    assert_matches_reference(graph, host(), random.arrays)


@pytest.mark.parametrize(("side", "depth"), [(1, 12), (3, 24)], ids=["direct", "winograd"])
def test_images_beyond_the_caches_are_prefetched(side, depth):
    random = RandomLayers(6)
    x = random.input(FLOAT32, (1, 34, 35, depth))
    graph = random.b.graph(random.weighted("conv2d", x, (43, side, side, depth), 43, {}))
    small_caches = replace(host(), l2_bytes=4 << 10)
    assert "llvm.prefetch" not in build_image(graph, replace(host(), l2_bytes=4 << 20)).text
    assert "llvm.prefetch" in build_image(graph, small_caches).text
    assert_matches_reference(graph, small_caches, random.arrays)
