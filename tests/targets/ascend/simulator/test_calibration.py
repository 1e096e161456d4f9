"""The smallest of the published kernels. `make conformance-ascend-timing` has them all."""

import numpy as np
import pytest

from nnkiln.targets.ascend.lowering import lower
from nnkiln.targets.ascend.simulator.estimate import estimate
from nnkiln.targets.ascend.simulator.execution import run
from support.ascend_schedules import CONVOLUTIONS, GEMMS, compiled_gemm, convolution, gemm


def _whole_numbers(*shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(-2, 3, shape).astype(np.float32) for shape in shapes]


def test_the_gemm_schedule_multiplies():
    a, b = _whole_numbers((512, 512), (512, 512))
    (c,) = run(gemm(512, 512, 512, grid=(2, 2)), [a.astype("f2"), b.astype("f2")], seed=1)
    np.testing.assert_array_equal(c, a @ b.T)


def test_the_convolution_schedule_convolves():
    x, w = _whole_numbers((2, 32, 8, 48), (512, 32, 3, 3))
    (y,) = run(convolution(32, 8, 48, 512, grid=(2, 2)), [x.astype("f2"), w.astype("f2")], seed=1)
    padded = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(2, 3))
    expected = np.einsum("nchwij,ocij->nohw", windows, w, optimize=True)
    np.testing.assert_array_equal(y.reshape(expected.shape), expected)


def test_the_smallest_gemm_takes_its_published_time():
    time, busy = GEMMS[1536]
    result = estimate(gemm(1536, 1536, 1536))
    assert result.microseconds == pytest.approx(time, rel=0.15)
    assert result.utilisation["aic", "M"] == pytest.approx(busy, rel=0.15)


def test_the_smallest_convolution_takes_its_published_time():
    sizes = min(CONVOLUTIONS)
    time, _ = CONVOLUTIONS[sizes]
    assert estimate(convolution(*sizes)).microseconds == pytest.approx(time, rel=0.25)


def test_our_own_gemm_is_about_as_quick_as_the_published_one():
    time, _ = GEMMS[1536]
    assert estimate(lower(compiled_gemm(1536))).microseconds < 1.15 * time
