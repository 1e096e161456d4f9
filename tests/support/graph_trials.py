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
from support.native import guarded_call, here
from support.random_graphs import ROUNDED_FREELY, random_graph

# Of the largest float on the way to a result, since a difference may be far smaller than its error.
TOLERANCE = 2e-5
# In the first calls the caller does every share of such small kernels, before a worker is awake.
CALLS_WITH_THREADS = 20


@dataclass(frozen=True)
class Trial:
    number: int
    graph: Graph
    arrays: list
    processor: str
    small_caches: bool  # so that these tensors are treated as large ones are
    strict: bool
    forced: bool  # whether schedules are random
    threads: int

    @classmethod
    def numbered(cls, number):
        rng = np.random.default_rng([number, 1])
        processor = list(PROCESSORS)[number % len(PROCESSORS)]
        small_caches, strict, forced = (rng.random(3) < (0.4, 0.1, 0.85)).tolist()
        threads = int(rng.choice([1, 1, 1, 1, 1, 1, 2, 3, 4, 7]))
        return cls(number, *random_graph(number), processor, small_caches, strict, forced, threads)

    def __str__(self):
        ways = ", ".join(
            f"{name}={getattr(self, name)}"
            for name in ("small_caches", "strict", "forced", "threads")
        )
        text = to_text(self.graph, weights=False)
        return f"graph {self.number} for {self.processor}, {ways}\n{text}"

    def check(self):
        optimized = optimize(self.graph)
        verify(optimized)
        results = self._compiled(optimized, 1)()
        self.assert_right(results)
        if self.threads > 1:
            call, alone = self._compiled(optimized, self.threads), [y.tobytes() for y in results]
            for _ in range(CALLS_WITH_THREADS):
                assert [y.tobytes() for y in call()] == alone, "threads change the results"

    def assert_right(self, results):
        for got, (expected, error) in zip(results, self._expectations(), strict=True):
            if error:
                np.testing.assert_allclose(got, expected, rtol=0, atol=error, equal_nan=False)
            else:
                np.testing.assert_array_equal(got, expected, strict=True)

    def _compiled(self, graph, threads):
        cpu = replace(here(PROCESSORS[self.processor]), strict=self.strict, threads=threads)
        cpu = replace(cpu, l1_bytes=256, l2_bytes=512) if self.small_caches else cpu
        schedules = random_schedules(self.number) if self.forced else nullcontext()
        with schedules, every_kernel_shared():
            return guarded_call(graph, cpu, self.arrays)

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
