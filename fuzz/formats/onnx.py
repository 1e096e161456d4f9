"""ONNX models of several nodes: control flow, functions, and the groups that the reader fuses."""

import warnings

from onnx import ModelProto

from fuzz.formats import _graphs, _onnx_edits, _onnx_models

CASES, QUICK_CASES = 6_000, 80
exercise = _graphs.exercise


def seeds():
    return [model.SerializeToString() for model in _onnx_models.own_models()]


def _attempt(data, edit, rng):
    # An edit finds nothing to change, or what an earlier edit has spoiled.
    try:
        with warnings.catch_warnings(action="ignore"):
            model = ModelProto.FromString(data)
            edit(model, rng)
    except (IndexError, TypeError, ValueError):
        return None
    return model.SerializeToString()


mutations = [_graphs.weighted_edit(_onnx_edits.EDITS, _attempt)]
