"""The table against the survey of PyPTO's registry."""

import csv
from collections import Counter

import pytest

from nnkiln.targets.ascend.opcodes import OPCODES
from support.outside import shared

KINDS = {"executable": "executable", "lowered": "graph-level", "refused": "graph-level"}
KINDS["marker"] = "pseudo"
# Where the registry names no real core, or any core for work that only one kind can do.
CORES = {
    "HUB": "aiv",
    "REDUCE_ACC": "aiv",
    "BAR_V": "aiv",
    "BAR_M": "aic",
    "AICPU_CALL_AIV": "aiv",
    "AICPU_CALL_AIC": "aic",
}


@pytest.fixture(scope="module")
def registry():
    with shared("facts/ascend_opcodes.tsv").open(newline="") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        return {row["name"]: row for row in rows}


def test_the_counts():
    kinds = Counter(row.kind for row in OPCODES.values())
    assert kinds == {"executable": 254, "lowered": 27, "refused": 3, "marker": 16}
    assert sum(row.is_inferred for row in OPCODES.values()) == 82


def test_all_work_has_a_meaning_a_verifier_and_a_cost():
    assert all(row.meaning for row in OPCODES.values())
    work = [row for row in OPCODES.values() if row.kind == "executable" and not row.sync]
    assert [row.name for row in work if not (row.verify and row.cost)] == []


def test_names_families_kinds_and_what_is_inferred(registry):
    ours = {name: (row.family, KINDS[row.kind], row.is_inferred) for name, row in OPCODES.items()}
    assert ours == {
        name: (row["family"], row["kind"], row["how_sure"] == "inferred")
        for name, row in registry.items()
    }


def test_cores(registry):
    theirs = {
        name: row["core_type"].lower().replace("aicpu", "cpu") for name, row in registry.items()
    }
    assert {name: row.core for name, row in OPCODES.items()} == theirs | CORES


def test_pipes(registry):
    """The registry lists flags and barriers under the scalar pipe, which only issues them."""
    theirs = {
        name: row["pipes"]
        for name, row in registry.items()
        if row["pipes"] != "-" and not OPCODES[name].sync
    }
    assert {name: OPCODES[name].pipes for name in theirs} == theirs
