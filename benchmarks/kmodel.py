"""Times two real kmodels: lifted against the same model as .tflite, interpreted against nncase.

Everything runs on one thread. The exit status is 1 if a bar is missed. `make benchmark-kmodel`
installs the two releases of nncase that wrote the files, and runs this.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import functools
import subprocess
import sys
from pathlib import Path

import numpy as np

import nnkiln
from nnkiln.cli.timing import measure

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
# The kmodel, the release that wrote it, and the file that it was made from.
MODELS = (
    ("resnet8_f32_v1_9", "1.9", "mlperf_resnet_f32"),
    ("vww_f32_v1_4", "1.4", "mlperf_vww_f32"),
)
MOST_SLOWDOWN = 1.5
LEAST_SPEEDUP = 10

# The child runs the model for each line that it is sent, and answers with the result.
SIMULATOR = """
import sys, nncase, numpy
data, x = open(sys.argv[1], "rb").read(), numpy.load(sys.argv[2])
simulator = nncase.Simulator()
simulator.load_model(data)
simulator.set_input_tensor(0, nncase.RuntimeTensor.from_numpy(x))
for _ in sys.stdin:
    simulator.run()
    print(*simulator.get_output_tensor(0).to_numpy().ravel(), flush=True)
"""


def simulated(child: subprocess.Popen) -> np.ndarray:
    print(file=child.stdin, flush=True)
    if not (line := child.stdout.readline()):
        sys.exit("nncase's simulator stopped")
    return np.array(line.split(), np.float32)


def timed(name: str, release: str, source: str, seconds: float) -> dict[str, float]:
    """Median seconds by engine. Each must first give the recorded output."""
    kmodel, first, last = (
        SHARED / f"samples/kmodel/{name}.{ending}" for ending in ("kmodel", "in0.npy", "out0.npy")
    )
    python = ROOT / f".conformance/nncase-{release}/bin/python"
    for needed in (kmodel, python):
        if not needed.exists():
            sys.exit(f"{needed} is missing; see `make benchmark-kmodel`")
    programs = {
        "tflite": nnkiln.compile(SHARED / f"models/{source}.tflite", threads=1),
        "lifted": nnkiln.compile(kmodel, threads=1),
        "interpreted": nnkiln.compile(kmodel, target="stackvm"),
    }
    x, pipes = np.load(first), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, "-c", SIMULATOR, kmodel, first], **pipes) as child:
        calls = {engine: functools.partial(run, x) for engine, run in programs.items()}
        calls["nncase"] = functools.partial(simulated, child)
        for engine, call in calls.items():
            if not np.allclose(call().ravel(), np.load(last).ravel(), rtol=0, atol=1e-4):
                sys.exit(f"{name}: {engine} does not give the recorded output")
        latencies = {}
        for pair in (("tflite", "lifted"), ("interpreted", "nncase")):
            latencies |= measure({engine: calls[engine] for engine in pair}, seconds)
    return {engine: latency.median for engine, latency in latencies.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="for each engine and model")
    seconds, missed = parser.parse_args().seconds, False
    for name, release, source in MODELS:
        times = timed(name, release, source, seconds)
        slowdown = times["lifted"] / times["tflite"]
        speedup = times["nncase"] / times["interpreted"]
        missed |= slowdown > MOST_SLOWDOWN or speedup < LEAST_SPEEDUP
        print(name, *(f"{engine} {time * 1e3:.3f} ms" for engine, time in times.items()), sep=", ")
        print(f"  lifted takes {slowdown:.2f} times as long as .tflite (at most {MOST_SLOWDOWN})")
        print(f"  interpreted is {speedup:.1f} times as fast as nncase (at least {LEAST_SPEEDUP})")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
