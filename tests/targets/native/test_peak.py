import pytest

from nnkiln.targets.native.code.llvm_text import print_function, print_module
from nnkiln.targets.native.code.machine import assembly
from nnkiln.targets.native.peak import dots_alone
from nnkiln.targets.native.processors import PROCESSORS

# For float and for integer sums.
INSTRUCTIONS = {
    "x86-64": ("mulps", "pmaddwd"),
    "x86-64-v3": ("vfmadd", "vpmaddwd"),
    "x86-64-v4+avx512vnni": ("vfmadd", "vpdpbusd"),
    "armv8-a": ("fmla", "smlal"),
    "armv8-a+dotprod": ("fmla", "sdot"),
}


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_the_peak_is_measured_with_one_instruction_for_each_sum(name):
    cpu = PROCESSORS[name]
    for dot, instruction in zip(cpu.dots, INSTRUCTIONS[name], strict=False):
        text = print_module([print_function(dots_alone(cpu, dot, chains=12), "peak")])
        assert assembly(text, cpu.machine).count(instruction) == 12
