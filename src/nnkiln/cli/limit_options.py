"""`--limit` and `--timeout`, which every command takes."""

from __future__ import annotations

import argparse
import dataclasses
import re
from contextlib import AbstractContextManager

from nnkiln.limits import BYTE_UNITS, Limits, applied, chosen

_NAMES = [field.name for field in dataclasses.fields(Limits) if field.name != "seconds"]


def add_to(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("limits")
    group.add_argument(
        "--limit",
        action="append",
        default=[],
        type=_named_limit,
        metavar="NAME=N",
        help=f"change one of {', '.join(_NAMES)}; N may end in K, M, G or T",
    )
    group.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="stop a call that loops for longer"
    )


def applied_from(args: argparse.Namespace) -> AbstractContextManager[None]:
    return applied(chosen(Limits(**dict(args.limit)), timeout=args.timeout))


def _named_limit(text: str) -> tuple[str, int]:
    name, _, value = text.lower().partition("=")
    if name not in _NAMES:
        raise argparse.ArgumentTypeError(f"'{name}' is not one of {', '.join(_NAMES)}")
    if not (match := re.fullmatch(r"([0-9]{1,20})(?:([kmgt])i?b?)?", re.sub("[,_]", "", value))):
        raise argparse.ArgumentTypeError(f"'{text}' is not NAME=N, such as arena_bytes=16G")
    return name, int(match[1]) * BYTE_UNITS[match[2] or ""]
