"""Measures how nnkiln scales, and what it costs beside its kernels. Use an idle Linux machine.

    python benchmarks/scaling.py FOLDER... [--only call,batch,pixels,sharing,idle,memory,peak]
    python benchmarks/scaling.py --only depth,weights

The folders hold the public models that are named below. The run fails if a figure misses its bar
or a model is absent. `depth` and `weights` make their own; `weights` needs 6 GB of memory.
"""

import argparse
import fnmatch
import functools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import common
import growth
import numpy as np

import nnkiln
from nnkiln.cli import bench_profile

BATCH = 16
TEN_TIMES_THE_PIXELS = ((1, 3, 320, 320), (1, 3, 640, 1600))
LEAST_LARGE_OPERATIONS = 5e6

# Prints its peak resident memory in KiB. Unlike `ru_maxrss`, that owes nothing to the parent.
MEMORY_PROBE = """
import re, sys
import numpy as np
engine, path, inputs = sys.argv[1], sys.argv[2], dict(np.load(sys.argv[3]))
if engine == "nnkiln":
    import nnkiln
    call = nnkiln.compile(path, threads=1).run
else:
    import functools, onnxruntime
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    call = functools.partial(onnxruntime.InferenceSession(path, options).run, None)
for _ in range(3):
    call(inputs)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


class Figure(NamedTuple):
    text: str
    is_met: bool


def call_of(path: Path, threads: int = 1, shape: tuple[int, ...] | None = None):
    model = nnkiln.load(path)
    inputs = common.inputs_for(model, shape)
    return functools.partial(common.compiled(model, inputs, threads), *inputs)


def call_cost(path: Path) -> Iterator[Figure]:
    call, number = call_of(path), 2000
    names = {"run": call.func, "x": call.args[0]}
    seconds = min(timeit.repeat("run(x)", globals=names, number=number, repeat=50)) / number
    yield Figure(f"{seconds * 1e6:.2f} us for a call (bar: under 1)", seconds < 1e-6)


def batch(path: Path) -> Iterator[Figure]:
    sample = nnkiln.load(path).inputs[0].shape[1:]
    calls = {size: call_of(path, shape=(size, *sample)) for size in (1, BATCH)}
    seconds = common.best_medians(calls, rounds=7, seconds_a_turn=0.02)
    ratio = seconds[BATCH] / BATCH / seconds[1]
    yield Figure(f"{ratio:.2f}x the time a sample at batch {BATCH} (bar: 1.05)", ratio <= 1.05)


def pixels(path: Path) -> Iterator[Figure]:
    calls = {shape: call_of(path, shape=shape) for shape in TEN_TIMES_THE_PIXELS}
    small, large = common.best_medians(calls, rounds=5, seconds_a_turn=0.1).values()
    ratio = large / small
    yield Figure(f"{ratio:.1f}x the time for ten times the pixels (bar: 13)", ratio <= 13)


def sharing(path: Path) -> Iterator[Figure]:
    """Two processes on two cores. The mean counts, since a stalled worker shows only there."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(2) as pool:
        jobs = [(path, cores, manager.Barrier(2, timeout=120))] * 2
        times = pool.starmap(_one_and_two_threads, jobs, chunksize=1)
    ratio = max(two / one for one, two in times)
    text = f"{ratio:.2f}x the time with two threads as with one, in two processes (bar: 1.5)"
    yield Figure(text, ratio <= 1.5)


def _one_and_two_threads(path: Path, cores: list[int], barrier) -> list[float]:
    os.sched_setaffinity(0, cores)
    calls = [call_of(path, threads) for threads in (1, 2)]
    seconds, counts = np.zeros(2), np.zeros(2)
    for turn in (0, 1) * 3:
        barrier.wait()
        start = time.perf_counter()
        while time.perf_counter() < start + 0.25:
            calls[turn]()
            counts[turn] += 1
        seconds[turn] += time.perf_counter() - start
    return (seconds / counts).tolist()


def idle(path: Path) -> Iterator[Figure]:
    call = call_of(path, threads=2)
    for _ in range(10):
        call()
    start = time.process_time()
    time.sleep(0.1)
    settled = time.process_time()
    time.sleep(1)
    after, spinning = time.process_time() - settled, settled - start
    text = f"{spinning * 1e3:.1f} ms of CPU in 0.1 s after a call, then {after * 1e3:.1f} ms in 1 s"
    yield Figure(f"{text} (bar: under 1)", after < 1e-3)


def memory(path: Path) -> Iterator[Figure]:
    model = nnkiln.load(path)
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        names = (tensor.name for tensor in model.inputs)
        np.savez(file.name, **dict(zip(names, common.inputs_for(model), strict=True)))
        _, ours, theirs = (
            int(subprocess.check_output([sys.executable, "-c", MEMORY_PROBE, by, path, file.name]))
            for by in ("nnkiln", "nnkiln", "onnxruntime")  # The first fills the cache.
        )
    text = f"{ours >> 10} MiB at the peak, from the cache (bar: ONNX Runtime's {theirs >> 10})"
    yield Figure(text, ours <= theirs)


def peak(path: Path) -> Iterator[Figure]:
    model = nnkiln.load(path)
    settings = argparse.Namespace(
        cpu="x86-64-v3", rounding="litert", strict=False, threads=1, seconds=0.7, trace=None
    )
    profile = bench_profile.profile(model, common.inputs_for(model), settings)
    kernels = [
        kernel
        for kernel in profile["kernels"]
        if kernel["sums"] == "float32"
        and kernel["schedule"].startswith("contraction")
        and kernel["operations"] >= LEAST_LARGE_OPERATIONS
    ]
    if kernels:
        shares = [kernel["share_of_peak"] for kernel in kernels]
        share = float(np.average(shares, weights=[kernel["seconds"] for kernel in kernels]))
        text = f"{share:.0%} of AVX2's peak in {len(shares)} large direct products"
        yield Figure(f"{text}, the worst {min(shares):.0%} (bar: 80%)", share >= 0.8)


# Each with the models that it is for.
CHECKS = {
    "call": (call_cost, ["tflm_hello_world_int8.*"]),
    "batch": (batch, ["mlperf_*_int8.*", "mlperf_*_f32.*"]),
    "pixels": (pixels, ["ppocr_v4_det_f32.*"]),
    "sharing": (sharing, ["mlperf_vww_f32.*", "mobilenet_v2_224_f32.*"]),
    "idle": (idle, ["mobilenet_v2_224_f32.*"]),
    "memory": (memory, ["resnet18_f32.*", "minilm_l6_f32.*"]),
    "peak": (peak, ["mlperf_resnet_large_f32.*", "resnet18_f32.*", "minilm_l6_f32.*", "magika*"]),
}
GENERATED = {"depth": growth.depth, "weights": growth.weights}


def figures(check: str, files: list[Path]) -> Iterator[tuple[str, Figure]]:
    if check in GENERATED:
        with tempfile.TemporaryDirectory() as folder:
            yield from ((name, Figure(*figure)) for name, *figure in GENERATED[check](Path(folder)))
        return
    function, patterns = CHECKS[check]
    for pattern in patterns:
        paths = [path for path in files if fnmatch.fnmatch(path.name, pattern)]
        if not paths:
            yield pattern, Figure("not measured: the folders hold no such model", False)
        for path in paths:
            try:
                yield from ((path.name, figure) for figure in function(path))
            except nnkiln.Error as error:
                yield path.name, Figure(f"not measured: {error}", False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="*", type=Path)
    known = [*CHECKS, *GENERATED]
    parser.add_argument("--only", default=",".join(known), help="default: %(default)s")
    args = parser.parse_args()
    checks, files, misses = args.only.split(","), common.model_files(args.folders), 0
    if unknown := [check for check in checks if check not in known]:
        parser.error(f"--only takes some of {', '.join(known)}, not {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NNKILN_CACHE"] = cache
        for check in checks:
            for name, (text, is_met) in figures(check, files):
                print(f"{'ok  ' if is_met else 'MISS'} {check:8}{name:39}{text}", flush=True)
                misses += not is_met
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
