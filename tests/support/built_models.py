"""Builds models as a user does, runs the files under QEMU, and has the bars that they must meet."""

import tempfile
from typing import NamedTuple

import numpy as np

import nnkiln
from nnkiln.targets.native.firmware.cores import core_named
from support.boards import BOARDS, Program, abi_options, run_programs

FLASH_ALLOWANCE = 16 << 10  # beyond the size of the model's file


class Published(NamedTuple):
    tensor_bytes: int  # of TFLite Micro's arena, by its recording allocator, without bookkeeping
    cycles: int  # the best on a Cortex-M4 in MLPerf Tiny 1.1 and 1.2


MLPERF_TINY = {
    "mlperf_kws_int8": Published(16_000, 5_180_000),
    "mlperf_resnet_int8": Published(49_152, 19_800_000),
    "mlperf_vww_int8": Published(73_728, 10_670_000),
    "mlperf_ad_int8": Published(768, 490_000),
}


def built(model, cpu, name="m", **options):
    """The report, and the files as a Program."""
    with tempfile.TemporaryDirectory() as folder:
        report = nnkiln.build(model, folder, cpu=cpu, name=name, **options)
        files = {path.name: path.read_bytes() for path in report.files}
    return report, Program(name, files, report.outputs)


def run_steps(report, steps, profile=None):
    """On the core, and with the float ABI, of the report."""
    cpu, _ = core_named(report.cpu, report.float_abi)
    return run_programs(BOARDS[report.cpu], steps, abi_options(cpu), profile)


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def reference_results(model, calls, rounding="litert"):
    """The outputs of each call, with the state carried from one to the next."""
    run = nnkiln.compile(model, target="reference", rounding=rounding)
    return [as_tuple(run(*inputs)) for inputs in calls]


def telling_inputs(model):
    """Noise, made fainter until an int8 classifier is unsure: a certain answer hides errors."""
    run, rng = nnkiln.compile(model, target="reference"), np.random.default_rng(0)
    (x,) = model.inputs
    for spread in (128, 64, 32, 16, 8, 4, 2, 1):
        for centre in (0, x.zero_point):
            noise = rng.integers(-spread, spread, x.shape) + centre
            array = noise.clip(-128, 127).astype(np.int8)
            if np.abs(run(array).astype(int)).min() < 120:
                return [array]
    raise AssertionError(f"every result of {model.name} is saturated")
