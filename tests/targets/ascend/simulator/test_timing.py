"""Simulated cycles, against arithmetic on the chips' rates."""

import itertools
import json
import random
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from nnkiln.errors import OptionError
from nnkiln.targets.ascend import costs
from nnkiln.targets.ascend.chips import CHIPS
from nnkiln.targets.ascend.opcodes import OPCODES
from nnkiln.targets.ascend.simulator.estimate import estimate, spans
from nnkiln.targets.ascend.simulator.execution import Deadlock
from nnkiln.targets.ascend.simulator.timing import prepare, schedule
from nnkiln.targets.ascend.simulator.trace import trace_chunks
from nnkiln.targets.ascend.simulator.traffic import Cache
from nnkiln.targets.ascend.text import parse_program
from nnkiln.targets.ascend.verifier import verify

RATES = costs.RATES["910b"]
START = RATES.launch + RATES.dispatch
GM = '.workspace "gm" GM(0, u8[8388608])'
LOAD = "UB_COPY_IN UB(0, u8[65536]) <- GM({}, u8[65536])"
ADD = "ADD UB(131072, f32[6400]) <- UB(65536, f32[6400]), UB(65536, f32[6400])"  # 100 repeats
FLAG = ("SYNC_SRC source=MTE2, target=V, event=1", "SYNC_DST source=MTE2, target=V, event=1")
LOAD_CYCLES, ADD_CYCLES = 65536 / RATES.paths["GM", "UB"], 200
LOAD_LATENCY, ADD_LATENCY = RATES.latencies["MTE2"], RATES.latencies["V"]


def program(*lines, chip="910b"):
    parsed = parse_program("\n".join((f".chip {chip}", *lines)))
    assert not verify(parsed)
    return parsed


def cycles(*lines):
    return estimate(program(GM, *lines)).cycles - START


@pytest.mark.parametrize(
    ("chip", "dtype", "per_cycle"),
    [("910b", "f2", 4096), ("910b", "i1", 8192), ("910b", "f4", 1024), ("kirin9030", "f2", 2048)],
)
def test_the_cube_has_its_published_rate(chip, dtype, per_cycle):
    taken = costs.product_cycles(CHIPS[chip], 128, 64, 256, np.dtype(dtype))
    assert taken == 6 + 128 * 64 * 256 / per_cycle


def test_small_pieces_cost_more_than_their_bytes():
    chip = CHIPS["910b"]
    assert costs.transfer_cycles(chip, "UB", "GM", 4096) == 64
    assert costs.transfer_cycles(chip, "UB", "GM", 4096, runs=1024) == 1024


def test_each_opcode_that_works_has_a_cost():
    working = [row for row in OPCODES.values() if row.compute or row.perform]
    assert [row.name for row in working if not row.cost] == []


def test_pipes_overlap_unless_a_flag_orders_them():
    task, load = '.task "t" aiv0', LOAD.format(0)
    assert cycles(task, load, ADD) == pytest.approx(LOAD_CYCLES + LOAD_LATENCY)
    in_turn = LOAD_CYCLES + LOAD_LATENCY + ADD_CYCLES + ADD_LATENCY
    assert cycles(task, load, *FLAG, ADD) == pytest.approx(in_turn)


def test_a_pipe_does_one_thing_at_a_time_and_a_barrier_exposes_its_latency():
    task = '.task "t" aiv0'
    assert cycles(task, ADD, ADD) == 2 * ADD_CYCLES + ADD_LATENCY
    assert cycles(task, ADD, "BAR_V", ADD) == 2 * (ADD_CYCLES + ADD_LATENCY)


@pytest.mark.parametrize(
    ("second", "delay"),
    [
        ("aiv1", 0),
        ("aiv0", ADD_CYCLES + ADD_LATENCY + RATES.dispatch),
        ('aiv0 after=["a"]', ADD_CYCLES + ADD_LATENCY + RATES.dispatch),
        ('aiv1 after=["a"]', ADD_CYCLES + ADD_LATENCY + RATES.resolve + RATES.dispatch),
    ],
)
def test_what_a_task_waits_for(second, delay):
    taken = cycles('.task "a" aiv0', ADD, f'.task "b" {second}', ADD)
    assert taken == delay + ADD_CYCLES + ADD_LATENCY


@pytest.mark.parametrize(("step", "rate", "hits"), [(65536, 768, 0), (0, 2640, 47 / 48)])
def test_cores_share_the_memory_and_l2(step, rate, hits):
    tasks = (f'.task "t{n}" aiv{n}\n{LOAD.format(n * step)}' for n in range(48))
    result = estimate(program(GM, *tasks))
    assert result.cycles - START == pytest.approx(48 * 65536 / rate, abs=201)
    assert result.l2_hits == pytest.approx(hits)


def test_what_l2_cannot_hold_is_read_again():
    twice = program(GM, '.task "t" aiv0', *[LOAD.format(n << 16) for n in range(8)] * 2)
    assert estimate(twice).l2_hits == 0.5
    assert estimate(replace(twice, chip=replace(twice.chip, l2_bytes=4 << 16))).l2_hits == 0


def test_the_cache_keeps_the_lines_that_were_used_last():
    # Below 16 lines it evicts no more than it must, so it is exactly LRU.
    cache, recent, rng = Cache(12 * 512, 40 * 512), [], random.Random(0)
    for line in rng.choices(range(40), k=500):
        assert cache.use(np.array([line])) == (line not in recent)
        recent = [*(each for each in recent if each != line), line][-12:]


def test_a_chip_without_l2_or_a_clock_reports_neither():
    result = estimate(program(GM, '.task "t" aiv0', LOAD.format(0), chip="kirin9030"))
    assert (result.microseconds, result.l2_hits) == (None, None)
    assert result.cycles - START == pytest.approx(65536 / 32, abs=201)


def test_layers_and_the_launch_add_up():
    first = [f'.task "add0.{n}" aiv{n}\n{ADD} ; wide' for n in range(3)]
    result = estimate(program(GM, *first, '.task "last" aiv0', ADD, ADD))
    own = RATES.dispatch + ADD_LATENCY + ADD_CYCLES
    assert result.layers == [("wide", 3, own), ("last", 1, own + ADD_CYCLES)]
    assert result.cycles == result.launch_cycles + 2 * own + ADD_CYCLES
    assert result.microseconds == result.cycles / 1850
    assert result.utilisation == {("aiv", "V"): 5 * ADD_CYCLES / (48 * result.cycles)}


def _exchange(signal="SHMEM_SIGNAL GM(65536, i32[1], rank=0)"):
    return program(
        ".ranks 2",
        '.window "data" GM(0, u8[60000])',
        '.window "flag" GM(65536, i32[1])',
        '.task "receive" cpu0',
        "SHMEM_WAIT_UNTIL <- GM(65536, i32[1]) value=1",
        '.task "send" aiv0 rank=1',
        "SHMEM_PUT GM(0, u8[60000], rank=0) <- GM(0, u8[60000])",
        signal,
    )


def test_a_wait_ends_after_the_signal_has_crossed_the_link():
    timeline = schedule(prepare(_exchange()))
    times = {s.instruction.opcode.name: s for s in spans(timeline) if s.instruction}
    assert times["SHMEM_PUT"].end - START == 60000 / RATES.link_rate + RATES.link_latency
    assert times["SHMEM_WAIT_UNTIL"].start >= times["SHMEM_PUT"].end + RATES.link_latency


@pytest.mark.parametrize(
    ("stuck", "place"),
    [
        (lambda: _exchange(signal=""), "task receive, instruction 0"),
        (lambda: parse_program(f'.chip 910b\n.task "t" aiv0\n{ADD}\n{FLAG[1]}'), "instruction 1"),
    ],
)
def test_a_deadlock_has_no_time(stuck, place):
    with pytest.raises(Deadlock, match=place):
        estimate(stuck())


def test_no_values_are_computed_unless_accesses_depend_on_them():
    given = '.input "x" GM(0, u8[65536])'
    assert not prepare(program(given, '.task "t" aiv0', LOAD.format(0))).has_run
    waiting = replace(_exchange(), tensors=program(given).tensors)
    with pytest.raises(OptionError, match="depends on its inputs"):
        prepare(waiting)


def test_the_trace_has_each_instruction_on_its_pipe_and_none_overlap():
    body = (LOAD.format(0), *FLAG, ADD, ADD, LOAD.format(512))
    timeline = schedule(prepare(program(GM, '.task "a\\"" aiv0', *body, '.task "b" aiv5', *body)))
    events = json.loads(b"".join(trace_chunks(timeline)))["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    tracks = defaultdict(list)
    for event in (e for e in events if e["ph"] == "X"):
        tracks[names[event["pid"], None], names[event["pid"], event["tid"]]].append(event)
    assert [e["name"] for e in tracks["aiv0", "tasks"]] == ['a"']
    assert [e["name"] for e in tracks["aiv5", "MTE2"]] == ["UB_COPY_IN"] * 2
    assert [e["dur"] for e in tracks["aiv5", "V"]] == [pytest.approx(200 / 1850, abs=1e-3)] * 2
    for first, second in itertools.chain(*map(itertools.pairwise, tracks.values())):
        assert first["ts"] + first["dur"] <= second["ts"] + 1e-9
