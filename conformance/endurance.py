"""Makes a million calls and thousands of compilations, and fails if the process keeps growing."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from nnkiln.cache import folder as cache_folder
from support.endurance import Holdings, compile_and_drop, growth, mixed_calls

AFTER_CALLS = Holdings(100_000, 1_000_000, 500, 2, 0, 0)
# Bounded caches of literals are still filling, and llvmlite loses 1.5 KB for each module.
AFTER_CYCLES = Holdings(5_000_000, 8_000_000, 20_000, 10, 0, 0)
WARMING_CYCLES = 100


def holds(title: str, grown: Holdings, most: Holdings) -> bool:
    is_flat = all(each <= bar for each, bar in zip(grown, most, strict=True))
    print(f"{title:28}", *(f"{each:15,}" for each in grown), "" if is_flat else "GROWS", flush=True)
    return is_flat


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--cycles", type=int, default=1000)
    args = parser.parse_args()
    print(f"{'growth over':28}", *(f"{name:>15}" for name in Holdings._fields))
    os.environ["NNKILN_CACHE"] = ""
    grown = growth(mixed_calls(), range(1000), range(args.calls))
    verdicts = [holds(f"{args.calls:,} calls", grown, AFTER_CALLS)]
    warming, cycles = range(args.cycles, args.cycles + WARMING_CYCLES), range(args.cycles)
    cache_folder.MOST_FILES = 2 * (args.cycles + WARMING_CYCLES)  # or each would go before its turn
    with tempfile.TemporaryDirectory() as folder:
        for title, cache in (("into the cache", folder), ("from it", folder), ("no cache", "")):
            os.environ["NNKILN_CACHE"] = cache
            grown = growth(compile_and_drop, warming, cycles)
            verdicts.append(holds(f"{args.cycles:,} models, {title}", grown, AFTER_CYCLES))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
