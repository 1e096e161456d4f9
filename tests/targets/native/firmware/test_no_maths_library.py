"""An object needs only what every C compiler brings along, whatever it computes."""

import os
import re

import pytest

from nnkiln.core.ops import OPS, Kind
from nnkiln.ir.types import is_float
from nnkiln.targets.native.code.llvm_text import print_module
from nnkiln.targets.native.code.machine import object_code
from nnkiln.targets.native.devices import DEVICES
from nnkiln.targets.native.firmware.cores import core_named
from nnkiln.targets.native.firmware.elf import undefined_symbols
from nnkiln.targets.native.firmware.image import device_image
from support.core_cases import CASES, F32, F64

IS_THOROUGH = "NNKILN_TEST_ROUNDS" in os.environ

# The helpers of Arm's run-time ABI and of libgcc, less those for 16-bit floats, which some lack.
ALLOWED = re.compile(
    r"mem(cpy|set|move)"
    r"|__aeabi_(mem(cpy|set|move|clr)[48]?|[fd](add|r?sub|mul|div|cmp(eq|[lg][te]|un))"
    r"|[fd]2u?[il]z|u?[il]2[fd]|f2d|d2f|u?[il]div(mod)?|lmul|l(lsl|lsr|asr))"
    r"|__(u?(div|mod)|mul|ashl|ashr|lshr|clz)[sd]i[23]"
    r"|__(add|sub|mul|div|neg|eq|ne|[lg][te]|unord)[sd]f[23]"
    r"|__(fix(uns)?[sd]f[sd]i|float(un)?[sd]i[sd]f|extendsfdf2|truncdfsf2)"
)

# One core for each kind of FPU: none, single precision with and without rounding, and double.
USUAL = [("cortex-m0plus", None), ("cortex-m4", "hard"), ("cortex-m55", None), ("rv64gc", None)]
EVERY = [(name, None) for name, cpu in DEVICES.items() if cpu.is_microcontroller]
EVERY += [(f"cortex-m{n}", "hard") for n in (4, 7, 33)] + [("cortex-m55", "soft")]


def elementwise_cases():
    """One of each op, type and mode. Other types reach LLVM as integers, or by way of `cast`."""
    found = {}
    for case in CASES:
        floats = {dtype for dtype in case.dtypes if is_float(dtype)}
        is_usual = case.dtypes <= {F32, F64} or (case.op == "cast" and len(floats) == 2)
        if OPS[case.op].kind is Kind.ELEMENTWISE and (IS_THOROUGH or is_usual):
            found.setdefault(case.name.rpartition("-")[0], case)
    return found.values()


@pytest.mark.parametrize(("name", "float_abi"), EVERY if IS_THOROUGH else USUAL)
def test_elementwise_ops_call_only_the_compilers_helpers(name, float_abi):
    cpu, _ = core_named(name, float_abi)
    images = (device_image(case.graph, cpu) for case in elementwise_cases())
    kernels = {kernel.name: kernel for image in images for kernel in image.functions[:-1]}
    text = print_module(kernels.values())
    symbols = undefined_symbols(object_code(text, cpu.machine))
    assert [symbol for symbol in symbols if not ALLOWED.fullmatch(symbol)] == []
    assert ("llvm.sqrt" in text) == bool(cpu.square_roots)
    assert symbols or name == "rv64gc", "every other core needs help with float64"
