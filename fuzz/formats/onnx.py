"""ONNX models of several nodes: control flow, functions, and the groups that the reader fuses."""

import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from onnx import ModelProto

from fuzz import doors, exercising
from fuzz.damage import pick
from fuzz.formats import _onnx_edits, _onnx_models
from fuzz.formats._editing import weighted_edit

CASES, QUICK_CASES = 6_000, 80


def seeds():
    return [model.SerializeToString() for model in _onnx_models.own_models()]


def exercise(data, rng):
    """Beside a file of external data, and with other sizes on the free axes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(data)
        Path(folder, "weights.bin").write_bytes(bytes(range(256)))
        model = exercising.load(Path(folder, "model.onnx"))
        doors.try_another_use(data, model, rng)
        executable = exercising.compile(model, target=pick(rng, ["native"] * 7 + ["reference"]))
        sized = [_with_other_sizes(x, rng) for x in model.inputs]
        inputs = exercising.random_inputs(SimpleNamespace(inputs=sized), rng)
        if inputs is not None:
            executable(*inputs)
    return inputs is not None


def _with_other_sizes(x, rng):
    free = x.free_axes
    shape = [pick(rng, [0, 1, 2, 3]) if axis in free else n for axis, n in enumerate(x.shape)]
    return replace(x, shape=(2, 3, 2, 2)[: rng.integers(5)] if x.unknown_rank else tuple(shape))


def _attempt(data, edit, rng):
    # An edit finds nothing to change, or what an earlier edit has spoiled.
    try:
        with warnings.catch_warnings(action="ignore"):
            model = ModelProto.FromString(data)
            edit(model, rng)
    except (IndexError, TypeError, ValueError):
        return None
    return model.SerializeToString()


mutations = [weighted_edit(_onnx_edits.EDITS, _attempt)]
