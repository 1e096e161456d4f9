"""The other ways in which a stranger's file is used, each for a share of the cases."""

import contextlib
import dataclasses
import io
import tempfile
from pathlib import Path

import numpy as np

import nnkiln
from fuzz import exercising
from fuzz.damage import pick
from fuzz.exercising import refusals
from nnkiln import cli, limits
from nnkiln.ir.types import is_float

_SHARE = 0.2
_FORMATS = ["tflite", "tflite", "circle", "circle", "tosa", "spv", "vgf", "kmodel", "emod", "tile"]


def exercise(data, rng):
    model = exercising.load(data)
    if model.signatures and rng.random() < 0.5:
        model = model.for_signature(pick(rng, model.signatures))
    model.blockers()
    try_another_use(data, model, rng)
    return compare_targets(model, rng, rounding=pick(rng, ["litert", "litert", "micro"]))


def try_another_use(data, model, rng):
    if rng.random() < _SHARE:
        with tempfile.TemporaryDirectory() as folder, refusals():
            pick(rng, _DOORS)(data, model, Path(folder), rng)


def compare_targets(model, rng, **options):
    """Where no float can have been rounded, native code must give what the reference gives."""
    native, inputs = exercising.compile(model, **options), exercising.random_inputs(model, rng)
    if inputs is None:
        return False
    results = native.run({x.name: array for x, array in zip(model.inputs, inputs, strict=True)})
    if rng.random() < 0.5:
        with refusals():
            expected = exercising.compile(model, target="reference", **options)(*inputs)
            expected = expected if isinstance(expected, tuple) else (expected,)
            is_exact = not any(is_float(x.dtype) for x in _values(model.graph))
            for got, wanted in zip(results.values(), expected, strict=True):
                if is_exact:
                    np.testing.assert_array_equal(got, wanted, strict=True)
    return True


def _values(graph):
    return (x for node in graph.walk() for x in (*node.inputs, *node.outputs))


def _save(data, model, folder, rng):
    path = folder / f"model.{pick(rng, _FORMATS)}"
    model.save(path)
    try:
        exercising.load(path)
    except nnkiln.FormatError as error:
        raise AssertionError(f"wrote a file that cannot be read: {error}") from None


def _command(data, model, folder, rng):
    path = folder / "model"
    path.write_bytes(data)
    command, *words = pick(
        rng,
        [
            ["inspect"],
            ["inspect", "--json"],
            ["inspect", "--no-timing", "--html", folder / "page.html"],
            ["inspect", "--ir", pick(rng, ["layers", "core", "optimized"])],
            ["convert", "--optimize", folder / f"model.{pick(rng, ['tflite', 'circle'])}"],
        ],
    )
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.redirect_stderr(said):
        cli.main([command, str(path), *map(str, words), *_limit_options()])
    assert "\x1b" not in said.getvalue(), "a name reached the terminal as it was"


def _limit_options():
    chosen = dataclasses.asdict(limits.in_force())
    counts = [f"--limit={name}={n}" for name, n in chosen.items() if isinstance(n, int)]
    return [*counts, f"--timeout={chosen['seconds']}"]


def _build(data, model, folder, rng):
    options = pick(rng, [{"emit": "c"}, {"cpu": "cortex-m4"}, {"cpu": "cortex-m55"}])
    nnkiln.build(model, folder, name="model", self_test=rng.random() < 0.2, **options)


def _quantize(data, model, folder, rng):
    if inputs := exercising.random_inputs(model, rng):
        scheme = pick(rng, ["int8", "int8", "int16x8", "dynamic", "float16"])
        samples = [tuple(inputs)] if scheme.startswith("int") else None
        quantized = nnkiln.quantize(model, samples, scheme=scheme)
        _save(data, quantized, folder, rng)


_DOORS = [_save, _save, _save, _command, _command, _build, _quantize]
