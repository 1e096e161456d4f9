"""Options that several commands share."""

from __future__ import annotations

import argparse
import dataclasses
import math
import pkgutil
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nnkiln import api
from nnkiln.api import Executable, Limits, Model, TensorInfo
from nnkiln.errors import OptionError
from nnkiln.ir.types import Shape
from nnkiln.limits import DEFAULTS, in_force
from nnkiln.pipeline import TARGETS
from nnkiln.wording import shape_text

_LIMITED = {"depth": "calls in progress", "memory": "bytes in use", "steps": "instructions"}


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def add_model_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """The options that decide what code a model becomes."""
    group = parser.add_argument_group("compiling")
    add_signature_option(group)
    add_lowering_options(group)
    add_dialect_option(group)
    group.add_argument("--cpu", help="such as x86-64-v3 (default: NNKILN_CPU, or this processor)")
    return group


def add_signature_option(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--signature", metavar="KEY", help="the entry point to use (default: the main subgraph)"
    )


def add_layout_option(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--layout",
        choices=["nhwc"],
        help="make an ONNX model's inputs and outputs of four axes channels-last",
    )


def add_shape_option(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--shape",
        action="append",
        default=[],
        type=named_shape,
        metavar="NAME=1,3,224,224",
        help="the shape of an input with free sizes; a model with one input needs no NAME=, "
        "nor does an ONNX model whose inputs with free sizes all take this shape",
    )


def add_lowering_options(group: argparse._ArgumentGroup) -> None:
    add_shape_option(group)
    group.add_argument(
        "--rounding",
        default="litert",
        help="the engine whose integers are reproduced: litert (default) or micro",
    )


def add_dialect_option(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--dialect", help="the nncase release that wrote a .kmodel, such as 1.0 (default: detected)"
    )


def add_chip_option(group: argparse._ActionsContainer) -> None:
    group.add_argument("--chip", help="for Ascend: 910b (default), 950 or kirin9030")


def add_bytecode_options(parser: argparse.ArgumentParser) -> None:
    group, usual = parser.add_argument_group("running bytecode"), Limits()
    group.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        type=_imported,
        metavar="NAME=MODULE:FUNCTION",
        help="the Python function that the program imports under that name",
    )
    for name, noun in _LIMITED.items():
        default = getattr(usual, name) or "no limit"
        group.add_argument(
            f"--max-{name}",
            type=positive_count,
            metavar="N",
            help=f"the most {noun} (default: {default})",
        )


def limits_of(args: argparse.Namespace) -> Limits:
    given = {name: most for name in _LIMITED if (most := getattr(args, f"max_{name}"))}
    return dataclasses.replace(in_force(), **given)


def add_compile_options(parser: argparse.ArgumentParser, threads: int | None = None) -> None:
    group = add_model_options(parser)
    group.add_argument(
        "--target",
        help=f"one of {', '.join(TARGETS)} (default: native, or the machine whose code the file "
        "holds if that is no graph, or limits or imports are given)",
    )
    add_chip_option(group)
    group.add_argument(
        "--strict", action="store_true", help="keep subnormal floats and exact NaN rules natively"
    )
    group.add_argument(
        "--threads",
        type=positive_count,
        default=threads,
        metavar="N",
        help=f"the most threads to use (default: {threads or 'as many as help'})",
    )
    add_bytecode_options(parser)


def load_model(path: Path, args: argparse.Namespace) -> Model:
    return api.load(path, args.dialect).for_signature(args.signature)


def target_for(model: Model, args: argparse.Namespace) -> str:
    """Code stays on its own machine if it is no graph, or if an option for bytecode is given."""
    target: str | None = args.target
    is_limited = any(getattr(limits_of(args), name) != getattr(DEFAULTS, name) for name in _LIMITED)
    if not target and model.code and (model.code.obstacle or args.imports or is_limited):
        return model.code.target
    return target or "native"


def compile_with(args: argparse.Namespace, model: Model, shapes: Mapping[str, Shape]) -> Executable:
    return api.compile(
        model,
        target=target_for(model, args),
        threads=args.threads,
        cpu=args.cpu,
        rounding=args.rounding,
        shapes=shapes,
        chip=args.chip,
        strict=args.strict,
        imports=dict(args.imports),
        limits=limits_of(args),
    )


def shaped_inputs(model: Model, shapes: Sequence[tuple[str, Shape]]) -> list[TensorInfo]:
    """The model's inputs, with the sizes that `--shape` has settled."""
    inputs = list(model.inputs)
    names = [tensor.name for tensor in inputs]
    open_names = [tensor.name for tensor in inputs if tensor.is_open] or [""]
    named = ((each, shape) for name, shape in shapes for each in ([name] if name else open_names))
    for name, shape in named:
        if name not in names and (name or len(names) != 1):
            raise OptionError(f"--shape must name one of {model.name}'s inputs: {', '.join(names)}")
        index = names.index(name) if name else 0
        tensor = model.inputs[index]
        if not tensor.accepts(shape):
            raise OptionError(
                f"--shape {shape_text(shape)} does not fit input '{tensor.name}' of {model.name}, "
                f"which is {shape_text(tensor.shape, tensor.free_axes)}"
            )
        inputs[index] = dataclasses.replace(
            tensor, shape=shape, free_axes=(), is_open=False, unknown_rank=False
        )
    return inputs


def sizes_wanted(tensors: Sequence[TensorInfo]) -> str:
    """Asks for the shapes that cannot be guessed, if any. A free first axis is a batch of one."""
    wanted = [x for x in tensors if x.is_open and x.free_axes != (0,)]
    return " ".join(f"--shape {shlex.quote(x.name)}={_sizes_to_fill_in(x)}" for x in wanted)


def require_sizes(model: Model, tensors: Sequence[TensorInfo]) -> None:
    if wanted := sizes_wanted(tensors):
        raise OptionError(f"{model.name} leaves sizes open; give numbers for them in {wanted}")


def _sizes_to_fill_in(tensor: TensorInfo) -> str:
    names = [name if name.isidentifier() else "?" for name in tensor.axis_names]
    sizes = (names[a] if a in tensor.free_axes else str(n) for a, n in enumerate(tensor.shape))
    return ",".join(sizes) or "?,..."


def new_shapes(model: Model, shapes: Sequence[Shape]) -> dict[str, Shape]:
    """Of a shape for each input, those that differ from the file's, by name."""
    pairs = zip(model.inputs, shapes, strict=True)
    return {tensor.name: shape for tensor, shape in pairs if shape != tensor.shape}


def positive_count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def _imported(text: str) -> tuple[str, Callable[..., Any]]:
    name, _, place = text.rpartition("=")
    try:
        function = pkgutil.resolve_name(place)
    except (ImportError, AttributeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"'{text}' names no Python function: {error}") from None
    if not name or not callable(function):
        raise argparse.ArgumentTypeError(f"'{text}' is not NAME=MODULE:FUNCTION")
    return name, function


def named_shape(text: str) -> tuple[str, Shape]:
    name, _, sizes = text.rpartition("=")
    return name, tuple(
        map(positive_count, sizes.strip("[]()").lower().replace("x", ",").split(","))
    )


def number_list(text: str) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not numbers with commas between") from None
    if not all(map(math.isfinite, numbers)):
        raise argparse.ArgumentTypeError(f"'{text}' is not finite")
    return numbers
