"""`nnkiln run --ray`, on a cluster that the command starts on loopback."""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import support
from nnkiln.demo import MODEL
from support.outside import missing

PATIENCE = 300


def survivors(session):
    """The command's descendants keep its session or, if they leave that, its working folder."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, its_session, *_ = path.read_text().rpartition(")")[2].split()
            pid = int(path.parent.name)
            is_ours = int(its_session) == session or path.with_name("cwd").samefile(".")
            if is_ours and state != "Z" and pid != os.getpid():
                found.append(pid)
    return found


def noted(kind):
    return [path.name.removeprefix(f"{kind} ") for path in Path("notes").glob(f"{kind} *")]


@pytest.fixture
def on_ray(tmp_path):
    """Runs the command under `support.ray_watch`, and checks that no process outlives it."""
    if not importlib.util.find_spec("ray"):
        missing("needs the Python package ray")
    for name in ("notes", "site"):
        (tmp_path / name).mkdir()
    shutil.copy(Path(support.__file__).with_name("ray_watch.py"), "site/sitecustomize.py")

    def call(*words):
        with tempfile.TemporaryDirectory() as short:  # for the paths of Ray's sockets
            environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")} | {
                "HOME": str(tmp_path),
                "PYTHONPATH": str(tmp_path / "site"),
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
                "RAY_TMPDIR": short,
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_WATCH_NOTES": str(tmp_path / "notes"),
            }
            process = subprocess.Popen(
                [sys.executable, "-m", "nnkiln", *map(str, words), "--ray"],
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
            try:
                out, err = process.communicate(timeout=PATIENCE)
                for _ in range(300):
                    if not survivors(process.pid):
                        break
                    time.sleep(0.1)
            finally:
                left = survivors(process.pid)
                for pid in left:
                    os.kill(pid, signal.SIGKILL)
        assert left == []
        return process.returncode, out, err

    return call


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_ray_gives_the_same_files_though_a_worker_is_killed(cli, on_ray):
    Path("samples").mkdir()
    names = [*(f"a{n}" for n in range(40)), "fatal", *(f"zé {n}" for n in range(23))]
    generator = np.random.default_rng(0)
    for name in names:
        np.save(f"samples/{name}.npy", generator.integers(-128, 128, (8, 8), np.int8))
    Path("samples/broken.npy").write_text("no array")
    Path("names.txt").write_text("\n".join("abcdefghij"))
    words = ("run", MODEL, "samples", "--labels", "names.txt", "-o")

    here = cli(*words, "here")
    status, out, err = on_ray(*words, "there")
    assert (status, out) == (1, "scored 64 of 65 samples; see there/summary.csv\n"), err
    assert here.err.splitlines()[-1] in err.splitlines()
    assert contents("there") == contents("here")
    assert len(noted("killed")) == 1
    assert noted("outside") == []
