"""A long run of kernel calls is written as several functions."""

import numpy as np
import pytest

import nnkiln
from nnkiln.targets.native import driver
from support.onnx_text import parsed


@pytest.mark.parametrize("threads", [1, 2])
def test_results_and_failures_come_through_the_helpers(threads, monkeypatch):
    monkeypatch.setattr(driver, "_MOST_CALLS_IN_A_ROW", 2)
    monkeypatch.setattr(driver, "_CALLS_IN_A_HELPER", 2)
    monkeypatch.setattr("nnkiln.compilation.usable_cores", lambda threads: threads)
    steps = " ".join(f"p{n} = MatMul(t{n}, w) t{n + 1} = Gather(p{n}, i{n})" for n in range(3))
    indices = ", ".join(f"int64[256] i{n}" for n in range(3))
    matrix = "float[256,256]"
    model = parsed(f"g ({matrix} t0, {matrix} w, {indices}) => ({matrix} t3) {{ {steps} }}")
    run = nnkiln.compile(model.SerializeToString(), threads=threads)
    rng = np.random.default_rng(0)
    x, w = rng.integers(-1, 2, (2, 256, 256)).astype(np.float32)
    orders = [rng.permutation(256) for _ in range(3)]
    for n in range(3):
        with pytest.raises(nnkiln.ExecutionError, match=f"node {2 * n + 1} "):
            run(x, w, *orders[:n], orders[n] + 1, *orders[n + 1 :])
    expected = x
    for order in orders:
        expected = (expected @ w)[order]
    np.testing.assert_array_equal(run(x, w, *orders), expected)
