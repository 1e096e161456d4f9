"""Gathers a program: tensors in GM, and stages of tasks that share a layer's work."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from nnkiln.ir.sizes import rounded_up
from nnkiln.ir.types import Array, DType, Quantization
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.compiler.kernel import Finished, Kernel
from nnkiln.targets.ascend.memory import Memories, Space
from nnkiln.targets.ascend.program import Core, Program, Task, Tensor
from nnkiln.targets.ascend.tiles import Tile

_L2_LINE = 512


class Plan:
    """No bytes of GM are used twice, so a task waits only for those that write what it touches."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self._tensors: list[Tensor] = []
        self._tasks: list[Task] = []
        self._written: dict[str, list[tuple[int, int, str]]] = {}  # by tensor: from, to and task
        self._constants: dict[tuple[Tile, bytes], Tile] = {}
        self._free = self._stages = 0

    def tensor(
        self,
        dtype: DType,
        shape: Sequence[int],
        layout: str = "nd",
        role: str = "workspace",
        name: str = "",
        quantization: Quantization | None = None,
    ) -> Tile:
        key = f"{role[0]}{len(self._tensors)}"
        tile = Tile("GM", self._free, dtype, tuple(shape), layout, buffer=key)
        self._tensors.append(Tensor(role, name or key, tile, quantization=quantization))
        self._free = rounded_up(tile.end, _L2_LINE)
        return tile

    def constant(self, values: Array, layout: str = "nd") -> Tile:
        """Packed in the layout, and stored once however often it is asked for."""
        alone = Tile("GM", 0, values.dtype, values.shape, layout)
        memories = Memories(Program(self.chip, (Tensor("constant", "", alone),), ()))
        space = Space(0, None, "GM")
        memories.bytes_of(space)[:] = 0
        memories.write(space, alone, np.asarray(values))
        data = memories.bytes_of(space).tobytes()
        if (alone, data) not in self._constants:
            self._constants[alone, data] = self.tensor(
                values.dtype, values.shape, layout, "constant"
            )
            self._tensors[-1] = replace(self._tensors[-1], data=data)
        return self._constants[alone, data]

    def stage(self, name: str, kernels: Iterable[Kernel], comment: str = "") -> None:
        """Tasks that do not depend on each other, dealt to the cores in turn.

        If one overflows, none is added.
        """
        earlier: Finished = {}
        finished = [(kernel.core, kernel.finish(earlier)) for kernel in kernels]
        writes = []
        for number, (core, code) in enumerate(each for each in finished if each[1]):
            task_name = f"{name}{self._stages}.{number}"
            touched = _spans(tile for it in code for tile in (*it.inputs, *it.outputs))
            after = {
                writer: None
                for tensor, (start, end) in touched.items()
                for low, high, writer in self._written.get(tensor, ())
                if low < end and start < high
            }
            code = (replace(code[0], comment=comment), *code[1:])
            place = Core(core, number % self.chip.cores[core])
            self._tasks.append(Task(task_name, place, code, tuple(after)))
            writes.append((task_name, _spans(tile for it in code for tile in it.outputs)))
        for task_name, spans in writes:
            for tensor, span in spans.items():
                self._written.setdefault(tensor, []).append((*span, task_name))
        self._stages += 1

    def program(self) -> Program:
        return Program(self.chip, tuple(self._tensors), tuple(self._tasks))


def _spans(tiles: Iterable[Tile]) -> dict[str, tuple[int, int]]:
    spans: dict[str, tuple[int, int]] = {}
    for tile in tiles:
        if tile.memory == "GM":
            start, end = spans.get(tile.buffer, (tile.address, 0))
            spans[tile.buffer] = min(start, tile.address), max(end, tile.end)
    return spans
