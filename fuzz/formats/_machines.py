"""What the commands and the API do with the program of any machine."""

import numpy as np

import nnkiln
from fuzz import exercising
from fuzz.exercising import refusals
from nnkiln.formats.text import decoded
from nnkiln.targets.machine import Options
from nnkiln.targets.machines import machine_for

LIMITS = nnkiln.Limits(depth=8, memory=1 << 23, steps=500)
IMPORTS = {"host": abs, "halve": abs, "ecall_7": max, "ecall_8": lambda: 0.25, "ecall_9": int}
OPTIONS = Options(imports=IMPORTS, limits=LIMITS)


def listing(target, data):
    return "\n".join(machine_for(target).disassemble(data, OPTIONS))


def assembled(target, text):
    return machine_for(target).assemble(text, OPTIONS)


def attempted(mutation):
    """A mutation that ends in what cannot be written leaves the file as it was."""

    def attempt(data, rng):
        with refusals():
            return mutation(data, rng)
        return data

    return attempt


def through_text(target, mutation):
    return attempted(lambda data, rng: assembled(target, mutation(listing(target, data), rng)))


def assembling(target, exercise):
    """The `exercise` for the assembly text."""
    return lambda data, rng: exercise(assembled(target, decoded(data)), rng)


def inspect(target, data):
    """Returns whether `check` lets it pass."""
    with refusals():
        text = listing(target, data)
        assert text.replace("\n", "").isprintable(), "a listing could act on a terminal"
        assembled(target, text)
    with refusals():
        return all(finding.is_warning for finding in machine_for(target).check(data, OPTIONS))
    return False


def interpret(target, data, rng):
    """The model, the inputs and the outputs. The last two are None if the inputs would be huge."""
    is_sound = inspect(target, data)
    model = exercising.load(data)
    try:
        run = exercising.compile(model, target=target, imports=IMPORTS, limits=LIMITS)
    except nnkiln.FormatError as error:
        assert not is_sound, f"`check` misses this: {error}"
        raise
    if (inputs := exercising.random_inputs(model, rng)) is None:
        return model, None, None
    if rng.random() < 0.15:
        with refusals():
            _debug(machine_for(target).start(data, inputs, OPTIONS))
    return model, inputs, outputs_of(run, inputs)


def outputs_of(run, inputs):
    results = run(*inputs)
    return [results] if isinstance(results, np.ndarray) else list(results or ())


def _debug(process):
    process.mnemonics()
    while process.frames():
        process.instruction()
        process.values()
        process.step()
    process.values()
    process.outputs()


def _core_graphs():
    """The smallest case of each core op."""
    from support.stackvm_cases import OPS  # Building them takes long.

    by_size = sorted(OPS, key=lambda case: -sum(x.size for x in case.inputs))
    return [case.graph for case in {case.op: case for case in by_size}.values()]


def compiled_seeds(target, most_bytes):
    files = []
    for graph in _core_graphs():
        with refusals():
            files.append(machine_for(target).write(graph, graph, Options()).data)
    return [data for data in files if len(data) <= most_bytes]
