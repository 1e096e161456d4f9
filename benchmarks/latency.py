"""Times nnkiln beside other engines, on one thread and on all. Use an idle machine.

    python benchmarks/latency.py MODEL_OR_FOLDER...
    python benchmarks/latency.py --redraw build/benchmark/results.json --publish

It writes results.json, table.md and chart.svg. `--publish` also puts them into the docs.
"""

import argparse
import functools
import importlib.metadata
import json
import multiprocessing
import os
import platform
import re
import sys
import textwrap
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import common
import report

import nnkiln
from nnkiln.cli.peers import PEERS
from nnkiln.cores import usable_cores
from nnkiln.targets.native import processors

ROOT = Path(__file__).parent.parent
SECONDS_A_TURN = 0.02
LONGEST_REASON = 200
PACKAGES = {report.OURS: "nnkiln", **{name: peer.package for name, peer in PEERS.items()}}


def measure(path: Path, thread_counts: list[int], rounds: int) -> dict:
    """Seconds for a call, by engine and number of threads."""
    model = nnkiln.load(path)
    inputs, calls, refusals = common.inputs_for(model), {}, {}
    for threads in thread_counts:
        run = common.compiled(model, inputs, threads)
        calls[report.OURS, threads] = functools.partial(run, *inputs)
    for name, peer in PEERS.items():
        try:
            for threads in thread_counts if peer.suits(model.format) else ():
                call = peer.prepare(peer.load(), path, inputs, threads)
                call()
                calls[name, threads] = call
        except Exception as error:  # the peers have no common kind of error
            refusals[name] = textwrap.shorten(str(error), LONGEST_REASON).replace(str(path), "it")
    seconds = {}
    for (name, threads), time in common.best_medians(calls, rounds, SECONDS_A_TURN).items():
        seconds.setdefault(name, {})[str(threads)] = time
    return {"seconds": seconds, "refusals": refusals}


def measure_apart(path: Path, thread_counts: list[int], rounds: int) -> dict:
    """In a process of its own, so that a crash costs one row and no engine's threads linger."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            outcome = pool.submit(measure, path, thread_counts, rounds).result()
        except Exception as error:
            reason = str(error).removeprefix(f"{path.name}: ")
            outcome = {"failure": textwrap.shorten(reason, LONGEST_REASON)}
    return {"model": path.name} | outcome


def machine() -> dict:
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"^model name\s*: (.*)", cpuinfo.read_text(), re.M)
    return {
        "processor": named[1] if named else platform.machine(),
        "instructions": processors.runnable(os.environ.get("NNKILN_CPU") or None).name,
        "system": platform.system(),
        "versions": {"Python": platform.python_version()}
        | {name: importlib.metadata.version(package) for name, package in PACKAGES.items()},
    }


def measure_all(files: list[Path], threads: int, rounds: int) -> dict:
    for peer in PEERS.values():
        try:
            peer.load()  # once, for all the processes
        except ModuleNotFoundError:
            raise SystemExit(f"an engine is missing: pip install {peer.package}") from None
    results = {"machine": machine(), "threads": sorted({1, threads}), "rounds": rounds}
    rows = []
    for path in files:
        rows.append(measure_apart(path, results["threads"], rounds))
        print(report.progress_line(rows[-1], results["threads"]), flush=True)
    return results | {"models": rows}


def write(results: dict, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (folder / "table.md").write_text(report.table(results))
    report.draw_chart(results, folder / "chart.svg")


def publish(folder: Path) -> None:
    page = ROOT / "docs/performance.md"
    opening, closing = "<!-- benchmark -->\n", "<!-- /benchmark -->\n"
    before, _, rest = page.read_text().partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise SystemExit(f"{page} lacks the lines {opening.strip()} and {closing.strip()}")
    figure = "![The speed of nnkiln over that of the fastest peer](performance.svg)\n\n"
    page.write_text(before + opening + figure + (folder / "table.md").read_text() + closing + after)
    page.with_suffix(".svg").write_bytes((folder / "chart.svg").read_bytes())
    (ROOT / "benchmarks/results.json").write_bytes((folder / "results.json").read_bytes())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", type=Path, help="files, or folders of them")
    parser.add_argument("--threads", type=int, default=usable_cores(), help="beside one")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=ROOT / "build/benchmark")
    parser.add_argument("--redraw", type=Path, metavar="JSON", help="measure nothing")
    parser.add_argument("--publish", action="store_true", help="update docs/performance.md")
    args = parser.parse_args()
    files = common.model_files(args.models)
    if bool(files) == bool(args.redraw):
        parser.error("name either some models or, with --redraw, earlier results")
    if min(args.threads, args.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    os.environ["NNKILN_CACHE"] = ""  # Code from an earlier build must not be what is timed.
    if args.redraw:
        results = json.loads(args.redraw.read_text())
    else:
        results = measure_all(files, args.threads, args.rounds)
    if not report.compared(results):
        raise SystemExit("no model ran both in nnkiln and in a peer")
    write(results, args.out)
    if args.publish:
        publish(args.out)
    print(f"\n{report.headline(results)}\nWrote results.json, table.md and chart.svg to {args.out}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
