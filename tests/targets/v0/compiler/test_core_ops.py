"""Every case of every core op is right on V0, or is refused by name.

Of an op with many cases a sample runs, unless NNKILN_TEST_ROUNDS is set, as in `make conformance`.
"""

import os
import random
from collections import defaultdict

import numpy as np
import pytest

from nnkiln.core.builder import Builder
from nnkiln.core.evaluate import evaluate
from nnkiln.core.ops import OPS
from nnkiln.errors import UnsupportedError
from nnkiln.ir.graph import Origin
from nnkiln.ir.types import FLOAT64, INT8, INT32
from support.closeness import assert_same
from support.core_cases import CASES
from support.v0_original import compiled, run_as_the_original

# The pipeline turns state into inputs and outputs before the compiler sees it.
REFUSED = {"variable", "assign"}
# Of two zeros, the instructions give the first operand or the bound.
EITHER_ZERO = {"clamp", "minimum"}
CASES_IN_A_FILE = 8
SAMPLE = 10

CASES_OF = defaultdict(list)
for each in CASES:
    CASES_OF[each.op].append(each)


@pytest.mark.parametrize("op", sorted(OPS.keys() - REFUSED))
def test_v0_equals_the_reference(op):
    cases = CASES_OF[op]
    if len(cases) > SAMPLE and "NNKILN_TEST_ROUNDS" not in os.environ:
        cases = random.Random(0).sample(cases, SAMPLE)
    assert cases
    for first in range(0, len(cases), CASES_IN_A_FILE):
        b, batch, outputs = Builder(), cases[first : first + CASES_IN_A_FILE], []
        for case in batch:
            outputs += b.inline(case.graph, [b.input(x.dtype, x.shape) for x in case.inputs])
        arrays = [x for case in batch for x in case.inputs]
        results = iter(run_as_the_original(compiled(b.graph(*outputs)), arrays))
        for case in batch:
            for expected in evaluate(case.graph, case.inputs):
                if op == "erf" and expected.dtype == FLOAT64:
                    np.testing.assert_allclose(next(results), expected, rtol=1e-13)
                else:
                    assert_same(case, next(results), expected, signed_zeros=op not in EITHER_ZERO)


@pytest.mark.parametrize("op", sorted(REFUSED))
def test_state_is_refused(op):
    for case in CASES_OF[op]:
        with pytest.raises(UnsupportedError, match=f"{op} with state"):
            compiled(case.graph)


def test_one_error_lists_every_blocker():
    b = Builder(Origin(3, "SLICE"))
    x, start = b.input(INT8, (2,) * 6), b.input(INT32, (6,))
    box = b.op("dynamic_slice", x, start, size=(1,) * 6)
    b.origin = Origin(7, "TILE")
    tiled = b.op("tile", b.input(INT8, (2, 2)), multiples=(2**15, 2**15))
    peaks, b.origin = b.op("reduce_max", tiled, axis=0), Origin(9, "MAX_POOL_2D")
    window = {"kernel": (10**9 + 1, 1), "pad": (10**9 // 2, 10**9 // 2, 0, 0)}
    pooled = b.op("max_pool2d", b.input(INT8, (1, 2, 2, 1)), **window)
    with pytest.raises(UnsupportedError) as caught:
        compiled(b.graph(peaks, pooled, *[box] * 254))
    assert caught.value.blockers == (
        "256 outputs, where a function has 255 at most",
        "SLICE with a start known only at run time, on more than 5 axes: node 3",
        "TILE with a tensor of more than 2,147,483,647 elements: node 7",
        "MAX_POOL_2D with a window that would take more than 16,384 copies: node 9",
    )
