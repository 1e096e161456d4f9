"""Elementwise ops on wide integers, as loops of scalar instructions, which have 64 exact bits.

The stack can only copy its top, so the index lives in memory and operands are loaded at each use.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from nnkiln.ir.graph import Node
from nnkiln.ir.types import INT64, DType, is_float
from nnkiln.targets.stackvm.compiler.abilities import BlockedError
from nnkiln.targets.stackvm.compiler.layouts import Tensor
from nnkiln.targets.stackvm.compiler.steps import Writer
from nnkiln.targets.stackvm.compiler.tensors import aligned_operands, broadcast


def _bits(node: Node) -> int:
    return 8 * node.output.dtype.itemsize


def _ordering(node: Node, comparison: str) -> str:
    return f"{comparison}_u" if node.inputs[0].dtype.kind == "u" else comparison


def _chosen(node: Node, comparison: str, a: str, b: str) -> str:
    return f"{a} {b} sub {a} {b} {_ordering(node, comparison)} mul {b} add"


def _number(value: int) -> str:
    """`ldc_i4` has 32 bits, so that a larger number is built from quarters."""
    if -(2**31) <= value < 2**31:
        return str(value)
    return f"{_number(value >> 16)} 16 shl {value & 0xFFFF} or"


def _unsigned(node: Node) -> str:
    return "a" if _bits(node) == 64 else f"a conv_u{_bits(node) // 8}"


def _ties_up(x: str, count: str) -> str:
    """The quotient, plus the last bit lost if there is one."""
    return f"{x} {count} shr {x} {count} 1 sub 63 and shr {count} 0 cne and add"


def _shift(node: Node) -> str:
    count = f"b {_bits(node) - 1} and"
    if node.op == "logical_left_shift":
        return f"a {count} shl"
    if node.op == "logical_right_shift":
        return f"{_unsigned(node)} {count} shr_u"
    return _ties_up("a", count) if node.attrs["round"] else f"a {count} shr"


def _clamp(node: Node) -> str:
    low, high = (_number(int(node.attrs[end])) for end in ("low", "high"))
    below, above = (_ordering(node, each) for each in ("clt", "cgt"))
    return f"a {low} a sub a {low} {below} mul add {high} a sub a {high} {above} mul add"


def _negate(node: Node) -> str:
    if node.attrs["input_zp"] or node.attrs["output_zp"]:
        raise BlockedError("zero points are taken only on 8 and 16 bits")
    return "0 a sub"


def _intdiv(node: Node) -> str:
    """A zero divisor fails by reading address 0. Dividing by -1 might trap, and so negates."""
    guard = "&b b 0 cne mul ldind_u1 pop"
    if node.output.dtype.kind == "u":
        return f"{guard} a b div_u"
    return f"{guard} a b b -1 ceq 2 mul add div 1 b -1 ceq 2 mul sub mul"


def _mul(node: Node) -> str:
    shift = node.attrs["shift"]
    return f"a b mul {shift - 1} shr 1 add 1 shr" if shift else "a b mul"


def _clz(node: Node) -> str:
    return " ".join(["0", *(f"{_unsigned(node)} {n} shr_u 0 ceq add" for n in range(_bits(node)))])


# The body in postfix form: a, b and c load the operands, &b is b's address, and a number is pushed.
BODIES: dict[str, Callable[[Node], str]] = {
    "add": lambda _: "a b add",
    "sub": lambda _: "a b sub",
    "bitwise_and": lambda _: "a b and",
    "bitwise_or": lambda _: "a b or",
    "bitwise_xor": lambda _: "a b xor",
    "bitwise_not": lambda _: "a not",
    "equal": lambda _: "a b ceq",
    "select": lambda _: "b c sub a mul c add",
    "abs": lambda node: f"a 1 a 0 {_ordering(node, 'clt')} 2 mul sub mul",
    "greater": lambda node: f"a b {_ordering(node, 'cgt')}",
    "greater_equal": lambda node: f"a b {_ordering(node, 'cge')}",
    "maximum": lambda node: _chosen(node, "cgt", "a", "b"),
    "minimum": lambda node: _chosen(node, "clt", "a", "b"),
    **dict.fromkeys(("logical_left_shift", "logical_right_shift"), _shift),
    "arithmetic_right_shift": _shift,
    "clamp": _clamp,
    "clz": _clz,
    "intdiv": _intdiv,
    "mul": _mul,
    "negate": _negate,
}


def is_loop(node: Node) -> bool:
    return node.op in BODIES and not any(is_float(x.dtype) for x in node.inputs)


def _suffix(dtype: DType, signed: bool) -> str:
    return "i" if dtype.itemsize == 8 else f"{'i' if signed else 'u'}{dtype.itemsize}"


def _spread(w: Writer, x: Tensor, y: Tensor) -> Tensor:
    if x.shape == y.shape or math.prod(x.shape) == 1:
        return x
    whole = w.new(x.dtype, y.shape, y.order)
    broadcast(w, x, x.stored_shape, whole, whole.stored_shape)
    return whole


def loop(w: Writer, node: Node) -> None:
    body = BODIES[node.op](node)
    operands, y = aligned_operands(w, node)
    named = dict(zip("abc", [_spread(w, x, y) for x in operands], strict=False))
    index, start = w.new(INT64, ()), w.label()
    # Naming the result before the loop keeps its memory from being used for anything else in it.
    w.scalar("pop", y)
    w.scalar("stind_i", index, 0)
    w.mark(start)
    w.scalar("ldind_i", y, index)
    for word in body.split():
        if x := named.get(word):
            suffix = _suffix(x.dtype, x.dtype.kind == "i")
            if x.shape == y.shape:
                w.scalar("ldind_i", x, index)
                w.scalar(f"ldelem_{suffix}")
            else:
                w.scalar(f"ldind_{suffix}", x)
        elif word.startswith("&"):
            w.scalar("nop", named[word[1:]])
        elif word.lstrip("-").isdigit():
            w.scalar("ldc_i4", imm=int(word))
        else:
            w.scalar(word)
    w.scalar(f"stelem_{_suffix(y.dtype, signed=True)}")
    w.scalar("ldind_i", index, index)
    w.scalar("add", 1)
    w.scalar("stind_i")
    w.scalar("ldind_i", index)
    w.scalar("clt", node.output.type.size)
    w.scalar("br_true", target=start.name)
