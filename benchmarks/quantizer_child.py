"""Runs in ai-edge-quantizer's environment: MODEL SAMPLES.npz OUT, by its static int8 recipe."""

import sys

import numpy as np
from ai_edge_quantizer import quantizer, recipe

model, samples, out = sys.argv[1:]
arrays = dict(np.load(samples))
rows = [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]
tool = quantizer.Quantizer(model, recipe.static_wi8_ai8())
ranges = tool.calibrate({"serving_default": rows}, num_threads=1)
tool.quantize(ranges).export_model(out, overwrite=True)
