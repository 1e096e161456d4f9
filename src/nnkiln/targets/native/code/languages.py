"""The languages that the builder's functions are printed in."""

from __future__ import annotations

from nnkiln.targets.native.code import c_text, llvm_text
from nnkiln.targets.native.code.builder import Function
from nnkiln.targets.native.code.llvm_text import Printed

_PRINTERS = {"c": c_text.print_function, "llvm": llvm_text.print_function}


def print_in(language: str, function: Function, name: str | None = None) -> Printed:
    return _PRINTERS[language](function, name)
