"""The examples with several ranks: their values, their races and their deadlocks."""

import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnkiln
from nnkiln.targets.ascend.checker import check
from nnkiln.targets.ascend.simulator.execution import Deadlock, run
from nnkiln.targets.ascend.text import parse_program

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples" / "ascend"
sys.path.append(str(EXAMPLES))  # as Python does for a script, which runpy does not
ALL_REDUCE = runpy.run_path(EXAMPLES / "all_reduce.py")
EXPERTS = runpy.run_path(EXAMPLES / "mixture_of_experts.py")


def without(program, rank, opcode):
    """The rank's first such instruction is left out."""
    code = [it for task in program.tasks if task.rank == rank for it in task.instructions]
    lost = next(it for it in code if it.opcode.name == opcode)
    tasks = [
        replace(task, instructions=tuple(it for it in task.instructions if it is not lost))
        if task.rank == rank
        else task
        for task in program.tasks
    ]
    return replace(program, tasks=tuple(tasks))


def routed(ranks, tokens, routing):
    rng = np.random.default_rng(ranks)
    inputs = EXPERTS["random_inputs"](ranks, tokens, rng)
    used = {"no first rank": range(2, 2 * ranks), "one expert": [2 * ranks - 1]}
    if routing in used:
        inputs[1] = rng.choice(used[routing], inputs[1].shape).astype(np.int32)
    return inputs


def token_by_token(x, choices, scales, up, down):
    result = np.zeros(x.shape)
    for (rank, token, k), expert in np.ndenumerate(choices):
        owner = divmod(expert, up.shape[1])
        hidden = np.maximum(x[rank, token].astype(np.float64) @ up[owner], 0)
        result[rank, token] += scales[rank, token, k] * hidden @ down[owner]
    return result


@pytest.mark.parametrize(
    ("ranks", "length", "chip"),
    [(2, 20_000, "910b"), (3, 2, "kirin9030"), (4, 101, "950"), (8, 64, "910b")],
)
def test_the_all_reduce_equals_a_sum(ranks, length, chip):
    program = ALL_REDUCE["build"](ranks, length, chip)
    vectors = np.random.default_rng(ranks).standard_normal((ranks, length), np.float32)
    in_order = vectors.cumsum(axis=0)[-1]
    for seed in (None, 0, 1):
        assert_array_equal(*run(program, [vectors], seed), [in_order] * ranks)
    assert check(program) == []


@pytest.mark.parametrize("routing", ["random", "no first rank", "one expert"])
@pytest.mark.parametrize(
    ("ranks", "tokens", "chip"), [(2, 19, "kirin9030"), (4, 5, "950"), (8, 3, "910b")]
)
def test_the_experts_equal_a_dense_computation(ranks, tokens, chip, routing):
    program, inputs = EXPERTS["build"](ranks, tokens, chip), routed(ranks, tokens, routing)
    first, *others = (run(program, inputs, seed)[0] for seed in (None, 0, 1))
    # The hidden values, the experts' results and the sums are each rounded to float16.
    assert_allclose(first, EXPERTS["dense"](*inputs), atol=3e-3)
    assert_allclose(first, token_by_token(*inputs), atol=3e-3)
    assert_array_equal(others, [first, first])
    assert check(program, inputs=inputs) == []


@pytest.mark.parametrize(
    ("example", "lost", "waiter", "reason"),
    [
        (ALL_REDUCE, "SHMEM_SIGNAL", "SHMEM_WAIT_UNTIL", "'senders' to be 4, but it is 3"),
        (EXPERTS, "DISPATCH_SET_FLAG", "FFN_SCHED", "the flag of rank 2"),
        (EXPERTS, "MOE_DISTRIBUTED_COMBINE_SEND", "COMBINE_RECEIVE", "'returns' to be 2"),
    ],
    ids=["signal", "flag", "row"],
)
def test_a_lost_signal_is_a_deadlock(example, lost, waiter, reason):
    program = without(example["build"](4, 6), 2, lost)
    inputs = routed(4, 6, "random") if example is EXPERTS else [np.ones((4, 6), np.float32)]
    for seed in (None, 0):
        with pytest.raises(Deadlock, match=f"{waiter}.* waits for .*{reason}"):
            run(program, inputs, seed)
    reports = [f"{each.place}: {each.message}" for each in check(program, inputs=inputs)]
    assert any(re.search(f"{waiter}.*deadlock.*{reason}", report) for report in reports)


def test_a_lost_wait_is_a_race():
    findings = check(without(ALL_REDUCE["build"](3, 6), 1, "SHMEM_WAIT_UNTIL"))
    assert any(re.match("race.*'inbox'", finding.message) for finding in findings)


def test_a_flag_that_is_sent_before_its_rows_is_a_race():
    program = EXPERTS["build"](2, 4)
    dispatch, *rest = program.tasks
    hasty = replace(dispatch, instructions=dispatch.instructions[::-1])
    findings = check(replace(program, tasks=(hasty, *rest)), inputs=routed(2, 4, "random"))
    assert any(re.match("race.*'inbox'", finding.message) for finding in findings)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", ["all_reduce", "mixture_of_experts"])
def test_an_example_runs_and_saves_a_sound_program(name, ranks, tmp_path, monkeypatch, capsys):
    path = tmp_path / "saved.tile"
    monkeypatch.setattr(sys, "argv", [name, "--ranks", str(ranks), "--save", str(path)])
    runpy.run_path(EXAMPLES / f"{name}.py", run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) < 3e-3
    assert nnkiln.load(path).format == "tile"
    assert check(parse_program(path.read_text())) == []


def test_the_documented_program_and_its_deadlock():
    section = (ROOT / "docs" / "ascend.md").read_text().partition("### Windows and signals")[2]
    text, report = re.findall("```text\n(.*?)\n```", section, re.DOTALL)[:2]
    program = parse_program(text)
    assert check(program) == []
    with pytest.raises(Deadlock) as caught:
        run(without(program, 0, "SHMEM_SIGNAL"), [np.ones((2, 8), np.float32)])
    assert str(caught.value) == report


@pytest.mark.parametrize("name", ["all_reduce", "mixture_of_experts"])
def test_an_example_refuses_too_many_ranks_before_it_builds_them(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--ranks", "2000"])
    with pytest.raises(SystemExit):
        runpy.run_path(EXAMPLES / f"{name}.py", run_name="__main__")
    assert "--ranks must be at most 1024" in capsys.readouterr().err
