"""A few long rows that become the columns of a result, as in channel shuffles and planar images."""

from nnkiln.ir.types import FLOAT32, INT8
from support.native import assert_matches_reference, every_processor
from support.random_layers import RandomLayers


@every_processor
def test_rows_become_columns(cpu):
    random, outputs = RandomLayers(0), []
    for dtype, rows, length in [(INT8, 2, 58), (INT8, 3, 70), (FLOAT32, 4, 9), (FLOAT32, 3, 33)]:
        moved = random.b.transpose(random.input(dtype, (3, rows, length)), (0, 2, 1))
        outputs += [moved, random.b.op("maximum", moved, random.input(dtype, moved.shape))]
    assert_matches_reference(random.b.graph(*outputs), cpu, random.arrays)
