"""Each record's real instructions, which only LLVM sees unless this machine has them."""

import re

import numpy as np
import pytest

import nnkiln
from nnkiln.core.builder import Builder
from nnkiln.ir.graph import constant
from nnkiln.ir.types import FLOAT32, INT8, INT32, is_float
from nnkiln.targets.native import build_image
from nnkiln.targets.native.code.machine import assembly, host_features
from nnkiln.targets.native.devices import DEVICES
from nnkiln.targets.native.processors import PROCESSORS, runnable
from support.random_layers import RandomLayers

# For float32 and for int8.
PRODUCTS = {
    "x86-64-v4+avx512vnni": (r"vfmadd\d+ps.*zmm", r"vpdpbusd.*zmm"),
    "x86-64-v4": (r"vfmadd\d+ps.*zmm", r"vpmaddwd.*zmm"),
    "x86-64-v3+avxvnni": (r"vfmadd\d+ps.*ymm", r"vpdpbusd.*ymm"),
    "x86-64-v3": (r"vfmadd\d+ps.*ymm", r"vpmaddwd.*ymm"),
    "x86-64": (r"\smulps", r"\spmaddwd"),
    "armv8-a+dotprod": (r"fmla\s+v\d+\.4s", r"sdot\s+v\d+\.4s"),
    "armv8-a": (r"fmla\s+v\d+\.4s", r"smlal2?\s+v\d+\.4s"),
}
PRODUCTS |= {"cortex-a53": PRODUCTS["armv8-a"], "cortex-a76": PRODUCTS["armv8-a+dotprod"]}


def layer(op, dtype, weights_shape):
    random = RandomLayers(0)
    b, sums = random.b, dtype if is_float(dtype) else INT32
    weights, bias = constant(random.values(dtype, weights_shape)), constant(np.arange(128), sums)
    y = b.op(op, random.input(dtype, (1, 12, 12, 128)), weights, bias)
    return b.graph(y if is_float(dtype) else random.rescaled(y, dtype, 0.003, "double"))


def compiled(graph, name):
    return assembly(build_image(graph, DEVICES[name]).text, DEVICES[name].machine)


def innermost_loops(text):
    blocks = re.split(r"^(\.LBB\w+):", text, flags=re.MULTILINE)
    for label, block in zip(blocks[1::2], blocks[2::2], strict=True):
        if jump := re.search(rf"{re.escape(label)}\b", block):
            yield block[: jump.end()]


@pytest.mark.parametrize("dtype", [FLOAT32, INT8], ids=str)
@pytest.mark.parametrize("name", [*PROCESSORS, "cortex-a53", "cortex-a76"])
def test_products_use_the_intended_instruction_and_do_not_spill(name, dtype):
    product = PRODUCTS[name][dtype == INT8]
    assert re.search(product, compiled(layer("depthwise_conv2d", dtype, (3, 3, 128, 1)), name))
    text = compiled(layer("conv2d", dtype, (128, 1, 1, 128)), name)
    loops = [loop for loop in innermost_loops(text) if re.search(product, loop)]
    assert loops
    assert not any(re.search(r"%rsp|\[sp", loop) for loop in loops), loops


@pytest.mark.parametrize("name", PROCESSORS)
def test_awkward_layers_compile_without_calling_a_library(name):
    for turn, dtype in enumerate([FLOAT32, INT8] * 2):
        random = RandomLayers(turn)
        y = random.pool(random.convolution(random.residual(random.image(dtype))))
        real = random.b.op("floor", random.b.op("exp", random.b.cast(y, FLOAT32)))
        text = compiled(random.b.graph(random.b.cast(real, INT8)), name)
        callees = re.findall(r"^\s+(?:callq|bl)\s+(\w+)", text, flags=re.MULTILINE)
        assert callees
        assert all(callee.startswith("kernel") for callee in callees)


def test_the_same_graph_gives_the_same_code():
    first, second = (
        build_image(layer("conv2d", INT8, (128, 3, 3, 128)), runnable(None)) for _ in "12"
    )
    assert (first.text, first.weights.tobytes()) == (second.text, second.weights.tobytes())


def test_equal_layers_share_a_kernel():
    b, rng = Builder(), np.random.default_rng(0)
    x = b.input(FLOAT32, (1, 1, 8, 16))
    for _ in range(5):
        x = b.op(
            "conv2d", x, constant(rng.random((16, 1, 1, 16)), FLOAT32), constant([0.5], FLOAT32)
        )
    assert build_image(b.graph(x), runnable(None)).text.count("define ") == 2


def test_a_processor_that_cannot_run_here_is_refused():
    foreign = next(name for name, cpu in PROCESSORS.items() if cpu.needs - host_features())
    with pytest.raises(nnkiln.OptionError, match="cannot run on this processor, which lacks"):
        runnable(foreign)
    with pytest.raises(nnkiln.OptionError, match="did you mean x86-64-v3"):
        runnable("x86_64-v3")
