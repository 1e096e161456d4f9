"""Has Samsung's runtime, onert, run the .circle files that nnkiln writes.

Each model is written twice, as it is and optimised. onert cannot run every valid model, so it is
given the source file too: a model counts against nnkiln only if onert does worse on ours.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import nnkiln
from nnkiln import formats
from nnkiln.layers import rewrites

HERE = Path(__file__).resolve().parent
COLUMNS = ("source", "written", "optimised")
AGREES = "agrees"
TOLERANCE = 1e-4  # of an output's largest magnitude
MOST_SECONDS = 300


class Case(NamedTuple):
    name: str
    path: Path
    inputs: list[np.ndarray]
    expected: list[np.ndarray]


def circle_samples(shared: Path) -> Iterator[Case]:
    for path in sorted(shared.glob("samples/circle/*/model.circle")):
        inputs, outputs = (
            [np.load(file) for file in sorted(path.parent.glob(f"{side}_*.npy"))]
            for side in ("input", "output")
        )
        yield Case(path.parent.name, path, inputs, outputs)


def float_tflite_models(shared: Path) -> Iterator[Case]:
    """What is expected comes from LiteRT's reference kernels, on the source file."""
    for path in sorted(shared.glob("models/*_f[13][62].tflite")):
        litert = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
        try:
            litert.allocate_tensors()
        except RuntimeError:
            print(f"{path.stem}: left out, since LiteRT's reference kernels cannot run it")
            continue
        rng, inputs = np.random.default_rng(0), []
        for detail in litert.get_input_details():
            inputs.append(rng.random(detail["shape"]).astype(detail["dtype"]))
            litert.set_tensor(detail["index"], inputs[-1])
        litert.invoke()
        outputs = [litert.get_tensor(detail["index"]) for detail in litert.get_output_details()]
        yield Case(path.stem, path, inputs, outputs)


def verdicts(case: Case, folder: Path) -> list[str]:
    module = nnkiln.load(case.path).module
    written, optimised = folder / "written.circle", folder / "optimised.circle"
    written.write_bytes(formats.to_bytes(module, "circle"))
    optimised.write_bytes(formats.to_bytes(rewrites.optimize(module), "circle"))
    np.savez(folder / "inputs.npz", *case.inputs)
    return [verdict(path, case, folder) for path in (case.path, written, optimised)]


def verdict(model: Path, case: Case, folder: Path) -> str:
    outputs = folder / "outputs.npz"
    command = [sys.executable, HERE / "onert_child.py", model, folder / "inputs.npz", outputs]
    try:
        status = subprocess.run(command, capture_output=True, timeout=MOST_SECONDS).returncode
    except subprocess.TimeoutExpired:
        return "hangs"
    if status:
        return "crashes" if status < 0 else "refused"
    with np.load(outputs) as got:
        same = len(got) == len(case.expected) and all(map(is_close, got.values(), case.expected))
    return AGREES if same else "differs"


def is_close(got: np.ndarray, expected: np.ndarray) -> bool:
    bound = TOLERANCE * np.abs(expected).max() if expected.dtype.kind == "f" else 0
    return got.shape == expected.shape and np.allclose(got, expected, rtol=0, atol=bound)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, nargs="?", default=HERE.parents[1] / "shared")
    shared = parser.parse_args().shared
    cases = [*circle_samples(shared), *float_tflite_models(shared)]
    if not cases:
        parser.error(f"{shared} has no models in samples/circle/ or models/")

    row = "{:<42}{:<11}{:<11}{}".format
    print(row("model", *COLUMNS))
    results = {}
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            results[case.name] = verdicts(case, Path(folder))
        print(row(case.name, *results[case.name]), flush=True)
    print()
    for column, found in zip(COLUMNS, zip(*results.values(), strict=True), strict=True):
        print(f"{column}:", ", ".join(f"{n} {kind}" for kind, n in Counter(found).most_common()))
    worse = [name for name, (source, *ours) in results.items() if not {AGREES, source} >= {*ours}]
    print("onert does worse on our files for:", ", ".join(worse) or "none")
    return 0 if not worse and any(AGREES in ours for _, *ours in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
