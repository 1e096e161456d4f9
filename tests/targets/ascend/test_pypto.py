"""The import of PyPTO's program.json, on small files in its style."""

import json
import random

import numpy as np
import pytest

import nnkiln
from nnkiln.cli import main
from nnkiln.errors import FormatError, UnsupportedError
from nnkiln.targets.ascend.checker import check
from nnkiln.targets.ascend.chips import CHIPS
from nnkiln.targets.ascend.pypto import read_program
from nnkiln.targets.ascend.simulator.execution import run
from nnkiln.targets.ascend.text import parse_program, show_program
from support.pypto_programs import UB, function, operation, product, two_stages, value


def imported(file, chip="910b"):
    return read_program(json.dumps(file).encode(), CHIPS[chip])


@pytest.mark.parametrize("seed", range(3))
def test_calls_become_tasks_that_wait_for_their_inputs(seed):
    program, x = imported(two_stages()), np.arange(20, dtype=np.float32).reshape(4, 5) / 4
    assert not check(program)
    np.testing.assert_allclose(run(program, [x], seed)[0], np.exp(np.abs(3 - x)), rtol=1e-6)


@pytest.mark.parametrize("chip", CHIPS)
def test_a_product_reads_its_box_of_l1(chip):
    generator = np.random.default_rng(0)
    a, b = (generator.integers(-9, 9, (16, n)).astype(np.float16) for n in (32, 16))
    program = parse_program("\n".join(show_program(imported(product(), chip))))
    assert not check(program)
    np.testing.assert_array_equal(run(program, [a, b])[0], a[:, 16:].astype(int) @ b.T.astype(int))


@pytest.mark.parametrize("make", [two_stages, product])
def test_every_flag_and_barrier_is_needed(make):
    lengths = {"SYNC_SRC": 2, "BAR.V": 1}
    removals = [
        (leaf, slice(index, index + lengths[each["opcode"]]))
        for leaf, record in enumerate(make()["functions"])
        for index, each in enumerate(record["operations"])
        if each["opcode"] in lengths
    ]
    assert len(removals) >= 3
    for leaf, removed in removals:
        file = make()
        del file["functions"][leaf]["operations"][removed]
        assert any("race" in finding.message for finding in check(imported(file)))


def test_calls_whose_boxes_overlap_race():
    assert any("race" in finding.message for finding in check(imported(two_stages(row=1))))


def test_a_place_that_is_chosen_at_run_time_races_with_nothing():
    program = imported(two_stages(row="index"))
    assert len(program.tasks) == 4
    assert not check(program)


def test_a_leaf_that_nothing_calls_is_checked_too():
    file = product()
    del file["functions"][1]
    assert not check(imported(file))
    del file["functions"][0]["operations"][2:4]
    assert check(imported(file))


def test_a_column_may_be_packed():
    tiles = [value(3, UB, [8, 8]), value(4, UB, [8, 1], 256)]
    middle = [operation("VEC_DUP", [3], op_attr={"SCALAR": {"value": 1.0}}), operation("BAR.V")]
    middle += [operation("ROWSUM_SINGLE", [4], [3]), operation("BAR.V")]
    leaf = function(8, 3, tiles, [*middle, operation("BRCB", [3], [4])])
    assert not check(imported({"functions": [leaf]}))


def test_a_scalar_that_the_file_lacks_is_noted():
    file = two_stages()
    file["functions"][0]["operations"][4]["op_attr"]["SCALAR"] = "Unsupported type"
    assert "the file lacks the value of scalar" in "\n".join(show_program(imported(file)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_commands_take_it(tmp_path, capsys, encoding):
    path, file = tmp_path / "program.json", product()
    path.write_text(json.dumps(file, indent=1), encoding, newline="\r\n")
    assert main(["check", str(path)]) == 0
    assert main(["disasm", str(path)]) == 0
    assert "L1_TO_L0_BT" in capsys.readouterr().out
    with pytest.raises(UnsupportedError, match="only for `nnkiln check`"):
        nnkiln.load(path)
    del file["functions"][0]["operations"][2:4]
    path.write_text(json.dumps(file))
    assert main(["check", str(path)]) == 1
    assert "race" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (json.dumps(product())[:500], "JSON is damaged"),
        ('{"functions": ' + "[" * 100_000, "JSON is damaged"),
        ('{"functions": 3}', "'functions' must be a list"),
        ('{"functions": []}', "no leaf"),
    ],
    ids=["cut", "deep", "type", "empty"],
)
def test_damage_is_named(data, cause):
    with pytest.raises(FormatError, match=cause):
        read_program(data.encode(), CHIPS["910b"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"opcode": "NEW"}, "'NEW' is not known"), ({"op_attr": {"isConv": True}}, "convolutions")],
)
def test_what_is_not_imported_is_refused(change, cause):
    file = product()
    file["functions"][0]["operations"][1] |= change
    with pytest.raises(UnsupportedError, match=f"operation 1: .*{cause}"):
        imported(file)


def places_in(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places_in(node[key])


@pytest.mark.parametrize("make", [two_stages, product])
def test_a_wrong_field_gives_a_verdict_or_an_error(make):
    wrong = [None, True, -1, 0, 1, 3, 15, 17, 10**30, 2**40, 1.5, "", "ADD", [], [0], [[]], {}]
    generator, outcomes = random.Random(0), set()
    for _ in range(400):
        file = json.loads(json.dumps(make()))
        node, key = generator.choice(list(places_in(file)))
        node[key] = generator.choice(wrong)
        if generator.random() < 0.1:
            del node[key]
        try:
            program = imported(file)
            list(show_program(program))
            outcomes.add("faulty" if check(program) else "sound")
        except nnkiln.Error:
            outcomes.add("refused")
    assert outcomes == {"faulty", "sound", "refused"}
