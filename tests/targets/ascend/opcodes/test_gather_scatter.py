"""The gathers and scatters, against loops over their indices."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nnkiln.errors import ExecutionError, FormatError
from nnkiln.targets.ascend.simulator.execution import Execution
from nnkiln.targets.ascend.text import parse_program
from support.ascend import covers, execute, tile

F32, I32 = np.float32, np.int32


def numbers(*shape):
    return np.random.default_rng(shape).integers(-99, 99, shape).astype(F32)


def ints(*values):
    return np.array(values, I32)


def in_gm(array):
    return tile(array.dtype, array.shape, "GM"), array


def in_place(name, target, *inputs, position=0, **attrs):
    inputs = [*inputs[:position], 0, *inputs[position:]]
    return execute(name, in_gm(target), *inputs, **attrs)[0]


def gather(name, place):
    def case(index):
        table, indices = numbers(3, 7, 5), ints([6, 0, 2], [index, 2, 2])
        for shape in ([3, 2, 3, 5], [3, 6, 5]):
            (result,) = execute(name, tile(F32, shape), place(table), place(indices), axis=-2)
            assert_array_equal(result, table[:, indices].reshape(shape))

    return case


def gather_element(index):
    table, indices = numbers(3, 7), ints([6, 0, 2, 2], [index, 1, 3, 5])
    result, _ = execute(
        "GATHER_ELEMENT", [tile(F32, [2, 4]), tile(I32, [8])], table, indices, axis=1
    )
    assert_array_equal(result, [table[i, row] for i, row in enumerate(indices)])
    (result,) = execute("GATHER_ELEMENT", tile(F32, [4, 2]), table.T, indices.T)
    assert_array_equal(result.T, [table[i, row] for i, row in enumerate(indices)])


def gather_mask(_):
    source = numbers(2, 8)
    kept = [[0, 2, 4, 6], [1, 3, 5, 7], [0, 4], [1, 5], [2, 6], [3, 7], list(range(8))]
    for pattern, columns in enumerate(kept, 1):
        (result,) = execute("GATHER_MASK", tile(F32, [2, len(columns)]), source, pattern=pattern)
        assert_array_equal(result, source[:, columns])


def gather_paged(name, output, **attrs):
    def case(index):
        cache, tokens, blocks = numbers(10, 24), ints([5, 0, index, 1]), ints([4, 0, 2])
        (result,) = execute(
            name, output, *map(in_gm, (cache, tokens, blocks)), block_size=2, **attrs
        )
        in_order = np.concatenate([cache[8:10], cache[0:2], cache[4:6]])
        assert_array_equal(result, in_order[tokens[0], attrs.get("start_column", 0) :])

    return case


def scatter(name, **attrs):
    def case(index):
        table, indices = numbers(7, 3), ints([6, 0], [index, 0], [6, 1])
        source = np.full((3, 2), attrs["scalar"], F32) if attrs else numbers(3, 2)
        modes = {"assign": lambda _, b: b, "add": np.add, "multiply": np.multiply}
        for mode, combine in modes.items():
            inputs = (table, indices) if attrs else (table, indices, source)
            (result,) = execute(name, tile(F32, [7, 3]), *inputs, mode=mode, **attrs)
            expected = table.copy()
            for (i, j), row in np.ndenumerate(indices):
                expected[row, j] = combine(expected[row, j], source[i, j])
            assert_array_equal(result, expected)

    return case


def index_put(index):
    target, values = numbers(3, 7, 4), numbers(4, 4)
    first, second = ints(2, 0, 2, 1), ints(6, index, 6, 0)
    for accumulate in (False, True):
        result = in_place("INDEX_PUT", target, values, first, second, accumulate=accumulate)
        expected = target.copy()
        for i, j, row in zip(first, second, values, strict=True):
            expected[i, j] = row + accumulate * expected[i, j]
        assert_array_equal(result, expected)


def index_add(name):
    def case(index):
        target, source, indices = numbers(2, 7, 3), numbers(2, 4, 3), ints(1, index, 6, 1)
        if name == "INDEX_ADD":
            result = in_place(name, target, source, indices, axis=1, scalar=-0.5)
        else:
            output = tile(F32, target.shape)
            (result,) = execute(name, output, target, source, indices, axis=1, scalar=-0.5)
        chosen = np.eye(7)[indices]
        assert_array_equal(result, target - 0.5 * np.einsum("akc,kb->abc", source, chosen))

    return case


def index_outcast(index):
    rows, source, slots = numbers(6, 16), numbers(3, 16), ints([5, index, 0])
    modes = {
        "rows": lambda x: x,
        "paged": lambda x: x.reshape(2, 3, 16),
        "paged_nz": lambda x: x.reshape(2, 3, 2, 8).swapaxes(1, 2),
    }
    for mode, arrange in modes.items():
        cache = arrange(rows)
        result = in_place("INDEX_OUTCAST", cache, source, slots, position=2, cache_mode=mode)
        expected = rows.copy()
        expected[slots[0]] = source
        assert_array_equal(result, arrange(expected))


# Each takes one of its indices.
CASES = {
    "GATHER": gather("GATHER", in_gm),
    "GATHER_FROM_UB": gather("GATHER_FROM_UB", np.asarray),
    "GATHER_ELEMENT": gather_element,
    "GATHER_MASK": gather_mask,
    "GATHER_IN_UB": gather_paged("GATHER_IN_UB", tile(F32, [4, 24])),
    "GATHER_IN_L1": gather_paged(
        "GATHER_IN_L1", tile(F32, [4, 16], "L1", layout="nz"), start_column=8
    ),
    "SCATTER": scatter("SCATTER"),
    "SCATTER_ELEMENT": scatter("SCATTER_ELEMENT", scalar=2.5),
    "INDEX_PUT": index_put,
    "INDEX_ADD_UB": index_add("INDEX_ADD_UB"),
    "INDEX_ADD": index_add("INDEX_ADD"),
    "INDEX_OUTCAST": index_outcast,
}


def test_every_opcode_has_a_case():
    covers({"gather-scatter"}, CASES)


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    CASES[name](4)


@pytest.mark.parametrize("index", [-1, 7, 2**31 - 1])
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"GATHER_MASK"}))
def test_an_index_out_of_range_is_named(name, index):
    with pytest.raises(ExecutionError, match=f"{name}.* {index} is out of range"):
        CASES[name](index)


def test_a_block_table_is_checked():
    operands = map(in_gm, (numbers(4, 8), ints([1]), ints([2])))
    with pytest.raises(ExecutionError, match="block 2 is out of range: there are 2"):
        execute("GATHER_IN_UB", tile(F32, [1, 8]), *operands, block_size=2)


@pytest.mark.parametrize(
    ("name", "output", "inputs", "attrs", "message"),
    [
        ("GATHER_FROM_UB", [1, 4], [numbers(3, 4), numbers(1)], {}, "must be i32"),
        ("GATHER_FROM_UB", [1, 4], [numbers(3, 4), ints(0)], {"axis": 2}, "from -2 to 1"),
        ("GATHER_FROM_UB", [2, 4], [numbers(3, 4), ints(0)], {}, r"shape \[1, 4\]"),
        ("GATHER_ELEMENT", [1, 2], [numbers(3, 1), ints([0, 0])], {}, "no larger"),
        ("GATHER_ELEMENT", [], [numbers(3), np.array(0, I32)], {}, "must have the rank"),
        ("GATHER_MASK", [1, 2], [numbers(1, 4)], {"pattern": 0}, "pattern must be"),
        ("SCATTER_ELEMENT", [2], [numbers(2), ints(0)], {"mode": "max"}, "mode must be"),
    ],
)
def test_bad_operands_are_refused(name, output, inputs, attrs, message):
    with pytest.raises(FormatError, match=message):
        execute(name, tile(F32, output), *inputs, **attrs)


@pytest.mark.parametrize("seed", range(5))
def test_only_the_chosen_rows_are_touched(seed):
    program = parse_program(
        """
        .chip 910b
        .input "table" GM(0, f32[40,8])
        .input "rows" GM(2048, i32[12])
        .output "target" GM(4096, f32[40,8])
        .task "copy" aiv0
            GATHER UB(0, f32[12,8]) <- GM(0, f32[40,8]), GM(2048, i32[12])
            GATHER UB(512, i32[12]) <- GM(2048, i32[1,12]), GM(2560, i32[])
            INDEX_PUT GM(4096, f32[40,8]) <- GM(4096, f32[40,8]), UB(0, f32[12,8]), UB(512, i32[12])
        .window "zero" GM(2560, i32[])
        """
    )
    rows = np.random.default_rng(seed).integers(0, 40, 12, I32)
    execution, touched = Execution(program, [numbers(40, 8), rows]), {"read": set(), "write": set()}
    while execution.upcoming() is not None:
        for how, space, each, *_ in execution.advance():
            if space.memory == "GM" and each.dtype == F32:
                starts, length = each.runs()
                touched[how].update((starts[:, None] + np.arange(length)).ravel() % 4096)
    expected = {32 * row + byte for row in rows for byte in range(32)}
    assert touched == {"read": expected, "write": expected}
