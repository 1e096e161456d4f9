"""The table against the one that was taken from nncase's releases."""

import csv

import pytest

from nnkiln import OptionError
from nnkiln.targets.stackvm.dialects import DIALECTS, since
from nnkiln.targets.stackvm.instructions import instruction_set
from nnkiln.targets.stackvm.tensor_instructions import enumerations
from support.outside import shared

STORED_AS_IS = ("u8", "u16", "u32", "i32", "i64", "f32", "bool")


def rows(name):
    with shared(f"facts/{name}.tsv").open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def layout(opcode):
    kinds = {name: kind.name.replace("label", "i32") for name, kind in opcode.fields.items()}
    return " ".join(f"{n}:{k if k in STORED_AS_IS else 'u8'}" for n, k in kinds.items()) or "-"


def opcodes(dialect, tensor):
    everything = instruction_set(dialect).opcodes.values()
    return [each for each in everything if (each.family == "tensor") == tensor]


def test_scalar_instructions_have_nncases_codes_and_fields():
    expected = [(r["name"], int(r["opcode"], 16), r["fields"]) for r in rows("stackvm_opcodes")]
    found = [(each.name, each.code[0], layout(each)) for each in opcodes("1.9", tensor=False)]
    assert found == expected[:-1]  # The last row is the prefix of tensor instructions.


@pytest.mark.parametrize("dialect", DIALECTS)
def test_tensor_functions_have_nncases_numbers_fields_and_stack(dialect):
    expected = {row["name"]: row for row in rows("stackvm_tensor_ops") if row[dialect] != "-"}
    found = {each.function: each for each in opcodes(dialect, tensor=True)}
    assert found.keys() == expected.keys()
    for name, row in expected.items():
        assert found[name].code == b"\x5e" + int(row[dialect]).to_bytes(2, "little"), name
        assert layout(found[name]) == row["fields"]
        pushed = row["pushed (first to last)"].split()
        if not pushed[0].startswith("{"):
            pushed = [word for word in pushed if since(dialect, "1.1") or "*" not in word]
            tags = {"int": "", "real": ":real", "any": ":scalar"}
            popped = [slot.name + tags[slot.tag] for slot in found[name].pops]
            assert popped == [word.rstrip("*") for word in pushed]


def test_the_table_is_complete():
    assert len(opcodes("seed", tensor=False)) == 94
    assert len({each.name for dialect in DIALECTS for each in opcodes(dialect, True)}) == 42


@pytest.mark.parametrize(
    ("dialect", "exp", "tanh"), [("seed", 3, 12), ("1.0", 5, 14), ("1.1", 5, 15)]
)
def test_unary_codes_move_between_dialects(dialect, exp, tanh):
    words = enumerations(dialect)["unary_op"]
    assert (words[exp], words[tanh]) == ("exp", "tanh")


def test_an_unknown_dialect_is_refused_with_the_known_ones():
    with pytest.raises(OptionError, match=r"no dialect '2\.0'.*1\.7\.1"):
        instruction_set("2.0")
