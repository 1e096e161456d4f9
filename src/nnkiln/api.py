"""The whole interface under one name. Importing it imports the compiler."""

from nnkiln.executable import Executable, compile
from nnkiln.inputs import TensorInfo
from nnkiln.layers.custom import CustomOp, register_custom_op
from nnkiln.limits import Limits
from nnkiln.model import Model, export, graph_at, load
from nnkiln.sources import Source

__all__ = [
    "CustomOp",
    "Executable",
    "Limits",
    "Model",
    "Source",
    "TensorInfo",
    "compile",
    "export",
    "graph_at",
    "load",
    "register_custom_op",
]
