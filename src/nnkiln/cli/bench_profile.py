"""`nnkiln bench --profile` and `--trace` for native code: where the time of an inference goes."""

from __future__ import annotations

import argparse
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from nnkiln import api, passes
from nnkiln.cli.kernels import Purpose, purposes
from nnkiln.cli.terminal import counted, duration_text, note, print_table, say
from nnkiln.cores import usable_cores
from nnkiln.errors import within
from nnkiln.formats.replacing import replacing
from nnkiln.formats.trace_events import event_chunks
from nnkiln.ir.types import Array
from nnkiln.layers.lowering import Remainder, lower_stage
from nnkiln.layers.table import core_dtype
from nnkiln.limits import in_force, timed
from nnkiln.specialisation import held_as, trimmed
from nnkiln.state import State
from nnkiln.targets import native
from nnkiln.targets.native import processors
from nnkiln.targets.native.peak import PeakMeter
from nnkiln.targets.native.profiling import Profiler
from nnkiln.wording import shape_text

Report = dict[str, Any]

_FEWEST_RUNS, _MOST_RUNS = 5, 5000
_MOST_LAYERS_SHOWN = 4
_SECONDS_BETWEEN_PEAK_SAMPLES = 0.002


@dataclass(frozen=True, slots=True)
class _Stage:
    """A model has several programs if a shape depends on data."""

    profiler: Profiler
    call: Callable[..., Any]
    inputs: Sequence[Array]


def profile(model: api.Model, inputs: Sequence[Array], args: argparse.Namespace) -> Report:
    cpu_name = args.cpu or os.environ.get("NNKILN_CPU") or None
    cpu, threads = processors.runnable(cpu_name), usable_cores(args.threads)
    # The fastest kind of product comes first in the record.
    fastest = {dot.sums: dot for dot in reversed(cpu.dots)}
    meters = {sums: PeakMeter(cpu, dot) for sums, dot in fastest.items()}
    with within(model.name):
        stages = list(_stages(model, inputs, cpu_name, threads, args))
        seconds, executions, clock = _measure(stages, meters.values(), args.seconds)
    calls = [purpose for stage in stages for purpose in purposes(stage.profiler.calls)]
    if args.trace:
        with replacing(args.trace) as file:
            file.writelines(event_chunks(_events(model.name, stages, calls)))
    peaks = {sums: meter.operations_per_second for sums, meter in meters.items()}
    least, median = seconds.min(0), np.median(seconds, 0)
    total, kernels = float(least.sum()), []
    for purpose, time, typical, count in zip(
        calls, least.tolist(), median.tolist(), executions.tolist(), strict=True
    ):
        rate = purpose.operations * count / time if purpose.operations and time else None
        peak = None if purpose.sums is None else peaks.get(purpose.sums)
        kernels.append(
            _described(purpose)
            | {
                "executions": count,
                "seconds": time,
                "median_seconds": typical,
                "share": time / total if total else 0.0,
                "operations": round(purpose.operations * count),
                "operations_per_second": rate,
                "share_of_peak": rate / (peak * threads) if rate and peak else None,
            }
        )
    return {
        "cpu": cpu.name,
        "runs": len(seconds),
        "seconds": total,
        "clock_seconds": clock,
        "peak_operations_per_second": {sums.name: peak for sums, peak in peaks.items()},
        "kernels": kernels,
    }


def _stages(
    model: api.Model,
    inputs: Sequence[Array],
    cpu: str | None,
    threads: int,
    args: argparse.Namespace,
) -> Iterator[_Stage]:
    """Compiles and runs each in turn. None comes from a cache, or goes into one."""
    source: Remainder | None = Remainder(model.graph)
    arrays = [np.array(held_as(array, core_dtype(array.dtype)), order="C") for array in inputs]
    state = State()
    while source:
        needed = [arrays[position] for position in source.needed]
        stage = lower_stage(source, [array.shape for array in arrays], needed, args.rounding)
        for name, initial in stage.initials.items():
            state.declare(name, initial)
        profiler, graph = Profiler(), passes.optimize(stage.graph)
        program = native.compile_graph(
            graph, cpu, state.arrays, args.strict, threads, instrument=profiler.instrument
        )
        results = timed(program.call, in_force().seconds)(*arrays)
        assert results is not NotImplemented, "a program refused inputs that conform"
        yield _Stage(profiler, program.call, arrays)
        source, arrays = stage.rest, trimmed(stage, results)


def _measure(
    stages: Sequence[_Stage], meters: Collection[PeakMeter], duration: float
) -> tuple[Array, Array, float]:
    """The seconds as [run, call], each call's executions, and the seconds of a clock reading.

    A model with state may take another path each time. Only the runs like the last are kept.
    """
    runs: list[tuple[Array, Array]] = []
    readings: list[int] = []
    sampled_until = perf_counter()
    deadline = sampled_until + duration
    while len(runs) < _FEWEST_RUNS or (len(runs) < _MOST_RUNS and perf_counter() < deadline):
        while sampled_until <= min(perf_counter(), deadline):
            sampled_until += _SECONDS_BETWEEN_PEAK_SAMPLES
            for meter in meters:
                meter.sample()
        for stage in stages:
            stage.profiler.clear()
            stage.call(*stage.inputs)
        times, counts, stamps = zip(*(stage.profiler.totals() for stage in stages), strict=True)
        runs.append((np.concatenate(times), np.concatenate(counts)))
        readings += stamps
    executions, clock = runs[-1][1], min(readings)
    nanoseconds = np.array([times for times, counts in runs if np.array_equal(counts, executions)])
    return np.maximum(nanoseconds - clock * executions, 0) / 1e9, executions, clock / 1e9


def _described(purpose: Purpose) -> Report:
    return {
        "layers": [
            {"subgraph": layer.subgraph, "node": layer.index, "op": layer.op}
            for layer in purpose.layers
        ],
        "kind": purpose.kind,
        "shape": list(purpose.shape),
        "weights": purpose.weights and list(purpose.weights),
        "sums": None if purpose.sums is None else purpose.sums.name,
        "schedule": purpose.schedule,
    }


def _events(name: str, stages: Sequence[_Stage], calls: Sequence[Purpose]) -> Iterator[Report]:
    """Of the last run."""
    track = {"pid": 1, "tid": 1}
    yield {"ph": "M", "name": "process_name", **track, "args": {"name": name}}
    yield {"ph": "M", "name": "thread_name", **track, "args": {"name": "kernels"}}
    first_call, zero = 0, None
    for stage in stages:
        events = stage.profiler.events()
        if len(events) < stage.profiler.totals()[1].sum():
            note(f"the trace holds only the first {len(events):,} calls of a program")
        for position, start, end in events:
            zero = start if zero is None else zero
            about = _described(calls[first_call + position])
            layers = _layers_text(about["layers"])
            yield {
                "ph": "X",
                "name": f"{about['kind']} {layers}".rstrip(),
                **track,
                "ts": (start - zero) / 1000,
                "dur": (end - start) / 1000,
                "args": about,
            }
        first_call += len(stage.profiler.calls)


def print_profile(report: Report) -> None:
    kernels = report["kernels"]
    headings = ("layers", "kind", "result", "weights", "runs", "time", "share", "GOP/s", "of peak")
    print_table((*headings, "schedule"), map(_kernel_row, kernels), figures=headings[4:])
    say()
    calls, shares = Counter[str](), Counter[str]()
    for kernel in kernels:
        calls[kernel["kind"]] += 1
        shares[kernel["kind"]] += kernel["share"]
    rows = (
        (kind, f"{calls[kind]:,}", duration_text(share * report["seconds"]), f"{share:.1%}")
        for kind, share in shares.most_common()
    )
    print_table(("kind", "calls", "time", "share"), rows, figures=("calls", "time", "share"))
    say()
    say(
        f"{duration_text(report['seconds'])} in {counted(len(kernels), 'call')}, "
        f"each at its least of {counted(report['runs'], 'run')}"
    )
    peaks = report["peak_operations_per_second"].items()
    rates = ", ".join(f"{sums} {peak / 1e9:.0f} GOP/s" for sums, peak in peaks)
    say(f"Peak of one core as {report['cpu']}: {rates}")


def _kernel_row(kernel: Report) -> Sequence[str]:
    rate, of_peak = kernel["operations_per_second"], kernel["share_of_peak"]
    return (
        _layers_text(kernel["layers"]),
        kernel["kind"],
        shape_text(kernel["shape"]),
        shape_text(kernel["weights"]) if kernel["weights"] else "",
        f"{kernel['executions']:,}",
        duration_text(kernel["seconds"]),
        f"{kernel['share']:.1%}",
        f"{rate / 1e9:.1f}" if rate else "",
        f"{of_peak:.0%}" if of_peak else "",
        kernel["schedule"],
    )


def _layers_text(layers: Sequence[Report]) -> str:
    names = [
        f"{layer['subgraph']}:" * bool(layer["subgraph"]) + f"{layer['node']} {layer['op']}"
        for layer in layers
    ]
    if len(rest := names[_MOST_LAYERS_SHOWN - 1 :]) > 1:
        names[_MOST_LAYERS_SHOWN - 1 :] = [f"{len(rest)} more"]
    return ", ".join(names)
