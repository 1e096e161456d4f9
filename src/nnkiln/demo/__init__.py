"""A small int8 classifier of handwritten digits, and a picture for it. See README.md for credit."""

from __future__ import annotations

import functools
from pathlib import Path
from time import perf_counter

import numpy as np

from nnkiln import api
from nnkiln.cli.inputs import read_inputs
from nnkiln.cli.terminal import duration_text, say
from nnkiln.cli.timing import measure
from nnkiln.input_files.fitting import Preparation
from nnkiln.inputs import real_values

MODEL = Path(__file__).with_name("digits.tflite")
SAMPLE = Path(__file__).with_name("sample.png")

_SHADES = " .:+#"
_TIMED_SECONDS = 0.2


def main() -> int:
    model = api.load(MODEL)
    (picture,) = read_inputs([str(SAMPLE)], model.inputs, Preparation())
    start = perf_counter()
    run = api.compile(model)
    scores = real_values(run(picture), model.outputs[0]).ravel()
    compile_seconds = perf_counter() - start
    latency = measure({"demo": functools.partial(run, picture)}, _TIMED_SECONDS)["demo"]

    ink = real_values(picture, model.inputs[0]).squeeze()
    say()
    for row in np.rint(ink * (len(_SHADES) - 1)).astype(int):
        say("".join(2 * _SHADES[shade] for shade in row).rstrip())
    say()
    say(f"answer:   {scores.argmax()} (score {scores.max():.3f})")
    say(f"compile:  {duration_text(compile_seconds)}")
    say(f"latency:  {duration_text(latency.median)} (median, over {latency.calls:,} calls)")
    say()
    say(f"Next: nnkiln inspect {MODEL}")
    return 0
