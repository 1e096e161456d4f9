"""Tables of bytes, on every index and in vectors of every width."""

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import constant
from nnkiln.ir.types import INT8, INT32, UINT8
from support.native import assert_matches_reference, every_processor


@every_processor
def test_tables_with_flat_ends_of_any_length(cpu):
    rng = np.random.default_rng(0)
    for turn, (first, last) in enumerate([(0, 255), (77, 255), (0, 32), (100, 131), (9, 9)]):
        dtype, channels = (INT8, UINT8)[turn % 2], (64, 24, 13, 40, 8)[turn]
        entries = rng.integers(0, 256, 256).astype(dtype)[np.arange(256).clip(first, last)]
        x = np.add.outer(np.arange(256), np.arange(channels)).astype(dtype).reshape(1, 16, 16, -1)
        b = Builder()
        image, weights = b.input(dtype, x.shape), constant(np.ones((1, 1, channels, 1)), dtype)
        sums = b.op("depthwise_conv2d", image, weights, constant([0], INT32))
        one = constant(1 << 30, INT32), constant(30, INT8)
        same = b.op("rescale", sums, *one, dtype=dtype, rounding="single")
        graph = b.graph(*(b.op("table", each, constant(entries)) for each in (image, same)))
        assert_matches_reference(graph, cpu, [x])
