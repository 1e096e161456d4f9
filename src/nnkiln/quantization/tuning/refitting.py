"""Rounds weights and corrects biases so that each layer's results change least on the samples."""

from __future__ import annotations

import numpy as np

from nnkiln.ir.graph import Node
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import Array
from nnkiln.quantization.tuning import filters
from nnkiln.quantization.weights import MOST_WEIGHT

# Inputs further apart than this count as uncorrelated, which bounds memory and time.
_MOST_BLOCK = 576
# This share of the mean square is added to each input's own, against fitting the samples' chance.
_DAMPING = 0.02


class Moments:
    """Sums over the patches that one layer multiplies."""

    def __init__(self, node: Node) -> None:
        groups, _, depth = filters.matrices(node).shape
        self.blocks = ceil_div(depth, _MOST_BLOCK)
        self.width = ceil_div(depth, self.blocks)
        self.count = 0
        self.sums = np.zeros((groups, depth))
        self.products = np.zeros((groups * self.blocks, self.width, self.width), np.float32)

    def add(self, patches: Array) -> None:
        self.count += patches.shape[1]
        self.sums += np.ones(patches.shape[1], np.float32) @ patches
        blocks = self.split(patches)
        self.products += blocks.transpose(0, 2, 1) @ blocks

    @property
    def means(self) -> Array:
        return self.sums / max(self.count, 1)

    def split(self, rows: Array) -> Array:
        """[groups, rows, depth] as [groups by blocks, rows, width]."""
        if self.blocks == 1:
            return rows
        groups, count, depth = rows.shape
        padded = np.pad(rows, ((0, 0), (0, 0), (0, self.blocks * self.width - depth)))
        blocks = padded.reshape(groups, count, self.blocks, self.width).transpose(0, 2, 1, 3)
        return blocks.reshape(-1, count, self.width)

    def join(self, blocks: Array) -> Array:
        groups, depth = self.sums.shape
        rows = blocks.reshape(groups, self.blocks, -1, self.width).transpose(0, 2, 1, 3)
        return rows.reshape(groups, -1, self.blocks * self.width)[..., :depth]


def nearest(weights: Array) -> Array:
    steps = _steps(weights)
    return np.asarray(np.rint(weights / steps) * steps)


def compensated(weights: Array, moments: Moments) -> Array:
    """Rounds a column at a time, and lets the later ones make up for the errors of the earlier.

    With the inputs' products factored as U D U' for a unit upper triangle U, the error of the
    results is least when each column first takes on the earlier errors, weighted by U.
    """
    steps = _steps(weights)
    blocks = moments.split(weights / steps)
    squares = np.einsum("bii->bi", moments.products).astype(np.float64)
    order = np.argsort(-squares, axis=1, kind="stable")
    batch = np.arange(len(order))[:, None]
    backwards = order[:, ::-1]
    products = moments.products[batch[..., None], backwards[:, :, None], backwards[:, None, :]]
    damping = np.maximum(_DAMPING * squares.mean(axis=1), 1e-30)[:, None, None]
    lower = np.linalg.cholesky(products + damping * np.eye(moments.width))
    lower /= np.einsum("bii->bi", lower)[:, None, :].copy()
    feedback = lower[:, ::-1, ::-1].transpose(0, 2, 1).astype(np.float32, order="C")

    wanted = blocks.transpose(0, 2, 1)[batch, order]
    # The largest weight of a channel sets its scale, and so must stay as it is.
    pinned = np.abs(wanted) > MOST_WEIGHT - 0.01
    errors, chosen = np.zeros_like(wanted), np.empty_like(wanted)
    for at in range(moments.width):
        owed = (feedback[:, at : at + 1, :at] @ errors[:, :at])[:, 0]
        column = np.rint(wanted[:, at] + np.where(pinned[:, at], 0, owed))
        column = column.clip(-MOST_WEIGHT, MOST_WEIGHT)
        errors[:, at] = wanted[:, at] - column
        chosen[batch[:, 0], order[:, at]] = column
    return np.asarray(moments.join(chosen.transpose(0, 2, 1)) * steps)


def mean_error(exact: Array, rounded: Array, means: Array) -> Array:
    """What each result loses on average to the rounding of its weights."""
    return np.asarray(((exact - rounded) @ means[..., None])[..., 0])


def _steps(weights: Array) -> Array:
    steps = np.abs(weights).max(axis=2, keepdims=True) / MOST_WEIGHT
    return np.where(steps >= np.finfo(np.float32).tiny, steps, 1)
