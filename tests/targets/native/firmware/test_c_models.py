"""Real models through `build(emit="c")`, with each compiler, against the reference."""

import os
import subprocess

import numpy as np
import pytest

import nnkiln
from nnkiln.ir.types import is_float
from support.boards import BOARDS, Program, run_programs
from support.built_models import reference_results, telling_inputs
from support.outside import shared
from support.portable_c import SANITIZED, STRICT, compile_c

IS_THOROUGH = "NNKILN_TEST_ROUNDS" in os.environ
STATEFUL_CALLS = 4
INT8_MODELS = ["ad", "kws", "resnet", "streaming_wakeword", "vww"] + ["resnet_large"] * IS_THOROUGH
STATEFUL = "tflm_mnist_lstm_int8"
MODELS = [*(f"mlperf_{name}_int8" for name in INT8_MODELS), "mlperf_resnet_f32", STATEFUL]
SANITIZED_MODELS = MODELS if IS_THOROUGH else ["mlperf_kws_int8", STATEFUL]

MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include "m.h"

int main(void)
{
    void *arena = malloc(M_ARENA_BYTES);
    int status = m_init(arena);
    while (status == 0 && fread(m_input_0(arena), M_INPUT_0_BYTES, 1, stdin) == 1) {
        status = m_run(arena);
        fwrite(m_output_0(arena), M_OUTPUT_0_BYTES, 1, stdout);
    }
    free(arena);
    return status;
}
"""


def built(name, folder):
    """Returns the inputs of some calls, and what the reference makes of them in turn."""
    model = nnkiln.load(shared(f"models/{name}.tflite"))
    nnkiln.build(model, folder, name="m", emit="c")
    (x,), rng = model.inputs, np.random.default_rng(0)
    if name == STATEFUL:
        inputs = np.stack([rng.integers(-128, -64, x.shape, x.dtype)] * STATEFUL_CALLS)
    elif is_float(x.dtype):
        inputs = rng.uniform(100, 150, (1, *x.shape)).astype(x.dtype)
    else:
        inputs = np.stack(telling_inputs(model))
    results = reference_results(model, [[each] for each in inputs])
    expected = np.stack([y for (y,) in results])
    assert name != STATEFUL or (expected[0] != expected[1]).any(), "the state must show"
    return inputs, expected


@pytest.mark.parametrize("name", MODELS)
def test_a_model_equals_the_reference_with_both_compilers(name, tmp_path):
    inputs, expected = built(name, tmp_path)
    (tmp_path / "main.c").write_text(MAIN)
    program, results = tmp_path / "program", []
    checks = SANITIZED if name in SANITIZED_MODELS else []
    for compiler, *flags in (("gcc", "-O2", "-march=native"), ("clang", "-O0", *checks)):
        compile_c(compiler, *STRICT, *flags, tmp_path / "m.c", tmp_path / "main.c", "-o", program)
        done = subprocess.run([program], input=inputs.tobytes(), capture_output=True, timeout=300)
        assert done.returncode == 0, done.stderr.decode()
        results.append(done.stdout)
    assert results[0] == results[1]
    got = np.frombuffer(results[0], expected.dtype).reshape(expected.shape)
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5)


def test_a_model_runs_on_a_32_bit_core_that_faults_on_unaligned_words(tmp_path):
    inputs, expected = built(STATEFUL, tmp_path)
    flags = [*STRICT, "-mcpu=cortex-m0plus", "-Os", "-c"]
    compile_c("arm-none-eabi-gcc", *flags, tmp_path / "m.c", "-o", tmp_path / "m.o")
    files = {name: (tmp_path / name).read_bytes() for name in ("m.h", "m.o")}
    program = Program("m", files, [expected[0]])
    runs = run_programs(BOARDS["cortex-m0plus"], [(program, [x]) for x in inputs])
    np.testing.assert_array_equal([run.outputs[0] for run in runs], expected)
