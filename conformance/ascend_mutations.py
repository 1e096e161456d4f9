"""Deletes one flag pair or barrier at a time from whole models, compiled for every Ascend chip.

The checker must report each deletion that brute force finds harmful, and no other. At least 90%
must be reported, so that the compiler adds little that is not needed.
"""

import argparse
import random
import re
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from ascend_models import MODELS, with_logits

from nnkiln import pipeline
from nnkiln.targets.ascend.checker import check
from nnkiln.targets.ascend.chips import CHIPS
from nnkiln.targets.ascend.compiler import compile_program
from support.ascend_mutations import deletions, verdicts

VERDICTS = ("reported", "harmless", "missed", "false alarm")
LEAST_REPORTED = 0.9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the models that match")
    parser.add_argument("--chip", choices=CHIPS, action="append", help="only this chip")
    parser.add_argument("--sample", type=int, default=200, help="deletions a program; 0 for all")
    arguments, total, unsound = parser.parse_args(), Counter(), 0
    columns = ("model", "chip", "instructions", "seconds to check", "pairs and barriers", *VERDICTS)
    print("|", " | ".join(map(str.capitalize, columns)), "|")
    print("|---" * len(columns) + "|")
    for name, path in MODELS.items():
        if not re.search(arguments.pattern, name):
            continue
        graph, _ = pipeline.for_machine(with_logits(path))
        for chip in arguments.chip or CHIPS:
            program = compile_program(graph, graph, CHIPS[chip])
            started = time.process_time()
            findings = check(program)
            seconds = time.process_time() - started
            counts = Counter(verdicts(program, arguments.sample, random.Random(0)))
            cells = (
                f"{sum(len(task.instructions) for task in program.tasks):,}",
                f"{seconds:.1f}",
                f"{sum(len(deletions(task)) for task in program.tasks):,}",
                *(str(counts[verdict]) for verdict in VERDICTS),
            )
            print("|", " | ".join((f"`{name}`", chip, *cells)), "|", flush=True)
            for finding in findings[:5]:
                print(f"FAILED: {finding.place}: {finding.message}")
            total += counts
            unsound += bool(findings)
    print(", ".join(f"{total[verdict]} {verdict}" for verdict in VERDICTS))
    is_wasteful = total["reported"] < LEAST_REPORTED * total.total()
    return int(bool(unsound or total["missed"] or total["false alarm"] or is_wasteful))


if __name__ == "__main__":
    sys.exit(main())
