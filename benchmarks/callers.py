"""Times one executable that is called from more and more threads. Use an idle machine.

    python benchmarks/callers.py ~/models

The executable has one thread of its own. The run fails if an answer differs from a lone caller's,
or if a model whose call takes 100 us or more gains less than 80% of what the callers' cores offer.
"""

import argparse
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from common import compiled, inputs_for, model_files

import nnkiln
from nnkiln.cores import usable_cores

LEAST_EFFICIENCY = 0.8
# Handing the GIL over takes microseconds, which shorter calls feel.
SHORTEST_JUDGED_SECONDS = 100e-6


def as_bytes(result: np.ndarray | tuple[np.ndarray, ...]) -> list[bytes]:
    return [y.tobytes() for y in (result if isinstance(result, tuple) else (result,))]


def calls_a_second(
    run: nnkiln.Executable, inputs: list[np.ndarray], callers: int, seconds: float
) -> float:
    expected, ready = as_bytes(run(*inputs)), threading.Barrier(callers)

    def call(_: int) -> float:
        ready.wait()
        count, start = 0, time.perf_counter()
        while not count or time.perf_counter() - start < seconds:
            result, count = run(*inputs), count + 1
        rate = count / (time.perf_counter() - start)
        if as_bytes(result) != expected:
            raise SystemExit(f"one of {callers} callers got another answer")
        return rate

    with ThreadPoolExecutor(callers) as threads:
        return sum(threads.map(call, range(callers)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path, nargs="+", help="files or folders")
    parser.add_argument("--seconds", type=float, default=0.3, help="of a turn (default: 0.3)")
    parser.add_argument("--rounds", type=int, default=3, help="the best counts (default: 3)")
    args, cores, misses = parser.parse_args(), usable_cores(), 0
    counts = sorted({*(1 << n for n in range(cores.bit_length())), cores, 2 * cores})
    print(f"{'model':44}{'call, us':>10}", *(f"{f'{n} callers':>11}" for n in counts[1:]))
    for path in model_files(args.models):
        model = nnkiln.load(path)
        inputs = inputs_for(model)
        run = compiled(model, inputs, threads=1)
        if as_bytes(run(*inputs)) != as_bytes(run(*inputs)):
            print(f"{path.name:44} has variables, so its callers take turns")
            continue
        rates = dict.fromkeys(counts, 0.0)
        for count in counts * args.rounds:
            rates[count] = max(rates[count], calls_a_second(run, inputs, count, args.seconds))
        gains = {count: rates[count] / rates[1] for count in counts[1:]}
        is_missed = 1 / rates[1] >= SHORTEST_JUDGED_SECONDS and any(
            gain < LEAST_EFFICIENCY * min(count, cores) for count, gain in gains.items()
        )
        misses += is_missed
        cells = (f"{gain:10.2f}x" for gain in gains.values())
        print(f"{path.name:44}{1e6 / rates[1]:10.1f}", *cells, "MISSED" * is_missed, flush=True)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
