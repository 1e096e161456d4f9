"""Installs nnkiln into empty environments outside the checkout, and uses it there.

Each interpreter gets one environment with a wheel of the working tree, and one with the last commit
through `pip install git+file://...`. Neither has an extra. The first interpreter gets a third, with
the wheel and the oldest version of each dependency that pyproject.toml allows.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DEMO = ROOT / "src/nnkiln/demo"

IMPORT_EVERY_MODULE = """
import importlib, pkgutil, sys
import nnkiln

assert nnkiln.__file__.startswith(sys.prefix), nnkiln.__file__
for module in pkgutil.walk_packages(nnkiln.__path__, "nnkiln."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
"""

WRITE_FLOAT_MODEL = """
import numpy as np, onnx, onnx.parser

onnx.save(onnx.parser.parse_model('''<ir_version: 8, opset_import: ["": 17]>
    small (float[1,2] x) => (float[1,2] y) <float[2,2] w = {1, 2, -3, 4}> { y = MatMul(x, w) }
'''), "small.onnx")
np.save("samples.npy", np.random.default_rng(0).uniform(-1, 1, (20, 2)).astype("float32"))
"""

# Without py.typed, mypy refuses the import. A strict run also reports an unused `ignore`.
USER_PROGRAM = """
from typing import assert_type

import nnkiln

model = assert_type(nnkiln.load("digits.tflite"), nnkiln.Model)
assert_type(model.inputs[0].shape, tuple[int, ...])
assert_type(nnkiln.compile(model, threads=1), nnkiln.Executable)
assert_type(nnkiln.quantize("small.onnx", "samples.npy"), nnkiln.Model)
assert_type(nnkiln.compare(model, model), nnkiln.Comparison)
assert_type(nnkiln.build(model, "generated", cpu="cortex-m4"), nnkiln.BuildReport)
nnkiln.compile(model, threads="many")  # type: ignore[arg-type]
"""


class CheckError(Exception):
    pass


def call(*words: str | Path, folder: Path) -> str:
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    variables["NNKILN_CACHE"] = str(folder / "cache")
    done = subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise CheckError(f"{' '.join(map(str, words))}\n{done.stdout}{done.stderr}")
    return done.stdout


def require(condition: bool, claim: str) -> None:
    if not condition:
        raise CheckError(f"not true: {claim}")


def use_commands(programs: Path, folder: Path) -> None:
    def nnkiln(*words: str | Path) -> str:
        return call(programs / "nnkiln", *words, folder=folder)

    model = DEMO / "digits.tflite"
    nnkiln("run", model, DEMO / "sample.png", "-o", "scores.npy")
    top = "import numpy; print(numpy.load('scores.npy').argmax())"
    require(call(programs / "python", "-c", top, folder=folder) == "6\n", "the sample is a 6")

    nnkiln("inspect", model, "--html", "page.html")
    require("<script" in (folder / "page.html").read_text(), "the page holds its scripts")

    for extension in ("circle", "tosa"):
        nnkiln("convert", model, f"digits.{extension}")
        nnkiln("compare", model, f"digits.{extension}", "--tolerance", "0", "--outputs-only")

    call(programs / "python", "-c", WRITE_FLOAT_MODEL, folder=folder)
    nnkiln("quantize", "small.onnx", "samples.npy", "-o", "small.tflite")
    nnkiln("compare", "small.onnx", "small.tflite", "samples.npy", "--tolerance", "0.05")

    report = json.loads(nnkiln("build", model, "--cpu", "cortex-m4", "-o", ".", "--json"))
    code = (folder / "digits.o").read_bytes()
    require(code.startswith(b"\x7fELF") and len(code) > report["flash_bytes"], "an object is built")


def check(interpreter: str, requirements: list[str], checker: Path, folder: Path) -> None:
    call(interpreter, "-m", "venv", "venv", folder=folder)
    python = folder / "venv/bin/python"
    call(python, "-m", "pip", "install", "--no-compile", *requirements, folder=folder)
    call(python, "-c", IMPORT_EVERY_MODULE, folder=folder)
    call(python, "-m", "nnkiln.demo", folder=folder)
    use_commands(python.parent, folder)
    (folder / "user.py").write_text(USER_PROGRAM)
    call(checker, "--strict", "--python-executable", python, "user.py", folder=folder)


def oldest_dependencies() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [each.partition(",")[0].replace(">=", "==") + ".*" for each in project["dependencies"]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("interpreters", nargs="*", default=[sys.executable], metavar="PYTHON")
    parser.add_argument("--source", choices=("wheel", "git", "oldest"), help="only this one")
    args = parser.parse_args()

    checker = Path(sys.executable).with_name("mypy")
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, folder=Path(scratch))
        (wheel,) = Path(scratch).glob("*.whl")
        print(f"{wheel.name}: {wheel.stat().st_size:,} bytes")
        sources = {
            "wheel": [str(wheel)],
            "git": [f"git+{ROOT.as_uri()}"],
            "oldest": [str(wheel), *oldest_dependencies()],
        }
        cases = [(each, source) for each in args.interpreters for source in ("wheel", "git")]
        for interpreter, source in [*cases, (args.interpreters[0], "oldest")]:
            if args.source not in (None, source):
                continue
            try:
                with tempfile.TemporaryDirectory() as folder:
                    check(interpreter, sources[source], checker, Path(folder))
                print(f"{interpreter}, {source}: passed", flush=True)
            except (CheckError, OSError) as error:
                print(f"{interpreter}, {source}: FAILED: {error}", flush=True)
                failures += 1
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
