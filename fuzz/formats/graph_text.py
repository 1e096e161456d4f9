"""The text form. Core graphs are compiled too; no command takes layer ops from text."""

import re

import nnkiln
from fuzz.damage import pick, wild_integer
from fuzz.doors import compare_targets
from fuzz.exercising import refusals
from nnkiln.core import text as core_text
from nnkiln.core.ops import OPS
from nnkiln.formats.text import decoded
from nnkiln.ir import parsing, printing
from nnkiln.ir.module import Module
from nnkiln.ir.verify import verify_structure
from support.core_cases import CASES as CORE_CASES
from support.layer_cases import FAMILIES

CASES, QUICK_CASES = 12_000, 150

_LONGEST = 3000
_NUMBER = rb"(?<![\w%$.])-?\d+(?![\w.])"
_DTYPE = rb"\b(?:bool|u?int\d+|b?float\w+)\b"
_TOKEN = rb'(?:base64)?"[^"]*"|[%$]?[\w.]+|\S'
_DTYPES = b"bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64".split()
_DTYPES += b"bfloat16 float8_e5m2 complex64 object S3 U2 V0".split()
_WORDS = [*b'none true nan -inf 1e999 0.5 () (1,) ((1,2),) "" "x" absent int8 ? -0'.split(), b""]
_WORDS += [b"9" * 400, b"9" * 5000, b'base64"AA=="', b"graph g() { return }", b"(" * 2000]


def seeds():
    layers = [printing.to_text(nnkiln.load(f.case(0).data).graph) for f in FAMILIES[::5]]
    cores = [core_text.to_text(case.graph) for case in CORE_CASES]
    # Without the types of results, a changed operand is not contradicted at once.
    cores = [re.sub(r"(?m)^( +%\w+): \w+\[[\d,]*\] =", r"\1 =", text) for text in cores]
    by_op = {}
    for case, text in zip(CORE_CASES, cores, strict=True):
        by_op.setdefault(case.name.partition("-")[0], []).append(text)
    even = [texts[n * len(texts) // 12] for texts in by_op.values() for n in range(12)]
    return [text.encode() for text in (*layers, *even) if len(text) < _LONGEST]


def exercise(data, rng):
    text = decoded(data)
    with refusals():
        graph = parsing.from_text(text)
        verify_structure(graph)
        printing.to_text(graph)
    graph = core_text.from_text(text)
    core_text.to_text(graph)
    return compare_targets(nnkiln.Model("text", "tosa", Module(graph)), rng)


def _replacing(pattern, new, everywhere=False):
    """A mutation that puts `new(old, all that matched, rng)` in the place of one match."""

    def mutate(data, rng):
        if not (matches := list(re.finditer(pattern, data))):
            return data
        old = pick(rng, matches)
        word = new(old[0], [match[0] for match in matches], rng)
        if everywhere:
            return re.sub(pattern, lambda match: word if match[0] == old[0] else match[0], data)
        return data[: old.start()] + word + data[old.end() :]

    return mutate


def _number(old, _, rng):
    return b"%d" % wild_integer(rng, int(old[:30]))


def _outside_data(pattern):
    return rb"(?:(?<=[=\[,])|(?<==\()|(?<=, ))" + pattern


mutations = [
    _replacing(_NUMBER, _number),
    _replacing(_outside_data(_NUMBER), _number),
    _replacing(_outside_data(_NUMBER), _number, everywhere=True),
    _replacing(_outside_data(_NUMBER), lambda _, __, rng: pick(rng, [b"0", b"1"]), everywhere=True),
    _replacing(_DTYPE, lambda _, __, rng: pick(rng, _DTYPES)),
    _replacing(_DTYPE, lambda _, __, rng: pick(rng, _DTYPES), everywhere=True),
    _replacing(rb"\[", lambda _, __, rng: b"[" + b"1," * pick(rng, [1, 6, 70]), everywhere=True),
    _replacing(rb"%\w+", lambda _, others, rng: pick(rng, others)),
    _replacing(rb"(?<== )\w+(?=\()", lambda _, __, rng: pick(rng, list(OPS)).encode()),
    _replacing(rb"(?<=\w=)(?:\([^()]*\)|[^,()]+)", lambda _, __, rng: pick(rng, _WORDS)),
    _replacing(_TOKEN, lambda _, others, rng: pick(rng, pick(rng, [others, _WORDS]))),
    _replacing(rb"(?m)^.*\n", lambda old, _, rng: old * pick(rng, [0, 2])),
]
