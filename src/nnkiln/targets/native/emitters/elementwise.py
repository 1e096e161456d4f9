"""The elementwise ops on vectors. They are the body of a loop nest, and every other epilogue."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from nnkiln.ir.graph import Node
from nnkiln.ir.types import BOOL, INT32, INT64, is_float, is_integer, limits
from nnkiln.targets.native.code.builder import Reg
from nnkiln.targets.native.emitters import maths
from nnkiln.targets.native.emitters.integers import Pending
from nnkiln.targets.native.emitters.kernel import Kernel, Site
from nnkiln.targets.native.emitters.rescale import rescale
from nnkiln.targets.native.emitters.scope import Element, Group, Rule, Scope
from nnkiln.targets.native.emitters.tables import table


def scope_at(kernel: Kernel, group: Group, site: Site) -> Scope:
    return Scope(kernel, group, site, RULES)


def finish(kernel: Kernel, group: Group, site: Site, anchor: Node, element: Element) -> None:
    """Given what the anchor computed at a site, apply the rest of the group and store it."""
    scope = scope_at(kernel, group, site)
    scope.known[anchor.output] = element
    scope.store_result()


def extremum(a: Reg, b: Reg, greatest: bool, nan_mode: str) -> Reg:
    """Of two zeros, the maximum is the first and the minimum is the second."""
    a, b = (a, b) if greatest else (b, a)
    chosen = a.at_least(b) if greatest else a.at_most(b)
    if not is_float(a.dtype):
        return chosen
    return chosen.where(b.equals(b) if nan_mode == "propagate" else a.equals(a), b)


def _direct(function: Callable[..., Reg]) -> Rule:
    return lambda scope, node: function(*map(scope.reg, node.inputs))


def _maths(function: Callable[..., Reg]) -> Rule:
    return lambda scope, node: function(scope.cpu, *map(scope.reg, node.inputs))


def _with_kernel(function: Callable[[Kernel, Reg], Reg]) -> Rule:
    return lambda scope, node: function(scope.kernel, scope.reg(node.inputs[0]))


def _pow(scope: Scope, node: Node) -> Reg:
    base, exponent = node.inputs
    x = scope.reg(base)
    if exponent.data is not None and exponent.data.size == 1 and exponent.data.item() in (2, 3):
        return x * x if exponent.data.item() == 2 else x * x * x
    return maths.power(scope.cpu, x, scope.reg(exponent))


def _extremum(scope: Scope, node: Node) -> Reg:
    a, b = map(scope.reg, node.inputs)
    return extremum(a, b, node.op == "maximum", node.attrs["nan_mode"])


def _clamp(scope: Scope, node: Node) -> Element:
    (x,), low, high = node.inputs, node.attrs["low"], node.attrs["high"]
    if is_integer(x.dtype):
        return scope.pending(x).clamped(low, high)
    reg = scope.reg(x)
    if node.attrs["nan_mode"] == "ignore":
        reg = reg.where(reg >= low, low)
    elif low > -np.inf:
        reg = reg.at_least(low)
    if high == 0:  # which replaces the other zero too
        return reg.like(high).where(reg >= high, reg)
    return reg.at_most(high) if high < np.inf else reg


def _cast(scope: Scope, node: Node) -> Element:
    (x,), dtype = node.inputs, node.output.dtype
    if is_float(x.dtype) and is_integer(dtype):
        wide = dtype if dtype.itemsize >= 4 else INT32
        rounded = maths.to_integer(scope.cpu, scope.reg(x), wide, node.attrs["rounding"])
        return Pending.of(rounded).clamped(*limits(dtype))
    if not is_integer(x.dtype) or dtype == BOOL:
        return scope.reg(x).to(dtype)
    pending = scope.pending(x)
    if is_float(dtype):
        return pending.settled(scope.cpu, INT32 if pending.fits(INT32) else x.dtype).to(dtype)
    return pending if pending.fits(dtype) else pending.settled(scope.cpu, dtype)


def _add(scope: Scope, node: Node) -> Element:
    a, b = node.inputs
    if is_integer(a.dtype) and b.data is not None and b.data.size == 1:
        moved = scope.pending(a).plus(b.data.item())
        if moved.fits(a.dtype):
            return moved
    return scope.reg(a) + scope.reg(b)


def _mul(scope: Scope, node: Node) -> Reg:
    dtype, shift = node.output.dtype, node.attrs["shift"]
    if is_float(dtype):
        a, b = map(scope.reg, node.inputs)
        return a * b
    a, b = (scope.pending(x).settled(scope.cpu, INT64 if shift else dtype) for x in node.inputs)
    if shift == 63:  # the greatest product is exactly a half, and adding another would overflow
        return (a * b).equals(1 << 62).to(dtype)
    return ((a * b + (1 << (shift - 1))) >> shift).to(dtype) if shift else a * b


def _negate(scope: Scope, node: Node) -> Element:
    (x,), before, after = node.inputs, node.attrs["input_zp"], node.attrs["output_zp"]
    if is_float(x.dtype):
        return scope.reg(x) * -1
    if x.dtype.itemsize > 2 and not before and not after:
        return scope.reg(x).like(0) - scope.reg(x)
    wide = scope.pending(x).settled(scope.cpu, INT32 if x.dtype.itemsize <= 2 else INT64)
    return Pending.of(wide.like(before + after) - wide).clamped(*limits(x.dtype))


def _intdiv(scope: Scope, node: Node) -> Reg:
    a, b = map(scope.reg, node.inputs)
    scope.kernel.fail_if(b.equals(0), f"{node.place}: integer division by zero")
    if a.dtype.kind == "u":
        return a / b
    # The most negative number divided by -1 would trap.
    negates = b.equals(-1)
    return (a.like(0) - a).where(negates, a / b.like(1).where(negates, b))


def _count(x: Reg, count: Reg) -> Reg:
    return count & (8 * x.dtype.itemsize - 1)


def _logical_right_shift(x: Reg, count: Reg) -> Reg:
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    return (x.to(unsigned) >> _count(x, count).to(unsigned)).to(x.dtype)


def _arithmetic_right_shift(scope: Scope, node: Node) -> Reg:
    x, count = map(scope.reg, node.inputs)
    count = _count(x, count)
    if not node.attrs["round"]:
        return x >> count
    last_out = (x >> _count(x, count - 1)) & 1
    return (x >> count) + last_out.where(count > 0, 0)


RULES: dict[str, Rule] = {
    "abs": _direct(maths.absolute),
    "add": _add,
    "arithmetic_right_shift": _arithmetic_right_shift,
    "atan2": _maths(maths.atan2),
    "bitcast": lambda scope, node: scope.reg(node.inputs[0]).view(node.output.dtype),
    "bitwise_and": _direct(operator.and_),
    "bitwise_not": _direct(operator.invert),
    "bitwise_or": _direct(operator.or_),
    "bitwise_xor": _direct(operator.xor),
    "cast": _cast,
    "ceil": _maths(maths.ceil),
    "clamp": _clamp,
    "clz": _direct(lambda x: x.unary("clz")),
    "cos": _with_kernel(maths.cos),
    "divide": _direct(operator.truediv),
    "equal": _direct(Reg.equals),
    "erf": _maths(maths.erf),
    "exp": _maths(maths.exp),
    "floor": _maths(maths.floor),
    "greater": _direct(operator.gt),
    "greater_equal": _direct(operator.ge),
    "intdiv": _intdiv,
    "log": _maths(maths.log),
    "logical_and": _direct(operator.and_),
    "logical_left_shift": _direct(lambda x, count: x << _count(x, count)),
    "logical_not": _direct(operator.invert),
    "logical_or": _direct(operator.or_),
    "logical_right_shift": _direct(_logical_right_shift),
    "logical_xor": _direct(operator.xor),
    "maximum": _extremum,
    "minimum": _extremum,
    "mul": _mul,
    "negate": _negate,
    "pow": _pow,
    "reciprocal": _direct(lambda x: x.like(1) / x),
    "remainder": _direct(maths.remainder),
    "rescale": rescale,
    "rsqrt": _maths(lambda cpu, x: x.like(1) / maths.sqrt(cpu, x)),
    "select": _direct(lambda condition, a, b: a.where(condition, b)),
    "sigmoid": _maths(maths.sigmoid),
    "sin": _with_kernel(maths.sin),
    "sqrt": _maths(maths.sqrt),
    "sub": _direct(operator.sub),
    "table": table,
    "tanh": _maths(maths.tanh),
}
