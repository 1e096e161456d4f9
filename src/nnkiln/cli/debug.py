"""`nnkiln debug`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from nnkiln.cli import MISTAKE, options, programs
from nnkiln.cli.debugger import Debugger
from nnkiln.cli.inputs import read_inputs
from nnkiln.cli.terminal import complain, note, say
from nnkiln.errors import Error, within
from nnkiln.formats.plain_files import read_bytes
from nnkiln.input_files.fitting import Preparation
from nnkiln.seeded import seeded_inputs
from nnkiln.targets.machine import Options

EXAMPLE = 'nnkiln debug keywords.emod input.npy -c "break matmul_i; continue; locals; print %3"'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help=f"a {programs.KINDS} file")
    parser.add_argument(
        "inputs",
        nargs="*",
        default=[],
        metavar="INPUT",
        help="as for `nnkiln run` (default: random inputs)",
    )
    parser.add_argument(
        "-c",
        "--commands",
        metavar="TEXT",
        help="commands with semicolons between, in place of standard input; `help` lists them",
    )
    parser.add_argument("--signature", metavar="KEY", help="the function to call")
    options.add_dialect_option(parser)
    options.add_bytecode_options(parser)


def execute(args: argparse.Namespace) -> int:
    data = read_bytes(args.file)
    with within(str(args.file)):
        machine = programs.machine_of(data, args.dialect)
    model = options.load_model(args.file, args)
    if args.inputs:
        inputs = read_inputs(args.inputs, model.inputs, Preparation(None, None, None, False))
    else:
        inputs = seeded_inputs(model.inputs)
        if inputs:
            note("no inputs were given, so they are random")
    limits = options.limits_of(args)
    settings = Options(args.dialect, dict(args.imports), limits, args.signature)
    with within(str(args.file)):
        debugger = Debugger(lambda: machine.start(data, inputs, settings), model.outputs)

    is_interactive = args.commands is None and sys.stdin.isatty()
    status = 0
    for line in _typed(is_interactive) if args.commands is None else args.commands.split(";"):
        try:
            if not debugger.obey(line):
                break
        except Error as error:
            complain(str(error))
            status = 0 if is_interactive else MISTAKE
    return status


def _typed(is_interactive: bool) -> Iterator[str]:
    while True:
        try:
            yield input("(debug) " if is_interactive else "")
        except EOFError:
            return
        except KeyboardInterrupt:
            if not is_interactive:
                raise
            say("")  # One Ctrl-C too many after `continue` must not lose the session.
