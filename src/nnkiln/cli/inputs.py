"""Turns the files named on a command line into a model's inputs."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from nnkiln.cli import options
from nnkiln.cli.terminal import note
from nnkiln.errors import InputError
from nnkiln.input_files import check_rescaling, reader_for
from nnkiln.input_files.arrays import names_in_archive
from nnkiln.input_files.fitting import Preparation, Source, described
from nnkiln.inputs import TensorInfo
from nnkiln.ir.types import Array


def add_preparation_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("preparing inputs")
    for option, metavar, meaning in (
        ("--range", "LOW,HIGH", "the real values of black and white, or of full-scale audio"),
        ("--mean", "M[,M,M]", "subtracted next, from all channels or from each"),
        ("--std", "S[,S,S]", "what the result is then divided by"),
    ):
        group.add_argument(option, type=options.number_list, metavar=metavar, help=meaning)
    group.add_argument(
        "--quantized",
        action="store_true",
        help="arrays and CSV files hold a quantised input's stored integers, not real values",
    )


def preparation_of(args: argparse.Namespace) -> Preparation:
    return Preparation(args.range, args.mean, args.std, args.quantized)


def read_inputs(
    arguments: Sequence[str], tensors: Sequence[TensorInfo], preparation: Preparation
) -> list[Array]:
    """An array for each tensor, from arguments that are `FILE` or `NAME=FILE`."""
    paths = _assign(arguments, tensors)
    readers = list(map(reader_for, paths))
    check_rescaling(preparation, readers)
    return [
        read(Source(path, tensor, preparation, _note))
        for read, path, tensor in zip(readers, paths, tensors, strict=True)
    ]


def _note(path: Path, choice: str, _kind: str) -> None:
    note(f"{path.name}: {choice}")


def _assign(arguments: Sequence[str], tensors: Sequence[TensorInfo]) -> list[Path]:
    """Named files go to their inputs, and the others to the remaining inputs in order."""
    names = [tensor.name for tensor in tensors]
    named: dict[str, Path] = {}
    unnamed = []
    for argument in arguments:
        claimed, path = _claims(argument, names)
        if not claimed:
            unnamed.append(path)
        for name in claimed:
            if name in named:
                raise InputError(f"input '{name}' is given twice: {named[name]} and {path}")
            named[name] = path
    remaining = [tensor for tensor in tensors if tensor.name not in named]
    if len(unnamed) > len(remaining):
        surplus = unnamed[len(remaining)]
        raise InputError(f"no input is left for {surplus}; the model has: {', '.join(names)}")
    if missing := remaining[len(unnamed) :]:
        heading = (
            "give a file (array, CSV, image or audio) for each input, in order or as NAME=FILE:"
        )
        raise InputError("\n  ".join((heading, *map(described, missing))))
    return [named[name] if name in named else unnamed.pop(0) for name in names]


def _claims(argument: str, names: Sequence[str]) -> tuple[list[str], Path]:
    """The inputs that an argument names, and its file. Either may contain '='."""
    if prefixes := [name for name in names if argument.startswith(f"{name}=")]:
        name = max(prefixes, key=len)
        path = Path(argument.removeprefix(f"{name}="))
        if path.exists() or not Path(argument).exists():
            return [name], path
    path = Path(argument)
    if "=" in argument and not path.exists():
        raise InputError(
            f"{argument} is neither a file nor NAME=FILE; the names are: {', '.join(names)}"
        )
    held = names_in_archive(path) if path.suffix.lower() == ".npz" else ()
    return [name for name in dict.fromkeys(names) if name in held], path
