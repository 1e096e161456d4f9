"""A slice of `make fuzz`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FORMATS = sorted(path.stem for path in (ROOT / "fuzz/formats").glob("[a-z]*.py"))


@pytest.mark.parametrize("format", FORMATS)
def test_damaged_files_run_or_are_refused(format):
    command = [sys.executable, "-m", "fuzz", format, "--quick", "--seconds", "60"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r" [1-9][\d,]* executed, 0 findings", done.stdout)
