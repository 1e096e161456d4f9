"""`nnkiln bench --target ascend`: the time that a chip would take, and not the simulator's own."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from nnkiln import api
from nnkiln.cli import options
from nnkiln.cli.terminal import counted, duration_text, print_table, say
from nnkiln.errors import OptionError, within
from nnkiln.formats.replacing import replacing
from nnkiln.ir.types import Array, Shape
from nnkiln.targets.ascend.costs import RATES
from nnkiln.targets.ascend.machine import runnable
from nnkiln.targets.ascend.simulator.estimate import summarize
from nnkiln.targets.ascend.simulator.timing import prepare, schedule
from nnkiln.targets.ascend.simulator.trace import trace_chunks
from nnkiln.targets.machine import Options

_PIPE_WORK = {
    "S": "scalar",
    "V": "vector",
    "M": "cube",
    "MTE1": "L1 to L0",
    "MTE2": "loads",
    "MTE3": "stores",
    "FIX": "out of L0C",
}
_MOST_LAYERS = 12


def estimated(
    model: api.Model, shapes: Mapping[str, Shape], inputs: Sequence[Array], args: argparse.Namespace
) -> dict[str, Any]:
    if args.compare or args.cpu:
        option = "--compare" if args.compare else "--cpu"
        raise OptionError(f"{option} does not apply to the target 'ascend', which is simulated")
    settings = Options(chip=args.chip, limits=options.limits_of(args))
    data = b"".join(api.export(model, "tile", shapes, args.rounding, settings).chunks)
    with within(model.name):
        program = runnable(data, settings)
        timeline = schedule(prepare(program, inputs))
    if args.trace:
        with replacing(args.trace) as file:
            file.writelines(trace_chunks(timeline))
    estimate = summarize(timeline)
    return {
        "target": "ascend",
        "chip": program.chip.name,
        "ranks": program.ranks,
        "ran_on_hardware": False,
        "calibrated": RATES[program.chip.name].is_calibrated,
        "depends_on_inputs": timeline.work.has_run,
        "cycles": round(estimate.cycles),
        "microseconds": estimate.microseconds,
        "launch_cycles": round(estimate.launch_cycles),
        "l2_hits": estimate.l2_hits,
        "pipes": [
            {"core": core, "pipe": pipe, "busy": share}
            for (core, pipe), share in estimate.utilisation.items()
        ],
        "layers": [layer._asdict() | {"cycles": round(layer.cycles)} for layer in estimate.layers],
    }


def print_estimate(report: dict[str, Any]) -> None:
    chips = f"{report['ranks']} ranks of " if report["ranks"] > 1 else ""
    microseconds = report["microseconds"]
    time = "its clock is not published"
    if microseconds is not None:
        time = duration_text(microseconds / 1e6)
    cycles = counted(report["cycles"], "cycle")
    say(f"{report['model']}: an estimated {cycles} on {chips}{report['chip']} ({time})")
    say()
    pipes = (
        (each["core"], each["pipe"], _PIPE_WORK[each["pipe"]], f"{each['busy']:.1%}")
        for each in report["pipes"]
    )
    print_table(("cores", "pipe", "work", "busy"), pipes, figures=("busy",))
    if report["l2_hits"] is not None:
        say(f"L2 held {report['l2_hits']:.1%} of the lines that were read")
    say()
    headings = ("layer", "tasks", "cycles", "share")
    rows = (
        (name, f"{tasks:,}" if tasks else "", f"{cycles:,}", f"{cycles / report['cycles']:.1%}")
        for name, tasks, cycles in _slowest_layers(report)
        if cycles
    )
    print_table(headings, rows, figures=headings[1:])
    say()
    if report["depends_on_inputs"]:
        say("Its accesses depend on data, so it was run on made-up inputs.")
    fitted = " and ".join(name for name, rates in RATES.items() if rates.is_calibrated)
    others = " and ".join(name for name, rates in RATES.items() if not rates.is_calibrated)
    say(f"Nothing ran on hardware. {fitted} is fitted to published times of large products only;")
    say(f"{others} are uncalibrated.")


def _slowest_layers(report: dict[str, Any]) -> list[tuple[str, int, int]]:
    layers = [(each["name"], each["tasks"], each["cycles"]) for each in report["layers"]]
    layers.sort(key=lambda layer: -layer[2])
    if len(rest := layers[_MOST_LAYERS:]) > 1:
        tasks, cycles = sum(layer[1] for layer in rest), sum(layer[2] for layer in rest)
        layers[_MOST_LAYERS:] = [(f"({len(rest):,} other layers)", tasks, cycles)]
    return [("(launch)", 0, report["launch_cycles"]), *layers]
