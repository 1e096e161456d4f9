"""Feeds damaged models to nnkiln. Anything but a result or an nnkiln.Error is a finding."""

import argparse
import os
import sys
from collections import defaultdict
from pathlib import Path

from fuzz import cases, formats, watching

_TRACEBACK = "Traceback (most recent call last):"  # A dead worker's stack is in the other order.


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("formats", nargs="*", help=f"of {', '.join(formats.NAMES)} (default: all)")
    parser.add_argument("--cases", type=int, help="for each format (default: its own share)")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--only", type=int, nargs="+", help="these cases, with their tracebacks")
    parser.add_argument("--quick", action="store_true", help="the slice that the tests run")
    parser.add_argument("--workers", type=int, default=1, help="0 for one on each core")
    parser.add_argument("--seconds", type=float, default=10, help="of processor time for a case")
    parser.add_argument("--keep", type=Path, help="a folder for a file of each finding")
    options = parser.parse_args()
    if unknown := set(options.formats) - set(formats.NAMES):
        parser.error(f"no such format: {', '.join(unknown)}")
    counts = [fuzz(name, options) for name in options.formats or formats.NAMES]
    total, executed, findings = map(sum, zip(*counts, strict=True))
    if len(counts) > 1:
        print(f"in all: {total:,} cases, {executed:,} executed, {findings:,} findings")
    return int(findings > 0)


def fuzz(name, options):
    format = formats.named(name)
    count = options.cases or (format.QUICK_CASES if options.quick else format.CASES)
    numbers = options.only or range(options.first, options.first + count)
    if not numbers:
        return 0, 0, 0
    executed, places = 0, defaultdict(list)
    workers = options.workers or os.cpu_count()
    for outcome in watching.outcomes(name, numbers, workers, options.seconds):
        executed += outcome.executed
        if outcome.place:
            places[outcome.place].append(outcome)
    findings = sum(map(len, places.values()))
    print(f"{name}: {len(numbers):,} cases, {executed:,} executed, {findings:,} findings")
    for place, found in sorted(places.items()):
        first, some = found[0], " ".join(str(outcome.number) for outcome in found[:4])
        lines = first.details.strip().splitlines()
        print(f"  {place} ({len(found)} times; --only {some})")
        summary = lines[-1:] if lines[:1] == [_TRACEBACK] else lines[:5]
        for line in lines if options.only or options.quick else summary:
            print("     ", ascii(line[:200])[1:-1], flush=True)
        if options.keep:
            options.keep.mkdir(parents=True, exist_ok=True)
            (options.keep / f"{name}-{first.number}").write_bytes(cases.file_of(name, first.number))
    return len(numbers), executed, findings


if __name__ == "__main__":
    sys.exit(main())
