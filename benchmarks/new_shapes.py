"""Times a model's first answer at each of several sizes that it has not seen. Use an idle machine.

    python benchmarks/new_shapes.py minilm.onnx --sizes 128,17,64,200

Every input gets the size on its last free axis, and 1 on the others. Each answer is compared with
ONNX Runtime's. The run fails if one differs, or if a size after the first takes over the limit.
"""

import argparse
import resource
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime

import nnkiln

TOLERANCE = 1e-4  # of the largest value


def inputs_of(model: nnkiln.Model, size: int) -> dict[str, np.ndarray]:
    """Integers are 0 or 1, which serve as tokens, as masks and as the numbers of segments."""
    rng, arrays = np.random.default_rng(size), {}
    for info in model.inputs:
        varied = max(info.free_axes, default=None)
        shape = [size if axis == varied else n for axis, n in enumerate(info.shape)]
        values = rng.uniform(-1, 1, shape) if info.dtype.kind == "f" else rng.random(shape) < 0.9
        arrays[info.name] = values.astype(info.dtype)
    return arrays


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--sizes", default="128,17,64,9,100,33,200,12,77,256")
    parser.add_argument("--limit", type=float, default=0.5, help="in seconds (default: 0.5)")
    args = parser.parse_args()
    model = nnkiln.load(args.model)
    run, answers, waits = nnkiln.compile(model, threads=1), [], []
    print("  size  first call, s  its CPU time, s  next call, ms  peak memory, MB")
    for size in map(int, args.sizes.split(",")):
        inputs = inputs_of(model, size)
        start, cpu_start = time.perf_counter(), time.process_time()
        answers.append((inputs, run.run(inputs)))
        answered, cpu = time.perf_counter(), time.process_time() - cpu_start
        run.run(inputs)
        again = time.perf_counter() - answered
        waits.append(answered - start)
        print(f"{size:6}{waits[-1]:15.3f}{cpu:17.3f}{again * 1e3:15.1f}{peak_megabytes():17.0f}")

    # Only now, so that its memory and its threads are no part of the figures.
    session, error = onnxruntime.InferenceSession(args.model), 0.0
    for inputs, outputs in answers:
        for y, wanted in zip(outputs.values(), session.run(None, inputs), strict=True):
            error = np.maximum(error, np.abs(y - wanted).max() / (np.abs(wanted).max() or 1))
    slowest = max(waits[1:], default=0.0)
    print(f"slowest new size: {slowest:.3f} s; largest difference from ONNX Runtime: {error:.1e}")
    return 0 if slowest <= args.limit and error <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
