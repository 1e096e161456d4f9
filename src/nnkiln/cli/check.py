"""`nnkiln check`."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path

from nnkiln.cli import options, programs
from nnkiln.cli.terminal import counted, print_json, say
from nnkiln.errors import FormatError, within
from nnkiln.formats.plain_files import read_bytes
from nnkiln.targets.machine import Finding, Options

EXAMPLE = "nnkiln check keywords.kmodel"

FAULTY = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help=f"a {programs.KINDS} file")
    options.add_dialect_option(parser)
    options.add_json_option(parser)


def execute(args: argparse.Namespace) -> int:
    data = read_bytes(args.file)
    with within(str(args.file)):
        machine = programs.machine_of(data, args.dialect)
        try:
            findings = machine.check(data, Options(args.dialect))
        except FormatError as error:
            findings = [Finding("the file", str(error))]
    errors = sum(not finding.is_warning for finding in findings)
    if args.json:
        print_json({"file": str(args.file), "findings": list(map(dataclasses.asdict, findings))})
    else:
        for finding in findings:
            for line in programs.finding_text(finding).split("\n"):
                say(line)
        warnings = counted(len(findings) - errors, "warning")
        say(f"{args.file}: {counted(errors, 'error')}, {warnings}")
    return FAULTY if errors else 0
