"""The checker against brute force. conformance/ascend_mutations.py has every model and chip."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np

import nnkiln
from nnkiln import layers, pipeline
from nnkiln.targets.ascend.checker import check
from nnkiln.targets.ascend.chips import CHIPS
from nnkiln.targets.ascend.compiler import compile_program
from nnkiln.targets.ascend.compiler.synchronization import synchronize
from nnkiln.targets.ascend.opcodes import instruction
from nnkiln.targets.ascend.program import Core, Program, Task, Tensor
from nnkiln.targets.ascend.tiles import Tile
from support.ascend_mutations import is_harmless, verdicts
from support.outside import shared

F32 = np.dtype(np.float32)


def test_a_deletion_from_a_model_is_reported_or_harmless():
    graph = nnkiln.load(shared("models/mlperf_kws_int8.tflite")).graph
    core = layers.lower(graph, tuple(value.shape for value in graph.inputs), "litert")
    core, _ = pipeline.for_machine(core)
    program = compile_program(core, core, CHIPS["910b"])
    assert check(program) == []
    counts = Counter(verdicts(program, 40, random.Random(0)))
    assert counts["reported"] + counts["harmless"] == 40
    assert counts["reported"] >= 36


def random_program(chance):
    """Loads, vector work and stores on tiles that overlap in part, as the compiler orders them."""

    def tile():
        return Tile(
            "UB", 32 * chance.randrange(12), F32, (2, 8), strides=(chance.choice((8, 24)), 1)
        )

    def outside(row):
        return Tile("GM", 64 * row, F32, (2, 8))

    whole = Tile("UB", 0, F32, (16, 8))
    code = [instruction("UB_COPY_IN", whole, replace(whole, memory="GM"))]
    for row in range(8, 24):
        choices = (
            instruction("UB_COPY_IN", tile(), outside(0)),
            instruction("ADD", tile(), tile(), tile()),
            instruction("UB_COPY_OUT", outside(row), tile()),
        )
        code.append(chance.choice(choices))
    task = Task("t", Core("aiv"), synchronize(code, CHIPS["910b"], "aiv"))
    return Program(CHIPS["910b"], (Tensor("window", "w", Tile("GM", 0, F32, (48, 8))),), (task,))


def test_the_checker_agrees_with_brute_force_on_random_programs():
    chance, counts = random.Random(0), Counter()
    for _ in range(25):
        program = random_program(chance)
        assert is_harmless(program)
        assert check(program) == []
        counts += Counter(verdicts(program, 6, chance))
    assert counts.keys() == {"reported", "harmless"}
