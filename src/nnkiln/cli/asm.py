"""`nnkiln asm`."""

from __future__ import annotations

import argparse
from pathlib import Path

from nnkiln import files
from nnkiln.cli import programs
from nnkiln.cli.terminal import counted, say
from nnkiln.errors import OptionError, within
from nnkiln.formats.plain_files import read_lines
from nnkiln.formats.replacing import replacing
from nnkiln.targets.machine import Options
from nnkiln.targets.machines import TARGET_OF, machine_for

EXAMPLE = "nnkiln asm keywords.s -o keywords.kmodel"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", type=Path, metavar="TEXT", help="as `nnkiln disasm` prints it")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help=f"a {programs.KINDS} file"
    )
    parser.add_argument("--dialect", help="the nncase release to write for (default: the text's)")


def execute(args: argparse.Namespace) -> int:
    format = args.output.suffix.lower().removeprefix(".")
    if format not in TARGET_OF:
        raise OptionError(f"{args.output}: the name must end in {programs.KINDS}")
    files.check_dialect(args.dialect, format)
    text = "\n".join(read_lines(args.text))
    with within(str(args.text)):
        data = machine_for(TARGET_OF[format]).assemble(text, Options(args.dialect))
    with replacing(args.output) as file:
        file.write(data)
    say(f"{args.output}: {counted(len(data), 'byte')}")
    return 0
