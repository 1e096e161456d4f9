"""Post-training quantisation, as a rewrite of layer ops."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from nnkiln.compiled import Shapes
from nnkiln.datasets import open_samples
from nnkiln.errors import OptionError
from nnkiln.float_mode import default_float_mode
from nnkiln.ir.types import INT8, INT16
from nnkiln.limits import Limits, honoured
from nnkiln.model import Model, check_choice, load, settings_for
from nnkiln.quantization.compressing import compress
from nnkiln.quantization.keeping import Keep, kept_nodes
from nnkiln.quantization.planning import plan_for
from nnkiln.quantization.preparing import float_layers
from nnkiln.quantization.rewriting import (
    entry_graph,
    notes_on_other_signatures,
    with_entry_graph,
)
from nnkiln.quantization.tuning import METHODS, STEPS, Trial, tuned
from nnkiln.sources import Source

__all__ = ["METHODS", "SCHEMES", "STEPS", "Trial", "quantize"]

_ACTIVATIONS = {"int8": INT8, "int16x8": INT16}
SCHEMES = (*_ACTIVATIONS, "dynamic", "float16")


@default_float_mode()
@honoured
def quantize(
    model: Model | Source,
    samples: Any = None,
    *,
    scheme: str = "int8",
    calibration: str = METHODS[0],
    skip: Collection[str] = (),
    keep: Keep = (),
    io: str = "integer",
    shapes: Shapes | None = None,
    signature: str | None = None,
    progress: bool = False,
    on_trial: Callable[[Trial], None] | None = None,
    limits: Limits | None = None,
) -> Model:
    """A quantised copy of a float model. Its `notes` say what stayed float, and why.

    "int8" and "int16x8" need `samples`, a path or an iterable of inputs. "dynamic" and "float16"
    change only the weights, and keep float inputs and outputs.

    `calibration` is one of `METHODS`. Each of `STEPS` that is not in `skip` is tried on the
    samples, and kept if it helps. `on_trial` is told of each; by default the logger "nnkiln" is.

    `keep` names the layers that stay float, by number, by an output's name or a glob, or by type.
    One that ends in "=int16" gets int16 activations instead.
    """
    check_choice("scheme", scheme, SCHEMES)
    check_choice("calibration", calibration, METHODS)
    skipped = tuple(skip) if isinstance(skip, Collection) and not isinstance(skip, str) else (skip,)
    for step in skipped:
        check_choice("a step in skip", step, STEPS)
    check_choice("io", io, ("integer", "float"))
    source = model if isinstance(model, Model) else load(model)
    if signature is not None:
        source = source.for_signature(signature)
    layers = float_layers(source, shapes)
    kept = kept_nodes(source, layers, keep)
    if scheme not in _ACTIVATIONS:
        return compress(layers, scheme, kept)
    if samples is None:
        raise OptionError(f"the scheme {scheme!r} needs samples; 'dynamic' and 'float16' need none")
    dtype = _ACTIVATIONS[scheme]
    plan = plan_for(entry_graph(layers), dtype, kept, io == "integer")
    sizes = settings_for(source, "litert", shapes).shapes
    inputs = [replace(x, shape=shape) for x, shape in zip(layers.inputs, sizes, strict=True)]
    opened = open_samples(samples, inputs, progress=progress)
    report = on_trial or logging.getLogger("nnkiln").info
    rewritten = tuned(layers, plan, opened, calibration, skipped, report)
    notes = (*rewritten.notes, *notes_on_other_signatures(layers))
    return with_entry_graph(layers, rewritten.graph, notes)
