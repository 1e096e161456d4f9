"""Real models, through NAME.h and NAME.o. With NNKILN_TEST_ROUNDS set, on every core."""

import os
from functools import cache

import numpy as np
import pytest

import nnkiln
from support.boards import BOARDS
from support.built_models import (
    FLASH_ALLOWANCE,
    MLPERF_TINY,
    built,
    reference_results,
    run_steps,
    telling_inputs,
)
from support.engines import assert_same, micro, random_inputs
from support.outside import shared

IS_EXHAUSTIVE = "NNKILN_TEST_ROUNDS" in os.environ
INT8_MODELS = [*MLPERF_TINY, "mlperf_streaming_wakeword_int8", "mlperf_resnet_large_int8"]
KEYWORDS, RESNET, WAKE_WORDS, ANOMALY, STREAMING, _ = INT8_MODELS
INT8_CHOICE = {
    "cortex-m0plus": [KEYWORDS, RESNET, ANOMALY],
    "cortex-m4": INT8_MODELS,
    "cortex-m55": [KEYWORDS, RESNET, WAKE_WORDS, ANOMALY],
    "rv32imac": [KEYWORDS, STREAMING],
    "rv64gc": [RESNET],
    "cortex-a53": [KEYWORDS],
    "cortex-a76": [RESNET],
}
FLOAT_MODELS = ["mlperf_resnet_f32", "mlperf_ad_f32", "mlperf_vww_f32", "mlperf_kws_hybrid"]
FLOAT_CORES = [
    *(
        f"{core} {abi}"
        for core in ("cortex-m4", "cortex-m55")
        for abi in ("soft", "softfp", "hard")
    ),
    *(f"{core} hard" for core in ("cortex-m7", "cortex-m33", "rv32imafc", "rv64gc")),
    *(f"{core} soft" for core in ("cortex-m0plus", "rv32imac")),
    *(f"{core} hard" for core in ("cortex-a53", "cortex-a76")),
]
FLOAT_CHOICE = {
    "cortex-m4 soft": ["mlperf_ad_f32"],
    "cortex-m4 hard": ["mlperf_resnet_f32"],
    "cortex-m55 hard": ["mlperf_resnet_f32"],
}
STATEFUL_MODELS = [
    "microwakeword_okay_nabu_int8",
    "tflm_mnist_lstm_int8",
    "tflm_mnist_lstm_f32",
    "tflm_dtln_int8",
]
STATEFUL_CHOICE = {
    "cortex-m4": ["microwakeword_okay_nabu_int8"],
    "cortex-m0plus": ["tflm_dtln_int8"],
    "cortex-m55": ["tflm_mnist_lstm_int8"],
    "rv32imac": ["tflm_mnist_lstm_f32"],
}
# A frame may end in padding, in a red zone, or in slots that this input does not reach.
MOST_UNUSED_STACK = 160


def cases(models, cores, choice):
    choice = dict.fromkeys(cores, models) if IS_EXHAUSTIVE else choice
    pairs = [(name, core) for core, names in choice.items() for name in names]
    return pytest.mark.parametrize(("name", "core"), pairs)


def path_of(name):
    return shared(f"models/{name}.tflite")


@cache
def int8_case(name):
    model = nnkiln.load(path_of(name))
    inputs = telling_inputs(model)
    return model, inputs, reference_results(model, [inputs])[0]


@cache
def default_build(name, core):
    model, inputs, _ = int8_case(name)
    report, program = built(model, core, name)
    return report, program, *run_steps(report, [(program, inputs)])


def assert_right(report, run, expected, tolerance=1e-5):
    assert run.status == 0
    assert_same(tuple(run.outputs), expected, tolerance)
    assert run.stack_bytes <= report.stack_bytes


@cases(INT8_MODELS, BOARDS, INT8_CHOICE)
def test_int8_models_are_exact_within_their_reported_ram(name, core):
    report, _, run = default_build(name, core)
    assert_right(report, run, int8_case(name)[2])
    assert report.stack_bytes - report.helper_stack_bytes - run.stack_bytes <= MOST_UNUSED_STACK


@pytest.mark.parametrize("name", [KEYWORDS, RESNET, WAKE_WORDS])
def test_ram_is_at_most_half_of_tflite_micros_tensors(name):
    report, _, _ = default_build(name, "cortex-m4")
    assert report.arena_bytes + report.stack_bytes <= MLPERF_TINY[name].tensor_bytes // 2


@pytest.mark.parametrize("name", [KEYWORDS, RESNET, WAKE_WORDS])
def test_flash_is_little_more_than_the_file(name):
    report, _, _ = default_build(name, "cortex-m4")
    assert report.flash_bytes <= path_of(name).stat().st_size + FLASH_ALLOWANCE


@pytest.mark.parametrize("name", MLPERF_TINY)
def test_instructions_are_fewer_than_the_best_published_cycles(name):
    _, _, run = default_build(name, "cortex-m4")
    assert run.instructions < MLPERF_TINY[name].cycles


@cases(INT8_MODELS, ["cortex-m0plus", "cortex-m4", "cortex-m55"], {"cortex-m4": [RESNET]})
def test_the_fastest_plan_is_exact_too(name, core):
    model, inputs, expected = int8_case(name)
    report, program = built(model, core, ram="1M")
    assert_right(report, *run_steps(report, [(program, inputs)]), expected)


def test_two_models_share_a_firmware():
    names = [KEYWORDS, RESNET] * 2
    builds = [default_build(name, "cortex-m4") for name in names]
    steps = [(build[1], int8_case(name)[1]) for name, build in zip(names, builds, strict=True)]
    for name, build, run in zip(names, builds, run_steps(builds[0][0], steps), strict=True):
        assert_right(build[0], run, int8_case(name)[2])


@cases(INT8_MODELS, INT8_CHOICE, {"cortex-m4": [ANOMALY], "cortex-m55": [STREAMING]})
def test_micro_rounding_gives_the_bits_of_tflite_micro(name, core):
    model, inputs, _ = int8_case(name)
    report, program = built(model, core, rounding="micro")
    (run,) = run_steps(report, [(program, inputs)])
    assert_right(report, run, micro(path_of(name).read_bytes(), inputs))


@cases(FLOAT_MODELS, FLOAT_CORES, FLOAT_CHOICE)
def test_float_models_agree(name, core):
    model = nnkiln.load(path_of(name))
    inputs = random_inputs(np.random.default_rng(0), model)
    cpu, float_abi = core.split()
    report, program = built(model, cpu, float_abi=float_abi)
    (run,) = run_steps(report, [(program, inputs)])
    assert_right(report, run, *reference_results(model, [inputs]), tolerance=1e-4)


@cases(STATEFUL_MODELS, BOARDS, STATEFUL_CHOICE)
def test_state_lasts_until_init(name, core):
    model, rng = nnkiln.load(path_of(name)), np.random.default_rng(0)
    zero = model.inputs[0].zero_point or 0
    # Faint noise, since outputs that saturate do not show the state.
    noise = (random_inputs(rng, model)[0] for _ in range(6))
    calls = [[((x.astype(float) - zero) / 8 + zero).astype(x.dtype)] for x in noise]
    expected = reference_results(model, calls)
    assert not all(map(np.array_equal, *reference_results(model, calls[-1:]), expected[-1]))
    report, program = built(model, core)
    runs = run_steps(report, [(program, inputs) for inputs in [*calls, None, *calls]])
    for run, outputs in zip(runs, expected * 2, strict=True):
        assert_right(report, run, outputs, tolerance=1e-4)
