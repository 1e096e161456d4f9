"""Runs the commands of a Markdown page, as a reader who follows it from the top would.

| A fenced block | What is done |
|---|---|
| `sh` | It is run |
| `console` | Each `$ ` command is run, and must print the lines below it, if there are any |
| `python` | It is run as a script |
| any with `file=NAME` | It is saved under that name |
| any with `skip`, and all others | Nothing |

Everything runs in one shell, so `cd` and variables carry over. In what a command must print, `...`
stands for any text, and spaces count only as gaps between words.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

_FENCE = re.compile(r"^(`{3,})([^\n`]*)\n(.*?)^\1$", re.MULTILINE | re.DOTALL)
_PROMPTED = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
_FIGURE = re.compile(r"(?<![\w.])[-+]?\d+(,\d{3})*(\.\d+)?(e[-+]\d+)?(?!\w)")
_END_OF_TEXT = "END_OF_THE_PAGES_TEXT"


@dataclass(frozen=True)
class Step:
    line: int
    command: str
    shown: str = ""


def steps_of(text):
    for block in _FENCE.finditer(text):
        line = text.count("\n", 0, block.start()) + 2
        language, *words = block[2].split() or [""]
        body = block[3]
        names = [word.removeprefix("file=") for word in words if word.startswith("file=")]
        as_input = f"<<'{_END_OF_TEXT}'\n{body}{_END_OF_TEXT}"
        if "skip" in words:
            continue
        if names:
            yield Step(line, f"cat > {shlex.quote(names[0])} {as_input}")
        elif language == "python":
            yield Step(line, f"python - {as_input}")
        elif language == "sh":
            yield Step(line, body)
        elif language == "console":
            for found in _PROMPTED.finditer(body):
                yield Step(line + body.count("\n", 0, found.start()), found[1], found[2])


def run_page(page, folder, any_figures=False, timeout=600):
    """Fails at the first step that fails or prints something else. Returns (step, output) pairs.

    With `any_figures`, a number stands for any number, for pages whose results differ between
    machines; the test then checks the ones that matter.
    """
    steps = list(steps_of(page.read_text()))
    assert steps, f"{page.name} has no commands"
    search_path = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
    with tempfile.TemporaryDirectory() as scratch:
        logs = [Path(scratch, str(index)) for index in range(len(steps))]
        script = "".join(
            f"{{\n{step.command}\n}} > {shlex.quote(str(log))} 2>&1\n"
            for step, log in zip(steps, logs, strict=True)
        )
        done = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", script],
            cwd=folder,
            env=os.environ | {"PATH": search_path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        outputs = [log.read_text() for log in logs if log.exists()]
    assert not done.stderr, f"{page.name}: {done.stderr}"
    results = list(zip(steps, outputs, strict=False))
    for step, output in results:
        report = f"{page.name}:{step.line}: {step.command}\n{output}"
        has_stopped = step is results[-1][0] and (done.returncode or len(results) < len(steps))
        assert not has_stopped, f"{report}stopped with status {done.returncode}"
        assert _matches(step.shown, output, any_figures), f"{report}but shows\n{step.shown}"
    return results


def _matches(shown, printed, any_figures):
    def words(text):
        return " ".join((_FIGURE.sub("0", text) if any_figures else text).split())

    pattern = ".*".join(re.escape(words(piece)) for piece in shown.split("..."))
    return not shown.strip() or re.fullmatch(pattern, words(printed)) is not None
