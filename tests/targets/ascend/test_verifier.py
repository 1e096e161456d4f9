"""Each rule of the verifier, and that no damage to a text gets past it to a crash."""

import os
import random
import re

import numpy as np
import pytest

import nnkiln
from nnkiln.limits import Limits
from nnkiln.targets.ascend.checker import check
from nnkiln.targets.ascend.lowering import lower
from nnkiln.targets.ascend.opcodes import OPCODES
from nnkiln.targets.ascend.simulator.execution import run
from nnkiln.targets.ascend.text import parse_program
from nnkiln.targets.ascend.tiles import DTYPES, LAYOUTS
from nnkiln.targets.ascend.verifier import verify

ROUNDS = int(os.environ.get("NNKILN_TEST_ROUNDS", "8"))
LIMITS = Limits(memory=1 << 24)
SOUND = """
.chip 910b
.ranks 2
.input x GM(0, f16[16,16])
.input q GM(512, i8[4]) scale=0.5, zero_point=3
.constant k GM(1024, i32[2])
    01000000 00000000
.window w GM(2048, f32[16,16])
.window ready GM(3072, i32[1])
.output y GM(4096, f32[16,16])
.task cube aic0
    L1_COPY_IN L1(0, f16[16,16], layout=nz) <- GM(0, f16[16,16])
    SYNC_SRC source=MTE2, target=MTE1, event=1
    SYNC_DST source=MTE2, target=MTE1, event=1
    L1_TO_L0A L0A(0, f16[16,16], layout=zz) <- L1(0, f16[16,16], layout=nz)
    L1_TO_L0B L0B(0, f16[16,16], layout=zn) <- L1(0, f16[16,16], layout=nz)
    BAR_ALL
    A_MUL_B L0C(0, f32[16,16], layout=acc) <- L0A(0, f16[16,16], layout=zz), \
L0B(0, f16[16,16], layout=zn)
    BAR_ALL
    L0C_COPY_OUT GM(4096, f32[16,16]) <- L0C(0, f32[16,16], layout=acc)
.task send aiv1 after=[cube]
    GATHER UB(0, f32[2,16], buffer=rows) <- GM(4096, f32[16,16]), GM(1024, i32[2]) axis=0
    BAR_ALL
    ADDS UB(128, f32[2,16], strides=[16,1]) <- UB(0, f32[2,16], buffer=rows) scalar=1.5
    BAR_ALL
    SHMEM_STORE GM(2048, f32[2,16], rank=1) <- UB(128, f32[2,16], room=[4,16])
    SHMEM_SIGNAL GM(3072, i32[1], rank=1) value=1
.task wait cpu0 rank=1
    SHMEM_WAIT_UNTIL <- GM(3072, i32[1]) value=1
.task receive aiv0 rank=1, after=[wait]
    SHMEM_GET GM(4096, f32[16,16]) <- GM(2048, f32[16,16])
"""
# What is replaced, by what, and a part of the message.
# fmt: off
DAMAGE = [
    (".ranks 2", ".ranks 0", "1 to 1024 ranks"),
    ("x GM(0", "x UB(0", "a tensor is in GM"),
    ("q GM(512", "q GM(510", "'x' and 'q' overlap"),
    ("input q", "input x", "2 inputs have the name 'x'"),
    ("scale=0.5", "scale=0", "positive scale"),
    ("zero_point=3", "zero_point=128", "does not fit int8"),
    ("01000000 ", "", "takes 8 bytes, but has 4"),
    ("y GM(4096", "y GM(9000000", "the limit is 16777216"),
    ("send aiv1", "send aiv48", "there is no aiv48"),
    ("task send", "task cube", "the same name"),
    ("task send", 'task "\\u001b"', "cannot be printed"),
    ("after=[cube]", "after=[wait]", "no task of its rank"),
    ("cpu0 rank=1", "cpu0 rank=2", "the ranks are 0 to 1"),
    ("wait cpu0", "wait aiv2", "not on aiv2"),
    ("send aiv1", "send aic1", "cannot work on UB"),
    ("event=1", "event=8", "ids are 0 to 7"),
    ("target=MTE1", "target=V", "not 'V'"),
    ("target=MTE1", "target=MTE2", "links two pipes"),
    ("ADDS UB", "ADDS L1", "outputs must be in [UB"),
    (", GM(1024, i32[2]) axis", " axis", "inputs must be in [GM GM], not in [GM]"),
    ("axis=0", "axis=last", "must be an integer"),
    ("L0A(0", "L0A(32", "no multiple of 512"),
    ("ADDS UB(128", "ADDS UB(132", "no multiple of 32"),
    ("strides=[16,1]", "strides=[17,1]", "rows that start on 32 bytes"),
    ("strides=[16,1]", "strides=[0,1]", "must nest"),
    ("strides=[16,1]", "strides=[1]", "must have 2 entries"),
    ("strides=[16,1]", "strides=[-16,1]", "cannot have the strides"),
    ("room=[4,16]", "room=[4,8]", "exceeds its room"),
    ("room=[4,16]", "core=1", "names no vector core"),
    ("UB(0, f32[2,16]", "UB(0, f32[0,16]", "empty"),
    ("<- GM(0, f16", "<- GM(2, f16", "go past the end of 'x'"),
    ("<- GM(0, f16", "<- GM(600, f16", "in no tensor"),
    (".output y", ".input y", "writes to the input 'y'"),
    ("GM(3072, i32[1], rank=1)", "GM(1024, i32[1])", "writes to the constant 'k'"),
    (".window w", ".workspace w", "only windows"),
    ("f32[2,16], rank=1", "f32[2,16], rank=2", "no GM of rank 2"),
    ("L0C_COPY_OUT GM(4096", "L0C_COPY_UB UB(0", "no path from L0C to UB"),
]
# fmt: on


def test_the_sound_program_has_no_finding():
    assert check(parse_program(SOUND), LIMITS) == []


@pytest.mark.parametrize(("old", "new", "message"), DAMAGE)
def test_a_broken_rule_is_named(old, new, message):
    findings = verify(parse_program(SOUND.replace(old, new, 1)), LIMITS)
    assert message in findings[0].message


def test_an_overflow_lists_the_live_buffers():
    def tile(name, address):
        return f"UB({address}, f32[64,256], buffer={name})"

    a, b, c, dead = tile("a", 0), tile("b", 65536), tile("c", 163840), tile("dead", 0)
    lines = (f"ABS {dead} <- {dead}", f"ABS {b} <- {a}", f"ABS {c} <- {b}", f"ADD {c} <- {a}, {c}")
    (finding,) = verify(parse_program("\n".join((".chip 910b", ".task t aiv0", *lines))))
    assert finding.place == "task t, instruction 2 (ABS)"
    assert finding.message.splitlines() == [
        "overflow: it reaches byte 229376 of UB, which has 196608. "
        "The live buffers take 196608 bytes:",
        "  'a': 65536 bytes, 0 to 65536",
        "  'b': 65536 bytes, 65536 to 131072",
        "  'c': 65536 bytes, 163840 to 229376",
    ]


TOKEN = re.compile(r"-?[\w.]+|\S")
NUMBERS = [*map(str, (-1, 0, 1, 2, 3, 7, 8, 16, 17, 32, 512, 4096, 2**31, 2**63, 10**400))]
VALUES = [*NUMBERS, "0.5", "1e300", "nan", "-inf", "true", "word", "[]", "[1]", "[1,2]", "[a]"]


def damaged(text, chance):
    """A token becomes a like one or any other, or an instruction gains an attribute."""
    token = chance.choice([each for each in TOKEN.finditer(text) if each[0] not in "()[],="])
    like = next((list(names) for names in (OPCODES, DTYPES, LAYOUTS) if token[0] in names), NUMBERS)
    if token[0] in OPCODES and OPCODES[token[0]].attrs and chance.random() < 0.5:
        key, end = chance.choice(list(OPCODES[token[0]].attrs)), text.index("\n", token.end())
        return f"{text[:end]} {key}={chance.choice(VALUES)}{text[end:]}"
    new = chance.choice(chance.choice([like] * 4 + [VALUES, TOKEN.findall(text), [""]]))
    return text[: token.start()] + new + text[token.end() :]


def outcome(text):
    try:
        program = parse_program(text)
        findings = check(program, LIMITS)
        if verify(program, LIMITS):
            return "refused"
        ranks = (program.ranks,) * (program.ranks > 1)
        tiles = [tensor.tile for tensor in program.with_role("input")]
        run(lower(program), [np.ones((*ranks, *tile.shape), tile.dtype) for tile in tiles])
    except nnkiln.Error:
        return "error"
    return "faulty" if findings else "sound"


def test_damaged_text_raises_only_errors_of_ours():
    chance = random.Random(0)
    outcomes = {outcome(damaged(SOUND, chance)) for _ in range(50 * ROUNDS)}
    assert outcomes == {"error", "refused", "faulty", "sound"}
