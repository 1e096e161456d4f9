"""How near to the reference a target must come on a case of `core_cases`."""

import ml_dtypes
import numpy as np

from nnkiln.core.ops import OPS, Kind
from nnkiln.ir.types import is_float

# Within 4 units in the last place of a float32, and so within 1 of a smaller type.
FUNCTIONS = {"atan2", "cos", "erf", "exp", "log", "pow", "rsqrt", "sigmoid", "sin", "tanh"}
# Their order is free, so errors go by the greatest result.
SUMS = {op for op, signature in OPS.items() if signature.kind is Kind.CONTRACTION} | {
    *("depthwise_conv2d", "avg_pool2d", "reduce_sum", "reduce_product", "cumsum"),
    *("resize", "fft2d", "rfft2d"),
}
# Which of 0 and -0 is the greater depends on that order too.
EXTREMES = {"max_pool2d", "reduce_max", "reduce_min"}


def assert_same(case, got, expected, signed_zeros=True):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), case.name
    if not is_float(expected.dtype):
        np.testing.assert_array_equal(got, expected, case.name)
        return
    info, is_small = ml_dtypes.finfo(expected.dtype), expected.itemsize < 4
    eps, least = float(info.eps), float(info.smallest_subnormal)
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    if case.op in SUMS:
        greatest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        relative, absolute = (eps, 1e-6 * greatest + least) if is_small else (0, 8 * eps * greatest)
        np.testing.assert_allclose(got, expected, relative, absolute, err_msg=case.name)
        return
    units = (1 if is_small else 4) if case.op in FUNCTIONS else 0
    np.testing.assert_allclose(got, expected, units * eps, units * least, err_msg=case.name)
    if signed_zeros and case.op not in EXTREMES:
        assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all(), case.name
