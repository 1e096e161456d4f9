"""Calls, memory, limits, errors and stepping."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnkiln
from nnkiln.errors import ExecutionError, InputError, OptionError
from nnkiln.targets.machine import Options, Position
from nnkiln.targets.v0 import MACHINE
from support.v0_programs import assemble, function, run

FACTORIAL = """
.function factorial (i64[]) -> (i64[])
    constant i64[] splat 1, %1
    cond_br %0, more, [], done, []
more:
    sub_i %0, %1, %1
    call factorial, [%1], [%1]
    mul_i %0, %1, %1
done:
    return [%1]
"""
HOST = """
.function main (f32[2]) -> (i32[])
    call_import host, [%0], [%1]
    return [%1]
.import host (f32[2]) -> (i32[])
"""


def test_recursion_stops_at_the_limit_on_depth():
    assert run(FACTORIAL, np.int64(20)) == [2432902008176640000]
    assert run(FACTORIAL, np.int64(3), depth=4) == [6]
    with pytest.raises(ExecutionError, match=r"offset 34: call: .* limit of 4"):
        run(FACTORIAL, np.int64(4), depth=4)


def test_an_endless_loop_stops_at_the_limit_on_steps():
    assert run(function("break | return []"), steps=2) == []
    with pytest.raises(ExecutionError, match="limit of 100 steps"):
        run(function("again: br again []"), steps=100)


def test_only_live_buffers_count_towards_the_limit_on_memory():
    allocate = "alloc_heap 0 i8 [4000] [] %{} | "
    shared = allocate.format(0) + "assign %0 %2 | static_slice %0 [1] [3999] %3 | "
    assert run(function(shared + allocate.format(1) * 50 + "return []"), memory=12100) == []
    freed = allocate.format(0) + "discard %0 | " + allocate.format(1)
    assert run(function(freed + "return []"), memory=4100) == []
    kept_by_a_view = allocate.format(0) + "static_slice %0 [0] [1] %0 | " + allocate.format(1)
    with pytest.raises(ExecutionError, match=r"4,000 bytes are needed beside the 4,016 in use"):
        run(function(kept_by_a_view + "return []"), memory=8000)


def test_the_work_inside_an_instruction_counts_too():
    x = np.ones(4000, np.int8)
    code = "constant i8[] splat 0 %1 | reduce_sum_i %0 %1 0 %1 | return []"
    assert run(function(code, [x]), x, memory=40000) == []
    with pytest.raises(ExecutionError, match=r"reduce_sum_i: .* the limit on memory"):
        run(function(code, [x]), x, memory=20000)


def test_views_share_memory_but_not_with_the_caller():
    x = np.int32([[1, 2], [3, 4]])
    code = "static_slice %0 [1 0] [1 2] %1 | add_i %1 %1 %1 | return [%0 %0]"
    first, second = run(function(code, [x], [x, x]), x)
    assert first.tolist() == [[1, 2], [6, 8]]
    assert x.tolist() == [[1, 2], [3, 4]]
    assert not np.shares_memory(first, second)


def test_a_result_may_overwrite_its_operand():
    x = np.int32([[1, 2], [3, 4]])
    code = "constant i32[2] {1 0} %1 | transpose %0 %1 %0 | return [%0]"
    assert run(function(code, [x], [x]), x)[0].tolist() == [[1, 3], [2, 4]]


def test_a_static_buffer_lasts_between_calls_and_a_splat_does_not():
    code = """alloc_static [] i32[] {10} %0 | constant i32[] splat 1 %1
        add_i %0 %1 %0 | add_i %1 %1 %1 | return [%0 %1]"""
    counter = nnkiln.compile(assemble(function(code, [], [np.int32(0)] * 2)), target="v0")
    with ThreadPoolExecutor(4) as threads:
        results = sorted(threads.map(lambda _: tuple(map(int, counter())), range(40)))
    assert results == [(count, 2) for count in range(11, 51)]
    counter.reset()
    assert counter()[0] == 11


def test_imports_are_python_functions():
    model = nnkiln.compile(assemble(HOST), target="v0", imports={"host": np.argmax})
    assert model(np.float32([1, 2])) == 1
    with pytest.raises(OptionError, match=r"imports \['host'\]"):
        nnkiln.compile(assemble(HOST), target="v0")


@pytest.mark.parametrize(
    ("host", "message"),
    [
        (lambda x: 1 // 0, "failed with ZeroDivisionError"),
        (lambda x: None, "must give 1 results, not 0"),
        (lambda x: 0.5, r"must give i32\[\], not float64\[\]"),
        (lambda x: [1], r"must give i32\[\], not int64\[1\]"),
        (lambda x: "one", r"must give i32\[\]"),
        (lambda x: 2**40, "gave 1099511627776, which does not fit in i32"),
    ],
)
def test_a_faulty_import_is_named(host, message):
    with pytest.raises(ExecutionError, match=f"the import 'host' {message}"):
        run(HOST, np.float32([1, 2]), imports={"host": host})


# %0 is a dense i32[2,3], %1 a writable one, %2 an i8[2,3], and %3 is the number 0.
SETTING = """constant i32[2 3] {1 2 3 4 5 6} %0 | constant i32[2 3] splat 0 %1
    constant i8[2 3] splat 1 %2 | constant i32[] splat 0 %3 | """
FAULTS = {
    "add_i %1 %1 %0": "%0 is a dense constant",
    "static_slice %0 [0 0] [1 3] %4 | not %4 %4": "%4 is a dense constant",
    "add_i %0 %8 %1": "%8 is empty",
    "add_i %0 %3 %1": "%3 has 1 elements, but 6 are needed",
    "add_i %0 %2 %1": "%0 has 4, %2 has 1",
    "add_i %0 %0 %2": "the result has 6 4-byte elements",
    "add_f %2 %2 %2": "floats must have 4 or 8 bytes",
    "div_i_s %0 %1 %1": "division by zero",
    "select %0 %0 %0 %1": "must have 1-byte elements",
    "convert_u_s f32 %0 i32 %1": "a float cannot be unsigned",
    "convert_s_s f32 %0 f16 %1": "f16 converts only to f16",
    "convert_s_s i8 %0 i32 %1": "%0 is not i8",
    "static_slice %0 [0 1] [2 2] %4": "is not contiguous",
    "static_slice %0 [-1 0] [1 3] %4": "does not lie within the shape [2, 3]",
    "static_copy %0 [0 0] %1 [1 0] [2 3]": "does not lie within",
    "static_copy %0 [0] %1 [0] [1]": "does not lie within",
    "static_copy %0 [0 0] %2 [0 0] [1 1]": "%2 1-byte elements",
    "reshape %0 %3 %4": "6 elements cannot have the shape [0]",
    "reshape %0 %0 %4": "at most 5 i32 or i64 numbers",
    "transpose %0 %3 %1": "perms",
    "tile %0 %3 %1": "cannot have the shape",
    "constant i32[2] {0 -1} %4 | pad %0 %3 %4 %4 %4 %1": "none of them negative",
    "constant i32[2] {0 9} %4 | pad %0 %3 %4 %4 %4 %1": "the result has the shape [2, 39]",
    "reduce_sum_i %0 %3 2 %1": "has no axis 2",
    "reduce_sum_i %0 %3 0 %1": "the result has the shape [3]",
    "matmul_f %0 %0 %1": "must be [M, K] and [K, N]",
    "constant i32[1 1] splat 1 %4 | matmul_i %4 %4 %4 %3 %4": "must be 0",
    "constant i8[1 1] splat 1 %4 | constant i32[] {99} %5 | matmul_i %4 %4 %3 %5 %4": "-31 to 31",
    "dim 2 %0 %3": "has no axis 2",
    "shape %0 %3": "the result has 2 4-byte elements",
    "split 1 %0 [%4 %5]": "no 2 equal parts",
    "call_indirect i32 %3 [%0] []": "has 0 inputs and 0 results, but the call has 1 and 0",
    "not %3 %3 | call_indirect i32 %3 [] []": "%3 is -1, which is no function",
    "not %3 %3 | alloc_heap 0 i8 [-1] [%3] %4": "no tensor can have the shape [-1]",
    "alloc_heap 0 f64 [100000 100000] [] %4": "the limit on memory is 2,147,483,648",
    "constant f64[100000 100000] splat 0 %4": "the limit on memory",
    "alloc_static [3] i8[2] {1 2} %4": "2 elements cannot fill the shape [3]",
}


@pytest.mark.parametrize("code", FAULTS)
def test_a_fault_gives_the_function_the_offset_and_the_cause(code):
    mnemonic = code.split("|")[-1].split()[0]
    pattern = rf"^function main, offset \d+: {mnemonic}: .*{re.escape(FAULTS[code])}"
    with pytest.raises(ExecutionError, match=pattern):
        run(function(f"{SETTING}{code} | return []"))


def test_a_stack_buffer_may_be_lent_but_not_returned():
    x = np.int8([0])
    code = "alloc_stack 0 i8 [2] [] %0 | static_slice %0 [1] [1] %0 | call same [%0] [%0] | "
    same = function("return [%0]", [x], [x], "same")
    assert run(function(code + "clone %0 %0 | return [%0]", [], [x]) + same) == [x]
    with pytest.raises(ExecutionError, match=r"main.*cannot outlive its frame"):
        run(function(code + "return [%0]", [], [x]) + same)


def test_inputs_and_results_must_be_as_declared():
    text = ".function main (i32[?]) -> (i32[2])\nreturn [%0]"
    with pytest.raises(ExecutionError, match=r"declared as i32\[2\], but has .* \[3\]"):
        run(text, np.int32([1, 2, 3]))
    with pytest.raises(InputError, match=r"must be int32\[\?\], not float32\[2\]"):
        run(text, np.float32([1, 2]))


def test_a_process_shows_its_frames_and_locals():
    process = MACHINE.start(assemble(FACTORIAL), [np.array(1, np.int64)], Options())
    for _ in range(3):
        process.step()
    assert process.instruction() == "call 0, [%1], [%1]"
    assert process.values() == {"%0": 1, "%1": 0}
    process.step()
    assert process.frames() == [Position("factorial", 34), Position("factorial", 0)]
    assert process.values() == {"%0": 0}


def test_break_and_trace_reach_the_debugger():
    x = np.array(0, np.int8)
    code = "trace %0 | cond_break %0 | not %0 %0 | cond_break %0 | break | return []"
    process = MACHINE.start(assemble(function(code, [x])), [x], Options())
    events = [process.step() for _ in range(6)]
    assert [e and e.kind for e in events] == ["trace", None, None, "break", "break", None]
    assert events[0].value == 0
    assert not process.frames()
