"""For each scalar opcode: code that uses it, and the integer or real that the code leaves."""

import math
import struct

_RDATA = bytes.fromhex("0102030405060708 f1f2f3c0f5f6f7f8")
# nncase leaves the data pool as it finds it, and these cases hold there too.
_CLEAR = "lea_buffer data, 0, 0|ldnull|stind_i|lea_buffer data, 0, 8|ldnull|stind_i|"
_LAYOUTS = {"i1": "b", "i2": "h", "i4": "i", "i": "q", "u1": "B", "u2": "H", "u4": "I", "u": "q"}


def _of(a, b=None):
    values = (a,) if b is None else (a, b)
    return "".join(f"ldc_{'r' if isinstance(x, float) else 'i'}4 {x}|" for x in values)


def _binary(name, *triples):
    return {name: [(_of(a, b) + name, result) for a, b, result in triples]}


def _unary(name, *pairs):
    return {name: [(_of(a) + name, result) for a, result in pairs]}


def _comparison(name, signed, below, same, above):
    """`signed` is for -17 and 5, which order differently as unsigned."""
    triples = [(4, 5, below), (5, 5, same), (6, 5, above), (-1.5, 2.0, below), (2.0, 2.0, same)]
    return _binary(name, (-17, 5, signed), *triples, (math.nan, 1.0, int(name == "cne")))


def _loads():
    values = {end: struct.unpack_from(f"<{code}", _RDATA, 8)[0] for end, code in _LAYOUTS.items()}
    values["br2"] = struct.unpack("<f", b"\0\0" + _RDATA[8:10])[0]
    values["r4"] = struct.unpack_from("<f", _RDATA, 8)[0]
    for end, value in values.items():
        index = 8 // (int(end[-1]) if end[-1].isdigit() else 8)
        yield f"ldind_{end}", [(f"lea_buffer rdata, 0, 8|ldind_{end}", value)]
        yield f"ldelem_{end}", [(f"lea_buffer rdata, 0, 0|{_of(index)}ldelem_{end}", value)]


def _stores():
    """All eight bytes are read back, so that a store that is too wide shows."""
    stored = {
        "i1": (1, -200, 56),
        "i2": (2, -200, 65336),
        "i4": (4, -200, 4294967096),
        "i": (8, -200, -200),
        "br2": (2, 1.007, 0x3F81),  # 1.0078125
        "r4": (4, 1.5, 0x3FC00000),
    }
    back = "|lea_buffer data, 0, 8|ldind_i"
    for end, (size, value, bits) in stored.items():
        yield (
            f"stind_{end}",
            [(f"{_CLEAR}lea_buffer data, 0, 8|{_of(value)}stind_{end}{back}", bits)],
        )
        code = f"{_CLEAR}lea_buffer data, 0, 0|{_of(8 // size, value)}stelem_{end}{back}"
        yield f"stelem_{end}", [(code, bits)]


def _called(body, *arguments):
    pushes = "".join(map(_of, arguments))
    return f"{pushes}call {len(arguments)}, body|br done|body: {body}|ret|done:"


_COUNT_BY_THREES = "ldc_i4 0|again: ldc_i4 3|add|dup|ldc_i4 10|clt|br_true again"
_FACTORIAL = "ldarg_0|br_true more|ldc_i4_1|ret|more: ldarg_0|dup|ldc_i4_1|sub|call 1, body|mul"
_COPY = (
    "ldc_i4 2|stshape 7, 1|ldc_i4 3|stshape 8, 1|ldc_i4 1|stshape 9, 1|"
    "lea_buffer rdata, 0, 0|lea_buffer data, 0, 0|tensor.copy u8, s7, s8, s9|"
    "lea_buffer data, 0, 0|ldind_i"
)
_PAD = (
    "ldc_i4 2|stshape 0, 1|ldc_i4 1|stshape 1, 1|ldc_i4 1|ldc_i4 2|ldc_i4 0|stpaddings 3, 1|"
    "lea_buffer rdata, 0, 0|lea_buffer data, 0, 0|ldc_i4 9|tensor.pad u8, s0, s1, s1, p3, constant|"
    "lea_buffer data, 0, 0|ldind_i"
)

IMPORTS = {"ecall_7": lambda a, b: a - b, "ecall_8": lambda: 0.25, "ecall_9": lambda: None}

# An expected text is the message of an error.
CASES = {
    "nop": [("ldc_i4 4|nop", 4)],
    "ldnull": [("ldnull", 0)],
    "ldc_i4": [("ldc_i4 -2147483648", -(2**31))],
    "ldc_i4_0": [("ldc_i4_0", 0)],
    "ldc_i4_1": [("ldc_i4_1", 1)],
    "ldc_r4": [("ldc_r4 -2.5", -2.5)],
    **dict(_loads()),
    **dict(_stores()),
    "lea_gp": [("lea_gp 31, -5", -5)],
    "lea_buffer": [("lea_buffer data, 0, 9|lea_buffer data, 3, 2|sub", 7)],
    "ldarg": [
        (_called("ldarg 6", *range(10, 17)), 16),
        ("ldarg 0|lea_buffer output, 0, 0|ceq", 1),
    ],
    **{f"ldarg_{n}": [(_called(f"ldarg_{n}", *range(10, 16)), 10 + n)] for n in range(6)},
    "dup": [("ldc_i4 6|dup|mul", 36), ("ldc_r4 1.5|dup|add", 3.0)],
    "pop": [("ldc_i4 6|ldc_r4 7|pop", 6)],
    "stshape": [(_CLEAR + _COPY, 0x0401)],
    "stpaddings": [(_CLEAR + _PAD, 0x0909020109)],
    **_unary("neg", (7, -7), (1.5, -1.5)),
    **_binary("add", (-17, 5, -12), (1.5, 2.25, 3.75), (16777216.0, 1.0, 16777216.0)),
    **_binary("sub", (-17, 5, -22), (1.5, 2.25, -0.75)),
    **_binary("mul", (2**30, 8, 8589934592), (1.5, -2.0, -3.0), (3e38, 10.0, math.inf)),
    **_binary("div", (-17, 5, -3), (17, -5, -3), (7.5, 2.0, 3.75), (-1.0, 0.0, -math.inf)),
    **_binary("div_u", (-17, 5, 3689348814741910319), (7.5, 2.0, 3.75)),
    **_binary("rem", (-17, 5, -2), (17, -5, 2), (-7.5, 2.0, -1.5)),
    **_binary("rem_u", (-17, 5, (2**64 - 17) % 5), (7.5, 2.0, 1.5)),
    **_binary("and", (-17, 5, 5)),
    **_binary("or", (-17, 5, -17)),
    **_binary("xor", (-17, 5, -22)),
    **_unary("not", (-200, 199)),
    **_binary("shl", (-17, 5, -544), (1, 63, -(2**63)), (2, 63, 0), (3, 65, 6)),
    **_binary("shr", (-17, 5, -1), (12, 66, 3)),
    **_binary("shr_u", (-17, 5, 576460752303423487)),
    **_comparison("clt", 1, 1, 0, 0),
    **_comparison("clt_u", 0, 1, 0, 0),
    **_comparison("cle", 1, 1, 1, 0),
    **_comparison("cle_u", 0, 1, 1, 0),
    **_comparison("ceq", 0, 0, 1, 0),
    **_comparison("cge", 0, 0, 1, 1),
    **_comparison("cge_u", 1, 0, 1, 1),
    **_comparison("cgt", 0, 0, 0, 1),
    **_comparison("cgt_u", 1, 0, 0, 1),
    **_comparison("cne", 1, 1, 0, 1),
    **_unary("conv_i1", (-200, 56), (200, -56)),
    **_unary("conv_i2", (40000, -25536)),
    "conv_i4": [("ldc_r4 -2.7|conv_i4", -2), (f"{_of(2**30, 3)}mul|conv_i4", -(2**30))],
    **_unary("conv_i", (-5, -5), (-1e10, -10_000_000_000)),
    **_unary("conv_u1", (-1, 255), (200.9, 200)),
    **_unary("conv_u2", (-200, 65336)),
    **_unary("conv_u4", (-200, 4294967096)),
    **_unary("conv_u", (-200, -200), (3.9, 3)),
    **_unary("conv_br2", (1.007, 1.0), (259, 258.0)),
    **_unary("conv_r4", (-3, -3.0), (16777217, 16777216.0), (0.5, 0.5)),
    "br": [("ldc_i4 1|br over|ldc_i4 2|add|over:", 1)],
    "br_true": [(_COUNT_BY_THREES, 12)],
    "br_false": [
        ("ldc_i4 1|ldc_i4 0|br_false over|neg|over:", 1),
        ("ldc_i4 1|ldc_i4 -3|br_false over|neg|over:", -1),
    ],
    "ret": [("dup|ldc_i4 5|stind_i|pop|ret|ldc_i4 6", 5)],
    "call": [(_called(_FACTORIAL, 10), 3628800), (_called("ldarg_0|neg", 1.5), -1.5)],
    "ecall": [
        (f"{_of(10, 3)}ldc_i4 7|ecall 2", 7),
        ("ldc_i4 8|ecall 0", 0.25),
        ("ldc_i4 9|ecall 0", 0),
    ],
    "throw": [("ldc_i4 42|throw", "offset 12: throw: the program threw 42")],
    "break": [("ldc_i4 4|break", 4)],
}
