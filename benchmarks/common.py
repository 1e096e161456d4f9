"""What the benchmarks share: finding models, making their inputs, and taking turns."""

import statistics
import time
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

import nnkiln
from nnkiln.cli import options
from nnkiln.seeded import seeded_inputs

Key = TypeVar("Key")

INPUTS = tomllib.loads(Path(__file__).with_name("inputs.toml").read_text())
SUFFIXES = (".tflite", ".onnx")
_POLL_SECONDS, _MOST_POLLS = 0.005, 30


def model_files(places: Iterable[Path]) -> list[Path]:
    """The files that are named, and the models in the folders that are."""
    files = []
    for place in places:
        if place.is_dir():
            files += sorted(x for x in place.iterdir() if x.suffix.lower() in SUFFIXES)
        elif place.exists():
            files.append(place)
        else:
            raise SystemExit(f"{place} does not exist")
    return files


def inputs_for(model: nnkiln.Model, shape: tuple[int, ...] | None = None) -> list[np.ndarray]:
    """Seeded inputs. `shape` replaces that of the first."""
    settings = INPUTS.get(model.name, {})
    shapes = [(name, tuple(it["shape"])) for name, it in settings.items() if "shape" in it]
    tensors = options.shaped_inputs(model, shapes)
    options.require_sizes(model, tensors)
    if shape:
        tensors[0] = replace(tensors[0], shape=shape)
    arrays, rng = seeded_inputs(tensors), np.random.default_rng(0)
    for tensor, array in zip(tensors, arrays, strict=True):
        if bounds := settings.get(tensor.name, {}).get("range"):
            array[...] = rng.uniform(*bounds, array.shape)
    return arrays


def compiled(model: nnkiln.Model, inputs: list[np.ndarray], threads: int) -> nnkiln.Executable:
    shapes = {tensor.name: x.shape for tensor, x in zip(model.inputs, inputs, strict=True)}
    return nnkiln.compile(model, threads=threads, shapes=shapes)


def best_medians(
    calls: Mapping[Key, Callable[[], object]], rounds: int, seconds_a_turn: float
) -> dict[Key, float]:
    """The calls take turns, so that a busy spell slows them all. Each one's best turn counts."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for key, call in calls.items():
            _wait_for_workers()
            best[key] = min(best[key], median_seconds(call, seconds_a_turn))
    return best


def median_seconds(call: Callable[[], object], seconds: float) -> float:
    """Of single calls, after one that fills the caches and wakes the workers."""
    call()
    times, now = [], time.perf_counter()
    deadline = now + seconds
    while not times or now < deadline:
        start = time.perf_counter()
        call()
        now = time.perf_counter()
        times.append(now - start)
    return statistics.median(times)


def _wait_for_workers() -> None:
    """An engine's threads spin for a while after its call, and would slow the next engine."""
    for _ in range(_MOST_POLLS):
        used = time.process_time()
        time.sleep(_POLL_SECONDS)
        if time.process_time() - used < _POLL_SECONDS / 4:
            return
