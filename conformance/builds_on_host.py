"""Builds the yardstick's models and some kmodels for `host`, and runs each from a C program.

The outputs of three runs in one arena must be the reference target's, within the tolerance that
the yardstick gives the model. A model may be refused only for shapes that depend on data.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import nnkiln

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.host_programs import run_in_turn

SHARED = Path(__file__).resolve().parents[2] / "shared"
FOLDERS = (SHARED / "models", Path.home() / ".cache" / "nnkiln-yardstick")
KMODELS = ("resnet8_f32_v1_9", "resnet8_ptq_v1_0", "kws_f32_v1_0")
TURNS = 3


def cases() -> dict[Path, dict]:
    listed = json.loads((SHARED / "yardstick" / "cases.json").read_text())
    found = {
        next((folder / name for folder in FOLDERS if (folder / name).exists()), Path(name)): case
        for name, case in listed.items()
    }
    return found | {SHARED / "samples" / "kmodel" / f"{name}.kmodel": {} for name in KMODELS}


def random_input(random: np.random.Generator, tensor: nnkiln.TensorInfo, given: dict) -> np.ndarray:
    is_quantised = tensor.dtype.kind in "iu" and tensor.dtype.itemsize <= 2
    whole = (np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max) if is_quantised else (0, 1)
    values = random.uniform(*given.get("range", whole), tensor.shape)
    return np.asarray(values if tensor.dtype.kind == "f" else np.rint(values), tensor.dtype)


def error_of(got: np.ndarray, expected: np.ndarray, floor: float) -> float:
    """As a share of the largest result."""
    wide = expected.astype(np.float64)
    gap = np.nan_to_num(np.abs(got - wide), nan=np.inf).max(initial=0)
    return float(gap / np.abs(wide).max(initial=floor))


def trial(path: Path, case: dict, options: dict) -> tuple[str, bool]:
    """A line for the table, and whether all is well."""
    model, settings = nnkiln.load(path), case.get("inputs", {})
    shapes = {name: given["shape"] for name, given in settings.items() if "shape" in given}
    shapes = {x.name: x.shape for x in model.inputs} | shapes
    with tempfile.TemporaryDirectory() as folder:
        try:
            report = nnkiln.build(model, folder, cpu="host", shapes=shapes, **options)
        except nnkiln.UnsupportedError as error:
            is_dynamic = all("depends on data" in blocker for blocker in error.blockers)
            return f"refused: {'; '.join(error.blockers)}", bool(error.blockers) and is_dynamic
        random = np.random.default_rng(0)
        feeds = [
            [random_input(random, x, settings.get(x.name, {})) for x in report.inputs]
            for _ in range(TURNS)
        ]
        results = run_in_turn(report, feeds)
    reference, errors = nnkiln.compile(model, target="reference", shapes=shapes), []
    for inputs, (status, outputs) in zip(feeds, results, strict=True):
        if status:
            return f"failed with status {status}", False
        expected = reference.run({x.name: a for x, a in zip(model.inputs, inputs, strict=True)})
        pairs = zip(outputs, expected.values(), strict=True)
        errors += [error_of(got, wanted, case.get("floor", 1e-2)) for got, wanted in pairs]
    sizes = f"arena {report.arena_bytes:>11,}  flash {report.flash_bytes:>11,}"
    return f"{sizes}  error {max(errors):.1e}", max(errors) <= case.get("tolerance", 1e-4)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the files with one of these in their name")
    parser.add_argument("--emit", default="object", help="object or c")
    args, wrong = parser.parse_args(), 0
    for path, case in cases().items():
        if args.words and not any(word in path.name for word in args.words):
            continue
        try:
            line, is_right = trial(path, case, {"emit": args.emit})
        except nnkiln.Error as error:
            line, is_right = str(error), False
        print(f"{'ok' if is_right else 'WRONG':<6}{path.name:<48}{line}", flush=True)
        wrong += not is_right
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
