"""`nnkiln bench`."""

from __future__ import annotations

import argparse
import functools
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

from nnkiln.cli import MISTAKE, options
from nnkiln.cli.inputs import read_inputs
from nnkiln.cli.peers import PEERS
from nnkiln.cli.terminal import complain, counted, duration_text, print_json, print_table, say
from nnkiln.cli.timing import Call, measure
from nnkiln.errors import Error, OptionError
from nnkiln.input_files.fitting import Preparation
from nnkiln.seeded import seeded_inputs

EXAMPLE = "nnkiln bench keywords.tflite mobilenet.tflite --compare"

Report = dict[str, Any]

_OURS = "nnkiln"
_LONGEST_REASON = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument(
        "--compare", action="store_true", help=f"also time {', '.join(PEERS)}, where installed"
    )
    parser.add_argument(
        "--input",
        dest="inputs",
        action="append",
        metavar="[NAME=]FILE",
        help="once for each input, as for `run` (default: made-up values)",
    )
    parser.add_argument(
        "--seconds",
        type=_duration,
        default=1.0,
        metavar="S",
        help="how long to time each engine on each model (default: 1)",
    )
    parser.add_argument(
        "--profile", action="store_true", help="time each kernel, against the processor's peak"
    )
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="write one inference's timeline, for Perfetto"
    )
    options.add_json_option(parser)
    options.add_compile_options(parser, threads=1)


def _duration(text: str) -> float:
    match options.number_list(text):
        case (seconds,) if seconds > 0:
            return seconds
    raise argparse.ArgumentTypeError(f"'{text}' is not a number above 0")


def execute(args: argparse.Namespace) -> int:
    """A model that cannot be run is reported, and does not stop the others."""
    if args.compare and args.signature is not None:
        raise OptionError("--compare times the main subgraph, so it does not go with --signature")
    if args.compare and (args.profile or args.trace):
        raise OptionError("--compare does not go with --profile or --trace")
    if args.trace and len(args.models) > 1:
        raise OptionError("--trace takes one model")
    reports: list[Report] = []
    for path in args.models:
        try:
            reports.append(_report(path, args))
        except Error as error:
            complain(str(error))
            continue
        if not args.json:
            if len(reports) > 1:
                say()
            _print_report(reports[-1])
    if args.json:
        print_json(reports)
    return 0 if len(reports) == len(args.models) else MISTAKE


def _report(path: Path, args: argparse.Namespace) -> Report:
    model = options.load_model(path, args)
    tensors = options.shaped_inputs(model, args.shape)
    if args.inputs:
        inputs = read_inputs(args.inputs, tensors, Preparation())
    else:
        options.require_sizes(model, tensors)
        inputs = seeded_inputs(tensors)
    shapes = options.new_shapes(model, [array.shape for array in inputs])
    if options.target_for(model, args) == "ascend":
        from nnkiln.cli.bench_ascend import estimated

        return {"model": str(path)} | estimated(model, shapes, inputs, args)
    settings = {
        "model": str(path),
        "target": options.target_for(model, args),
        "threads": args.threads,
    }
    if args.profile or args.trace:
        if settings["target"] != "native":
            option = "--profile" if args.profile else "--trace"
            raise OptionError(f"{option} applies only to the targets 'native' and 'ascend'")
        from nnkiln.cli.bench_profile import profile

        return settings | {"profile": profile(model, inputs, args)}

    def prepare() -> Call:
        loaded = options.load_model(path, args)
        return functools.partial(options.compile_with(args, loaded, shapes), *inputs)

    started = {_OURS: _start(prepare)}
    absent = {}
    for name, peer in PEERS.items() if args.compare else ():
        if not peer.suits(model.format):
            continue
        try:
            module = peer.load()
            started[name] = _start(
                functools.partial(peer.prepare, module, path, inputs, args.threads)
            )
        except ModuleNotFoundError:
            absent[name] = f"is not installed (pip install {peer.package})"
        except Exception as error:  # the peers have no common kind of error
            absent[name] = f"cannot run this model: {textwrap.shorten(str(error), _LONGEST_REASON)}"

    latencies = measure({name: call for name, (call, _) in started.items()}, args.seconds)
    engines = {
        name: {
            "median_seconds": latency.median,
            "quartile_seconds": [latency.lower_quartile, latency.upper_quartile],
            "calls": latency.calls,
            "compile_seconds": started[name][1],
        }
        for name, latency in latencies.items()
    }
    return settings | {"engines": engines, "not_measured": absent}


def _start(prepare: Callable[[], Call]) -> tuple[Call, float]:
    """The call, and the time from the file to its first result: engines put work off till then."""
    start = perf_counter()
    call = prepare()
    call()
    return call, perf_counter() - start


def _print_report(report: Report) -> None:
    if report["target"] == "ascend":
        from nnkiln.cli.bench_ascend import print_estimate

        print_estimate(report)
        return
    threads = counted(report["threads"], "thread")
    say(f"{report['model']}: {report['target']} target, at most {threads}")
    if "profile" in report:
        from nnkiln.cli.bench_profile import print_profile

        print_profile(report["profile"])
        return
    headings = ["engine", "median", "middle half", "calls", "compile", "time vs nnkiln"]
    ours = report["engines"][_OURS]["median_seconds"]
    rows = [_engine_row(name, engine, ours) for name, engine in report["engines"].items()]
    shown = slice(None if len(rows) > 1 else -1)
    print_table(headings[shown], [row[shown] for row in rows], figures=headings[1:])
    for name, reason in report["not_measured"].items():
        say(f"{name} {reason}")


def _engine_row(name: str, engine: Report, our_median: float) -> Sequence[str]:
    return (
        name,
        duration_text(engine["median_seconds"]),
        " to ".join(map(duration_text, engine["quartile_seconds"])),
        f"{engine['calls']:,}",
        duration_text(engine["compile_seconds"]),
        f"{engine['median_seconds'] / our_median:.2f}x",
    )
