"""Compiles models for every Ascend chip, checks each program, and compares it with the reference.

Integers must be equal. Floats must be within 1e-3 of the largest result. The checker must find
nothing, and no order of the pipes may change a bit.
"""

import argparse
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import nnkiln
from nnkiln import layers, pipeline
from nnkiln.core.evaluate import evaluate
from nnkiln.ir.graph import Graph, Value
from nnkiln.targets.ascend.chips import CHIPS
from nnkiln.targets.ascend.machine import MACHINE, runnable
from nnkiln.targets.ascend.simulator.estimate import estimate
from nnkiln.targets.ascend.simulator.execution import run
from nnkiln.targets.machine import Options

SHARED = Path(__file__).resolve().parents[2] / "shared"
FLOAT_MODELS = ("ad", "resnet", "resnet_large", "vww")
INT8_MODELS = ("ad", "kws", "resnet", "resnet_large", "streaming_wakeword", "vww")
NAMES = (
    *(f"mlperf_{name}_f32" for name in FLOAT_MODELS),
    "mobilenet_v1_025_224_f32",
    *(f"mlperf_{name}_int8" for name in INT8_MODELS),
)
MODELS = {name: SHARED / "models" / f"{name}.tflite" for name in NAMES} | {
    "llama_block": SHARED / "samples" / "circle" / "llama_block" / "model.circle"
}
TOLERANCE = 1e-3
ORDERINGS = (1, 2)


def with_logits(path: Path) -> Graph:
    """In core ops. A saturated softmax would hide errors, so its operand is an output too."""
    graph = nnkiln.load(path).graph
    logits = (node.inputs[0] for node in graph.nodes if node.op == "SOFTMAX")
    graph = replace(graph, outputs=(*graph.outputs, *logits))
    return layers.lower(graph, tuple(value.shape for value in graph.inputs), "litert")


def random_input(random: np.random.Generator, value: Value) -> np.ndarray:
    if value.dtype.kind == "f":
        return random.uniform(-1, 1, value.shape).astype(value.dtype)
    return random.integers(0, 256, value.shape).astype(value.dtype)


def error_of(got: np.ndarray, expected: np.ndarray) -> float:
    """In steps for integers, and as a share of the largest result for floats."""
    gap = np.nan_to_num(np.abs(got.astype(np.float64) - expected), nan=np.inf).max()
    return float(gap / np.abs(expected).max() if expected.dtype.kind == "f" else gap)


def trial(
    core: Graph, inputs: Sequence[np.ndarray], expected: Sequence[np.ndarray], chip: str
) -> tuple[list[str], list[str]]:
    """The cells of a row of the table, and what is wrong."""
    options, started = Options(chip=chip), time.process_time()
    graph, _ = pipeline.for_machine(core)
    written = MACHINE.write(graph, graph, options)
    program = runnable(written.data, options)
    results = run(program, inputs)
    seconds = time.process_time() - started

    error = max(map(error_of, results, expected))
    faults = [f"{each.place}: {each.message}" for each in MACHINE.check(written.data, options)]
    if error > (TOLERANCE if expected[0].dtype.kind == "f" else 0):
        faults.append("it differs from the reference")
    faults += [
        f"ordering {seed} changes the results"
        for seed in ORDERINGS
        if not all(map(np.array_equal, run(program, inputs, seed), results))
    ]
    instructions = sum(len(task.instructions) for task in program.tasks)
    cycles = estimate(program, inputs).cycles
    return [f"{error:.2g}", f"{instructions:,}", f"{cycles:,.0f}", f"{seconds:.1f}"], faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the models that match")
    parser.add_argument("--chip", choices=CHIPS, action="append", help="only this chip")
    arguments, failures = parser.parse_args(), 0
    print("| Model | Chip | Error | Instructions | Cycles | Seconds to compile and run |")
    print("|---|---|---|---|---|---|")
    for name, path in MODELS.items():
        if not re.search(arguments.pattern, name):
            continue
        core, random = with_logits(path), np.random.default_rng(0)
        inputs = [random_input(random, value) for value in core.inputs]
        expected = evaluate(core, inputs)
        for chip in arguments.chip or CHIPS:
            try:
                cells, faults = trial(core, inputs, expected, chip)
            except nnkiln.Error as error:
                cells, faults = [], [str(error)]
            print("|", " | ".join((f"`{name}`", chip, *cells)), "|", flush=True)
            for fault in faults[:5]:
                print(f"FAILED: {fault}", flush=True)
            failures += bool(faults)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
