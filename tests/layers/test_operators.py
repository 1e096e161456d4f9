"""Every layer op against the engines, on random one-operator models.

NNKILN_TEST_ROUNDS makes the tests longer.
"""

import os

import numpy as np
import pytest

import nnkiln
from nnkiln.api import graph_at
from nnkiln.core.verify import verify
from nnkiln.layers import LAYER_OPS
from support import engines
from support.layer_cases import FAMILIES
from support.targets import TARGETS
from support.tflite_models import model

# The reference target checks the lowering, so it sees more cases than those that must compile.
ROUNDS, REFERENCE_ROUNDS = 2, 12


def cases(family, target):
    rounds = REFERENCE_ROUNDS if target == "reference" else ROUNDS
    return map(family.case, range(int(os.environ.get("NNKILN_TEST_ROUNDS", rounds))))


def test_every_op_has_cases():
    assert {family.op for family in FAMILIES} == LAYER_OPS.keys()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_matches_litert(family, target):
    for case in cases(family, target):
        verify(graph_at(nnkiln.load(case.data), "optimized"))
        expected = case.expected or engines.litert(case.data, case.inputs)
        got = nnkiln.compile(case.data, target=target)(*case.inputs)
        engines.assert_same(got, expected, case.tolerance)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("family", [family for family in FAMILIES if family.in_micro], ids=str)
def test_matches_micro(family, target):
    for case in cases(family, target):
        if np.size(case.operator.inputs[0].scale) > 1:
            continue  # Micro dequantises every channel with the first scale.
        results = engines.litert(case.data, case.inputs)
        for output, result in zip(case.operator.outputs, results, strict=True):
            output.shape = result.shape
        data = model([case.operator])
        engines.assert_matches_engine(data, case.inputs, target, "micro", case.tolerance)
