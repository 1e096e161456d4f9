"""The `nnkiln` command.

Each command is the module of that name, with `EXAMPLE`, `add_arguments(parser)` and
`execute(args)`. It is imported only when it is asked for, so that `nnkiln --help` is quick.
"""

from __future__ import annotations

import argparse
import importlib
import io
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from nnkiln.cli.terminal import complain
from nnkiln.errors import Error, OptionError

COMMANDS = {
    "run": "run a model on arrays, images or audio",
    "inspect": "show a model's inputs, outputs, layers, work, memory and what is unsupported",
    "bench": "measure latency, alone or beside other engines",
    "build": "write a header and one object or C file to link into firmware or a program",
    "convert": "write a model in another format, and check the result against the source",
    "compare": "find where two models, or two targets, differ, layer by layer",
    "quantize": "turn a float model into an integer one, with samples of its inputs",
    "asm": "assemble a text into a program for one of the machines",
    "disasm": "list the instructions of a program, a SPIR-V graph module or a VGF file",
    "check": "find the faults of a program without running it",
    "debug": "step through a program, with breakpoints and a trace",
}

MISTAKE = 2
# What a shell reports for a program that SIGINT or SIGPIPE ended.
INTERRUPTED = 130
BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Carry out a command line, and return its exit status."""
    words = sys.argv[1:] if argv is None else list(argv)
    return exit_status(lambda: _dispatch(words))


def exit_status(action: Callable[[], int]) -> int:
    """Call `action`, turning all that is not a bug of ours into a message and a status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            return action()
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more as it exits, and would report the pipe then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except (Error, OSError) as error:
        complain(str(error))
    except MemoryError as error:
        complain(f"out of memory. {error}")
    return MISTAKE


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, epilog: str) -> None:
        super().__init__(
            prog=prog,
            description=description,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message} (see {self.prog} --help)")


def _dispatch(words: list[str]) -> int:
    try:
        name = _top_parser().parse_args(words[:1] or ["--help"]).command
        from nnkiln.cli import limit_options  # not for `nnkiln --help`

        command = importlib.import_module(f"{__name__}.{name}")
        parser = _Parser(f"nnkiln {name}", COMMANDS[name], f"example:\n  {command.EXAMPLE}")
        command.add_arguments(parser)
        limit_options.add_to(parser)
        args = parser.parse_intermixed_args(_with_negative_values_attached(words[1:]))
    except SystemExit:  # how argparse ends after --help
        return 0
    with limit_options.applied_from(args):
        status: int = command.execute(args)
    return status


def _top_parser() -> _Parser:
    rows = "".join(f"  {name:<10}{summary}\n" for name, summary in COMMANDS.items())
    parser = _Parser(
        "nnkiln",
        f"A compiler and runtime for on-device neural networks.\n\ncommands:\n{rows}",
        "example:\n  nnkiln run mobilenet.tflite cat.jpg --labels labels.txt",
    )
    parser.add_argument(
        "command", choices=COMMANDS, metavar="COMMAND", help="each has a --help of its own"
    )
    return parser


def _with_negative_values_attached(words: Sequence[str]) -> list[str]:
    """`--range -1,1` becomes `--range=-1,1`, as argparse would take the value for an option."""
    attached: list[str] = []
    for word in words:
        if attached and re.fullmatch(r"--[\w-]+", attached[-1]) and re.match(r"-\.?\d", word):
            attached[-1] += f"={word}"
        else:
            attached.append(word)
    return attached
