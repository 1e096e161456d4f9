"""Compares random graphs on the native target with the reference, under forced variations.

A graph's number decides everything about it, so `--first N --count 1` repeats a failure.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

# The reference's products are tiny, and every core has a worker already.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from support.graph_trials import Trial

MOST_SECONDS_FOR_A_GRAPH = 60
# Then a new worker takes over, since LLVM never returns all of its memory.
BATCH = 250


def work(numbers, current, failures) -> None:
    for number in numbers:
        current.value = number
        signal.alarm(MOST_SECONDS_FOR_A_GRAPH)
        trial = Trial.numbered(number)
        try:
            trial.check()
        except Exception:
            report(trial, traceback.format_exc(), failures)


def report(trial, cause, failures) -> None:
    with failures.get_lock():
        failures.value += 1
        print(f"FAILED: {trial}{cause}", flush=True)


def count_failures(numbers: range, jobs: int) -> int:
    """In child processes, so that a crash or a hang is one more failure."""
    context = multiprocessing.get_context("fork")
    failures, running = context.Value("q"), {}
    size = min(BATCH, -(-len(numbers) // jobs))
    batches = [numbers[start : start + size] for start in range(0, len(numbers), size)]
    while batches or running:
        while batches and len(running) < jobs:
            batch, current = batches.pop(0), context.RawValue("q")
            worker = context.Process(target=work, args=(batch, current, failures), daemon=True)
            worker.start()
            running[worker.sentinel] = worker, batch, current
        for sentinel in wait(list(running)):
            worker, batch, current = running.pop(sentinel)
            worker.join()
            if worker.exitcode:
                cause = f"its process ended with status {worker.exitcode}\n"
                report(Trial.numbered(current.value), cause, failures)
                if rest := range(current.value + 1, batch.stop):
                    batches.append(rest)
    return failures.value


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the number of the first graph")
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes at a time")
    arguments, start = parser.parse_args(), time.monotonic()
    if arguments.first < 0 or min(arguments.count, arguments.jobs) < 1:
        parser.error("--count and --jobs must be positive, and --first not negative")
    numbers = range(arguments.first, arguments.first + arguments.count)
    failures = count_failures(numbers, arguments.jobs)
    seconds = time.monotonic() - start
    print(f"{len(numbers) - failures:,} of {len(numbers):,} graphs agree, in {seconds:.0f} s")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
