"""Whole models through their files. conformance/ascend_models.py has every model on every chip."""

from dataclasses import replace

import numpy as np
import pytest

import nnkiln
from nnkiln.targets.ascend.machine import MACHINE, runnable
from nnkiln.targets.ascend.simulator.execution import run
from nnkiln.targets.machine import Options
from support.outside import shared


@pytest.mark.parametrize(
    ("source", "chip", "tolerance"),
    [
        ("models/mlperf_resnet_f32.tflite", "910b", 1e-3),
        ("models/mlperf_ad_f32.tflite", "kirin9030", 1e-3),
        ("samples/circle/llama_block/model.circle", "950", 1e-3),
        ("models/mlperf_kws_int8.tflite", "kirin9030", 0),
        ("models/mlperf_ad_int8.tflite", "910b", 0),
    ],
)
def test_a_model_agrees_with_the_reference(source, chip, tolerance, tmp_path):
    model, file = nnkiln.load(shared(source)), tmp_path / "model.tile"
    (given,) = model.inputs
    x = np.random.default_rng(0).uniform(-1, 1, given.shape)
    x = (x * 127 if given.scale else x).astype(given.dtype)
    expected = nnkiln.compile(model, target="reference")(x)

    notes = model.save(file, chip=chip)
    assert any("float16" in note for note in notes) == (chip == "kirin9030" and tolerance > 0)
    assert nnkiln.load(file).inputs == (replace(given, free_axes=()),)
    assert not MACHINE.check(file.read_bytes(), Options())
    program = runnable(file.read_bytes(), Options())
    (got,), (reordered,) = run(program, [x]), run(program, [x], seed=1)
    np.testing.assert_allclose(got, expected, 0, tolerance * np.abs(expected).max())
    np.testing.assert_array_equal(reordered, got)
