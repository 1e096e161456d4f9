import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from nnkiln.targets.strides import reshaped_strides

SHAPES = [(24,), (2, 12), (6, 4), (4, 6), (2, 3, 4), (3, 1, 8), (1, 4, 3, 2, 1)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("old_shape", SHAPES)
def test_a_reshape_has_strides_just_when_numpy_needs_no_copy(old_shape, shape):
    dense = np.arange(24, dtype=np.int8).reshape(old_shape)
    spaced = np.arange(48, dtype=np.int8)[::2].reshape(old_shape)
    for view in (dense, dense.T, dense[::-1], spaced):
        expected = view.reshape(shape)
        strides = reshaped_strides(view.shape, view.strides, shape)
        assert (strides is not None) == np.shares_memory(expected, view)
        if strides is not None:
            np.testing.assert_array_equal(as_strided(view, shape, strides), expected)
