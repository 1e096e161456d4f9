"""The way from a core graph to a native program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from nnkiln import limits
from nnkiln.core.evaluate import Variables
from nnkiln.ir.graph import Graph
from nnkiln.ir.types import Array
from nnkiln.targets.native import processors
from nnkiln.targets.native.code.compiler import Compiler
from nnkiln.targets.native.forms import flushing_mode, fused_form, legal_form
from nnkiln.targets.native.linking import Image, link
from nnkiln.targets.native.planning import (
    Action,
    Observer,
    first_values,
    plan_actions,
    variables_of,
)
from nnkiln.targets.native.processors import Processor
from nnkiln.targets.native.runtime.binding import bind
from nnkiln.targets.native.runtime.pool_layout import MOST_THREADS
from nnkiln.targets.native.samples import sample_by_sample
from nnkiln.targets.program import Binary, Program

# A model that touches less memory than this is over before another thread could use the GIL.
_BYTES_WORTH_RELEASING_THE_GIL = 16 << 10

# Adds calls of its own to a plan, and shows their kernels to the observer.
Instrument: TypeAlias = Callable[[Sequence[Action], Observer], list[Action]]


def compile_graph(
    graph: Graph,
    cpu: str | None = None,
    state: Variables | None = None,
    strict: bool = False,
    threads: int = 1,
    *,
    instrument: Instrument | None = None,
) -> Program:
    """The program keeps its variables in the arrays of `state`, and adds those that it lacks."""
    processor = replace(processors.runnable(cpu), strict=strict, threads=min(threads, MOST_THREADS))
    with Compiler(processor.machine) as compiler:
        image = build_image(graph, processor, compiler.add, instrument, polls=True)
        code = compiler.finish(*image.callers)
    held = sum(x.nbytes for x in (*(y.type for y in graph.outputs), *variables_of(graph).values()))
    limits.check("arena_bytes", image.arena_bytes + held, "the bytes of its arena and outputs")
    variables = variable_arrays(graph, image, {} if state is None else state)
    inputs, outputs = ([x.type for x in values] for values in (graph.inputs, graph.outputs))
    weights = (image.weights, *image.borrowed)
    touched = sum(x.nbytes for x in weights) + sum(x.nbytes for x in (*inputs, *outputs))
    is_long = touched + image.arena_bytes >= _BYTES_WORTH_RELEASING_THE_GIL or image.polls
    binary = Binary(
        code.objects,
        image.functions[-1].name,
        image.weights,
        image.arena_bytes,
        image.failures,
        inputs,
        outputs,
        image.variables,
        is_long,
        image.threads,
        image.polls,
    )
    call = bind(binary, variables, code, image.borrowed)
    stands_alone = not (image.borrowed or code.callees)
    return Program(call, image.arena_bytes, binary if stands_alone else None)


def build_image(
    graph: Graph,
    cpu: Processor,
    on_kernel: Observer = lambda _: None,
    instrument: Instrument | None = None,
    polls: bool = False,
) -> Image:
    """With `polls`, Python can stop the loops."""
    graph = legal_form(graph, cpu)
    actions = plan_actions(fused_form(sample_by_sample(graph, cpu), cpu), cpu, on_kernel)
    actions = instrument(actions, on_kernel) if instrument else actions
    tensors = len(graph.inputs) + len(graph.outputs)
    return link(actions, cpu, tuple(variables_of(graph)), flushing_mode(graph, cpu), tensors, polls)


def variable_arrays(graph: Graph, image: Image, state: Variables) -> list[Array]:
    """Where the variables are kept, in the order that the code expects them in."""
    for name, first in first_values(graph).items():
        state.setdefault(name, first)
    return [state[name] for name in image.variables]
