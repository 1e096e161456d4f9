"""Small StackVM programs from text, in which | ends a line."""

import numpy as np

from nnkiln.targets.machine import Options
from nnkiln.targets.stackvm import MACHINE


def assembled(text):
    return MACHINE.assemble(text.replace("|", "\n"), Options())


def run(text, *inputs, **options):
    return MACHINE.program(assembled(text), Options(**options))(inputs)


def shape(register, *lengths):
    return "".join(f"ldc_i4 {n}|" for n in lengths) + f"stshape {register}, {len(lengths)}|"


def scalar_program(code, is_real=False):
    """Its output is what `code` leaves on the stack. It has 32 bytes of data and 16 of rdata."""
    datatype, store = ("f32", "stind_r4") if is_real else ("i64", "stind_i")
    return (
        f".pool rdata 16|.pool data 32|.output {datatype} [1]|lea_buffer output, 0, 0|"
        f"{code}|{store}|.section .rdata|0102030405060708 f1f2f3c0f5f6f7f8"
    )


def result_of(code, is_real=False, **options):
    return run(scalar_program(code, is_real), **options)[0][0]


def errors(text, **options):
    findings = MACHINE.check(assembled(text), Options(**options))
    return [f"{each.place}: {each.message}" for each in findings if not each.is_warning]


def floats(*values):
    return np.array(values, np.float32)
