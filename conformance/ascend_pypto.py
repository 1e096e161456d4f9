"""Checks the programs that PyPTO schedules, and compares our opcodes with its interpreter."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

import nnkiln
from nnkiln.targets.ascend.checker import check
from nnkiln.targets.ascend.chips import CHIPS
from nnkiln.targets.ascend.lowering import lower
from nnkiln.targets.ascend.opcodes import OPCODES
from nnkiln.targets.ascend.opcodes.confirmed import CONFIRMED, DISPUTED
from nnkiln.targets.ascend.program import Instruction, Program, Task
from nnkiln.targets.ascend.pypto import read_program
from nnkiln.targets.ascend.simulator.execution import run

HERE = Path(__file__).resolve().parent
PYTHON = HERE.parent / ".conformance/pypto/bin/python"
TOLERANCE = 1e-5  # of the largest output; integers must be exact
TOLERANCES = {"attention": 1e-3, "two_layers": 1e-3}  # they round to float16 halfway

# The kernels whose values must differ, each with the disputed opcode that is the cause.
DISAGREEMENTS = {"cast_round": "CAST", "sort32": "BITSORT"}
# How many of a kernel's flags, and of its barriers, are not needed.
SPARE = {
    # They follow loads for which BITSORT has waited, and a barrier has waited for BITSORT.
    "argsort_of_long_rows": [6, 0],
    # Two stand in a row, around a RESHAPE that has no code.
    "reshape": [0, 2],
}


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    imported: set[str] = field(default_factory=set)
    agreeing: set[str] = field(default_factory=set)
    failures: list[str] = field(default_factory=list)


def schedule(folder: Path, pattern: str) -> None:
    """PyPTO writes under both the working and the home directory."""
    environment = os.environ | {"HOME": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [PYTHON, HERE / "pypto_child.py", pattern]
    subprocess.run(command, cwd=folder, env=environment, check=True)


def has_errors(program: Program) -> bool:
    return any(not finding.is_warning for finding in check(program))


def flags_and_barriers(task: Task) -> Iterator[tuple[str, set[Instruction]]]:
    """A flag is a set with its wait, so that only the order that it gave is lost."""
    raised = {}
    for it in task.instructions:
        key = tuple(it.attrs.values())
        if it.opcode.sync == "set":
            raised[key] = it
        elif it.opcode.sync == "wait":
            yield "flags", {raised.pop(key), it}
        elif it.opcode.sync == "barrier":
            yield "barriers", {it}


def without(program: Program, removed: set[Instruction]) -> Program:
    tasks = (
        replace(task, instructions=tuple(it for it in task.instructions if it not in removed))
        for task in program.tasks
    )
    return replace(program, tasks=tuple(tasks))


def remove_each(program: Program) -> Counter[str]:
    """From one call of each leaf."""
    counts: Counter[str] = Counter()
    for task in {task.name.partition(".")[0]: task for task in program.tasks}.values():
        for kind, removed in flags_and_barriers(task):
            counts[f"{kind} removed"] += 1
            counts[f"{kind} removed without a report"] += not has_errors(without(program, removed))
    return counts


def compare(folder: Path, program: Program) -> str:
    """We execute the imported program, and PyPTO interprets the same scheduled leaves."""
    paths = folder.glob("output/*/verify_*/*_CodegenPreproc/tensor~*.data")
    if not (dumps := [path for path in paths if "~golden~" not in path.name]):
        return "not interpreted by PyPTO"
    if program.with_role("window"):
        return "in place, or sized at run time"
    if any("lacks" in it.comment for task in program.tasks for it in task.instructions):
        return "a scalar is not in the file"
    with np.load(folder / "inputs.npz") as file:
        # PyPTO numbers an input whose name it has lost.
        arrays = {**file, **{f"INCAST_SYMBOL{i}": x for i, x in enumerate(file.values())}}
    (ours,) = run(lower(program), [arrays[tensor.name] for tensor in program.with_role("input")])
    theirs = np.fromfile(dumps[0], ours.dtype)
    if len(dumps) != 1 or theirs.size != ours.size:
        raise nnkiln.Error("the interpreter dumps only one tile, so the kernel must end in one")
    # Without a device, the interpreter is apt to compute on constants.
    if len(np.unique(theirs)) < 2:
        return "constant"
    tolerance = TOLERANCES.get(folder.name, TOLERANCE) if ours.dtype.kind == "f" else 0
    theirs = theirs.astype(np.float64)
    is_near = np.abs(ours.ravel() - theirs).max() <= tolerance * np.abs(theirs).max()
    return "agrees" if is_near else "differs"


def judge(folder: Path, tally: Tally) -> str:
    name = folder.name
    if not (files := list(folder.glob("output/*/program.json"))):
        raise nnkiln.Error(f"PyPTO failed: {(folder / 'log.txt').read_text()[-300:]}")
    program = read_program(files[0].read_bytes(), CHIPS["910b"])
    opcodes = {it.opcode for task in program.tasks for it in task.instructions}
    tally.imported |= {opcode.name for opcode in opcodes}
    if findings := check(program):
        raise nnkiln.Error("\n  ".join(f"{each.place}: {each.message}" for each in findings[:3]))
    tally.counts["programs without findings"] += 1

    removals = remove_each(program)
    tally.counts.update(removals)
    missed = [removals[f"{kind} removed without a report"] for kind in ("flags", "barriers")]
    if not removals["flags removed"] or missed != SPARE.get(name, [0, 0]):
        raise nnkiln.Error(f"of its synchronisation: {dict(removals)}")
    verdict = compare(folder, program)
    tally.counts[f"values: {verdict}"] += 1
    if verdict == "constant" or (verdict == "differs") != (name in DISAGREEMENTS):
        raise nnkiln.Error(f"the interpreter's result: {verdict}")
    if verdict == "agrees":
        tally.agreeing |= {opcode.name for opcode in opcodes if opcode.compute or opcode.perform}
    return f"{verdict}; {', '.join(f'{n} {what}' for what, n in removals.items() if n)}"


def stale_names(tally: Tally) -> Iterator[str]:
    confirmed = tally.agreeing - DISPUTED.keys()
    if confirmed != CONFIRMED:
        yield f"CONFIRMED lacks {sorted(confirmed - CONFIRMED)}"
        yield f"CONFIRMED must lose {sorted(CONFIRMED - confirmed)}"
    if (disputed := set(DISAGREEMENTS.values())) != DISPUTED.keys() & tally.imported:
        yield f"of the opcodes that PyPTO emits, DISPUTED must have just {sorted(disputed)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the kernels that match")
    parser.add_argument("--keep", type=Path, help="a folder for PyPTO's files, reused if it exists")
    args, tally = parser.parse_args(), Tally()
    with tempfile.TemporaryDirectory() as scratch:
        root = (args.keep or Path(scratch) / "kernels").resolve()
        if not root.exists():
            root.mkdir(parents=True)
            schedule(root, args.pattern)
        for folder in sorted(path.parent for path in root.glob("*/log.txt")):
            if re.search(args.pattern, folder.name):
                try:
                    print(f"{folder.name}: {judge(folder, tally)}", flush=True)
                except nnkiln.Error as error:
                    tally.failures.append(f"{folder.name}: {error}")
    if not args.pattern:
        tally.failures += stale_names(tally)
    confirmed = tally.agreeing - DISPUTED.keys()
    tally.counts["opcodes imported"] = len(tally.imported)
    tally.counts["opcodes confirmed"] = len(confirmed)
    tally.counts["opcodes confirmed, of the inferred"] = sum(
        OPCODES[n].is_inferred for n in confirmed
    )
    for what, count in sorted(tally.counts.items()):
        print(f"{count:5} {what}")
    for failure in tally.failures:
        print("FAILED", failure)
    return bool(tally.failures)


if __name__ == "__main__":
    sys.exit(main())
