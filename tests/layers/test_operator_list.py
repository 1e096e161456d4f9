"""Every operator that nnkiln promises has a lowering, a test and an entry in the manual."""

import re
import runpy
from pathlib import Path

import pytest

from nnkiln.layers import LAYER_OPS
from nnkiln.layers.scope import STRUCTURAL_OPS
from nnkiln.layers.table import Types
from support.layer_cases import FAMILIES
from support.outside import shared

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "operators.md").read_text(encoding="utf-8")
SCRIPT = runpy.run_path(str(ROOT / "scripts" / "operator_table.py"))

# What converters write besides the operators of Circle's export list.
FURTHER = """
    ASSIGN_VARIABLE ATAN2 BITCAST BITWISE_XOR BROADCAST_ARGS BROADCAST_TO CALL_ONCE COMPLEX_ABS
    CONV_3D CUMSUM CUSTOM:Convolution2DTransposeBias CUSTOM:TFLite_Detection_PostProcess
    DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP GGML_CONSTANT GRU IMAG READ_VARIABLE REAL REDUCE_ALL
    RELU_0_TO_1 RFFT2D RIGHT_SHIFT RMS_NORM ROPE SIGN STABLEHLO_COMPOSITE VAR_HANDLE
"""


@pytest.fixture
def circle_list():
    (path,) = shared("seeds").glob("004_*.txt")
    return path.read_text()


def uncovered(ops):
    """Control flow and state take more than one operator, so they have tests of their own."""
    files = ("layers/test_control.py", "support/subgraphs.py")
    control_tests = "".join((ROOT / "tests" / name).read_text() for name in files)
    covered = {family.op for family in FAMILIES} & LAYER_OPS.keys()
    covered |= {op for op in STRUCTURAL_OPS if f'"{op}"' in control_tests}
    covered |= {op.partition(":")[0] for op in covered}
    return sorted(set(ops) - covered)


def test_each_operator_of_the_circle_list_is_lowered_and_tested(circle_list):
    ops = set(re.findall(r"BuiltinOperator_(\w+)", circle_list))
    assert (len(ops), uncovered(ops)) == (119, [])


def test_each_further_operator_is_lowered_and_tested():
    assert uncovered(FURTHER.split()) == []


def test_the_manual_is_up_to_date():
    assert SCRIPT["manual"]() == MANUAL, "run `make docs`"


def test_the_manual_explains_what_is_not_in_its_table(circle_list):
    virtual = set(re.findall(r"CIRCLE_VNODE\(Circle(\w+)\)", circle_list)) - {"Node"}
    structural = set(filter(str.isupper, STRUCTURAL_OPS))
    assert len(virtual) == 17
    assert virtual | structural <= set(re.findall(r"\w+", MANUAL))


def test_types_are_written_compactly():
    combinations = [Types((name, "int32"), (f"{name}...",)) for name in ("float32", "int32")]
    combinations.append(Types(("uint8|int8",) * 4, ("bfloat16",)))
    lines = ["T, i32 → T... for T in f32, i32", "4 of u8/i8 → bf16"]
    assert list(SCRIPT["compact"](combinations)) == lines
