import numpy as np
import pytest

import nnkiln
from nnkiln.targets.stackvm.dialects import DIALECTS
from nnkiln.targets.stackvm.instructions import instruction_set
from nnkiln.targets.stackvm.tensors.table import DEFINITIONS
from support.stackvm_tensor_cases import CASES, Case, floats, out

BY_NAME = {case.name: case for case in CASES}
FIRST_OF_EACH = {case.function: case for case in reversed(CASES)}
# The mean and the deviation that their fields ask for.
RANDOM = {
    "random_normal": ({"mean": 3.0, "std": 2.0}, 3, 2),
    "random_uniform": ({"low": -1.0, "high": 5.0}, 2, 3**0.5),
}


def run(case, target, strided=False):
    data, inputs, wanted = case.file(strided)
    found = nnkiln.compile(nnkiln.load(data, dialect=case.dialect), target=target)(*inputs)
    return found if isinstance(found, tuple) else (found,), wanted


def check(case, target, strided=False):
    for got, wanted in zip(*run(case, target, strided), strict=True):
        tolerance = 1e-5 if wanted.dtype == np.float32 else 0
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(
            got.astype(float), wanted.astype(float), tolerance / 10, tolerance
        )


def test_every_function_has_a_case():
    opcodes = (op for dialect in DIALECTS for op in instruction_set(dialect).opcodes.values())
    functions = {opcode.function for opcode in opcodes if opcode.function}
    assert len(functions) == 42
    # test_lifting.py has the cases of `call`, which need a second function.
    assert functions - {"call"} == set(DEFINITIONS) == {*FIRST_OF_EACH, *RANDOM}
    assert len(BY_NAME) == len(CASES)


@pytest.mark.parametrize("name", BY_NAME)
def test_interpreted_and_lifted(name):
    check(BY_NAME[name], "stackvm", strided=True)
    check(BY_NAME[name], "reference")


@pytest.mark.parametrize("function", FIRST_OF_EACH)
def test_strided_and_lifted_on_native(function):
    check(FIRST_OF_EACH[function], "native", strided=True)


@pytest.mark.parametrize("function", RANDOM)
def test_random_numbers_follow_their_distribution_and_their_seed(function):
    fields, mean, deviation = RANDOM[function]

    def drawn(seed, target):
        case = Case("", function, "1.9", (out(np.zeros((100, 100))),), fields | {"seed": seed})
        return run(case, target)[0][0]

    numbers = drawn(1.5, "stackvm")
    assert (numbers.mean(), numbers.std()) == pytest.approx((mean, deviation), abs=0.06)
    assert fields.get("low", -99) <= numbers.min() and numbers.max() <= fields.get("high", 99)
    assert np.array_equal(numbers, drawn(1.5, "reference"))
    assert not np.array_equal(numbers, drawn(2.5, "stackvm"))


def changed(name, place=None, value=None, **fields):
    case = BY_NAME[name]
    pushed = tuple(value if index == place else x for index, x in enumerate(case.pushed))
    return Case(name, case.function, case.dialect, pushed, case.fields | fields)


@pytest.mark.parametrize("target", ["stackvm", "reference"])
@pytest.mark.parametrize(
    ("case", "message"),
    [
        (changed("copy", rstride_dest=(4, 4, 1)), "overlaps itself"),
        (changed("copy", rstride_src=(4, 1)), "cannot have the strides"),
        (changed("copy", rstride_src=(13, 4, 1)), "reads 100 bytes at byte 0 of input0"),
        (changed("copy", rshape=(2, -3, 4)), "not negative"),
        (changed("broadcast", rshape_dest=(2**24, 2, 5, 4)), "over the memory limit"),
        (changed("conv2d in 1 groups", groups=3), "3 groups do not fit"),
        (changed("transpose", rshape_perm=(0, 0, 1)), "each axis once"),
        (changed("slice", rstrides=(1, 0, 1)), "a step other than 0"),
        (changed("pad reflect", rpaddings=[(2, 0, 0)] * 3), "does not fit a length of 2"),
        (changed("softmax 1.0", axis=3), "no axis 3"),
        (changed("gather", 2, np.full((2, 3), 4, np.int32)), "index 4 is outside"),
        (changed("gather_nd", 2, np.full((3, 2, 2), 3, np.int32)), "outside the shape"),
        (changed("roi_align max 0", 1, floats(3, 4) * 1e9), "over 64 samples"),
        (changed("binary i32 div", 1, np.zeros(4, np.int32)), "division by zero"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_operands_are_named(case, message, target):
    with pytest.raises(nnkiln.Error, match=f"(?s)tensor.{case.function}.*{message}"):
        run(case, target)
