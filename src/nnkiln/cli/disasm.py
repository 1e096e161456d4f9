"""`nnkiln disasm`."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from pathlib import Path

from nnkiln import files
from nnkiln.cli import options, programs
from nnkiln.cli.terminal import say
from nnkiln.errors import within
from nnkiln.formats.plain_files import read_bytes
from nnkiln.formats.spirv.listing import list_module, list_vgf
from nnkiln.targets.machine import Options

EXAMPLE = "nnkiln disasm keywords.kmodel > keywords.s"

# The formats that have instructions but no machine.
_LISTINGS = {"spv": list_module, "vgf": list_vgf}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = " or ".join(f".{format}" for format in _LISTINGS)
    parser.add_argument(
        "file", type=Path, metavar="FILE", help=f"a {programs.KINDS} or {kinds} file"
    )
    options.add_dialect_option(parser)


def execute(args: argparse.Namespace) -> int:
    data = read_bytes(args.file)
    with within(str(args.file)):
        for line in _listing(data, args.dialect):
            say(line)
    return 0


def _listing(data: bytes, dialect: str | None) -> Iterable[str]:
    format = files.identify(data)
    if format in _LISTINGS:
        files.check_dialect(dialect, format)
        return _LISTINGS[format](data)
    return programs.machine_of(data, dialect).disassemble(data, Options(dialect))
