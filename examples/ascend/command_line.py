"""The command line that the examples in this folder share."""

import argparse
import sys

import nnkiln
from nnkiln.targets.ascend.chips import CHIPS
from nnkiln.targets.ascend.machine import to_bytes
from nnkiln.targets.ascend.verifier import MOST_RANKS


def run(doc, build, check, size, default, help):
    """Call `build(ranks, size, chip)`, and then `check(model, ranks, size)` on the program.

    `size` names the option that says how large the problem is.
    """
    parser = argparse.ArgumentParser(description=doc.partition("\n")[0])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument(f"--{size}", type=int, default=default, help=help)
    parser.add_argument("--chip", choices=CHIPS, default="910b")
    parser.add_argument("--save", metavar="FILE.tile", help="write the program there")
    options = parser.parse_args()
    ranks, count = options.ranks, getattr(options, size)
    if min(ranks, count) < 1:
        parser.error(f"--ranks and --{size} must be positive")
    if ranks > MOST_RANKS:
        parser.error(f"--ranks must be at most {MOST_RANKS}")

    try:
        model = nnkiln.load(to_bytes(build(ranks, count, options.chip)))
        if options.save:
            model.save(options.save)
        check(model, ranks, count)
    except nnkiln.Error as error:
        sys.exit(f"error: {error}")
