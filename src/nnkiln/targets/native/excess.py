"""Lets a fast dot product take weights that are too large for it, if there are few of them.

The weights are split into a part that the instruction sums exactly and an excess, which is mostly
zero. Only the steps that have an excess are computed again.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnkiln.ir.types import INT16, UINT8, Array, limits
from nnkiln.targets.native.processors import Dot

# Weights of one sign may add up to this, and their products with bytes still fit 16 bits.
_BUDGET = limits(INT16)[1] // limits(UINT8)[1]
# A step that is computed again must also find its data, and its loop may be mispredicted.
_OVERHEAD = 1.3


@dataclass(frozen=True, slots=True)
class Excess:
    """Each entry adds `weights` to one step of one channel."""

    channels: Array  # counted through all the sets
    steps: Array
    turns: Array  # tell apart the entries for the same step and channel
    weights: Array  # [entry, depth]


def by_steps(weights: Array, run_length: int, dot: Dot) -> Array:
    """From [set, channel, ...] to [set, channel, step, depth]. Zeros fill up each run."""
    runs = weights.reshape(*weights.shape[:2], -1, run_length)
    if spare := -run_length % (dot.depth * dot.chain):
        runs = np.pad(runs, [(0, 0), (0, 0), (0, 0), (0, spare)])
    return runs.reshape(*weights.shape[:2], -1, dot.depth)


def split(steps: Array, dot: Dot) -> tuple[Array, Excess | None]:
    """The weights that the instruction sums exactly, and what they leave."""
    chains = steps.reshape(-1, dot.chain, dot.depth)
    chosen = np.flatnonzero(_too_large(chains, dot))
    held = chains.astype(dot.weights)
    if not len(chosen):
        return held.reshape(steps.shape), None
    held[chosen] = _held(chains[chosen], dot)
    rest = (chains[chosen].astype(INT16) - held[chosen]).reshape(-1, 1, dot.depth)
    places = np.add.outer(chosen * dot.chain, range(dot.chain)).reshape(-1)
    entries: list[tuple[Array, ...]] = []
    while (left := rest.any(axis=(1, 2))).any():
        rest, places = rest[left], places[left]
        part = _held(rest, dot)
        turns = np.full(len(places), len(entries))
        entries.append((*np.divmod(places, steps.shape[2]), turns, part[:, 0]))
        rest = rest - part
    return held.reshape(steps.shape), Excess(*map(np.concatenate, zip(*entries, strict=True)))


def cost(panels: Array, run_length: int, dot: Dot) -> float:
    """Of one vector of sums, for weights like these: [panel, channel, ...]."""
    steps = by_steps(panels, run_length, dot)
    large = _too_large(steps.reshape(-1, dot.chain, dot.depth), dot).reshape(*steps.shape[:2], -1)
    again = np.minimum(large.sum(axis=1), dot.chain).sum() / len(panels)
    return float(steps.shape[2] * dot.step_cost(dot.chain) + again * cost_again(dot))


def cost_again(dot: Dot) -> float:
    return dot.step_cost(1) * _OVERHEAD


def _too_large(chains: Array, dot: Dot) -> Array:
    """For each of [chain, step, depth]. NumPy would be slow to reduce such short axes."""
    least, most = limits(dot.weights)
    large = np.zeros(len(chains), bool)
    if chains.dtype != dot.weights:
        outside = np.flatnonzero((chains < least) | (chains > most))
        large[outside // chains[0].size] = True
    if dot.widening:
        # A 16-bit sum takes the same pair from each step of a chain.
        terms = np.ascontiguousarray(chains.reshape(len(chains), -1).T, INT16)
        terms = terms.reshape(dot.chain, -1, 2, len(chains))
        total, sizes = (each.sum(axis=(0, 2), dtype=INT16) for each in (terms, np.abs(terms)))
        large |= (sizes + np.abs(total) > 2 * _BUDGET).any(axis=0)
    return large


def _held(chains: Array, dot: Dot) -> Array:
    """As much of each weight as the instruction sums exactly, whatever the data."""
    held = chains.astype(INT16).clip(*limits(dot.weights))
    if dot.widening:
        pairs = held.reshape(*held.shape[:2], -1, 2)
        spent = np.zeros((2, len(pairs), pairs.shape[2]), INT16)
        for step, position in np.ndindex(pairs.shape[1], 2):
            term = pairs[:, step, :, position]
            term[...] = term.clip(spent[0] - _BUDGET, _BUDGET - spent[1])
            spent += np.maximum([-term, term], 0)
    return held.astype(dot.weights)
