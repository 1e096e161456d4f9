"""The meanings of the tensor functions, in core ops. The interpreter and the lifter share them.

`plan` gives the `Step` of an instruction: the interpreter runs it, and the lifter inlines its
graph. `call` has no graph of its own, and `call_windows` says what it passes.
"""

from nnkiln.targets.stackvm.tensors import (  # noqa: F401 - they fill the table
    detection,
    elementwise,
    indexing,
    movement,
    products,
    reductions,
)
from nnkiln.targets.stackvm.tensors.steps import Step, call_windows, plan, remembering_plan
from nnkiln.targets.stackvm.tensors.table import Setting
from nnkiln.targets.stackvm.tensors.windows import Window

__all__ = ["Setting", "Step", "Window", "call_windows", "plan", "remembering_plan"]
