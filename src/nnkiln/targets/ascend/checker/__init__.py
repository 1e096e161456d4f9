"""Finds races, deadlocks, misused flags and reads of unwritten memory."""

from __future__ import annotations

from collections.abc import Sequence

from nnkiln.ir.types import Array
from nnkiln.limits import Limits
from nnkiln.targets.ascend.checker.analysis import Analysis
from nnkiln.targets.ascend.program import Program
from nnkiln.targets.ascend.verifier import verify
from nnkiln.targets.machine import Finding


def check(
    program: Program,
    limits: Limits = Limits(),  # noqa: B008 - frozen
    inputs: Sequence[Array] | None = None,
) -> list[Finding]:
    """The verifier's findings, or if it has none, those about the order of events.

    Values are computed only where accesses depend on them: from `inputs`, or else from zeros.
    """
    return verify(program, limits) or Analysis(program, inputs).findings()
