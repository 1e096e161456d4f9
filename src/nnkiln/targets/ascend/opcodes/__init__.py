"""All the opcodes. Importing a family enters its rows in the table."""

# ruff: noqa: F401
from nnkiln.targets.ascend.opcodes import (
    arithmetic,
    casts,
    copies,
    experts,
    fixpipe,
    gather,
    generation,
    layout,
    lowered,
    markers,
    products,
    quantization,
    reductions,
    scatter,
    selection,
    shmem,
    sorting,
    synchronization,
    unary,
)
from nnkiln.targets.ascend.opcodes.table import OPCODES, instruction

__all__ = ["OPCODES", "instruction"]
