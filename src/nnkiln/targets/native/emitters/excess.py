"""The steps of a contraction that are computed again, for weights that its dot product lacks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from nnkiln.ir.sizes import rounded_up
from nnkiln.ir.types import INT64, Array
from nnkiln.targets.native.code.builder import Index, Reg
from nnkiln.targets.native.emitters.kernel import Kernel
from nnkiln.targets.native.problems import Contraction


@dataclass(frozen=True, slots=True)
class ExcessSteps:
    bounds: Array  # where the steps of each panel start, and where the last ones end
    places: Array  # of each step's data, from the corner of the window
    weights: Array  # [step, lane, depth]


def excess_steps(problem: Contraction, channels: Array, lanes: int) -> ExcessSteps | None:
    """For panels of these channels: [panel, lane]. They are counted through all the sets."""
    if not (excess := problem.excess):
        return None
    numbers = np.full(problem.bias.size, -1)
    numbers[channels] = np.arange(channels.size).reshape(channels.shape)
    own = numbers[excess.channels] >= 0
    if not own.any():
        return None
    panel, lane = np.divmod(numbers[excess.channels[own]], channels.shape[1])
    sizes = len(channels), problem.steps, excess.turns.max() + 1
    keys = np.ravel_multi_index((panel, excess.steps[own], excess.turns[own]), sizes)
    distinct, rows = np.unique(keys, return_inverse=True)
    panels, steps, _ = np.unravel_index(distinct, sizes)

    depth, width = problem.dot.depth, rounded_up(channels.shape[1], lanes)
    weights = np.zeros((len(distinct), width, depth), problem.dot.weights)
    weights[rows, lane] = excess.weights[own]
    counts, strides = zip(*problem.runs, (problem.run_length // depth, depth), strict=True)
    places = np.array(strides, INT64) @ np.array(np.unravel_index(steps, counts))
    bounds = np.searchsorted(panels, np.arange(len(channels) + 1)).astype(INT64)
    return ExcessSteps(bounds, places, weights)


@contextmanager
def each_excess_step(
    kernel: Kernel, steps: ExcessSteps, panel: Index, lanes: int
) -> Iterator[tuple[Index, list[Reg]]]:
    """Yields the place of the data, and the weights of each vector."""
    f, (_, width, depth) = kernel.f, steps.weights.shape

    def entry(table: Array, index: Index) -> Index:
        at = index * INT64.itemsize + kernel.pack_once(table)
        return f.load(kernel.constants, at, INT64).index

    first, start = entry(steps.bounds, panel), kernel.pack_once(steps.weights)
    with f.loop(entry(steps.bounds, panel + 1) - first) as step:
        offsets = [((first + step) * width + i) * depth + start for i in range(0, width, lanes)]
        columns = [f.load(kernel.constants, i, steps.weights.dtype, lanes * depth) for i in offsets]
        yield entry(steps.places, first + step), columns
