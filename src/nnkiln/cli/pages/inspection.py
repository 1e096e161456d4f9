"""The page of `nnkiln inspect --html`."""

from __future__ import annotations

import argparse
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnkiln import api
from nnkiln.cli import options
from nnkiln.cli.bench_profile import profile
from nnkiln.cli.pages.arena import arena_of
from nnkiln.cli.pages.content import Fact, Measure, Notice, Outline, Page, layer_id
from nnkiln.cli.pages.document import render
from nnkiln.cli.pages.outline import outline_of
from nnkiln.cli.terminal import counted, duration_text
from nnkiln.compiled import Shapes
from nnkiln.errors import Error
from nnkiln.ir.graph import Value
from nnkiln.ir.types import TensorType
from nnkiln.seeded import seeded_inputs

Report = dict[str, Any]

_PROFILING_SECONDS = 0.3
_WORK = Measure(
    "multiply_accumulates",
    "MACs",
    "count",
    "Multiply-accumulates of convolutions and matrix products, taps on padding included.",
)
_WEIGHTS = Measure(
    "weight_bytes", "Weights", "bytes", "The constants that each layer reads, before packing."
)


def inspection_page(
    model: api.Model,
    report: Report,
    types: Mapping[Value, TensorType],
    shapes: Shapes,
    args: argparse.Namespace,
) -> str:
    """`report` is what `inspect --json` prints. What cannot be found out becomes a notice."""
    outline = outline_of(model.graph, types)
    measures = [x for x in (_WORK, _WEIGHTS) if report[x.key] is not None]
    _enter_counts(outline, report, measures)
    inputs = options.shaped_inputs(model, args.shape)
    notices, arena, seconds = [], None, None
    if report["unsupported"]:
        notices.append(Notice("This model cannot be compiled", report["unsupported"]))
    elif wanted := options.sizes_wanted(inputs):
        notices.append(Notice("Sizes are left open", [f"For figures, give numbers in {wanted}"]))
    else:
        if stop := report["data_dependent_from"]:
            notices.append(
                Notice("The arena is unknown", [f"Shapes depend on data from {stop} on"])
            )
        else:
            arena = arena_of(model, outline, shapes, args.cpu, args.rounding)
        if not args.no_timing:
            fixed = {"threads": 1, "seconds": _PROFILING_SECONDS, "strict": False, "trace": None}
            try:
                times = profile(
                    model, seeded_inputs(inputs), argparse.Namespace(**vars(args), **fixed)
                )
            except Error as error:
                notices.append(Notice("It could not be timed on random inputs", [str(error)]))
            else:
                seconds = times["seconds"]
                measures.insert(0, _enter_times(outline, times))
    facts = [
        Fact("Time", seconds, "seconds"),
        Fact("MACs", report["multiply_accumulates"], "count"),
        Fact("Weights", report["weight_bytes"], "bytes"),
        Fact("Arena", arena.bytes if arena else report["arena_bytes"], "bytes"),
        Fact("State", report["state_bytes"] or None, "bytes"),
    ]
    subtitle = f"{model.format}, {counted(len(outline.layers), 'layer')}"
    return render(Page(Path(model.name).name, subtitle, facts, notices, outline, measures, arena))


def _enter_counts(outline: Outline, report: Report, measures: list[Measure]) -> None:
    rows = {layer_id(row["subgraph"], row["index"]): row for row in report["layers"]}
    for layer in outline.layers:
        layer.values.update({x.key: count for x in measures if (count := rows[layer.id][x.key])})


def _enter_times(outline: Outline, times: Report) -> Measure:
    """A kernel that computes several layers counts for the one with the most work."""
    by_id = {layer.id: layer for layer in outline.layers}
    kinds: dict[str, dict[str, None]] = {}
    elsewhere = 0.0
    for kernel in times["kernels"]:
        layers = [by_id[layer_id(x["subgraph"], x["node"])] for x in kernel["layers"]]
        if not layers:
            elsewhere += kernel["seconds"]
            continue
        leader = max(layers, key=lambda layer: layer.values.get(_WORK.key, 0))
        leader.values["seconds"] = leader.values.get("seconds", 0) + kernel["seconds"]
        rate = f", {kernel['share_of_peak']:.0%} of peak" if kernel["share_of_peak"] else ""
        kinds.setdefault(leader.id, {})[f"{kernel['kind']}{rate}"] = None
        for layer in layers:
            fusion = ("Fused into", f"{leader.id} {leader.op}")
            if layer is not leader and fusion not in layer.notes:
                layer.notes.append(fusion)
    for name, texts in kinds.items():
        by_id[name].notes.append(("Kernels", "; ".join(texts)))
    caption = (
        f"Measured by the native profiler on {_processor_name()} as {times['cpu']}: one thread, "
        f"random inputs, the least of {counted(times['runs'], 'run')}."
    )
    if elsewhere:
        caption += f" Copies outside any layer add {duration_text(elsewhere)}."
    return Measure("seconds", "Time", "seconds", caption)


def _processor_name() -> str:
    try:
        named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        named = None
    return named[1].strip() if named else platform.machine()
