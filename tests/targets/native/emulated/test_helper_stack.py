"""The stack that is allowed for the compiler's helpers, against what libgcc's really take."""

import io

import pytest

from nnkiln.targets.native.devices import DEVICES
from nnkiln.targets.native.firmware.stack import helper_allowance
from support.boards import BOARDS, execute, read_run

# Long division takes its deepest path only when the divisor has more than 32 bits.
VALUES = {
    "int32_t": "0, 1, -7, 65537, INT32_MAX",
    "int64_t": "0, 1, -7, 65537, 0x123456789, -0x123456789ABCDEF, INT64_MAX",
    "uint64_t": "0, 1, 65537, 0x123456789, UINT64_MAX",
    "float": '0, 1, -3.3f, 1e-40f, 1e-20f, 1e12f, 3e38f, __builtin_inff(), __builtin_nanf("")',
    "double": '0, 1, -3.3, 1e-310, 1e-160, 1e12, 1e308, __builtin_inf(), __builtin_nan("")',
}
OPERATIONS = ("a + b", "a - b", "a * b", "b ? a / b : 0", "a < b", "a == b")
PROBE = """
    static const volatile {source} values_{n}[] = {{{values}}};
    static volatile {result} result_{n};
    static {source} a_{n}, b_{n};
    __attribute__((noipa)) static int probe_{n}(void *unused) {{
        const {source} a = a_{n}, b = b_{n};
        result_{n} = {expression};
        return 0;
    }}
    static void sweep_{n}(void) {{
        for (int i = 0; i < {count} * {count}; i++) {{
            a_{n} = values_{n}[i / {count}], b_{n} = values_{n}[i % {count}];
            measure(probe_{n}, 0);
        }}
    }}
"""


def depths(board):
    """The deepest stack of each operation, with the small frame of the function around it."""
    cases = [(x, x, operation) for x in VALUES for operation in OPERATIONS]
    cases += [(x, x, "b ? a % b : 0") for x in VALUES if "int" in x]
    cases += [(x, y, "a") for x in VALUES for y in VALUES if x != y]
    counts = {x: values.count(",") + 1 for x, values in VALUES.items()}
    probes = [
        PROBE.format(n=n, source=x, result=y, expression=text, values=VALUES[x], count=counts[x])
        for n, (x, y, text) in enumerate(cases)
    ]
    sweeps = "".join(f"sweep_{n}();" for n in range(len(cases)))
    script = "\n".join(['#include "harness.h"', *probes, f"void script(void) {{{sweeps}}}"])
    sent = io.BytesIO(execute(board, {"script.c": script}))
    return {
        case: max(read_run(board, sent, []).stack_bytes for _ in range(counts[case[0]] ** 2))
        for case in cases
    }


@pytest.mark.parametrize("name", ["cortex-m0plus", "cortex-m4", "rv32imc", "rv64imac"])
def test_the_allowance_covers_floats_in_software_and_long_division(name):
    deepest = max(depths(BOARDS[name]).values())
    assert 32 < deepest <= helper_allowance(DEVICES[name].machine.triple)
