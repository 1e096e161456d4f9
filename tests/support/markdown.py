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

import io
import os
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from nnkiln.cli import main

_FENCE = re.compile(r"^(`{3,})([^\n`]*)\n(.*?)^\1$", re.MULTILINE | re.DOTALL)
_PROMPTED = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
_FIGURE = re.compile(r"(?<![\w.])[-+]?\d+(,\d{3})*(\.\d+)?(e[-+]\d+)?(?!\w)")
_PLAIN_COMMANDS = re.compile(r"(nnkiln [^\n|&<>*$\\]*\n?)+")
_END_OF_TEXT = "END_OF_THE_PAGES_TEXT"


@dataclass(frozen=True)
class Step:
    line: int
    command: str
    shown: str = ""
    python: str = ""


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    words: list
    body: str

    def steps(self, preamble=""):
        names = [word.removeprefix("file=") for word in self.words if word.startswith("file=")]
        if "skip" in self.words:
            return []
        if names:
            return [Step(self.line, f"cat > {shlex.quote(names[0])} {_as_input(self.body)}")]
        if self.language == "python":
            code = preamble + self.body
            return [Step(self.line, f"python - {_as_input(code)}", python=code)]
        if self.language == "console":
            return [
                Step(self.line + self.body.count("\n", 0, found.start()), found[1], found[2])
                for found in _PROMPTED.finditer(self.body)
            ]
        return [Step(self.line, self.body)] if self.language == "sh" else []


def _as_input(text):
    return f"<<'{_END_OF_TEXT}'\n{text}{_END_OF_TEXT}"


def blocks_of(text):
    for found in _FENCE.finditer(text):
        language, *words = found[2].split() or [""]
        yield Block(text.count("\n", 0, found.start()) + 2, language, words, found[3])


def prose_of(text):
    return _FENCE.sub("", text)


def _steps_of(page, preamble=""):
    steps = [step for block in blocks_of(page.read_text()) for step in block.steps(preamble)]
    assert steps, f"{page.name} has no commands"
    return steps


def run_page(page, folder, any_figures=False, timeout=600):
    """Fails at the first step that fails or prints something else. Returns (step, output) pairs.

    With `any_figures`, a number stands for any number, for pages whose results differ between
    machines; the test then checks the ones that matter.
    """
    return _run_in_shell(page, _steps_of(page), folder, any_figures, timeout)


def run_page_quickly(page, folder, preamble=""):
    """As `run_page` with any figures, for a page whose steps share nothing but files.

    Python and plain `nnkiln` commands run in this process, since starting one takes longer than
    most of them. The `preamble` begins each Python block.
    """
    results = []
    for step in _steps_of(page, preamble):
        if not (step.python or _PLAIN_COMMANDS.fullmatch(step.command)):
            results += _run_in_shell(page, [step], folder, any_figures=True, timeout=600)
            continue
        printed = io.StringIO()
        with chdir(folder), redirect_stdout(printed), redirect_stderr(printed):
            exec(compile(step.python, f"{page.name}:{step.line}", "exec"), {"__name__": "__main__"})
            lines = [] if step.python else step.command.splitlines()
            statuses = [run_command(line) for line in lines]
        report = f"{page.name}:{step.line}: {step.command}\n{printed.getvalue()}"
        assert not any(statuses), f"{report}stopped with status {max(statuses)}"
        assert _matches(step.shown, printed.getvalue(), True), f"{report}but shows\n{step.shown}"
        results.append((step, printed.getvalue()))
    return results


def run_command(line):
    """The status of a `nnkiln` command. `bench` is cut short, as nothing reads its times."""
    program, command, *words = shlex.split(line, comments=True)
    assert program == "nnkiln"
    return main([command, *(["--seconds", "0.02"] if command == "bench" else []), *words])


def _run_in_shell(page, steps, folder, any_figures, timeout):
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
