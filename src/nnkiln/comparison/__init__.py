"""Where two models, or two ways to run one, differ."""

from __future__ import annotations

import itertools
import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from nnkiln.comparison.differences import severity
from nnkiln.comparison.interface import Link, link_inputs, link_outputs
from nnkiln.comparison.layerwise import Layerwise
from nnkiln.comparison.outputs import Outputs
from nnkiln.comparison.report import Comparison, Layer, Side
from nnkiln.comparison.running import Runner
from nnkiln.compiled import Shapes, as_tuple
from nnkiln.datasets import Sample, SampleSource, open_samples, read_truth
from nnkiln.errors import Error, OptionError, within
from nnkiln.executable import Executable
from nnkiln.float_mode import default_float_mode
from nnkiln.ir.types import Array
from nnkiln.limits import Limits, honoured
from nnkiln.model import Model, load, settings_for
from nnkiln.seeded import seeded_samples
from nnkiln.sources import Source

__all__ = ["Comparison", "compare"]

# One value for both sides, or one for each.
PerSide: TypeAlias = str | Sequence[str | None] | None
Both: TypeAlias = tuple[Sequence[Array], Sequence[Array]]

_RANDOM_SAMPLES = 8


@default_float_mode()
@honoured
def compare(
    a: Model | Source,
    b: Model | Source,
    samples: SampleSource | None = None,
    *,
    truth: str | os.PathLike[str] | Iterable[int] | None = None,
    labels: Mapping[int, str] | None = None,
    tolerance: float | None = None,
    target: PerSide = None,
    rounding: PerSide = "litert",
    cpu: PerSide = None,
    signature: PerSide = None,
    shapes: Shapes | None = None,
    layers: bool = True,
    reset: bool = False,
    progress: bool = False,
    limits: Limits | None = None,
) -> Comparison:
    """Run both models on the samples, or on seeded random inputs, and measure B against A.

    `target`, `rounding`, `cpu` and `signature` are those of `compile`, for both sides or as a pair.
    `truth` gives each sample's class, and `labels` the names of the classes. State carries over
    from one sample to the next, unless `reset`. Without `layers`, only the outputs are compared.
    """
    if tolerance is not None and not (
        isinstance(tolerance, numbers.Real) and 0 <= float(tolerance) < math.inf
    ):
        raise OptionError(f"tolerance must be a number from 0 up, such as 0.05, not {tolerance!r}")
    if truth is not None and samples is None:
        raise OptionError("true classes need the samples that they belong to")
    options = {"target": target, "rounding": rounding, "cpu": cpu, "signature": signature}
    runners = _runners((a, b), options, shapes)
    inputs = link_inputs(*runners)
    lead = _leading_side(runners, is_random=samples is None)
    classes, given = None, _random_samples(runners[lead])
    if samples is not None:
        opened = open_samples(samples, runners[lead].inputs, progress=progress)
        classes = None if truth is None else read_truth(truth, opened, labels)
        given = opened.passing("comparing")

    # The outputs come from the models as they are: showing a tensor may change what is fused.
    wholes = [runner.whole() for runner in runners]
    first = next(given)
    both = _for_both(first.arrays, lead, inputs)
    with within(first.name):
        links = link_outputs(*runners, *_results(wholes, both))
    outputs, notes = Outputs(links, classes), [*_notes(runners, inputs, links, reset)]
    layerwise = None
    try:
        layerwise = Layerwise(runners, both, inputs, links) if layers else None
    except Error as error:
        notes.append(f"only the outputs are compared: {' '.join(str(error).split())}")
    for sample in itertools.chain([first], given):
        if reset or not outputs.count:
            for whole in wholes:
                whole.reset()
            if layerwise:
                layerwise.reset()
        both = _for_both(sample.arrays, lead, inputs)
        with within(sample.name):
            outputs.add(*_results(wholes, both))
            if layerwise:
                layerwise.add(*both)

    found, reports = layerwise.layers() if layerwise else (), outputs.reports()
    worst = max((severity(y.difference) for y in reports), default=(False, 0.0))
    sides = [
        Side(each.model.name, each.model.format, each.target, each.rounding, outputs.accuracy(i))
        for i, each in enumerate(runners)
    ]
    return Comparison(
        a=sides[0],
        b=sides[1],
        samples=outputs.count,
        is_random=samples is None,
        outputs=reports,
        layers=found,
        first_difference=next(
            (x.index for x in found if x.accumulated and x.accumulated.differing), None
        ),
        ranking=_ranking(found),
        notes=tuple(notes),
        tolerance=None if tolerance is None else float(tolerance),
        is_within=None if tolerance is None else worst <= (False, float(tolerance)),
    )


def _runners(
    sources: Sequence[Model | Source], options: Mapping[str, PerSide], shapes: Shapes | None
) -> tuple[Runner, Runner]:
    if shapes is not None and not isinstance(shapes, Mapping):
        raise OptionError(f"shapes must be a dict from input names to shapes, not {shapes!r}")
    chosen = {name: _for_each_side(name, value) for name, value in options.items()}
    runners = []
    for side, source in enumerate(sources):
        model = source if isinstance(source, Model) else load(source)
        if chosen["signature"][side] is not None:
            model = model.for_signature(chosen["signature"][side])
        usual = model.code.target if model.code and model.code.obstacle else "native"
        target, rounding = chosen["target"][side] or usual, chosen["rounding"][side] or "litert"
        runners.append(Runner(model, target, rounding, chosen["cpu"][side], {}))
    a, b = _with_shapes(runners, shapes or {})
    a, b = a.shaped_like(b), b.shaped_like(a)
    a.require_sizes()
    b.require_sizes()
    return a, b


def _with_shapes(runners: Sequence[Runner], shapes: Shapes) -> list[Runner]:
    """Namesakes may differ in layout, so a shape goes only to those that it fits, if to any."""
    own: list[dict[str, Any]] = [{} for _ in runners]
    for name, shape in shapes.items():
        named = {
            i: x for i, each in enumerate(runners) for x in each.model.inputs if x.name == name
        }
        if not named:
            raise OptionError(f"shapes names {name!r}, which is an input of neither model")
        settings_for(runners[min(named)].model, "litert", {name: shape})  # checks its form
        for side in [i for i, x in named.items() if x.accepts(tuple(shape))] or named:
            own[side][name] = shape
    return [replace(runner, shapes=each) for runner, each in zip(runners, own, strict=True)]


def _for_each_side(option: str, value: PerSide) -> Sequence[Any]:
    if value is None or isinstance(value, str):
        return value, value
    if not isinstance(value, Sequence) or len(value) != 2:
        raise OptionError(f"{option} must be one value, or one for each model, not {value!r}")
    return value


def _leading_side(runners: Sequence[Runner], is_random: bool) -> int:
    """Samples are read for a float model, to lose nothing. Only a scale says what range to draw."""
    is_quantised = [any(x.scale is not None for x in each.inputs) for each in runners]
    is_float = [all(x.dtype.kind == "f" for x in each.inputs) for each in runners]
    suitable = is_quantised if is_random or not any(is_float) else is_float
    return suitable.index(True) if any(suitable) else 0


def _random_samples(runner: Runner) -> Iterator[Sample]:
    for index, arrays in enumerate(seeded_samples(runner.inputs, _RANDOM_SAMPLES)):
        yield Sample(f"random sample {index}", tuple(arrays))


def _for_both(arrays: Sequence[Array], lead: int, inputs: Sequence[Link]) -> Both:
    if lead == 0:
        return arrays, [x.pair.stored_b(x.pair.real_a(arrays[x.a])) for x in inputs]
    in_order = sorted(inputs, key=lambda link: link.a)
    return [x.pair.stored_a(x.pair.real_b(arrays[x.b])) for x in in_order], arrays


def _results(wholes: Sequence[Executable], both: Both) -> Both:
    return as_tuple(wholes[0](*both[0])), as_tuple(wholes[1](*both[1]))


def _ranking(layers: Sequence[Layer]) -> tuple[int, ...]:
    erring = {x.index: severity(x.own) for x in layers if x.own and x.own.differing}
    return tuple(sorted(erring, key=erring.__getitem__, reverse=True))


def _notes(
    runners: Sequence[Runner], inputs: Sequence[Link], outputs: Sequence[Link], reset: bool
) -> Iterator[str]:
    for noun, links in (("input", inputs), ("output", outputs)):
        for link in links:
            a, b = link.pair.a, link.pair.b
            if link.pair.order or (link.a != link.b and a.name != b.name):
                way = "with its axes reordered" if link.pair.order else "in another position"
                yield f"B's {noun} {b.name!r} is taken to be A's {a.name!r}, {way}"
    if any(runner.has_state for runner in runners) and not reset:
        yield "the samples run as one stream: state carries over from each to the next"
