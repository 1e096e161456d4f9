"""Runs a model on one sample of a folder, in this process or in another."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nnkiln.compiled import as_tuple
from nnkiln.datasets.folders import record_in
from nnkiln.datasets.preparing import prepare
from nnkiln.errors import Error
from nnkiln.executable import Executable
from nnkiln.input_files.fitting import Preparation
from nnkiln.inputs import TensorInfo
from nnkiln.ir.types import Array


class Scored(NamedTuple):
    name: str
    outcome: tuple[Array, ...] | Error
    choices: list[tuple[Path, str, str]]  # what a `Listener` is told


@dataclass(frozen=True, slots=True)
class Scorer:
    """It pickles, and so do its results."""

    run: Executable
    inputs: tuple[TensorInfo, ...]
    preparation: Preparation
    root: Path

    def __call__(self, name: str) -> Scored:
        choices: list[tuple[Path, str, str]] = []
        record = record_in(self.root, name)
        try:
            arrays = prepare(record, self.inputs, self.preparation, lambda *c: choices.append(c))
            self.run.reset()
            returned = self.run(*arrays)
        except Error as error:
            return Scored(name, error, choices)
        return Scored(name, as_tuple(returned), choices)
