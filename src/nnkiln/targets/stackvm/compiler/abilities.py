"""What the real runtime of a dialect can do."""

from __future__ import annotations

from dataclasses import dataclass

from nnkiln.targets.stackvm.dialects import since
from nnkiln.targets.stackvm.instructions import instruction_set
from nnkiln.targets.stackvm.tensor_instructions import enumerations


class BlockedError(Exception):
    """Says why a node or an instruction cannot be written. Callers collect these."""


@dataclass(frozen=True, slots=True)
class Abilities:
    dialect: str

    def has(self, function: str) -> bool:
        return f"tensor.{function}" in instruction_set(self.dialect).opcodes

    def since(self, first: str) -> bool:
        return since(self.dialect, first)

    def require(self, function: str, operands: dict[str, object]) -> None:
        if not self.has(function):
            raise BlockedError(f"dialect {self.dialect} has no {function} instruction")
        word = operands.get("unary_op")
        if word and word not in enumerations(self.dialect)["unary_op"]:
            raise BlockedError(f"dialect {self.dialect} has no {word}")
