"""Run a mixture-of-experts layer whose experts are spread over several simulated Ascend devices.

    python examples/ascend/mixture_of_experts.py --ranks 4 --save experts.tile
    nnkiln check experts.tile

The inputs are each rank's tokens, a router's choice of experts and scales for each token, and the
weights of the rank's own experts. A token's result is the sum of scale * relu(token @ up) @ down
over its experts. Dispatch sends the tokens to their experts, the cube computes, and combine brings
the results back.
"""

from dataclasses import replace

import command_line
import numpy as np

import nnkiln
from nnkiln.targets.ascend.chips import CHIPS
from nnkiln.targets.ascend.compiler.kernel import Kernel
from nnkiln.targets.ascend.compiler.plan import Plan
from nnkiln.targets.ascend.opcodes import instruction
from nnkiln.targets.ascend.opcodes.experts import FLAG_WORDS
from nnkiln.targets.ascend.opcodes.indexing import at, sliced
from nnkiln.targets.ascend.program import Core, Task

EXPERTS = 2  # on each rank
TOP_K = 2  # experts for each token
WIDTH, HIDDEN = 32, 64  # Small enough that an expert's weights fit in L0B.
ROWS_AT_ONCE = 64
F16, F32, I32 = map(np.dtype, (np.float16, np.float32, np.int32))


def build(ranks, tokens, chip="910b"):
    plan = Plan(CHIPS[chip])

    def tensor(role, name, dtype, *shape):
        return replace(plan.tensor(dtype, shape, role=role, name=name), buffer=name)

    x = tensor("input", "tokens", F16, tokens, WIDTH)
    choices = tensor("input", "choices", I32, tokens, TOP_K)
    scales = tensor("input", "scales", F32, tokens, TOP_K)
    up = tensor("input", "up", F16, EXPERTS, WIDTH, HIDDEN)
    down = tensor("input", "down", F16, EXPERTS, HIDDEN, WIDTH)
    y = tensor("output", "mixed", F16, tokens, WIDTH)

    # What other ranks write. An expert has room for every choice of every rank.
    slots = tokens * TOP_K
    inbox = tensor("window", "inbox", F16, EXPERTS, ranks, slots, WIDTH)
    inbox_origins = tensor("window", "inbox_origins", I32, EXPERTS, ranks, slots, 3)
    flags = tensor("window", "flags", I32, EXPERTS, ranks, FLAG_WORDS)
    returned = tensor("window", "returned", F16, tokens, TOP_K, WIDTH)
    returns = tensor("window", "returns", I32, tokens)

    # The cube's work has a fixed size, so it also takes the rows that no token fills. They are in a
    # window because that starts as zeros.
    batch = tensor("window", "batch", F16, EXPERTS, ranks * slots, WIDTH)
    origins = tensor("workspace", "origins", I32, EXPERTS, ranks * slots, 3)
    totals = tensor("workspace", "totals", I32, EXPERTS, 1, ranks)
    counts = tensor("workspace", "counts", I32, EXPERTS, 1)
    results = tensor("workspace", "results", F16, EXPERTS, ranks * slots, WIDTH)

    def dispatch():
        yield instruction("SEND_TO_ROUTING_EXPERT", (inbox, inbox_origins), x, choices)
        yield instruction("DISPATCH_SET_FLAG", flags, choices)

    def receive(e):
        # Each expert is packed by itself, so that its rows start at an address that is known.
        total = at(totals, e)
        yield instruction("FFN_SCHED", total, sliced(flags, 0, e))
        yield instruction("FFN_BATCHING", at(batch, e), sliced(inbox, 0, e), total)
        yield instruction("FFN_COMBINEINFO", at(origins, e), sliced(inbox_origins, 0, e), total)
        yield instruction("FFN_VALIDCNT", at(counts, e), total)

    def compute(e):
        return feed_forward(plan.chip, *(at(each, e) for each in (results, batch, up, down)))

    def send_back(e):
        packed = (at(each, e) for each in (results, origins, counts))
        yield instruction("MOE_DISTRIBUTED_COMBINE_SEND", (returned, returns), *packed)

    def combine():
        yield instruction("MOE_DISTRIBUTED_COMBINE_RECEIVE", y, returned, scales, returns)

    def task(name, kind, number, code, *after):
        return Task(name, Core(kind, number % plan.chip.cores[kind]), tuple(code), after)

    # A core takes its tasks in this order, so one that blocks never holds up what it waits for.
    experts = range(EXPERTS)
    tasks = [
        task("dispatch", "aiv", 0, dispatch()),
        *(task(f"receive{e}", "aiv", e, receive(e)) for e in experts),
        *(task(f"expert{e}", "aic", e, compute(e), f"receive{e}") for e in experts),
        *(task(f"send_back{e}", "aiv", e, send_back(e), f"expert{e}") for e in experts),
        task("combine", "aiv", 0, combine()),
    ]
    on_every_rank = (replace(each, rank=rank) for rank in range(ranks) for each in tasks)
    return replace(plan.program(), tasks=tuple(on_every_rank), ranks=ranks)


def feed_forward(chip, results, batch, up, down):
    kernel = Kernel(chip, "aic")  # It finds the addresses on the chip, and adds the flags.

    def move(opcode, name, memory, source, **attrs):
        target = kernel.allocate(name, memory, F16, source.shape, copies=2)
        return kernel.emit(opcode, target, source, **attrs)

    def multiply(rows, weights):
        sums = kernel.allocate("sums", "L0C", F32, (rows.shape[0], weights.shape[1]), copies=2)
        return kernel.emit("A_MUL_B", sums, move("L1_TO_L0A", "left", "L0A", rows), weights)

    up, down = (
        move("L1_TO_L0B", name, "L0B", move("L1_COPY_IN", "weights", "L1", weights))
        for name, weights in (("up", up), ("down", down))
    )
    for start in range(0, batch.shape[0], ROWS_AT_ONCE):
        part = 0, start, min(ROWS_AT_ONCE, batch.shape[0] - start)
        rows = move("L1_COPY_IN", "rows", "L1", sliced(batch, *part))
        hidden = move("L0C_TO_L1", "hidden", "L1", multiply(rows, up), relu=True)
        kernel.emit("L0C_COPY_OUT", sliced(results, *part), multiply(hidden, down))
    return kernel.finish()


def random_inputs(ranks, tokens, rng):
    """Each has a first axis for the ranks."""
    scores = rng.random((ranks, tokens, ranks * EXPERTS), F32)
    choices = np.argsort(-scores)[..., :TOP_K]
    scales = np.take_along_axis(scores, choices, -1)
    return [
        rng.normal(size=(ranks, tokens, WIDTH)).astype(F16),
        choices.astype(I32),
        scales / scales.sum(-1, keepdims=True),
        rng.normal(0, WIDTH**-0.5, (ranks, EXPERTS, WIDTH, HIDDEN)).astype(F16),
        rng.normal(0, HIDDEN**-0.5, (ranks, EXPERTS, HIDDEN, WIDTH)).astype(F16),
    ]


def dense(x, choices, scales, up, down):
    """Every expert on every token, in float64."""
    up, down = (each.reshape(-1, *each.shape[2:]).astype(np.float64) for each in (up, down))
    hidden = np.maximum(np.einsum("rtw,ewh->rteh", x, up), 0)
    gates = np.einsum("rtk,rtke->rte", scales, np.eye(len(up))[choices])
    return np.einsum("rte,rteh,ehw->rtw", gates, hidden, down)


def check(model, ranks, tokens):
    inputs = random_inputs(ranks, tokens, np.random.default_rng(0))
    # With one rank, inputs and outputs have no axis for the ranks.
    fitted = (each.reshape(info.shape) for each, info in zip(inputs, model.inputs, strict=True))
    error = np.abs(nnkiln.compile(model, target="ascend")(*fitted) - dense(*inputs)).max()
    print("tokens at each expert:", *np.bincount(inputs[1].flat, minlength=ranks * EXPERTS))
    print(f"ranks: {ranks}, largest difference from the dense computation: {error:.2g}")


if __name__ == "__main__":
    command_line.run(__doc__, build, check, size="tokens", default=16, help="on each rank")
