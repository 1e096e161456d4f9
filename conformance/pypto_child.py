"""Has PyPTO schedule and interpret each kernel of pypto_kernels.py. Only this needs its Python.

Each kernel whose name matches the argument gets a folder in the working directory, with PyPTO's own
files, a log and the inputs.
"""

import ctypes
import os
import re
import shutil
import signal
import sys
import zlib
from pathlib import Path

import numpy as np
import pypto
import torch
from pypto._utils import BuildOnlineManager
from pypto.frontend.parser import entry
from pypto_kernels import KERNELS, Kernel, Operand

CALCULATOR = Path(sys.prefix) / "calculator.so"
SECONDS_PER_KERNEL = 300
TYPES = {
    "float32": pypto.DT_FP32,
    "float16": pypto.DT_FP16,
    "int32": pypto.DT_INT32,
    "int16": pypto.DT_INT16,
    "int8": pypto.DT_INT8,
    "uint8": pypto.DT_UINT8,
    "int64": pypto.DT_INT64,
    "bool": pypto.DT_BOOL,
}


def load_calculator() -> None:
    """PyPTO would compile it again in each process, which takes over a minute."""
    manager = BuildOnlineManager()
    if CALCULATOR.exists():
        ctypes.CDLL(str(CALCULATOR), mode=ctypes.RTLD_GLOBAL)
        return
    build = manager._CMakeContext.compile

    def build_and_keep(cmake, ctx):
        ctx.build_type = "None"  # without optimisation, it builds sooner
        prefix = build(cmake, ctx)
        copy = shutil.copy(prefix / "lib/libtile_fwk_calculator.so", CALCULATOR.parent)
        Path(copy).replace(CALCULATOR)
        return prefix

    manager._CMakeContext.compile = build_and_keep
    manager.build_and_load_calculator()


def hand_over_inputs(tensors) -> None:
    """PyPTO's own version copies from a device, and without one it interprets constant data."""
    goldens = entry._pto_verify_datas.get_data()
    pypto.pypto_impl.SetVerifyData(entry._pto_to_tensor_data(tensors), [], goldens)


def declared(operand: Operand) -> pypto.Tensor:
    return pypto.Tensor(list(operand.shape), TYPES[operand.dtype])


def run(name: str, kernel: Kernel) -> None:
    random = np.random.default_rng(zlib.crc32(name.encode()))
    # PyPTO parses the function's source, so one signature has to serve all kernels.
    operands = [*kernel.inputs, *[Operand((8,))] * (3 - len(kernel.inputs)), kernel.output]
    arrays = [operand.sample(random) for operand in operands]
    np.savez("inputs.npz", **dict(zip("abcy", arrays, strict=True)))
    first, second, third, result = map(declared, operands)

    def body(a, b, c, *rest):
        pypto.set_vec_tile_shapes(*(kernel.tile or [64] * len(kernel.output.shape)))
        pypto.set_cube_tile_shapes(*kernel.cube)
        return kernel.body(*(a, b, c)[: len(kernel.inputs)], *rest)

    def once(a: first, b: second, c: third, y: result):
        y.move(body(a, b, c))

    turns = kernel.turns

    def in_a_loop(a: first, b: second, c: third, y: result):
        for turn in pypto.loop(turns):
            body(a, b, c, y, turn)

    function = pypto.frontend.jit(
        runtime_options={"run_mode": pypto.RunMode.SIM},
        verify_options={
            "enable_pass_verify": kernel.is_interpreted,
            "pass_verify_save_tensor": True,
        },
    )(in_a_loop if turns else once)
    tensors = [torch.from_numpy(array) for array in arrays]
    # It dumps an output only if there is something to compare it with. Its verdict is not used.
    pypto.set_verify_golden_data(goldens=[None, None, None, tensors[-1].clone()])
    function(*tensors)


def main(pattern: str) -> None:
    torch.set_num_threads(1)
    load_calculator()
    entry.JitCallableWrapper._setup_verify_data = staticmethod(hand_over_inputs)
    for name, kernel in KERNELS.items():
        if not re.search(pattern, name):
            continue
        Path(name).mkdir()
        # In a process of its own, since PyPTO may abort, and keeps state after an error.
        if os.fork():
            os.wait()
            continue
        os.chdir(name)
        log = os.open("log.txt", os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1)
        os.dup2(log, 2)
        signal.alarm(SECONDS_PER_KERNEL)
        run(name, kernel)
        os._exit(0)


main(sys.argv[1])
