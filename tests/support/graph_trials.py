"""Compares a random graph, optimised and compiled in a random way, with the reference."""

from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np

from nnkiln.core.evaluate import evaluate
from nnkiln.core.text import to_text
from nnkiln.core.verify import verify
from nnkiln.ir.graph import Graph
from nnkiln.ir.types import is_float
from nnkiln.passes import optimize
from nnkiln.targets.native.processors import PROCESSORS
from support.forcing import every_kernel_shared, random_schedules
from support.native import here, run_guarded
from support.random_graphs import ROUNDED_FREELY, random_graph

# Of the largest float on the way to a result, since a difference may be far smaller than its error.
TOLERANCE = 2e-5


@dataclass(frozen=True)
class Trial:
    number: int
    graph: Graph
    arrays: list
    processor: str
    strict: bool
    forced: bool  # whether schedules are random
    threads: int

    @classmethod
    def numbered(cls, number):
        rng = np.random.default_rng([number, 1])
        processor = list(PROCESSORS)[number % len(PROCESSORS)]
        strict, forced = rng.random() < 0.1, rng.random() < 0.85
        threads = int(rng.choice([1, 1, 1, 1, 1, 1, 2, 3, 4, 7]))
        return cls(number, *random_graph(number), processor, strict, forced, threads)

    def __str__(self):
        ways = f"strict={self.strict}, random schedules={self.forced}, threads={self.threads}"
        text = to_text(self.graph, weights=False)
        return f"graph {self.number} for {self.processor}, {ways}\n{text}"

    def check(self):
        optimized = optimize(self.graph)
        verify(optimized)
        results = self._run(optimized, 1)
        for got, (expected, error) in zip(results, self._expectations(), strict=True):
            if error:
                np.testing.assert_allclose(got, expected, rtol=0, atol=error, equal_nan=False)
            else:
                np.testing.assert_array_equal(got, expected, strict=True)
        if self.threads > 1:
            for got, alone in zip(self._run(optimized, self.threads), results, strict=True):
                bits = f"u{got.itemsize}"
                np.testing.assert_array_equal(got.view(bits), alone.view(bits), "threads differ")

    def _run(self, graph, threads):
        cpu = replace(here(PROCESSORS[self.processor]), strict=self.strict, threads=threads)
        schedules = random_schedules(self.number) if self.forced else nullcontext()
        with schedules, every_kernel_shared():
            return run_guarded(graph, cpu, self.arrays)

    def _expectations(self):
        """Each output, and the error that it may have: none, unless floats were summed for it."""
        graph = self.graph
        tensors = (*graph.inputs, *(node.output for node in graph.nodes), *graph.outputs)
        found = evaluate(replace(graph, outputs=tensors), self.arrays)
        arrays = dict(zip(tensors, found, strict=True))
        for y in graph.outputs:
            nodes = [
                n for n in replace(graph, outputs=(y,)).pruned().nodes if is_float(n.output.dtype)
            ]
            is_exact = not is_float(y.dtype) or all(n.op not in ROUNDED_FREELY for n in nodes)
            largest = 0 if is_exact else max(np.abs(arrays[n.output]).max() for n in nodes)
            yield arrays[y], TOLERANCE * largest
