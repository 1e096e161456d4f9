"""Chooses how a kernel's work is shared between threads. No sum is ever split."""

from __future__ import annotations

from collections.abc import Sequence

from nnkiln.targets.native.processors import Processor

# A smaller share takes no longer than its data takes to reach another core.
LEAST_SHARE_CYCLES = 2_000
# A model with less work in its shared kernels is over before a worker wakes.
LEAST_MODEL_CYCLES = 60_000
_TOLERATED_IMBALANCE = 1.15


def shares_for(cpu: Processor, cycles: float) -> int:
    return max(min(cpu.threads, int(cycles // LEAST_SHARE_CYCLES)), 1)


def shared_loop(counts: Sequence[float], shares: int) -> int:
    """The first loop that divides about as evenly as any."""
    longest = [-(-count // shares) / max(count, 1) if count > 1 else 1 for count in counts]
    return next(i for i, part in enumerate(longest) if part <= _TOLERATED_IMBALANCE * min(longest))
