"""The errors of running code, in the same words on every machine."""

from __future__ import annotations

from nnkiln.errors import ExecutionError
from nnkiln.limits import Limits, remedy
from nnkiln.targets.machine import Position

STEPS_PER_CLOCK = 16  # instructions between two looks at the timeout


def located(
    error: Exception, position: Position, mnemonic: str, layer: str | None = None
) -> ExecutionError:
    place = f"{position}, from {layer}" if layer else str(position)
    # A core op of the same name begins its message with it too.
    reason = str(error).removeprefix(f"{mnemonic}: ") or "out of memory"
    return ExecutionError(f"{place}: {mnemonic}: {reason}")


def too_many_steps(limits: Limits) -> ExecutionError:
    return ExecutionError(f"the limit of {limits.steps:,} steps is reached; {remedy('steps')}")


def check_depth(calls: int, limits: Limits) -> None:
    """Before one more call begins."""
    if calls >= limits.depth:
        raise ExecutionError(
            f"the limit of {limits.depth} calls in progress is reached; {remedy('depth')}"
        )
