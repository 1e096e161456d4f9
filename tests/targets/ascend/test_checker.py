"""Each fault that the checker knows, in a small program that is otherwise sound."""

import re
from dataclasses import replace

import numpy as np
import pytest

from nnkiln.targets.ascend.checker import check
from nnkiln.targets.ascend.checker.spans import ByteMap, shared
from nnkiln.targets.ascend.simulator import execution
from nnkiln.targets.ascend.text import parse_program
from nnkiln.targets.ascend.tiles import DTYPES, Tile
from support.ascend_mutations import bytes_of

HEAD = """
.input x GM(0, f32[4,8])
.workspace w GM(512, f32[4,8])
"""
X, W, A, B = "GM(0, f32[4,8])", "GM(512, f32[4,8])", "UB(0, f32[4,8])", "UB(128, f32[4,8])"
LOAD, SQUARE, STORE = f"UB_COPY_IN {A} <- {X}", f"MUL {B} <- {A}, {A}", f"UB_COPY_OUT {W} <- {B}"


def set_flag(source, target, event=1):
    return f"SYNC_SRC source={source}, target={target}, event={event}"


def wait_flag(source, target, event=1):
    return f"SYNC_DST source={source}, target={target}, event={event}"


def flag(*key):
    return f"{set_flag(*key)}\n{wait_flag(*key)}"


def program(*lines, chip="910b"):
    return parse_program("\n".join((f".chip {chip}", HEAD, *lines)))


def found(*lines, **options):
    return [f"{each.place}: {each.message}" for each in check(program(*lines, **options))]


def kinds(*lines, **options):
    findings = check(program(*lines, **options), inputs=[np.ones((4, 8), np.float32)])
    return [each.message.partition(":")[0] for each in findings]


def fixed(faulty, finding):
    """Follows the words of the advice, as its reader would."""
    advice = finding.message.partition("Fix: ")[2]
    tasks = {task.name: task for task in faulty.tasks}
    if dependency := re.fullmatch(r"add `(\w+)` to the `after` of task (\w+)", advice):
        later = tasks[dependency[2]]
        tasks[later.name] = replace(later, after=(*later.after, dependency[1]))
    edits = re.findall(r"`([^`]+)` (after|before) (?:task (\w+), )?instruction (\d+)", advice)
    for text, side, name, position in reversed(edits):
        task = tasks[name or re.match(r"task (\w+)", finding.place)[1]]
        code = list(task.instructions)
        (added,) = program(".task t aiv0", text).tasks[0].instructions
        code.insert(int(position) + (side == "after"), added)
        tasks[task.name] = replace(task, instructions=tuple(code))
    assert dependency or edits, advice
    return replace(faulty, tasks=tuple(tasks.values()))


SOUND = (LOAD, flag("MTE2", "V"), SQUARE, flag("V", "MTE3"), STORE)


def test_a_sound_program_has_no_finding_and_is_not_computed(monkeypatch):
    monkeypatch.delattr(execution, "_execute")
    assert found(".task t aiv0", *SOUND) == []


def test_a_race_names_both_instructions_the_bytes_and_the_flag():
    assert found(".task t aiv0", LOAD, f"ABS {B} <- UB(64, f32[4,8], strides=[0,1])") == [
        "task t, instruction 1 (ABS): race: it reads bytes 64 to 96 of aiv0's UB, which task t, "
        "instruction 0 (UB_COPY_IN) writes, in no fixed order. Fix: put `SYNC_SRC source=MTE2, "
        "target=V, event=1` after instruction 0 and `SYNC_DST source=MTE2, target=V, event=1` "
        "before instruction 1"
    ]


L1, L0A, L0B = (
    "L1(0, f16[16,16], layout=nz)",
    "L0A(0, f16[16,16], layout=nz)",
    "L0B(0, f16[16,16], layout=zn)",
)
L0C, H = "L0C(0, f32[16,16], layout=acc)", "GM(1024, f16[16,16])"
CUBE = (
    *(f".input h {H}", ".task c aic0", f"L1_COPY_IN {L1} <- {H}", flag("MTE2", "MTE1")),
    *(f"L1_TO_L0A {L0A} <- {L1}", f"L1_TO_L0B {L0B} <- {L1}", flag("MTE1", "M")),
    f"A_MUL_B {L0C} <- {L0A}, {L0B}",
)
EVERY_ID = [flag("MTE2", "V", event) for event in range(1, 7)]
# fmt: off
RACES = {
    "read after write": ("SYNC_SRC", [".task t aiv0", LOAD, SQUARE]),
    "write after read": ("source=V, target=MTE2", [".task t aiv0", *SOUND, LOAD]),
    "a flag the wrong way": ("SYNC_SRC", [".task t aiv0", LOAD, flag("V", "MTE2"), SQUARE]),
    "the set comes too soon": ("event=2", [
        ".task t aiv0", set_flag("MTE2", "V"), LOAD, wait_flag("MTE2", "V"), SQUARE]),
    "vector work": ("BAR_V", [".task t aiv0", *SOUND[:3], f"ABS {B} <- {B}"]),
    "cube work": ("BAR_M", [*CUBE, f"A_MULACC_B {L0C} <- {L0A}, {L0B}, {L0C}"]),
    "two loads": ("BAR_ALL", [".task t aiv0", LOAD, LOAD]),
    "no id is free": ("BAR_ALL", [".task t aiv0", *EVERY_ID, LOAD, SQUARE]),
    "GM in one task": ("source=MTE3, target=MTE2", [
        ".task t aiv0", *SOUND, f"UB_COPY_IN UB(256, f32[4,8]) <- {W}"]),
    "two cores": ("`t` to the `after` of task u", [
        ".task t aiv0", *SOUND, ".task u aiv1", f"UB_COPY_IN {A} <- {W}"]),
    "a dependency would close a circle": ("`u` to the `after` of task t", [
        ".task t aiv0", *SOUND, "CV_SYNC_DST target=S, event=0", ".task u aiv2", *SOUND,
        ".task c aic0 after=[u]", "CV_SYNC_SRC source=S, event=0"]),
    "a cluster": ("CV_SYNC_SRC source=FIX, event=17", [
        *CUBE, flag("M", "FIX"), "CV_SYNC_DST target=S, event=16", "CV_SYNC_SRC source=S, event=16",
        f"L0C_COPY_UB UB(0, f32[16,16], core=1) <- {L0C}",
        ".task t aiv1", "CV_SYNC_SRC source=S, event=0", "CV_SYNC_DST target=V, event=0",
        "ABS UB(1024, f32[16,16]) <- UB(0, f32[16,16])"]),
}
# fmt: on


@pytest.mark.parametrize("case", RACES)
def test_the_advice_fixes_the_race(case):
    advice, lines = RACES[case]
    faulty = program(*lines, chip="950")
    first, *_ = check(faulty)
    assert first.message.startswith("race")
    assert advice in first.message
    assert check(fixed(faulty, first)) == []


@pytest.mark.parametrize(("column", "expected"), [(4, []), (3, ["race"])])
def test_cores_may_interleave_their_columns(column, expected):
    lines = []
    for core, start in enumerate((0, column)):
        target = f"GM({512 + 4 * start}, f32[4,4], strides=[8,1])"
        lines += [
            f".task t{core} aiv{core}",
            *SOUND[:-1],
            f"UB_COPY_OUT {target} <- UB(128, f32[4,4])",
        ]
    assert kinds(*lines) == expected
    assert all("16 of the bytes 524 to 624 of GM ('w')" in each for each in found(*lines))


def random_tile(random):
    dtype = DTYPES[random.choice(["i8", "f16", "f32"])]
    shape, address = tuple(random.integers(1, 20, 2).tolist()), 4 * int(random.integers(300))
    if layout := str(random.choice(["", "", "nd", "nz", "zz", "zn", "acc"])):
        return Tile("UB", address, dtype, shape, layout, room=(shape[0] + 17, shape[1] + 9))
    return Tile("UB", address, dtype, shape, strides=tuple(random.integers(0, 30, 2).tolist()))


def test_sets_of_bytes_are_exact():
    random, overlaps = np.random.default_rng(0), 0
    for _ in range(300):
        a, b = random_tile(random), random_tile(random)
        common = sorted(set(bytes_of(a).tolist()) & set(bytes_of(b).tolist()))
        assert shared(a, b) == ((len(common), common[0], common[-1] + 1) if common else None)
        marks = ByteMap(0, max(a.end, b.end))
        marks.mark(a)
        assert marks.has_any(b) == bool(common)
        assert marks.missing(a) is None
        overlaps += bool(common)
    assert 50 < overlaps < 250


@pytest.mark.parametrize(
    ("atomic", "expected"), [("add", []), ("max", ["race"]), ("none", ["race"])]
)
def test_atomic_writes_of_one_kind_commute(atomic, expected):
    first = (".task t aiv0", *SOUND, ".task u aiv1 after=[t]", *SOUND[:-1], f"{STORE} atomic=add")
    second = (".task v aiv2 after=[t]", *SOUND[:-1], f"{STORE} atomic={atomic}")
    assert kinds(*first, *second) == expected


CUBE_SETS, VECTOR_WAITS = "CV_SYNC_SRC source=FIX, event=3", "CV_SYNC_DST target=V, event=3"
INDICES = ".window i GM(1024, i32[4])"
GATHER = f"GATHER {A} <- {X}, GM(1024, i32[4])"
# fmt: off
FAULTS = {
    "no set": (["deadlock", "unmatched flag"], [".task t aiv0", wait_flag("V", "S")]),
    "no wait": (["unmatched flag"], [".task t aiv0", set_flag("V", "S")]),
    "waits in a circle": (["deadlock"] * 2, [
        ".task t aiv0", wait_flag("V", "S"), wait_flag("S", "V"),
        set_flag("V", "S"), set_flag("S", "V")]),
    "tasks in a circle": (["deadlock"] * 2, [".task t aiv0 after=[u]", ".task u aiv1 after=[t]"]),
    "a task after a later one of its core": (
        ["deadlock"] * 2, [".task t aiv0 after=[u]", ".task u aiv0"]),
    "a second set": (["second set"], [".task t aiv0", *[flag("V", "MTE3")] * 2]),
    "a second set after a reply": (
        [], [".task t aiv0", flag("V", "MTE3"), flag("MTE3", "V"), flag("V", "MTE3")]),
    "15 signals": (
        [], [".task c aic0", *[CUBE_SETS] * 15, ".task t aiv0", *[VECTOR_WAITS] * 15]),
    "16 signals": (["semaphore overflow"], [
        ".task c aic0", *[CUBE_SETS] * 16, ".task t aiv0", *[VECTOR_WAITS] * 16]),
    "two pipes on one semaphore": (["ambiguous signal"], [
        ".task c aic0", CUBE_SETS, CUBE_SETS.replace("FIX", "M"),
        ".task t aiv0", *[VECTOR_WAITS] * 2]),
    "a library id across a routine": (["hidden event id"], [
        INDICES, ".task t aiv0",
        set_flag("S", "MTE2", 0), GATHER, wait_flag("S", "MTE2", 0)]),
    "a library id before a routine": ([], [
        INDICES, ".task t aiv0", flag("S", "MTE2", 0), GATHER]),
    "unwritten UB": (["unwritten memory"], [".task t aiv0", SQUARE]),
    "another core's UB": (["unwritten memory"], [
        ".task t aiv0", LOAD, ".task u aiv1 after=[t]", SQUARE]),
    "unwritten GM": (["unwritten memory"], [".task t aiv0", f"UB_COPY_IN {A} <- {W}"]),
    "a sum onto nothing": (["unwritten memory"], [
        ".task t aiv0", *SOUND[:-1], f"{STORE} atomic=add"]),
}
# fmt: on


@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_is_found(case):
    expected, lines = FAULTS[case]
    assert kinds(*lines, chip="950") == expected


def test_a_signal_of_the_910b_cube_is_for_both_vector_cores():
    lines = (".task c aic0", CUBE_SETS, ".task t aiv0", VECTOR_WAITS)
    assert kinds(*lines) == ["unmatched flag"]
    assert kinds(*lines, ".task u aiv1", VECTOR_WAITS) == []


def test_the_unwritten_part_of_an_output_is_named():
    store = "UB_COPY_OUT GM(1024, f32[4,7], strides=[8,1]) <- UB(128, f32[4,7])"
    assert found(".output y GM(1024, f32[4,8])", ".task t aiv0", *SOUND[:-1], store) == [
        "output 'y': unwritten output: nothing writes 16 of the bytes 1052 to 1152 of GM"
    ]


def test_accesses_that_depend_on_data_follow_the_inputs():
    half = "UB_COPY_OUT GM(512, f32[2,8]) <- UB(128, f32[2,8])"
    lines = (".input i GM(1024, i32[4])", ".task t aiv0", *SOUND[:-1], half)
    gathers = program(*lines, ".task u aiv1 after=[t]", GATHER.replace(X, W))
    x = np.zeros((4, 8), np.float32)
    assert check(gathers, inputs=[x, np.int32([0, 1, 1, 0])]) == []
    (finding,) = check(gathers, inputs=[x, np.int32([0, 1, 3, 0])])
    assert "reads bytes 608 to 640 of GM ('w'), which nothing has written" in finding.message
    (finding,) = check(gathers, inputs=[x, np.int32([0, 1, 4, 0])])
    assert "4 is out of range" in finding.message
    assert "inputs of zeros" in found(*lines, ".task u aiv1", GATHER.replace(X, W))[-1]


WINDOWS = (".ranks 2", ".window data GM(1024, f32[4,8])", ".window ready GM(2048, i32[1])")
PUT = f"SHMEM_PUT GM(1024, f32[4,8], rank=1) <- {X}"
SIGNAL = "SHMEM_SIGNAL GM(2048, i32[1], rank=1) atomic=add"
STORE_ONE = "SHMEM_SIGNAL GM(2048, i32[1], rank=1)"
WAIT = (".task wait cpu0 rank=1", "SHMEM_WAIT_UNTIL <- GM(2048, i32[1]) value=1")
READ = (".task read aiv0 rank=1, after=[wait]", f"UB_COPY_IN {A} <- GM(1024, f32[4,8])")


@pytest.mark.parametrize("receiver_first", [False, True])
@pytest.mark.parametrize(
    ("sender", "expected"),
    [
        ((PUT, SIGNAL), []),
        ((SIGNAL, PUT), ["race"]),
        ((PUT,), ["deadlock"]),
        ((PUT, SIGNAL, SIGNAL), ["race"]),  # the count may pass 1 before the wait looks
        ((STORE_ONE, PUT, STORE_ONE), ["race"] * 2),  # the first is enough to end the wait
    ],
)
def test_signals_order_the_ranks(sender, expected, receiver_first):
    tasks = [(".task send aiv0", *sender), (*WAIT, *READ)][:: -1 if receiver_first else 1]
    findings = check(program(*WINDOWS, *tasks[0], *tasks[1]), inputs=[np.ones((2, 4, 8), "f4")])
    assert [each.message.partition(":")[0] for each in findings] == expected


def test_a_signal_that_the_wait_sees_only_by_luck_orders_nothing():
    go = "SHMEM_SIGNAL GM(4096, i32[1], rank=1)"
    sender = (".task send aiv0", STORE_ONE, PUT, STORE_ONE, ".task starter aiv1", go)
    delay = (".task delay cpu0 rank=1", "SHMEM_WAIT_UNTIL <- GM(4096, i32[1]) value=1")
    findings = found(*WINDOWS, ".window go GM(4096, i32[1])", *sender, *delay, *WAIT, *READ)
    assert "Fix: wait for a value that only the last signal gives" in findings[0]
    assert findings[1].endswith(
        "Fix: let a SHMEM_SIGNAL to rank 1 follow task send, instruction 1 (SHMEM_PUT), and a "
        "SHMEM_WAIT_UNTIL for it precede rank 1, task read, instruction 0 (UB_COPY_IN)"
    )


def test_the_padding_of_a_block_need_not_be_written():
    rows = "UB_COPY_OUT GM(1024, f32[4,5], strides=[8,1]) <- UB(128, f32[4,5])"
    lines = (".workspace z GM(1024, f32[4,8])", ".task t aiv0", *SOUND[:-1], rows, "BAR_ALL")
    load = "UB_COPY_IN UB(0, f32[4,{0}]) <- GM(1024, f32[4,{0}], layout=nz)"
    assert found(*lines, load.format(5)) == []
    assert "reads 16 of the bytes 1044 to 1144" in found(*lines, load.format(6))[0]


def test_a_report_counts_instructions_as_they_were_written():
    lowered = "CONCAT UB(256, f32[8,8]) <- UB(0, f32[4,8]), UB(0, f32[4,8]) axis=0"
    faulty = program(".task t aiv0", *SOUND[:2], lowered, SQUARE, STORE)
    (finding,) = check(faulty)
    assert finding.place == "task t, instruction 5 (UB_COPY_OUT)"
    assert check(fixed(faulty, finding)) == []


def test_a_flood_of_races_is_cut_short():
    findings = found(".task t aiv0", *[LOAD] * 500)
    assert len(findings) == 101
    assert findings[-1] == "program: there are more races"
