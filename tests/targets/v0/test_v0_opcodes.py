"""Every opcode, against the values of IREE's own tests or against Python's arithmetic."""

import itertools
import math
import operator
from typing import NamedTuple

import numpy as np
import pytest

from nnkiln.targets.machine import Options
from nnkiln.targets.v0 import MACHINE
from nnkiln.targets.v0.instructions import INSTRUCTIONS, Original
from support.v0_programs import assemble, function, listing, stored, type_of

i8, i16, i32, i64, f32 = np.int8, np.int16, np.int32, np.int64, np.float32
NAN = math.nan
HELPERS = """
.function second (i32[], i32[]) -> (i32[])
    return [%1]
.import halve (f32[?]) -> (f32[?])
"""


class Case(NamedTuple):
    code: str
    inputs: list
    expected: list
    opcode: str


CASES = []


def program(opcode, code, inputs, *expected):
    arrays = [[stored(x) for x in group] for group in (inputs, expected)]
    CASES.append(Case(code, *arrays, opcode))


def writes(instruction, *arrays):
    """The last array is expected in a new buffer, %9. A lone mnemonic takes all the others."""
    *inputs, expected = map(stored, arrays)
    if "%" not in instruction:
        instruction += "".join(f" %{n}" for n in range(len(inputs))) + " %9"
    element, shape = type_of(expected).split("[")
    code = f"alloc_heap 0 {element} [{shape} [] %9 | {instruction} | return [%9]"
    program(instruction.split()[0], code, inputs, expected)


def binds(instruction, *arrays):
    program(instruction.split()[0], f"{instruction} | return [%9]", arrays[:-1], arrays[-1])


def iota(*shape, dtype=i32):
    return np.arange(1, math.prod(shape) + 1, dtype=dtype).reshape(shape)


def rows(text, dtype=i32):
    return np.array([row.split() for row in text.split("/")], float).astype(dtype)


def pairs(text):
    words = text.split()
    return zip(words[::2], words[1::2], strict=True)


M, G = iota(2, 3), iota(3, 4)

# The values of IREE's tests.
for predicate, holds in zip(
    ["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"], "0100111100", strict=True
):
    writes(f"cmp_i {predicate}", i32(42), i32(-1), i8(holds))
for predicate, holds in zip(["oeq", "une", "olt", "ole", "ogt", "oge"], "010011", strict=True):
    writes(f"cmp_f {predicate}", f32(42), f32(-1), i8(holds))
for predicate, holds in pairs("eq 0101 ne 1010 slt 1000 sle 1101 sgt 0010 sge 0111"):
    writes(f"cmp_i {predicate}", i32([1, 2, 7, 4]), i32([5, 2, 3, 4]), i8([*map(int, holds)]))
writes("add_i", i8(1), i8(4), i8(5))
writes("convert_s_s i32 %0 i8 %9", i32(42), i8(42))
writes("convert_s_s i32 %0 i64 %9", i32(42), i64(42))
writes("exp_f", f32([1, -1]), f32([2.718282, 0.3678794]))
writes("log_f", f32(4), f32(1.386294))
writes("rsqrt_f", f32(16), f32(0.25))
writes("floor_f", f32([101.3, 11.2, -1.1]), f32([101, 11, -2]))
writes("max_i_s", i32([1, 6, 7]), i32([5, 6, 3]), i32([5, 6, 7]))
writes("min_i_s", i32([1, 2, 7]), i32([5, 2, 3]), i32([1, 2, 3]))
writes("select", np.uint8([1, 0, 200, 0]), iota(4), iota(4) + 4, i32([1, 6, 3, 8]))
writes("matmul_f", f32([[0.3, 0.5]]), f32(0.1 * M), f32([[0.23, 0.31, 0.39]]))
writes(
    "matmul_f",
    16 - iota(5, 3, dtype=f32),
    16 - iota(3, 5, dtype=f32),
    rows(
        "430 388 346 304 262 / 340 307 274 241 208 / 250 226 202 178 154 /"
        "160 145 130 115 100 / 70 64 58 52 46",
        f32,
    ),
)
writes("reverse", M, i32([0]), rows("4 5 6 / 1 2 3"))
writes("reverse", M, i32([1]), rows("3 2 1 / 6 5 4"))
writes("reverse", M, i64([0, 1]), rows("6 5 4 / 3 2 1"))
NONE, ONES, ZEROS = i32([0, 0]), i32([1, 1]), "0 " * 8
writes(
    "pad", M, i32(0), i32([0, 1]), i32([1, 2]), NONE, rows("0 1 2 3 0 0/0 4 5 6 0 0/0 0 0 0 0 0")
)
writes("pad", M, i32(0), NONE, NONE, ONES, rows("1 0 2 0 3 / 0 0 0 0 0 / 4 0 5 0 6"))
SPREAD = rows(f"{ZEROS} / 0 1 0 2 0 3 0 0 / {ZEROS} / 0 4 0 5 0 6 0 0 / {ZEROS}")
writes("pad", M, i32(0), ONES, i32([1, 2]), ONES, SPREAD)
binds("static_slice %0 [1 1] [1 2] %9", G, rows("6 7"))
binds("dynamic_slice %0 %1 %2 %9", G, i32([1, 0]), i64([2, 4]), iota(2, 4) + 4)
writes("static_copy %0 [1 1] %9 [0 0] [2 2]", G, rows("6 7 / 10 11"))
program(
    "dynamic_copy",
    "constant i32[4 3] splat 42 %9 | dynamic_copy %0 %1 %9 %2 %3 | return [%9]",
    [G, NONE, ONES, 2 * ONES],
    rows("42 42 42 / 42 1 2 / 42 5 6 / 42 42 42"),
)
writes(
    "static_copy %0 [1 1 1 1] %9 [0 0 0 0] [2 2 2 2]",
    iota(3, 3, 3, 3),
    rows("41 42 44 45 50 51 53 54 68 69 71 72 77 78 80 81").reshape(2, 2, 2, 2),
)
for suffix, dtype in (("i", i32), ("f", f32)):
    writes(f"reduce_sum_{suffix} %0 %1 1 %9", iota(1, 10, dtype=dtype), dtype(0), dtype([55]))
    writes(f"reduce_max_{suffix} %0 %1 1 %9", iota(1, 10, dtype=dtype), dtype(0), dtype([10]))
    writes(f"reduce_sum_{suffix} %0 %1 0 %9", dtype(M), dtype(0), dtype([5, 7, 9]))
    writes(f"reduce_sum_{suffix} %0 %1 1 %9", dtype(M), dtype(0), dtype([6, 15]))
writes("reduce_sum_i %0 %1 0 %9", i32([M] * 4), i32(0), rows("4 8 12 / 16 20 24"))
writes("reduce_sum_i %0 %1 0 %9", rows("4 8 12 / 16 20 24"), i32(0), i32([20, 28, 36]))
writes("reduce_sum_i %0 %1 0 %9", i32([20, 28, 36]), i32(0), i32(84))
writes("reduce_min_f %0 %1 0 %9", iota(3, 3, dtype=f32), np.finfo(f32).max, f32([1, 2, 3]))


def wrapped(numbers, width):
    return np.array([number % 2 ** (8 * width) for number in numbers], f"u{width}")


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def clamp(x, low, high):
    return low if x <= low else high if x >= high else x


# Python's integers, at the ends of every width.
SIGNED = {
    "not": lambda a: ~a,
    "abs_i": lambda a: abs(a),
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "add_i": lambda a, b: a + b,
    "sub_i": lambda a, b: a - b,
    "mul_i": lambda a, b: a * b,
    "div_i_s": quotient,
    "min_i_s": lambda a, b: min(a, b),
    "max_i_s": lambda a, b: max(a, b),
    "madd_i": lambda a, b, c: a + b * c,
    "clamp_i_s": clamp,
}
UNSIGNED = {f"{name[:-1]}u": rule for name, rule in SIGNED.items() if name.endswith("_s")}
for width in (1, 2, 4, 8):
    top = 2 ** (8 * width - 1)
    ends = [-top, -top + 1, -7, -1, 1, 2, 100, top - 1]
    for table, numbers in ((SIGNED, ends), (UNSIGNED, wrapped(ends, width).tolist())):
        for name, rule in table.items():
            operands = list(itertools.product(numbers, repeat=rule.__code__.co_argcount))
            columns = [*zip(*operands, strict=True), itertools.starmap(rule, operands)]
            writes(name, *(wrapped(column, width) for column in columns))
    values, counts = zip(*itertools.product(ends, (0, 1, 7, 8, 31, 33, 63)), strict=True)
    for name, shifted in {
        "sll": operator.lshift,
        "sra": operator.rshift,
        "srl": lambda a, n, top=top: a % (2 * top) >> n,
    }.items():
        results = map(shifted, values, (n % max(32, 8 * width) for n in counts))
        writes(name, *(wrapped(column, width) for column in (values, counts, results)))

REALS = {
    "abs_f": lambda a: abs(a),
    "ceil_f": lambda a: math.ceil(a),
    "cos_f": lambda a: math.cos(a),
    "sin_f": lambda a: math.sin(a),
    "tanh_f": lambda a: math.tanh(a),
    "add_f": lambda a, b: a + b,
    "sub_f": lambda a, b: a - b,
    "mul_f": lambda a, b: a * b,
    "div_f": lambda a, b: a / b,
    "atan2_f": lambda y, x: math.atan2(y, x),
    "madd_f": lambda a, b, c: a + b * c,
    "clamp_f": clamp,
}
for (name, rule), dtype in itertools.product(REALS.items(), (f32, np.float64)):
    operands = list(itertools.product((-2.5, -0.25, 1.5, 3), repeat=rule.__code__.co_argcount))
    writes(name, *map(dtype, zip(*operands, strict=True)), dtype([rule(*x) for x in operands]))

# Less, equal, greater, and a NaN on either side.
LEFT, RIGHT = f32([1, 2, 3, NAN, 2]), f32([2, 2, 2, 2, NAN])
for predicate, holds in pairs(
    "false 00000 oeq 01000 ogt 00100 oge 01100 olt 10000 ole 11000 one 10100 ord 11100 "
    "true 11111 une 10111 ule 11011 ult 10011 uge 01111 ugt 00111 ueq 01011 uno 00011"
):
    writes(f"cmp_f {predicate}", LEFT, RIGHT, i8([*map(int, holds)]))
writes("min_f", LEFT, RIGHT, f32([1, 2, 2, NAN, 2]))
writes("max_f", LEFT, RIGHT, f32([2, 2, 3, NAN, 2]))
writes("reduce_max_f %0 %1 0 %9", LEFT, f32(-1), f32(3))
writes("reduce_min_i %0 %1 1 %9", i8([[-5, 3], [4, 9]]), i8(2), i8([-5, 2]))
writes("reduce_sum_i %0 %1 0 %9", i8([100, 100]), i8(1), i8(-55))
writes("reduce_max_f %0 %1 1 %9", np.zeros((2, 0), f32), f32(7), f32([7, 7]))

writes("convert_s_s f32 %0 i8 %9", f32([-1.9, 1.9, 300, NAN]), i8([-1, 1, 127, 0]))
writes("convert_s_s f16 %0 f16 %9", np.float16([1.5]), np.float16([1.5]))
writes("convert_s_s i16 %0 i8 %9", i16([-129, 258]), i8([127, 2]))
writes("convert_u_u i8 %0 i32 %9", i8([-1, 5]), i32([255, 5]))
writes("convert_s_u i8 %0 i16 %9", i8([-1, 5]), np.uint16([65535, 5]))
writes("convert_s_u f32 %0 i8 %9", f32([200.7]), np.uint8([200]))
writes("convert_u_s i32 %0 f64 %9", i32([-1]), np.float64([2**32 - 1]))


def requantized(total, mantissa, exponent, most):
    """gemmlowp's doubling high multiply, and then its rounding shift."""
    product = (total << max(exponent, 0)) * mantissa
    high = quotient(product + (2**30 if product >= 0 else 1 - 2**30), 2**31)
    right = max(-exponent, 0)
    rounded = quotient(2 * high + (1 << right if high > 0 else -1 << right), 2 << right)
    return min(max(rounded, -most - 1), most)


RANDOM = np.random.default_rng(0)
for dtype, reach in ((i8, 128), (i16, 2000)):
    a, b = (RANDOM.integers(-reach, reach, shape, dtype) for shape in ((5, 3), (3, 60)))
    a[3:] //= reach // 2
    mantissas, exponents = [2**30, 2**31 - 1, 1518500250, 2**30, 1234567890], [-7, -9, -8, -1, 2]
    sums = a.astype(object) @ b.astype(object)
    scaled = [
        [requantized(total, *scale, np.iinfo(dtype).max) for total in row]
        for row, *scale in zip(sums, mantissas, exponents, strict=True)
    ]
    writes("matmul_i", a, b, i32(mantissas), i32(exponents), dtype(scaled))
writes("matmul_i", i8([[3], [-3]]), i8([[1]]), i32(2**30), i32(0), i8([[2], [-1]]))
for reach in (2**15, 2**15 + 2, 2**31):
    a, b = (RANDOM.integers(-reach, reach, shape, i32) for shape in ((3, 7), (7, 4)))
    a[0, 0] = reach - 1
    sums = a.astype(object) @ b.astype(object)
    writes("matmul_i", a, b, i32(0), i32(0), wrapped(sums.flat, 4).reshape(3, 4))

writes("rank", G, i32(2))
writes("length", G, i32(12))
writes("shape", G, i32([3, 4]))
writes("dim 0 %0 %9", G, i32(3))
writes("dim -1 %0 %9", G, i32(4))
writes("transpose", M, i32([1, 0]), rows("1 4 / 2 5 / 3 6"))
writes("broadcast", M + 6, i32([2, 2]), rows("7 7 / 7 7"))
writes("tile", M, i32([3, 4]), rows("1 2 3 1 / 4 5 6 4 / 1 2 3 1"))
writes("tile", M, i32([1, 2]), rows("1 2"))
writes("static_copy %0 [] %9 [] []", f32(3), f32(3))
writes("add_i", iota(4), iota(3), i32([2, 4]))
binds("reshape %0 %1 %9", M, i32([3, 2]), iota(3, 2))
binds("assign %0 %9", M, M)
binds("cond_assign %0 %1 %2 %9", f32(-0.0), i32(1), i32(2), i32(1))
binds("cond_assign %0 %1 %2 %9", i8([0, 0]), i32(1), i32(2), i32(2))
binds("constant i8[2] {-1 255} %9", i8([-1, -1]))
binds("constant f16[2 1] splat 0.5 %9", np.float16([[0.5], [0.5]]))
binds("alloc_heap 0 i16 [-1 2 -1] [%0 %1] %9", i32(1), i64([3]), np.zeros((1, 2, 3), i16))
binds("alloc_static [2 2] i32[4] {1 2 3 4} %9", iota(2, 2))
binds("alloc_stack 0 i32 [-1] [%0] %1 | clone %1 %9", i32(2), NONE)
binds("alloc_stack_init i32 [-1] [%0] i32[] {1} %1 | clone %1 %9", i32(2), ONES)
binds("call second [%0 %1] [%9]", i32(1), i32(2), i32(2))
binds("call_indirect opaque %0 [%0 %1] [%9]", i32(1), i32(2), i32(2))
binds("call_import halve [%0] [%9]", f32([1, 3]), f32([0.5, 1.5]))
binds("discard %0 | cond_assign %0 %1 %2 %9", i8(1), i32(1), i32(2), i32(2))
program("clone", "clone %0 %1 | add_i %1 %1 %1 | return [%0 %1]", [M], M, 2 * M)
program("split", "split -1 %0 [%1 %2] | return [%1 %2]", [G], G[:, :2], G[:, 2:])
program("return", "return [%1 %0 %1]", [i8(1), i32(2)], i32(2), i8(1), i32(2))
program("br", "br on [(%0 %1) (%1 %0)] | on: return [%0 %1]", [i8(1), i8(2)], i8(1), i8(1))
for condition, chosen in ((1, 5), (0, 6)):
    code = "cond_br %0 a [(%1 %9)] b [(%2 %9)] | a: return [%9] | b: return [%9]"
    program("cond_br", code, [i8(condition), i8(5), i8(6)], i8(chosen))
for instruction in ("trace %0", "cond_break %0", "break"):
    binds(f"{instruction} | assign %0 %9", i8(1), i8(1))


@pytest.mark.parametrize("opcode", INSTRUCTIONS.opcodes)
def test_opcode(opcode):
    cases = [case for case in CASES if case.opcode == opcode]
    assert cases, f"{opcode} has no case"
    for code, inputs, expected, _ in cases:
        data = assemble(function(code, inputs, expected) + HELPERS)
        assert assemble(listing(data)) == data
        process = MACHINE.start(data, inputs, Options(imports={"halve": lambda x: x / 2}))
        executed = set()
        while process.frames():
            executed.add(process.instruction().split()[0])
            process.step()
        assert opcode in executed
        for found, wanted in zip(process.outputs(), expected, strict=True):
            if wanted.dtype.kind == "f":
                tolerance = 4 * np.finfo(wanted.dtype).eps
                np.testing.assert_allclose(found, wanted, tolerance, err_msg=code, strict=True)
            else:
                np.testing.assert_array_equal(found, wanted, code, strict=True)


def test_the_table_says_what_the_original_lacked():
    def named(status):
        return {row.name for row in INSTRUCTIONS.opcodes.values() if row.original is status}

    assert len({row.code for row in INSTRUCTIONS.opcodes.values()}) == 86
    assert named(Original.DEFECTIVE) == {"dim", "clamp_i_u"}
    assert named(Original.UNIMPLEMENTED) == {
        *("call_import", "call_indirect", "alloc_static", "alloc_stack", "alloc_stack_init"),
        *("split", "trace", "cond_break", "break"),
    }
