"""Calibrates a model, and keeps each further step only if it brings the outputs closer."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from nnkiln.datasets import Samples
from nnkiln.datasets.progress import with_progress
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
    best = candidates.made_by(recipe)
    steps = [x for x in _ORDER if (x not in skip if x in STEPS else method == "auto")]
    if steps:
        outputs = model.graph.outputs
        results = ([arrays[y] for y in outputs] for arrays in map(probe, seen.held))
        judge, count = Judge(samples.inputs, results), len(seen.held)

        def measured(step: str, rewritten: Rewritten) -> float:
            held = (
                with_progress(seen.held, f"trying {step}", count) if samples.progress else seen.held
            )
            return judge.decibels(with_entry_graph(model, rewritten.graph), held)

        to_beat = measured(recipe.method, best)
        on_trial(Trial(recipe.method, to_beat, True, count))
        for step in steps:
            changed = _with(recipe, step)
            if not candidates.differ(recipe, changed):
                continue
            candidate = candidates.made_by(changed)
            decibels = measured(step, candidate)
            if kept := decibels >= to_beat + _LEAST_GAIN_DB:
                recipe, best, to_beat = changed, candidate, decibels
            on_trial(Trial(step, decibels, kept, count))
    return replace(best, notes=(*best.notes, *seen.notes[:1]))


def _with(recipe: Recipe, step: str) -> Recipe:
    if step in STEPS:
        return recipe._replace(steps=recipe.steps | {step})
    return recipe._replace(method=step)
