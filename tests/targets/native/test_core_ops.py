"""The case list that checks the reference, run as machine code. An op's cases are one graph."""

from collections import defaultdict

import numpy as np
import pytest

from nnkiln.core.builder import Builder
from nnkiln.core.evaluate import evaluate
from nnkiln.core.ops import OPS, Kind
from nnkiln.errors import ExecutionError
from nnkiln.ir.graph import constant
from nnkiln.ir.types import INT8, INT32
from nnkiln.targets.native.processors import host
from support.closeness import assert_same
from support.core_cases import CASES
from support.native import run_guarded


def batches():
    """Variables go by name, so their cases cannot share a graph."""
    found = defaultdict(list)
    for case in CASES:
        found[case.name if OPS[case.op].kind is Kind.EFFECT else case.op].append(case)
    return found


BATCHES = batches()


@pytest.mark.parametrize("name", BATCHES)
def test_native_equals_the_reference(name):
    b, cases = Builder(), BATCHES[name]
    outputs = [
        y
        for case in cases
        for y in b.inline(case.graph, [b.input(x.dtype, x.shape) for x in case.inputs])
    ]
    arrays = [x for case in cases for x in case.inputs]
    results = iter(run_guarded(b.graph(*outputs), host(), arrays))
    for case in cases:
        for expected in evaluate(case.graph, case.inputs):
            assert_same(case, next(results), expected)


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(
    ("multiplier", "shift", "wrong"), [(-1, 33, "multiplier"), (5, 63, "shift"), (5, -1, "shift")]
)
def test_a_scale_out_of_range_is_an_error(multiplier, shift, wrong, is_constant):
    b = Builder()
    x, *scale = np.arange(64, dtype=INT32), np.array(multiplier, INT32), np.array(shift, INT8)
    source = b.input(x.dtype, x.shape)
    operands = [constant(each) if is_constant else b.input(each.dtype, ()) for each in scale]
    graph = b.graph(b.op("rescale", source, *operands, dtype=INT8, rounding="single"))
    with pytest.raises(ExecutionError, match=f"the {wrong} must be from 0 to"):
        run_guarded(graph, host(), [x] if is_constant else [x, *scale])
