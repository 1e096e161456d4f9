"""A model that loops for ever is stopped by a timeout or a signal."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnkiln
from nnkiln.cli import main
from support import excessive_models as models

ENDLESS, ENDING = np.ones(1, np.float32), np.full(1, -3, np.float32)
SOON = 0.05


@pytest.fixture
def on_alarm():
    """Installs a handler of SIGVTALRM, which comes again and again while the process works."""

    def install(handler):
        signal.signal(signal.SIGVTALRM, handler)
        signal.setitimer(signal.ITIMER_VIRTUAL, SOON, SOON)

    yield install
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, signal.SIG_DFL)


@pytest.mark.parametrize("target", ["native", "reference", "stackvm", "v0"])
def test_a_timeout_leaves_the_executable_and_its_variables_as_they_were(target):
    run = nnkiln.compile(models.tflite_endless(), target=target, timeout=5 * SOON)
    assert run(ENDING)[0] == -3
    with pytest.raises(nnkiln.TimeLimitError, match=r"seconds=0\.25.*--timeout"):
        run(ENDLESS)
    assert run(ENDING)[0] == -6


@pytest.mark.parametrize("target", ["native", "reference", "stackvm", "v0"])
def test_ctrl_c_leaves_the_executable_and_its_variables_as_they_were(target, on_alarm):
    run = nnkiln.compile(models.tflite_endless(), target=target)
    assert run(ENDING)[0] == -3
    with pytest.raises(KeyboardInterrupt):
        on_alarm(signal.default_int_handler)
        run(ENDLESS)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    assert run(ENDING)[0] == -6


def test_a_handler_runs_in_the_callers_float_mode_and_the_loop_goes_on(on_alarm):
    run, halves, tiny = nnkiln.compile(models.onnx_endless()), [], 4 * 5e-324

    def handler(*_):
        halves.append((tiny / 2).hex())
        assert run(ENDING) == -6
        if len(halves) == 2:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        on_alarm(handler)
        run(ENDLESS)
    assert halves == ["0x0.0000000000002p-1022"] * 2


def test_threads_time_out_each_for_itself_with_the_pool_in_use(monkeypatch):
    monkeypatch.setattr("nnkiln.compilation.usable_cores", lambda threads: threads)
    data = models.onnx_endless("p = MatMul(v, v) w = Tanh(p)", "256,256")
    run, x = nnkiln.compile(data, threads=2, timeout=SOON), np.ones((256, 256), np.float32)
    assert run._compilation.for_shapes((x.shape,)).standalone.binary.threads == 2
    with ThreadPoolExecutor(2) as threads:
        errors = [each.exception() for each in [threads.submit(run, x) for _ in range(2)]]
    assert [type(error) for error in errors] == [nnkiln.TimeLimitError] * 2
    np.testing.assert_array_equal(run(0 * x), 0 * x)


@pytest.mark.parametrize("growing", [models.tflite_growing, models.onnx_growing])
def test_a_loop_is_stopped_while_it_is_inlined(growing):
    limits = nnkiln.Limits(turns=10**9, nodes=10**9, seconds=SOON)
    with pytest.raises(nnkiln.TimeLimitError):
        nnkiln.compile(growing(10**9), limits=limits)


def test_a_loop_is_stopped_while_it_is_compiled_turn_by_turn():
    run = nnkiln.compile(models.onnx_endless("w = Concat <axis = 0> (v, x)", "N"), timeout=SOON)
    with pytest.raises(nnkiln.TimeLimitError):
        run(ENDLESS)


def test_code_from_the_cache_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setenv("NNKILN_CACHE", str(tmp_path / "cache"))
    data = models.onnx_endless()
    nnkiln.compile(data)
    monkeypatch.delattr("nnkiln.compilation.Compilation")
    with pytest.raises(nnkiln.TimeLimitError):
        nnkiln.compile(data, timeout=SOON)(ENDLESS)


def test_built_code_does_not_poll(tmp_path):
    nnkiln.build(
        models.onnx_endless(), tmp_path, name="m", emit="c", limits=nnkiln.Limits(seconds=9)
    )
    assert "poll" not in (tmp_path / "m.c").read_text()


def test_the_run_for_a_self_test_is_stopped(tmp_path):
    data, limits = models.onnx_endless("a = Abs(v) w = Exp(a)"), nnkiln.Limits(seconds=SOON)
    with pytest.raises(nnkiln.TimeLimitError):
        nnkiln.build(data, tmp_path, name="m", emit="c", self_test=True, limits=limits)


@pytest.fixture
def endless_command(tmp_path):
    (tmp_path / "m.onnx").write_bytes(models.onnx_endless())
    np.save(tmp_path / "x.npy", ENDLESS)
    return ["run", str(tmp_path / "m.onnx"), str(tmp_path / "x.npy")]


def test_the_command_has_a_timeout(endless_command, capsys):
    assert main([*endless_command, "--timeout", "0.05"]) == 2
    assert "seconds=0.05" in capsys.readouterr().err


# Says when the machine code has called Python, and so is in its loop.
ANNOUNCING = """
import signal, sys
from nnkiln import cli, limits
signal.signal(signal.SIGINT, signal.default_int_handler)
limits.check_time = lambda: print("looping", flush=True) or 1
sys.exit(cli.main())
"""


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15)])
def test_a_signal_ends_the_command(endless_command, number, status):
    command = [sys.executable, "-c", ANNOUNCING, *endless_command]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"looping\n"
            process.send_signal(number)
            assert (process.communicate(timeout=60)[1], process.returncode) == (b"", status)
        finally:
            process.kill()
