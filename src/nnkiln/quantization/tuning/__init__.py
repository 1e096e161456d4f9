"""Calibrates a model, and keeps each further step only if it brings the outputs closer."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from nnkiln.datasets import Samples
from nnkiln.model import Model
from nnkiln.quantization.planning import Plan
from nnkiln.quantization.rewriting import Rewritten, rewrite, with_entry_graph
from nnkiln.quantization.tuning.candidates import Candidates, Recipe
from nnkiln.quantization.tuning.judging import Judge
from nnkiln.quantization.tuning.observing import Probe, survey

METHODS = ("auto", "minmax", "percentile", "mse")
STEPS = ("bias", "rounding", "equalize", "readers")

# Each entry is measured on top of the earlier ones that were kept.
_ORDER = ("bias", "rounding", "equalize", "readers", "percentile", "mse")
_LEAST_GAIN_DB = 0.1


@dataclass(frozen=True, slots=True)
class Trial:
    """A method or a step, and the outputs' ratio of signal to noise with it."""

    step: str
    decibels: float
    kept: bool
    samples: int

    def __str__(self) -> str:
        return f"{self.step}: {self.decibels:.1f} dB, {'kept' if self.kept else 'not kept'}"


def tuned(
    model: Model,
    plan: Plan,
    samples: Samples,
    method: str,
    skip: Collection[str],
    on_trial: Callable[[Trial], None],
) -> Rewritten:
    if not plan.tensors:
        return rewrite(plan, {})
    probe = Probe(model, plan.tensors, samples.inputs)
    logits = [node.inputs[0] for node in plan.graph.nodes if node.op == "SOFTMAX"]
    seen = survey(probe, samples, logits)
    candidates = Candidates(plan, probe, samples, seen)
    recipe = Recipe("minmax" if method == "auto" else method)
    if steps := [x for x in _ORDER if (x not in skip if x in STEPS else method == "auto")]:
        results = ([arrays[y] for y in model.graph.outputs] for arrays in map(probe, seen.held))
        judge = Judge(samples.inputs, results)

        def measure(step: str, recipe: Recipe) -> float:
            quantized = with_entry_graph(model, candidates.made_by(recipe).graph)
            return judge.decibels(quantized, seen.passing(f"trying {step}"))

        def report(step: str, decibels: float, kept: bool) -> None:
            on_trial(Trial(step, decibels, kept, len(seen.held)))

        recipe = _search(recipe, steps, candidates, measure, report)
    best = candidates.made_by(recipe)
    return replace(best, notes=(*best.notes, *seen.notes))


def _search(
    best: Recipe,
    steps: list[str],
    candidates: Candidates,
    measure: Callable[[str, Recipe], float],
    report: Callable[[str, float, bool], None],
) -> Recipe:
    """A step that failed gets a second try, since a larger error may have hidden its effect."""
    to_beat, tried = measure(best.method, best), {best}
    report(best.method, to_beat, True)
    for step in (*steps, *(x for x in steps if x in STEPS)):
        recipe = _with(best, step)
        if recipe in tried or not candidates.differ(best, recipe):
            continue
        tried.add(recipe)
        decibels = measure(step, recipe)
        if kept := decibels >= to_beat + _LEAST_GAIN_DB:
            best, to_beat = recipe, decibels
        report(step, decibels, kept)
    return best


def _with(recipe: Recipe, step: str) -> Recipe:
    if step in STEPS:
        return recipe._replace(steps=recipe.steps | {step})
    return recipe._replace(method=step)
