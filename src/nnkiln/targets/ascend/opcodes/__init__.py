"""All the opcodes. Importing a family enters its rows in the table."""

# ruff: noqa: F401
from nnkiln.targets.ascend.opcodes import (
    arithmetic,
    casts,
    copies,
    fixpipe,
    gather,
    generation,
    layout,
    products,
    reductions,
    scatter,
    selection,
    sorting,
    synchronization,
    unary,
)
from nnkiln.targets.ascend.opcodes.table import OPCODES, instruction

__all__ = ["OPCODES", "instruction"]
