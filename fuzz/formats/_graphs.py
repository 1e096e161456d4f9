"""What the formats that hold a graph of ONNX's or TOSA's operators do alike."""

import contextlib
import io
import random
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from fuzz import exercising
from fuzz.damage import pick
from nnkiln import cli

_WRITTEN = ["tflite", "tflite", "circle", "tosa", "tosa", "spv", "vgf", "kmodel", "emod", "tile"]
_SHARE_OF_EACH_TOOL = 0.06


def weighted_edit(edits, attempt):
    """A mutation. `attempt(data, edit, rng)` gives None if the edit does not apply to the file."""

    def mutation(data, rng):
        rng = random.Random(int(rng.integers(2**62)))
        for edit in rng.choices(list(edits), list(edits.values()), k=20):
            if (edited := attempt(data, edit, rng)) not in (None, data):
                return edited
        return data[:-1]

    return mutation


def exercise(data, rng, commands=("inspect",)):
    """From a folder, with other sizes on the free axes, and now and then through the tools."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")  # The content tells the format.
        path.write_bytes(data)
        path.with_name("weights.bin").write_bytes(bytes(range(256)))
        for command in commands:
            if rng.random() < _SHARE_OF_EACH_TOOL:
                _quietly(command, path)
        model = exercising.load(path)
        if rng.random() < 2 * _SHARE_OF_EACH_TOOL:
            with exercising.refusals():
                model.save(path.with_suffix("." + pick(rng, _WRITTEN)))
        if rng.random() < _SHARE_OF_EACH_TOOL:
            model.blockers()
        executable = exercising.compile(model)
    sized = [_with_other_sizes(x, rng) for x in model.inputs]
    inputs = exercising.random_inputs(SimpleNamespace(inputs=sized), rng)
    if inputs is not None:
        executable(*inputs)
    return inputs is not None


def _with_other_sizes(x, rng):
    free = x.free_axes
    shape = [pick(rng, [0, 1, 2, 3]) if axis in free else n for axis, n in enumerate(x.shape)]
    return replace(x, shape=(2, 3, 2, 2)[: rng.integers(5)] if x.unknown_rank else tuple(shape))


def _quietly(command, path):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        assert cli.main([command, str(path)]) in (0, cli.MISTAKE)
