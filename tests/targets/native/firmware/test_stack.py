import pytest

from nnkiln.targets.native.code import machine
from nnkiln.targets.native.code.llvm_text import Printed, print_source
from nnkiln.targets.native.firmware.cores import core_named
from nnkiln.targets.native.firmware.stack import stack_bytes

CORES = ("cortex-m0plus", "cortex-m55", "rv32imc", "rv64gc", "cortex-a53", "x86-64", "x86-64-v4")


def holding(name, size, *callees):
    """A function with so many bytes in its frame."""
    lines = [f"%bytes = alloca [{size} x i8]", "store volatile ptr %bytes, ptr %p"]
    lines += [*(f"call i32 @{callee}(ptr %bytes)" for callee in callees), "ret i32 0", "after:"]
    return Printed(name, f"i32 @{name}(ptr %p)", "\n".join(lines), frozenset())


@pytest.mark.parametrize("size", [1000, 70_000])
@pytest.mark.parametrize("core", CORES)
def test_the_frames_of_the_deepest_path_add_up(core, size):
    cpu, _ = core_named(core)
    functions = [holding("deep", size), holding("shallow", 900)]
    functions += [holding("m_run", 600, "shallow", "deep"), holding("m_test", 700, "m_run")]
    exported = ("m_run", "m_test")
    text = print_source(functions, exported, {}, 4, cpu.vector_bytes > 16, is_outline=True)
    depth = stack_bytes(machine.assembly(text, cpu.machine), cpu.machine.triple, exported, ())
    # Beyond its bytes, a frame has registers and padding, and the last may have a red zone.
    assert 0 <= depth - (size + 600 + 700) <= 3 * (16 + 2 * 64) + 128
