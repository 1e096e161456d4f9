"""Sum a vector over several simulated Ascend devices, so that each ends with the whole sum.

    python examples/ascend/all_reduce.py --ranks 4 --save all_reduce.tile
    nnkiln check all_reduce.tile

The vector is cut into pieces, which the ranks own in turn. Every rank sends each piece to its
owner. The owner adds them in the order of the ranks, and sends the sum to all. So the result has
the same bits on every rank, whichever message arrives first.
"""

from dataclasses import replace

import command_line
import numpy as np

import nnkiln
from nnkiln.targets.ascend.chips import CHIPS
from nnkiln.targets.ascend.compiler.kernel import Kernel
from nnkiln.targets.ascend.compiler.plan import Plan
from nnkiln.targets.ascend.opcodes import instruction
from nnkiln.targets.ascend.opcodes.indexing import at, sliced
from nnkiln.targets.ascend.program import Core, Task

LARGEST_PIECE = 4096  # elements, so that a few fit in UB


def build(ranks, length, chip="910b"):
    plan = Plan(CHIPS[chip])

    def tensor(role, name, dtype, *shape):
        return replace(plan.tensor(np.dtype(dtype), shape, role=role, name=name), buffer=name)

    vector = tensor("input", "vector", np.float32, length)
    result = tensor("output", "sum", np.float32, length)
    inbox = tensor("window", "inbox", np.float32, ranks, length)  # a row for each sender
    sums = tensor("window", "sums", np.float32, length)
    senders = tensor("window", "senders", np.int32, 1)  # each signal counts the ranks that are done
    adders = tensor("window", "adders", np.int32, 1)

    size = min(LARGEST_PIECE, -(-length // ranks))
    pieces = [(0, start, min(size, length - start)) for start in range(0, length, size)]

    def send(rank):
        for number, piece in enumerate(pieces):
            place = replace(sliced(at(inbox, rank), *piece), rank=number % ranks)
            yield instruction("SHMEM_PUT", place, sliced(vector, *piece))
        yield from tell_all(senders)

    def add(rank):
        kernel = Kernel(plan.chip, "aiv")  # It finds the addresses in UB, and adds the flags.
        for piece in pieces[rank::ranks]:
            total = load(kernel, "total", sliced(at(inbox, 0), *piece))
            for sender in range(1, ranks):
                term = load(kernel, "term", sliced(at(inbox, sender), *piece))
                kernel.emit("ADD", total, total, term)
            for peer in range(ranks):
                kernel.emit("SHMEM_STORE", replace(sliced(sums, *piece), rank=peer), total)
        yield from kernel.finish()
        yield from tell_all(adders)

    def tell_all(signal):
        # The scalar pipe works in order, so a signal cannot overtake the data.
        for peer in range(ranks):
            yield instruction("SHMEM_SIGNAL", replace(signal, rank=peer), value=1, atomic="add")

    def wait(signal):
        yield instruction("SHMEM_WAIT_UNTIL", (), signal, value=ranks)

    tasks = []
    for rank in range(ranks):
        previous = ()
        for name, core, code in (
            ("send", "aiv", send(rank)),
            ("wait_for_pieces", "cpu", wait(senders)),
            ("add", "aiv", add(rank)),
            ("wait_for_sums", "cpu", wait(adders)),
            ("collect", "aiv", [instruction("SHMEM_GET", result, sums)]),
        ):
            tasks.append(Task(name, Core(core), tuple(code), previous, rank))
            previous = (name,)
    return replace(plan.program(), tasks=tuple(tasks), ranks=ranks)


def load(kernel, name, source):
    buffer = kernel.allocate(name, "UB", source.dtype, source.shape, copies=2)
    return kernel.emit("SHMEM_LOAD", buffer, source)


def check(model, ranks, length):
    vectors = np.random.default_rng(0).standard_normal((ranks, length), np.float32)
    # With one rank, inputs and outputs have no axis for the ranks.
    sums = nnkiln.compile(model, target="ascend")(vectors.reshape(model.inputs[0].shape))
    error = np.abs(sums - vectors.sum(axis=0, dtype=np.float64)).max()
    print(f"ranks: {ranks}, largest difference from NumPy's sum: {error:.2g}")


if __name__ == "__main__":
    command_line.run(__doc__, build, check, size="length", default=10_000, help="of the vector")
