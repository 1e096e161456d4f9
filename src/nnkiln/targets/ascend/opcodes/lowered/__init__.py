"""The graph-level opcodes, each with the executable instructions that it becomes."""

# ruff: noqa: F401
from nnkiln.targets.ascend.opcodes.lowered import cube, selections, views
