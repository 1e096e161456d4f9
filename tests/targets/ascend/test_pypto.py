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

UB, L1, L0A, L0B, L0C, GM = 0, 1, 2, 3, 4, 15
V, M, MTE1, MTE2, MTE3, FIX = 1, 2, 3, 4, 5, 10
F16, F32 = 6, 7
INPUT, OUTPUT = 1, 2
FROM_A_CALL, TO_A_CALL = 1 << 28, 2 << 28


def value(number, memory, shape, address=0, dtype=F32, room=None, role=0, name=""):
    room = room or shape
    size = int(np.prod(room)) * (4 if dtype == F32 else 2)
    tensor = {"magic": number, "rawtensor": number, "shape": room, "validshape": shape}
    tensor |= {"offset": [0] * len(shape), "nodetype": role, "mem_type": {"tobe": memory}}
    tensor["mem_range"] = [0, 0] if memory == GM else [address, address + size]
    return tensor, {"rawmagic": number, "rawshape": room, "datatype": dtype, "symbol": name}


def operation(opcode, outputs=(), inputs=(), **fields):
    return {"opcode": opcode, "ooperands": list(outputs), "ioperands": list(inputs), **fields}


def flag(source, target):
    queue = {"pipe_id": source, "trig_pipe": target, "event_id": 0}
    return [operation(opcode, sync_queue=queue) for opcode in ("SYNC_SRC", "SYNC_DST")]


def function(number, graphtype, values, operations):
    tensors, raws = map(list, zip(*values, strict=True))
    record = {"func_magicname": f"f{number}", "funcmagic": number, "hash": str(number)}
    record |= {"graphtype": graphtype, "tensors": tensors, "rawtensors": raws}
    return record | {"operations": operations}


def call(number, leaf, outputs, inputs, *boxes):
    attr = [leaf, len(boxes)]
    for offset, shape, room in boxes:
        numbers = [0, *offset, *shape, *room, *shape]
        attr += [len(numbers), *([1, n] if isinstance(n, str) else [0, n] for n in numbers)]
    return operation("CALL", outputs, inputs, calleehash=str(leaf), opmagic=number, attr=attr)


def vector_leaf(number, middle, source, target):
    tiles = [value(i, UB, [2, 5], 64 * (i - 3), room=[2, 8]) for i in (3, 4)]
    operations = [
        operation("PHASE1"),
        operation("COPY_IN", [3], [1], in_param_loc=[source]),
        *flag(MTE2, V),
        *middle,
        *flag(V, MTE3),
        operation("COPY_OUT", [2], [4], out_param_loc=[target]),
    ]
    return function(number, 3, [value(1, GM, [4, 5]), value(2, GM, [4, 5]), *tiles], operations)


def two_stages(row=2):
    """y = exp(abs(3 - x)), on two halves. The calls that come later are listed first."""
    notes = {"SCALAR": {"data_type": F32, "value": 3.0}, "op_attr_reverseOperand": True}
    subtract = operation("SUBS", [4], [3], op_attr=notes)
    absolute = [operation("ABS", [3], [3]), operation("BAR.V"), operation("EXP", [4], [3])]
    top, bottom = (((start, 0), (2, 5), (4, 5)) for start in (0, row))
    values = [value(1, GM, [4, 5], role=INPUT, name="x"), value(2, GM, [4, 5])]
    values.append(value(3, GM, [4, 5], role=OUTPUT, name="y"))
    calls = [call(10, 9, [3], [2], top, top), call(11, 9, [3], [2], bottom, bottom)]
    calls += [call(12, 8, [2], [1], top, top), call(13, 8, [2], [1], bottom, bottom)]
    leaves = vector_leaf(8, [subtract], 0, TO_A_CALL), vector_leaf(9, absolute, FROM_A_CALL, 0)
    return {"functions": [*leaves, function(7, 2, values, calls)]}


def product():
    """y = a[:, 16:] @ transpose(b)."""
    shapes = [16, 32], [16, 16], [16, 16]
    outer = [value(1, GM, shapes[0], dtype=F16, role=INPUT, name="a")]
    outer += [value(2, GM, shapes[1], dtype=F16, role=INPUT, name="b")]
    outer += [value(3, GM, shapes[2], role=OUTPUT, name="y")]
    inner = [value(4, L1, [16, 32], dtype=F16), value(5, L1, [16, 16], 1024, F16)]
    inner += [value(6, L0A, [16, 16], dtype=F16), value(7, L0B, [16, 16], dtype=F16)]
    operations = [
        operation("COPY_IN", [4], [1], in_param_loc=[0]),
        operation("COPY_IN", [5], [2], in_param_loc=[1]),
        *flag(MTE2, MTE1),
        operation("L1_TO_L0A", [6], [4], attr=[0, L0A, 2, 1, [0, 0], 1, [0, 16]]),
        operation("L1_TO_L0Bt", [7], [5], attr=[0, L0B, 2, 1, [0, 0], 1, [0, 0]]),
        *flag(MTE1, M),
        operation("A_MUL_B", [8], [6, 7]),
        *flag(M, FIX),
        operation("COPY_OUT", [3], [8], out_param_loc=[2]),
    ]
    leaf = function(8, 3, [*outer, *inner, value(8, L0C, [16, 16])], operations)
    only = call(10, 8, [3], [1, 2], *(((0, 0), shape, shape) for shape in shapes))
    return {"functions": [leaf, function(7, 2, outer, [only])]}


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
