"""Whole files, calls, limits, and the faults that only show at run time."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnkiln
from nnkiln import ExecutionError, FormatError
from nnkiln.limits import Limits
from nnkiln.targets.machine import Event, Options, Position
from nnkiln.targets.stackvm import MACHINE
from support.outside import shared
from support.stackvm_assembly import assembled, floats, result_of, run, scalar_program, shape

SAMPLES = (
    *("ad01_f32_v1_9", "kws_f32_v1_0", "mixops_f32_v1_1"),
    *("resnet8_f32_v1_9", "resnet8_ptq_v1_0", "vww_f32_v1_4"),
)
# A zero that the verifier cannot know.
HIDDEN = "lea_buffer data, 0, 0|ldind_i|"


@pytest.mark.parametrize("name", SAMPLES)
def test_samples_give_nncases_outputs(name):
    folder = shared("samples/kmodel")
    inputs, expected = (
        [np.load(path) for path in sorted(folder.glob(f"{name}.{role}?.npy"))]
        for role in ("in", "out")
    )
    program = MACHINE.program((folder / f"{name}.kmodel").read_bytes(), Options())
    first = program(inputs)
    for found, again, wanted in zip(first, program(inputs), expected, strict=True):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5 * max(1, np.abs(wanted).max()))
        np.testing.assert_array_equal(again, found)


def convolution(weights, location, step):
    """1x1, from every `step`th column of 8 channels of 16x16 to 8 channels."""
    return (
        f".input f32 [1, 8, 16, {16 * step}]|.input f32 [72]|.output f32 [1, 8, 16, 16]|"
        f"{shape(0, 1, 8, 16, 16)}{shape(1, 0, 256 * step, 16 * step, step)}{shape(2, 8, 8, 1, 1)}"
        f"{shape(3, 8, 1, 0, 0)}{shape(4, 1)}{shape(5, 0, 256, 16, 1)}lea_buffer input, 0, 0|"
        + "".join(
            f"lea_buffer {location}, 0, {at + (8192 * step if location == 'input' else 0)}|"
            for at in (0, 256)
        )
        + f"lea_buffer output, 0, 0|{'ldc_i4 0|' * 6}"
        "tensor.conv2d f32, s0, s1, s2, s3, s4, s5, 1, 1, 1, 1, 1, -9, 9|"
        f".section .rdata|{weights.tobytes().hex()}"
    )


@pytest.mark.parametrize(("location", "step"), [("rdata", 1), ("rdata", 2), ("input", 1)])
def test_a_large_convolution_follows_its_operands_in_every_thread(location, step):
    rng = np.random.default_rng(0)
    stored = rng.integers(-3, 4, 72).astype(np.float32)
    program = MACHINE.program(assembled(convolution(stored, location, step)), Options())
    calls = [
        [rng.integers(-3, 4, size).astype(np.float32) for size in ((1, 8, 16, 16 * step), 72)]
        for _ in range(4)
    ]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(program, calls))
    for (x, given), (y,) in zip(calls, results, strict=True):
        weights = stored if location == "rdata" else given
        sums = np.einsum("oi,nihw->nohw", weights[:64].reshape(8, 8), x[..., ::step])
        np.testing.assert_array_equal(y, np.clip(sums + weights[64:, None, None], -9, 9))


def square(size):
    return (
        f".input f32 [{size}]|.output f32 [{size}]|{shape(0, size)}{shape(1, 1)}"
        "lea_buffer input, 0, 0|lea_buffer output, 0, 0|tensor.unary f32, s0, s1, s1, square|"
    )


def caller(call, step=1, dtype=9):
    return (
        f".input f32 [4]|.output f32 [4]|{shape(2, 2)}{shape(3, step)}"
        + "".join(
            f"lea_buffer {pool}, 0, 4|ldc_i4 {dtype}|ldc_i4 2|ldc_i4 3|"
            for pool in ("input", "output")
        )
        + f"tensor.call {call}|"
    )


@pytest.mark.parametrize(("step", "expected"), [(1, [0, 4, 9, 0]), (2, [0, 4, 0, 16])])
@pytest.mark.parametrize(
    ("dialect", "call", "callee"),
    [
        ("1.9", "1, 0, 1, 1", ".function"),
        ("1.0", "0, 1, 1, 1", ".module stackvm"),
        ("seed", "1, 1, 1", ".module stackvm"),
    ],
)
def test_the_tensor_call_binds_windows_to_the_callee(dialect, call, callee, step, expected):
    text = f".kmodel dialect={dialect}|{caller(call, step)}{callee}|{square(2)}"
    assert run(text, floats(1, 2, 3, 4), dialect=dialect)[0].tolist() == expected


@pytest.mark.parametrize(
    ("code", "size", "message"),
    [
        (caller("2, 0, 1, 1"), 2, "there is no function 0.2"),
        (caller("1, 0, 2, 0"), 2, "has 1 inputs and 1 outputs, not 2 and 0"),
        (caller("1, 0, 1, 1"), 3, r"input 0 is float32\[3\], not float32\[2\]"),
        (caller("1, 0, 1, 1", dtype=2), 2, r"input 0 is float32\[2\], not int32\[2\]"),
        (caller("1, 0, 1, 1", step=3), 2, "reads 16 bytes at byte 4 of input0"),
    ],
)
def test_a_tensor_call_must_fit_the_callee(code, size, message):
    with pytest.raises(FormatError, match=message):
        run(f"{code}.function|{square(size)}", floats(1, 2, 3, 4))


def test_the_functions_of_a_module_share_registers_and_data():
    text = (
        f".pool data 8|.output f32 [2]|{shape(0, 2)}{shape(1, 1)}tensor.call 1, 0, 0, 0|"
        "lea_buffer data, 0, 0|lea_buffer output, 0, 0|tensor.copy f32, s0, s1, s5|"
        f".function|{shape(5, 1)}lea_buffer rdata, 0, 0|lea_buffer data, 0, 0|"
        "tensor.unary f32, s0, s1, s1, neg|.section .rdata|.values f32 1 -2"
    )
    assert run(text)[0].tolist() == [-1, 2]


def test_calls_leave_no_trace_in_inputs_or_scratch_memory():
    text = (
        ".pool data 4|.input i32 [1]|.output i32 [1]|"
        "lea_buffer output, 0, 0|lea_buffer data, 0, 0|ldind_i4|stind_i4|"
        "lea_buffer data, 0, 0|ldc_i4 7|stind_i4|lea_buffer input, 0, 0|ldc_i4 7|stind_i4"
    )
    program, x = MACHINE.program(assembled(text), Options()), np.array([3], np.int32)
    assert [program([x])[0][0], program([x])[0][0], x[0]] == [0, 0, 3]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (f"ldc_i4 1|{HIDDEN}div", "offset 20: div: division by zero"),
        (f"{HIDDEN}ldind_i1", "reads at 0, which is not an address"),
        (f"lea_buffer data, 0, 29|{HIDDEN}ldelem_i4", "4 bytes at byte 29 of data, which has 32"),
        (f"lea_buffer data, 0, 0|{HIDDEN}not|ldelem_i2", "2 bytes at byte -2 of data"),
        (f"lea_buffer rdata, 0, 0|{HIDDEN}dup|stelem_i1|ldnull", "writes to rdata, which is const"),
        (f"{HIDDEN}conv_r4|dup|div|conv_i4", "nan cannot be converted"),
        ("ldc_r4 1|call 1, f|br end|f: ldc_i4 1|ldarg_0|add|ret|end:", "b must be an integer"),
        ("ldc_i4 3|ecall 0", "no function is imported as ecall_3"),
        ("ldc_i4 1|ecall 0", "ecall_1 raised ZeroDivisionError"),
        ("ldc_i4 2|ecall 0", "must return a number or None, not str"),
        (
            f"{HIDDEN}ldc_i4 9|add|stshape 0, 1|{shape(1, 1)}lea_buffer data, 0, 0|dup|"
            "tensor.copy f32, s0, s1, s1|ldnull",
            "tensor.copy: it reads 36 bytes at byte 0 of data, which has 32",
        ),
    ],
)
def test_faults_that_depend_on_data(code, message):
    options = Options(imports={"ecall_1": lambda: 1 // 0, "ecall_2": lambda: "two"})
    program = MACHINE.program(assembled(scalar_program(code)), options)
    with pytest.raises(ExecutionError, match=message) as caught:
        program([])
    assert str(caught.value).startswith("function 0.0, offset ")


@pytest.mark.parametrize(
    ("text", "limits", "message"),
    [
        (".function|again: br again", Limits(steps=100), "limit of 100 steps"),
        (".function|tensor.call 0, 0, 0, 0", Limits(depth=5), "limit of 5 calls"),
        (".function|call 0, f|pop|ret|f: call 0, f", Limits(), "limit of 32 calls"),
        (".pool data 4000000000|.function", Limits(), "over the memory limit"),
    ],
)
def test_limits(text, limits, message):
    with pytest.raises(ExecutionError, match=message):
        run(text, limits=limits)


def test_a_tensor_over_the_limit_is_refused_before_the_run():
    text = (
        f".pool data 8|.function|{shape(0, 1000)}{shape(1, 0)}lea_buffer data, 0, 0|dup|"
        "tensor.unary f32, s0, s1, s1, abs"
    )
    with pytest.raises(FormatError, match=r"float32\[1000\] is over the memory limit"):
        run(text, limits=Limits(memory=1000))


@pytest.mark.parametrize(("offset", "expected"), [(4, 30), (8, 20), (9, 21), (16, 10), (17, 11)])
def test_an_address_belongs_to_the_port_that_starts_nearest_before_it(offset, expected):
    ports = "".join(f".input u8 [2] start={start}|" for start in (16, 8, 4))
    code = f"lea_buffer output, 0, 0|lea_buffer input, 0, {offset}|ldind_u1|stind_i1"
    inputs = (np.array([n, n + 1], np.uint8) for n in (10, 20, 30))
    assert run(f"{ports}.output u8 []|{code}", *inputs)[0] == expected


def test_a_program_may_use_all_of_its_steps():
    assert result_of("ldc_i4 4", limits=Limits(steps=3)) == 4


def test_an_empty_function_gives_zeros():
    assert run(".output i32 [2]")[0].tolist() == [0, 0]


def test_inputs_must_fit():
    with pytest.raises(nnkiln.InputError, match=r"must be \(float32\[2\]\), not \(float32\[1\]\)"):
        run(square(2), floats(1))


def test_a_process_shows_its_calls_stack_registers_and_tensors():
    text = square(2) + "ldc_r4 0.1|call 1, f|pop|ret|f: lea_buffer output, 0, 4|break"
    process = MACHINE.start(assembled(text), [floats(3, 4)], Options())
    while process.instruction() != "break":
        assert process.step() is None
    assert process.frames() == [Position("0.0", 43), Position("0.0", 58)]
    values = process.values()
    assert (values["stack"], values["arguments"], values["s0"]) == (("output0+4",), (0.1,), (2,))
    assert (values["read0"].tolist(), values["output0"].tolist()) == ([3, 4], [9, 16])
    assert process.step() == Event("break")
    assert process.frames() == [Position("0.0", 49)]
