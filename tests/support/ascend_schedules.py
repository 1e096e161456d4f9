"""Hand-written kernels whose times on hardware are published, as tile programs.

The tilings and times are from PTO-ISA's READMEs for gemm_performance and conv2d_forward. Each gives
the tiling of one size, which is kept for the others: 4 by 6 cores, and double buffers in L1 and L0.
"""

import itertools
from dataclasses import replace

import numpy as np

from nnkiln.core.builder import Builder
from nnkiln.targets.ascend.chips import CHIPS
from nnkiln.targets.ascend.compiler import compile_program
from nnkiln.targets.ascend.compiler.kernel import Kernel
from nnkiln.targets.ascend.compiler.plan import Plan
from nnkiln.targets.ascend.program import Core, Task

# The published shares of time for which the cube is busy imply this clock.
CHIP = replace(CHIPS["910b"], megahertz=1800)
F16, F32 = np.dtype(np.float16), np.dtype(np.float32)
ROWS, COLUMNS = 128, 256  # of a tile of sums

# Microseconds, and the share of them for which the cube is busy.
GEMMS = {1536: (38.8, 0.545), 3072: (206.7, 0.79), 6144: (1506.0, 0.867), 7680: (3168.0, 0.806)}
# By channels, height, width and filters.
CONVOLUTIONS = {
    (128, 8, 48, 1536): (32.2, 0.529),
    (256, 12, 64, 3072): (147.3, 0.861),
    (384, 12, 96, 4608): (470.9, 0.893),
    (512, 16, 96, 6144): (1097.9, 0.908),
    (640, 15, 128, 7680): (2131.2, 0.913),
}


def gemm(rows, depth, columns, grid=(4, 6)):
    """C = A @ B.T. Each load of L1 holds four steps of 64 along the depth."""
    plan, kernel = Plan(CHIP), Kernel(CHIP, "aic")
    a = plan.tensor(F16, (rows, depth), role="input")
    b = plan.tensor(F16, (columns, depth), role="input")
    c = plan.tensor(F32, (rows, columns), role="output")
    height, width = rows // grid[0], columns // grid[1]
    for m, n in itertools.product(range(0, height, ROWS), range(0, width, COLUMNS)):
        sums = kernel.allocate("sums", "L0C", F32, (ROWS, COLUMNS))
        for k in range(0, depth, 256):
            a1 = _load(kernel, "L1_COPY_IN", "a", a.part((m, k), (ROWS, 256)), "nz")
            b1 = _load(kernel, "L1_COPY_IN", "b", b.part((n, k), (COLUMNS, 256)), "nz")
            for step in range(0, 256, 64):
                left, right = _operands(kernel, 64)
                kernel.emit("L1_TO_L0A", left, a1.part((0, step), (ROWS, 64)))
                kernel.emit("L1_TO_L0_BT", right, b1.part((0, step), (COLUMNS, 64)))
                _multiply(kernel, sums, left, right, is_first=k + step == 0)
        kernel.emit("L0C_COPY_OUT", c.part((m, n), (ROWS, COLUMNS)), sums)
    corners = [
        {a: (i * height, 0), b: (j * width, 0), c: (i * height, j * width)}
        for i, j in np.ndindex(grid)
    ]
    return _on_each_core(plan, kernel, corners)


def convolution(channels, height, width, filters, grid=(4, 6)):
    """3 by 3 with padding, of an image for each row of cores. A load of L1 holds 16 channels."""
    plan, kernel = Plan(CHIP), Kernel(CHIP, "aic")
    x = plan.tensor(F16, (grid[0], channels, height, width), "nc1hwc0", "input")
    w = plan.tensor(F16, (filters, channels, 3, 3), "fractal_z", "input")
    y = plan.tensor(F16, (grid[0], filters, 1, height * width), "nc1hwc0", "output")
    share = filters // grid[1]
    for m, n in itertools.product(range(0, height * width, ROWS), range(0, share, COLUMNS)):
        top, bottom = m // width - 1, (m + ROWS - 1) // width + 2
        first, last = max(top, 0), min(bottom, height)
        window = {"filter": (3, 3), "padding": (first - top, bottom - last, 1, 1)}
        sums = kernel.allocate("sums", "L0C", F32, (ROWS, COLUMNS))
        for c in range(0, channels, 16):
            band = x.part((0, c, first, 0), (1, 16, last - first, width))
            x1 = _load(kernel, "L1_COPY_IN_CONV", "x", band, x.layout)
            taps = w.part((n, c, 0, 0), (COLUMNS, 16, 3, 3))
            w1 = _load(kernel, "L1_COPY_IN_CONV", "w", taps, w.layout)
            for step in range(0, 144, 48):
                left, right = _operands(kernel, 48)
                kernel.emit("LOAD3D_CONV", left, x1, start_m=m % width, start_k=step, **window)
                kernel.emit("LOAD2D_CONV", right, w1, start_k=step)
                _multiply(kernel, sums, left, right, is_first=c + step == 0)
        kernel.emit("L0C_COPY_OUT_CONV", y.part((0, n, 0, m), (1, COLUMNS, 1, ROWS)), sums)
    corners = [
        {x: (i, 0, 0, 0), w: (j * share, 0, 0, 0), y: (i, j * share, 0, 0)}
        for i, j in np.ndindex(grid)
    ]
    return _on_each_core(plan, kernel, corners)


def compiled_gemm(size):
    """The same product as `gemm`, as nnkiln's own compiler schedules it."""
    b = Builder()
    left, right = (b.input(F16, (1, size, size), name) for name in "ab")
    graph = b.graph(b.op("matmul", left, b.transpose(right, (0, 2, 1)), dtype=F32))
    return compile_program(graph, graph, CHIP)


def _load(kernel, opcode, name, source, layout):
    return kernel.emit(opcode, kernel.allocate(name, "L1", F16, source.shape, layout, 2), source)


def _operands(kernel, depth):
    left = kernel.allocate("left", "L0A", F16, (ROWS, depth), copies=2)
    return left, kernel.allocate("right", "L0B", F16, (depth, COLUMNS), copies=2)


def _multiply(kernel, sums, left, right, is_first):
    if is_first:
        kernel.emit("A_MUL_B", sums, left, right)
    else:
        kernel.emit("A_MULACC_B", sums, left, right, sums)


def _on_each_core(plan, kernel, corners):
    """All cores run the same code, each from its own corner of each tensor."""
    code, tasks = kernel.finish(), []
    for number, corner in enumerate(corners):
        offsets = {t.buffer: t.part(at, t.shape).address - t.address for t, at in corner.items()}
        moved = tuple(_moved(it, offsets) for it in code)
        tasks.append(Task(f"kernel.{number}", Core("aic", number), moved))
    return replace(plan.program(), tasks=tuple(tasks))


def _moved(it, offsets):
    def shifted(tiles):
        return tuple(replace(t, address=t.address + offsets.get(t.buffer, 0)) for t in tiles)

    if not any(tile.memory == "GM" for tile in it.inputs + it.outputs):
        return it
    return replace(it, inputs=shifted(it.inputs), outputs=shifted(it.outputs))
