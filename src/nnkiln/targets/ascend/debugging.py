"""A tile program under the debugger, which takes tasks for functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from nnkiln.ir.types import Array
from nnkiln.targets.ascend.memory import Space, space_of
from nnkiln.targets.ascend.ordering import Step
from nnkiln.targets.ascend.program import Program
from nnkiln.targets.ascend.simulator.execution import Execution
from nnkiln.targets.ascend.text import show_instruction
from nnkiln.targets.ascend.tiles import Tile
from nnkiln.targets.machine import Position
from nnkiln.targets.tokens import with_comment


class TileProcess:
    """Of the instructions that may go next, it takes the one that is first in the file."""

    def __init__(self, program: Program, inputs: Sequence[Array]) -> None:
        self._program, self._execution = program, Execution(program, inputs)
        # What each core wrote last to each of its buffers, and with its last instruction.
        self._written: dict[tuple[int, str], dict[str, tuple[Space, Tile]]] = {}
        self._next = self._upcoming()

    def frames(self) -> Sequence[Position]:
        return [_position(self._next)] if self._next else []

    def mnemonics(self) -> Mapping[Position, str]:
        steps = self._execution.ordering.steps
        return {_position(s): s.instruction.opcode.name.lower() for s in steps if s.instruction}

    def instruction(self) -> str:
        assert self._next and self._next.instruction
        layer = self._next.instruction.comment or self._next.task.instructions[0].comment
        return with_comment(show_instruction(self._next.instruction), layer)

    def step(self) -> None:
        assert self._next
        written = self._written.setdefault(_core(self._next), {})
        touches = [t for t in self._execution.advance() if t.how in ("write", "signal")]
        for number, touch in enumerate(touches):
            written[f"wrote{number}"] = touch.space, touch.tile
            if touch.tile.buffer and touch.tile.memory != "GM":
                written[touch.tile.buffer] = touch.space, touch.tile
        self._next = self._upcoming()

    def values(self) -> Mapping[str, Any]:
        gm = Space(self._next.task.rank if self._next else 0, None, "GM")
        tensors = (tensor for tensor in self._program.tensors if tensor.role != "constant")
        places = {tensor.name: (gm, tensor.tile) for tensor in tensors}
        if self._next and self._next.instruction:
            places |= self._written.get(_core(self._next), {})
            for number, tile in enumerate(self._next.instruction.inputs):
                places[f"operand{number}"] = space_of(tile, self._next.task, self._program), tile
        return {name: self._execution.memories.read(*place) for name, place in places.items()}

    def outputs(self) -> Sequence[Array]:
        return self._execution.outputs()

    def _upcoming(self) -> Step | None:
        while (number := self._execution.upcoming()) is not None:
            if (step := self._execution.ordering.steps[number]).instruction:
                return step
            self._execution.advance()
        return None


def _position(step: Step) -> Position:
    rank = f"{step.task.rank}/" if step.task.rank else ""
    return Position(f"{rank}{step.task.name}", step.position)


def _core(step: Step) -> tuple[int, str]:
    return step.task.rank, str(step.task.core)
