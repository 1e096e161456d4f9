"""All the opcodes. Importing a family enters its rows in the table."""

# ruff: noqa: F401
from nnkiln.targets.ascend.opcodes import (
    copies,
    fixpipe,
    gather,
    layout,
    products,
    scatter,
    synchronization,
)
from nnkiln.targets.ascend.opcodes.table import OPCODES, instruction

__all__ = ["OPCODES", "instruction"]
