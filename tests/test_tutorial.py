"""docs/tutorial.md, run as it is written."""

import re
from pathlib import Path

import numpy as np

from support.markdown import run_page
from support.outside import package, tool

ROOT = Path(__file__).resolve().parents[1]


def test_the_tutorial(tmp_path, monkeypatch):
    package("sklearn")
    tool("arm-none-eabi-gcc")
    tool("qemu-system-arm")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # Other tests run beside this one.
    (tmp_path / "examples").symlink_to(ROOT / "examples")

    results = run_page(ROOT / "docs/tutorial.md", tmp_path, any_figures=True)

    (comparison,) = (text for step, text in results if step.command.startswith("nnkiln compare"))
    before, after = map(float, re.findall(r"accuracy ([\d.]+)%", comparison))
    assert before > 95
    assert after > before - 0.6  # two of the 360 pictures
    folder = tmp_path / "build/tutorial"
    board, laptop = (np.loadtxt(folder / name) for name in ("board.txt", "laptop.txt"))
    np.testing.assert_array_equal(board, laptop)
    assert (len(board), board.argmax()) == (10, 7)
