"""Runs a few Ascend instructions on each of several ranks."""

from dataclasses import replace

import numpy as np

from nnkiln.targets.ascend.chips import CHIPS
from nnkiln.targets.ascend.compiler.plan import Plan
from nnkiln.targets.ascend.memory import Space
from nnkiln.targets.ascend.program import Core, Task
from nnkiln.targets.ascend.simulator.execution import Execution
from nnkiln.targets.ascend.text import parse_program, show_program
from nnkiln.targets.ascend.verifier import verify


class Ranks:
    def __init__(self, count):
        self.count, self._plan, self._contents = count, Plan(CHIPS["910b"]), {}

    def holding(self, values, role="window"):
        """A tile of GM. `values` has a first axis for the ranks."""
        tile = self._plan.tensor(values.dtype, values.shape[1:], role=role)
        self._contents[tile] = values
        return tile

    def filled(self, dtype, *shape, value=0):
        return self.holding(np.full((self.count, *shape), value, dtype))

    def program(self, code):
        """`code` gives the instructions of a rank, each of which waits for the one before."""
        tasks = []
        for rank in range(self.count):
            for i, it in enumerate(code(rank)):
                core = Core("cpu" if it.opcode.core == "cpu" else "aiv")
                tasks.append(Task(f"t{i}", core, (it,), (f"t{i - 1}",) if i else (), rank))
        program = replace(self._plan.program(), tasks=tuple(tasks), ranks=self.count)
        return parse_program("\n".join(show_program(program)))

    def run(self, code, *tiles, seed=0):
        """What the tiles hold at the end, with a first axis for the ranks."""
        program = self.program(code)
        assert not verify(program)
        execution = Execution(program, [], seed)
        spaces = [Space(rank, None, "GM") for rank in range(self.count)]
        for tile, values in self._contents.items():
            for space in spaces:
                execution.memories.write(space, tile, values[space.rank])
        while execution.upcoming() is not None:
            execution.advance()
        return [np.stack([execution.memories.read(s, tile) for s in spaces]) for tile in tiles]
