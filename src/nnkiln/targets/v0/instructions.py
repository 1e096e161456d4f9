"""The one table of V0's opcodes. It drives the codec, the verifier, the interpreter and the manual.

The numbers, names and signatures are those of IREE's interpreter of October 2019.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeAlias

from nnkiln.targets.bytecode.encoding import Instruction, InstructionSet, Opcode
from nnkiln.targets.v0 import buffers, control, meanings, tensors
from nnkiln.targets.v0.operands import KINDS
from nnkiln.targets.v0.state import Execute
from nnkiln.targets.v0.tensors import conversion, elementwise, reduction


class Original(Enum):
    """How IREE's interpreter treated an opcode. Unless it was correct, the meaning is nnkiln's."""

    CORRECT = "correct"
    DEFECTIVE = "defective"
    UNIMPLEMENTED = "unimplemented"


@dataclass(frozen=True, eq=False)
class V0Opcode(Opcode):
    signature: str  # a letter of `operands.KINDS` for each field
    execute: Execute
    original: Original


V0Instruction: TypeAlias = Instruction[V0Opcode]


def _row(
    code: int, form: str, execute: Execute, meaning: str, original: Original = Original.CORRECT
) -> V0Opcode:
    """`form` is the name, the signature, and then the names of the operands."""
    name, *rest = form.split()
    signature, *names = rest or [""]
    fields = {field: KINDS[letter] for field, letter in zip(names, signature, strict=True)}
    return V0Opcode(name, bytes([code]), fields, meaning, signature, execute, original)


_DEFECTIVE, _UNIMPLEMENTED = Original.DEFECTIVE, Original.UNIMPLEMENTED
_UNARY, _BINARY = "so x dst", "sso a b dst"
_CLAMP, _MADD = "ssso x low high dst", "ssso a b c dst"
_CONVERT, _REDUCE = "tsto src_type src dst_type dst", "ssio src initial axis dst"
_ADD = meanings.core("add")

# fmt: off
GROUPS: dict[str, tuple[V0Opcode, ...]] = {
    "Constants, calls and branches": (
        _row(0x00, "constant cr value result", buffers.constant,
             "A dense constant is read-only. A splat is a new, writable buffer."),
        _row(0x01, "call fSR function arguments results", control.call,
             "Calls a function. Arguments and results share their buffers."),
        _row(0x02, "call_import FSR ordinal arguments results", control.call_import,
             "Calls the Python function that is bound to the import's name, with copies of the "
             "arguments.", _UNIMPLEMENTED),
        _row(0x03, "call_indirect tsSR type callee arguments results", control.call_indirect,
             "Calls the function whose index `callee` holds. `type` is ignored.", _UNIMPLEMENTED),
        _row(0x04, "return S values", control.return_, "Ends the call."),
        _row(0x05, "br bT target pairs", control.branch,
             "Assigns each pair's first local to its second, one pair after another, and jumps."),
        _row(0x06, "cond_br sbTbT condition then then_pairs else else_pairs", control.branch_if,
             "As `br`, the first way if the condition is true and else the second."),
    ),
    "Comparison": (
        _row(0x07, "cmp_i psso predicate a b dst", tensors.compare_integers,
             "1 where the predicate holds and else 0, as i8."),
        _row(0x08, "cmp_f Psso predicate a b dst", tensors.compare_floats,
             "The same for floats. With a NaN, the predicates that begin with `o` fail and those "
             "with `u` hold. The original has only oeq, ogt, oge, olt, ole and une."),
    ),
    "Allocation": (
        _row(0x20, "alloc_static Icr shape value result", buffers.alloc_static,
             "A buffer of this instruction's own that lasts between calls, until the model is "
             "reset. `value`, of one element or of all, fills it the first time.",
             _UNIMPLEMENTED),
        _row(0x21, "alloc_stack itISr heap type shape sizes result", buffers.alloc_stack,
             "As `alloc_heap`, but returning the buffer, or a view of it, is an error.",
             _UNIMPLEMENTED),
        _row(0x22, "alloc_stack_init tIScr type shape sizes value result", buffers.alloc_stack_init,
             "As `alloc_stack`, filled from `value`, of one element or of all.", _UNIMPLEMENTED),
        _row(0x23, "alloc_heap itISr heap type shape sizes result", buffers.alloc_heap,
             "A buffer of zeros. `heap` is 0, and `sizes` has a local for each -1 in `shape`. The "
             "original refuses five axes."),
        _row(0x24, "discard s local", buffers.discard, "Empties the local."),
    ),
    "Shapes and movement": (
        _row(0x30, "rank so src dst", buffers.rank, "The number of axes, as i32."),
        _row(0x31, "dim iso axis src dst", buffers.dim,
             "The size of an axis, as i32; a negative axis counts from the last. The original "
             "reads one byte of `axis`, and writes that.", _DEFECTIVE),
        _row(0x32, "shape so src dst", buffers.shape, "The size of every axis, as i32."),
        _row(0x33, "length so src dst", buffers.length, "The number of elements, as i32."),
        _row(0x34, "dynamic_slice sssr src starts lengths result", buffers.dynamic_slice,
             "As `static_slice`, with the lists in locals."),
        _row(0x35, "static_slice sIIr src starts lengths result", buffers.static_slice,
             "A view of a box, which must be contiguous."),
        _row(0x36, "dynamic_copy ssoss src src_starts dst dst_starts lengths", buffers.dynamic_copy,
             "As `static_copy`, with the lists in locals."),
        _row(0x37, "static_copy sIoII src src_starts dst dst_starts lengths", buffers.static_copy,
             "Copies any box between tensors with the same number of axes."),
        _row(0x38, "clone sr src result", buffers.clone, "A new, writable copy."),
        _row(0x3A, "split isR axis src results", buffers.split,
             "Copies of equal parts along an axis, one for each result; a negative axis counts "
             "from the last.", _UNIMPLEMENTED),
        _row(0x3B, "assign sr src result", buffers.assign, "Shares the buffer."),
        _row(0x3C, "cond_assign sssr condition a b result", buffers.cond_assign,
             "Shares `a` if the condition is true, and else `b`."),
        _row(0x3D, "reshape ssr src shape result", buffers.reshape,
             "A view with another shape and as many elements."),
        _row(0x3E, "select ssso condition a b dst", tensors.select,
             "`a` where the condition's byte is not 0, and else `b`."),
        _row(0x3F, "transpose sso src permutation dst", tensors.transpose,
             "Axis i of the result is axis `permutation[i]` of `src`."),
        _row(0x40, "broadcast sso src shape dst", tensors.broadcast,
             "Fills `dst` with the first element of `src`, and gives it the shape."),
        _row(0x41, "tile sso src shape dst", tensors.tile,
             "Repeats `src` along each axis until it fills `shape`, and gives `dst` that shape."),
        _row(0x42, "reverse sso src axes dst", tensors.reverse, "Reverses the listed axes."),
        _row(0x43, "pad ssssso src value low high interior dst", tensors.pad,
             "Puts `value` before, after and between the elements of each axis."),
    ),
    "Bits": (
        _row(0x50, f"not {_UNARY}", elementwise("i", "bitwise_not"),
             "Inverts every bit, so that 1 becomes -2, which is still true."),
        _row(0x51, f"and {_BINARY}", elementwise("i", "bitwise_and"), "a & b"),
        _row(0x52, f"or {_BINARY}", elementwise("i", "bitwise_or"), "The bits set in either."),
        _row(0x53, f"xor {_BINARY}", elementwise("i", "bitwise_xor"), "a ^ b"),
        _row(0x54, f"sll {_BINARY}", elementwise("u", meanings.shift("logical_left_shift")),
             "Shifts left. Counts are taken modulo 32, and modulo 64 for i64."),
        _row(0x55, f"srl {_BINARY}", elementwise("u", meanings.shift("logical_right_shift")),
             "Shifts right, bringing in zeros."),
        _row(0x56, f"sra {_BINARY}", elementwise("i", meanings.shift("arithmetic_right_shift")),
             "Shifts right, copying the sign bit."),
    ),
    "Arithmetic": (
        _row(0x70, f"add_i {_BINARY}", elementwise("i", "add"), "a + b"),
        _row(0x71, f"add_f {_BINARY}", elementwise("f", "add"), "a + b"),
        _row(0x72, f"sub_i {_BINARY}", elementwise("i", "sub"), "a - b"),
        _row(0x73, f"sub_f {_BINARY}", elementwise("f", "sub"), "a - b"),
        _row(0x74, f"abs_i {_UNARY}", elementwise("i", "abs"), "The magnitude."),
        _row(0x75, f"abs_f {_UNARY}", elementwise("f", "abs"), "The magnitude."),
        _row(0x76, f"mul_i {_BINARY}", elementwise("i", meanings.multiply), "a * b"),
        _row(0x77, f"mul_f {_BINARY}", elementwise("f", "mul"), "a * b"),
        _row(0x78, f"div_i_s {_BINARY}", elementwise("i", "intdiv"),
             "a / b, truncated. A zero divisor is an error."),
        _row(0x79, f"div_i_u {_BINARY}", elementwise("u", "intdiv"), "The same, unsigned."),
        _row(0x7A, f"div_f {_BINARY}", elementwise("f", "divide"), "a / b"),
        _row(0x7B, f"madd_i {_MADD}", elementwise("i", meanings.multiply_add), "a + b * c"),
        _row(0x7C, f"madd_f {_MADD}", elementwise("f", meanings.multiply_add),
             "a + b * c, rounded twice."),
        _row(0x7D, f"cos_f {_UNARY}", elementwise("f", "cos"), "The cosine."),
        _row(0x7E, f"sin_f {_UNARY}", elementwise("f", "sin"), "The sine."),
        _row(0x7F, f"tanh_f {_UNARY}", elementwise("f", "tanh"), "The hyperbolic tangent."),
        _row(0x80, "atan2_f sso y x dst", elementwise("f", "atan2"), "The angle of (x, y)."),
        _row(0x81, f"exp_f {_UNARY}", elementwise("f", "exp"), "e to the power x."),
        _row(0x82, f"log_f {_UNARY}", elementwise("f", "log"), "The natural logarithm."),
        _row(0x83, f"rsqrt_f {_UNARY}", elementwise("f", "rsqrt"), "1 / sqrt(x)"),
    ),
    "Limits and conversion": (
        _row(0x90, f"min_i_s {_BINARY}", elementwise("i", "minimum"), "The lesser."),
        _row(0x91, f"min_i_u {_BINARY}", elementwise("u", "minimum"), "The same, unsigned."),
        _row(0x92, f"min_f {_BINARY}", elementwise("f", meanings.minimum),
             "The lesser; `a` if either is NaN."),
        _row(0x93, f"max_i_s {_BINARY}", elementwise("i", "maximum"), "The greater."),
        _row(0x94, f"max_i_u {_BINARY}", elementwise("u", "maximum"), "The same, unsigned."),
        _row(0x95, f"max_f {_BINARY}", elementwise("f", meanings.maximum),
             "The greater; `a` if either is NaN."),
        _row(0x96, f"clamp_i_s {_CLAMP}", elementwise("i", meanings.clamp),
             "`low` if x <= low, else `high` if x >= high, else x."),
        _row(0x97, f"clamp_i_u {_CLAMP}", elementwise("u", meanings.clamp),
             "The same, unsigned. The original compares as signed.", _DEFECTIVE),
        _row(0x98, f"clamp_f {_CLAMP}", elementwise("f", meanings.clamp), "The same for floats."),
        _row(0x99, f"floor_f {_UNARY}", elementwise("f", "floor"), "Rounds down."),
        _row(0x9A, f"ceil_f {_UNARY}", elementwise("f", "ceil"), "Rounds up."),
        _row(0x9B, f"convert_s_s {_CONVERT}", conversion("i", "i"),
             "Between signed integers and floats. Integers wrap; floats truncate and saturate, and "
             "NaN becomes 0. f16 converts only to f16."),
        _row(0x9C, f"convert_u_u {_CONVERT}", conversion("u", "u"), "Between unsigned integers."),
        _row(0x9D, f"convert_s_u {_CONVERT}", conversion("i", "u"),
             "From a signed integer or a float to an unsigned integer."),
        _row(0x9E, f"convert_u_s {_CONVERT}", conversion("u", "i"),
             "From an unsigned integer to a signed integer or a float."),
    ),
    "Products and reductions": (
        _row(0xA0, "matmul_i sssso a b mantissa exponent dst", tensors.matmul_integers,
             "[M, K] times [K, N], summed in i32. For i8 and i16 the sums are scaled by mantissa * "
             "2^(exponent - 31), with TFLite's double rounding, and saturated. Both are i32, one "
             "for all or for each row; the mantissa is not negative and the exponent is from -31 "
             "to 31. For i32 both are 0, and the result is the sums."),
        _row(0xA1, f"matmul_f {_BINARY}", tensors.matmul_floats, "[M, K] times [K, N]."),
        _row(0xA2, f"reduce_sum_i {_REDUCE}", reduction("i", "reduce_sum", _ADD),
             "`initial` plus the sum along an axis, which `dst` lacks."),
        _row(0xA3, f"reduce_sum_f {_REDUCE}", reduction("f", "reduce_sum", _ADD),
             "The same for floats."),
        _row(0xA4, f"reduce_min_i {_REDUCE}", reduction("i", "reduce_min", meanings.minimum),
             "The least of `initial` and the elements along an axis, signed."),
        _row(0xA5, f"reduce_min_f {_REDUCE}", reduction("f", "reduce_min", meanings.minimum),
             "The same for floats. A NaN among the elements is passed over."),
        _row(0xA6, f"reduce_max_i {_REDUCE}", reduction("i", "reduce_max", meanings.maximum),
             "The greatest of `initial` and the elements along an axis, signed."),
        _row(0xA7, f"reduce_max_f {_REDUCE}", reduction("f", "reduce_max", meanings.maximum),
             "The same for floats. A NaN among the elements is passed over."),
    ),
    "Debugging": (
        _row(0xFD, "trace s value", control.trace,
             "Shows the value in the debugger.", _UNIMPLEMENTED),
        _row(0xFE, "cond_break s condition", control.break_if,
             "Stops in the debugger if the condition is true.", _UNIMPLEMENTED),
        _row(0xFF, "break", control.break_, "Stops in the debugger.", _UNIMPLEMENTED),
    ),
}
# fmt: on

INSTRUCTIONS = InstructionSet(row for group in GROUPS.values() for row in group)


def lettered(instruction: V0Instruction) -> Iterator[tuple[str, Any]]:
    """Each operand, after its letter in the signature."""
    operands = (instruction.operands[name] for name in instruction.opcode.fields)
    return zip(instruction.opcode.signature, operands, strict=True)


def locals_of(instruction: V0Instruction) -> tuple[list[int], list[int]]:
    """The locals whose values it uses, and those that it binds."""
    used: list[int] = []
    bound: list[int] = []
    for letter, operand in lettered(instruction):
        if letter in "sor":
            (bound if letter == "r" else used).append(operand)
        elif letter in "SR":
            (bound if letter == "R" else used).extend(operand)
        elif letter == "T":
            used += [source for source, _ in operand]
            bound += [destination for _, destination in operand]
    return used, bound
