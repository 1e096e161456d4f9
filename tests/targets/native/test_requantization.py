"""The float form of `rescale`, tried on every input near its steps and not only by its proof."""

import numpy as np
import pytest

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import constant
from nnkiln.ir.types import INT8, INT32, UINT8, limits
from nnkiln.targets.native.requantization import float_scale
from support.native import assert_matches_reference, every_processor


def rescaling(multipliers, shifts, rounding, dtype, zero):
    """A graph, and inputs that surround each step of each channel and reach both ends of int32."""
    steps = (np.arange(-257, 257)[:, None, None] + 0.5) * 2.0**shifts / multipliers
    near = (steps + np.arange(-2, 3)[:, None]).reshape(-1, len(shifts))
    ends = np.tile(np.array([*limits(INT32), 0, -1])[:, None], len(shifts))
    x = np.concatenate([near, ends]).clip(*limits(INT32)).astype(INT32)
    b, options = Builder(), {"dtype": dtype, "rounding": rounding, "output_zp": zero}
    scale = constant(multipliers, INT32), constant(shifts, INT8)
    return b.graph(b.op("rescale", b.input(INT32, x.shape), *scale, **options)), x


@every_processor
@pytest.mark.parametrize("rounding", ["double", "single"])
def test_both_sides_of_every_step(cpu, rounding):
    rng, proved = np.random.default_rng(list(cpu.name.encode())), []
    for turn, shift in enumerate([31, 33, 36, 38, 39, 41, 44, 50, 58]):
        dtype = (INT8, UINT8)[turn % 2]
        zero = limits(dtype)[0] + int(rng.choice([0, 0, rng.integers(256), 255]))
        multipliers = np.append(rng.integers(2**30, 2**31, 14), [2**30, 3 * 2**29])
        graph, x = rescaling(multipliers, np.full(16, shift), rounding, dtype, zero)
        proved.append(float_scale(graph.nodes[0], None) is not None)
        assert_matches_reference(graph, cpu, [x])
    assert any(proved)
    assert not all(proved)


@every_processor
def test_a_multiplier_and_a_shift_that_vary_along_different_axes(cpu):
    b, x = Builder(), np.random.default_rng(0).integers(-128, 128, (8, 3, 2, 4), INT8)
    scale = (
        constant(np.arange(1, 9).reshape(2, 1, 4) << 27, INT32),
        constant([[30], [31], [32]], INT8),
    )
    moved = b.transpose(b.input(INT8, x.shape), (0, 2, 1, 3))
    scaled = b.op("rescale", moved, *scale, dtype=INT8, rounding="single")
    assert_matches_reference(b.graph(b.op("reduce_max", scaled, axis=2)), cpu, [x])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("multiplier", "shift"), [(1 << 30, -128), (1 << 30, 127), (-5, 40)])
def test_a_scale_that_is_out_of_range_has_no_float_form(multiplier, shift):
    b, scale = Builder(), (constant([multiplier], INT32), constant([shift], INT8))
    y = b.op("rescale", b.input(INT32, (4096,)), *scale, dtype=INT8, rounding="single")
    assert float_scale(b.producer(y), None) is None
