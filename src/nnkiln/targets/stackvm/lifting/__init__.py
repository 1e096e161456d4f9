"""Turns straight-line code into a core graph.

The code runs once, with numbers on the stack and with values of the graph in memory.
"""

from nnkiln.targets.stackvm.lifting.lifter import lift

__all__ = ["lift"]
