"""Runs compiled V0 code, and fails wherever IREE's own interpreter might have done otherwise.

Its kernels are plain C++ loops, so they are undefined where C++ is, and they check no sizes.
"""

import numpy as np

from nnkiln.core.evaluate import evaluate
from nnkiln.ir.types import is_float, limits
from nnkiln.limits import Limits
from nnkiln.targets.machine import Options
from nnkiln.targets.v0 import MACHINE, container
from nnkiln.targets.v0.instructions import INSTRUCTIONS, lettered

OPTIONS = Options(limits=Limits(steps=1_000_000))

_NEVER_IMPLEMENTED = {
    *("call_import", "call_indirect", "alloc_static", "alloc_stack", "alloc_stack_init"),
    *("split", "trace", "cond_break", "break"),
}
_DEFECTIVE = {"dim", "clamp_i_u"}
_FLOAT_PREDICATES = {"oeq", "ogt", "oge", "olt", "ole", "une"}
_NOT_ELEMENTWISE = (
    "broadcast",
    "dynamic_",
    "matmul_",
    "pad",
    "reduce_",
    "reverse",
    "static_",
    "tile",
    "transpose",
)


def compiled(graph):
    return MACHINE.write(graph, graph, OPTIONS).data


def instructions(data):
    (function,) = container.read(data).functions
    return INSTRUCTIONS.decode(function.code)


def run_as_the_original(data, arrays):
    code = {instruction.offset: instruction for instruction in instructions(data)}
    for instruction in code.values():
        _check_form(instruction.opcode.name, instruction.operands)
    process = MACHINE.start(data, arrays, OPTIONS)
    while frames := process.frames():
        instruction = code[frames[-1].offset]
        if "o" in instruction.opcode.signature:
            _check_operands(instruction, process.values())
        process.step()
    return process.outputs()


def assert_matches_reference(graph, arrays, data=None):
    results = run_as_the_original(data or compiled(graph), arrays)
    for got, expected in zip(results, evaluate(graph, arrays), strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if is_float(expected.dtype):
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(got, expected, atol=1e-5 * scale, rtol=0)
        else:
            np.testing.assert_array_equal(got, expected)


def _check_form(name, operands):
    assert name not in _NEVER_IMPLEMENTED | _DEFECTIVE
    if name == "cmp_f":
        assert operands["predicate"] in _FLOAT_PREDICATES
    elif name == "alloc_heap":
        assert operands["heap"] == 0
        assert len(operands["shape"]) <= 4
    elif name == "constant":
        assert len(operands["value"].shape) <= 5
        assert all(operands["value"].shape)
    elif name == "return":  # It moves each value out of its local.
        assert len(set(operands["values"])) == len(operands["values"])
    elif name.startswith("convert"):
        for sign, side in zip(name.split("_")[1:], ("src_type", "dst_type"), strict=True):
            assert operands[side][0] == "i" or (sign == "s" and operands[side] != "f16")


def _check_operands(instruction, held):
    name, operands = instruction.opcode.name, list(lettered(instruction))
    sources = [held[f"%{local}"] for letter, local in operands if letter == "s"]
    (dst,) = (held[f"%{local}"] for letter, local in operands if letter == "o")
    assert all(x.size and x.ndim <= 5 for x in (*sources, dst)), name
    # A debug build fills the result with 0xCD first.
    assert not any(np.may_share_memory(x, dst) for x in sources), name
    if not name.startswith(_NOT_ELEMENTWISE):
        assert all(x.size == dst.size for x in sources), name
    if name in _DOMAINS:
        assert np.all(_DOMAINS[name](instruction.operands, *sources)), name


def _read(x, kind):
    return x.view(f"{kind}{x.itemsize}").ravel()


def _is_least(x):
    return _read(x, "i") == -(2 ** (8 * x.itemsize - 1))


def _convertible(kind):
    def holds(operands, x):
        if (operands["src_type"][0], operands["dst_type"][0]) != ("f", "i"):
            return True
        least, most = limits(np.dtype(f"{kind}{int(operands['dst_type'][1:]) // 8}"))
        whole = np.trunc(_read(x, "f").astype(np.float64))
        return (whole >= float(least)) & (whole < float(most + 1))

    return holds


def _sum_fits(operands, x, initial):
    sizes = np.abs(_read(x, "i").astype(object)).reshape(x.shape).sum(operands["axis"])
    is_copy = x.shape[operands["axis"]] == 1 and not _read(initial, "i").any()
    return x.itemsize < 4 or is_copy or sizes < 2 ** (8 * x.itemsize - 1)


def _product_fits(_, a, b, mantissa, exponent):
    left, right = (np.abs(_read(x, "i").astype(np.float64)).reshape(x.shape) for x in (a, b))
    mantissa, exponent = (_read(x, "i")[:, np.newaxis] for x in (mantissa, exponent))
    assert a.itemsize in (1, 2) or (a.itemsize == 4 and not mantissa.any() and not exponent.any())
    return (left @ right * 2.0 ** exponent.clip(0) < 2**31) & (mantissa >= 0) & (exponent > -31)


def _divisible(_, a, b):
    return (_read(b, "i") != 0) & ~(_is_least(a) & (_read(b, "i") == -1))


_DOMAINS = {
    **dict.fromkeys(("sll", "srl", "sra"), lambda _, x, count: _read(count, "u") < 8 * x.itemsize),
    "abs_i": lambda _, x: ~_is_least(x),
    "div_i_s": _divisible,
    "div_i_u": lambda _, a, b: _read(b, "u") != 0,
    "mul_i": lambda _, a, b: a.itemsize != 2,  # C++ multiplies those as signed ints
    "convert_s_s": _convertible("i"),
    "convert_s_u": _convertible("u"),
    "reduce_sum_i": _sum_fits,
    "matmul_i": _product_fits,
}
