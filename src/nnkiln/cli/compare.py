"""`nnkiln compare`."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path

from nnkiln import api
from nnkiln.api import Model
from nnkiln.cli import options
from nnkiln.cli.inputs import add_preparation_options
from nnkiln.cli.labels import read_labels
from nnkiln.cli.terminal import counted, note, print_json, print_table, say
from nnkiln.comparison import compare
from nnkiln.comparison.report import Comparison, Difference, Layer
from nnkiln.datasets import load_samples
from nnkiln.errors import OptionError
from nnkiln.formats.replacing import replacing
from nnkiln.ir.types import Shape
from nnkiln.pipeline import TARGETS
from nnkiln.wording import shape_text

EXAMPLE = "nnkiln compare float.tflite int8.tflite photos/ --tolerance 0.1"

BEYOND_TOLERANCE = 1

_RANKED = 10
_NAME_WIDTH = 40
_PER_SIDE = {
    "target": f"one of {', '.join(TARGETS)} (default: native)",
    "rounding": "the engine whose integers are reproduced: litert (default) or micro",
    "cpu": "such as x86-64-v3 (default: NNKILN_CPU, or this processor)",
    "signature": "the entry point to use (default: the main subgraph)",
    "dialect": "the nncase release that wrote a .kmodel (default: detected)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A", help="the model that is taken to be right")
    parser.add_argument("b", type=Path, metavar="B", help="the model that is measured against it")
    parser.add_argument(
        "samples",
        nargs="?",
        type=Path,
        metavar="SAMPLES",
        help="a folder, a .npy or a .npz file (default: seeded random inputs)",
    )
    parser.add_argument(
        "--truth",
        type=Path,
        metavar="PATH",
        help="a file with each sample's class, or SAMPLES again if it has a sub-folder for each",
    )
    parser.add_argument("--labels", type=Path, metavar="FILE", help="the names of the classes")
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="ERROR",
        help="exit with status 1 if an output's error, rms(B - A) / rms(A), is above this",
    )
    parser.add_argument("--reset", action="store_true", help="reset the state before each sample")
    detail = parser.add_mutually_exclusive_group()
    detail.add_argument("--all", action="store_true", help="list every layer, in B's order")
    detail.add_argument("--outputs-only", action="store_true", help="do not look at the layers")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as a page")
    options.add_json_option(parser)
    group = parser.add_argument_group("compiling; give one value, or A's and B's with a comma")
    for name, meaning in _PER_SIDE.items():
        group.add_argument(f"--{name}", type=_per_side, default=(None, None), help=meaning)
    group.add_argument(
        "--shape",
        action="append",
        default=[],
        type=options.named_shape,
        metavar="NAME=1,3,224,224",
        help="the shape of an input with free sizes; without NAME=, of A's",
    )
    add_preparation_options(parser)


def execute(args: argparse.Namespace) -> int:
    a, b = (
        api.load(path, dialect).for_signature(signature)
        for path, dialect, signature in zip(
            (args.a, args.b), args.dialect, args.signature, strict=True
        )
    )
    preparation = {name: getattr(args, name) for name in ("range", "mean", "std", "quantized")}
    if args.samples is None and any(preparation.values()):
        raise OptionError("--range, --mean, --std and --quantized prepare SAMPLES; give some")
    if args.labels and not args.truth:
        raise OptionError("--labels names the classes; give each sample's class with --truth")
    with replacing(args.html) if args.html else contextlib.nullcontext() as page:
        found = compare(
            a,
            b,
            load_samples(args.samples, **preparation, notes=note) if args.samples else None,
            truth=args.truth,
            labels=read_labels(args.labels).names if args.labels else None,
            tolerance=args.tolerance,
            target=args.target,
            rounding=args.rounding,
            cpu=args.cpu,
            shapes=_shapes(a, b, args.shape),
            layers=not args.outputs_only,
            reset=args.reset,
            progress=True,
        )
        if page:
            from nnkiln.cli.pages import comparison_page

            page.write(comparison_page(found.as_dict(), b, args.cpu[1]).encode())
    if found.is_random:
        note("no samples were given; random inputs say little about accuracy or clipping")
    for line in found.notes:
        note(line)
    if args.json:
        print_json(found.as_dict())
    else:
        _print_report(found, args.all)
    return BEYOND_TOLERANCE if found.is_within is False else 0


def _per_side(text: str) -> tuple[str | None, str | None]:
    values = [word.strip() or None for word in text.split(",")]
    if len(values) > 2:
        raise argparse.ArgumentTypeError(f"'{text}' is more than one value for each model")
    return values[0], values[-1]


def _shapes(a: Model, b: Model, given: Sequence[tuple[str, Shape]]) -> dict[str, Shape]:
    only_b = {x.name for x in b.inputs} - {x.name for x in a.inputs}
    shapes: dict[str, Shape] = {}
    for model in (a, b):
        own = [each for each in given if (each[0] in only_b) == (model is b)]
        shaped = zip(model.inputs, options.shaped_inputs(model, own), strict=True)
        shapes |= {new.name: new.shape for old, new in shaped if new != old}
    return shapes


def _print_report(found: Comparison, lists_all: bool) -> None:
    for letter, side in (("A", found.a), ("B", found.b)):
        accuracy = "" if side.accuracy is None else f"; accuracy {side.accuracy:.2%}"
        say(f"{letter}: {side.name} ({side.target}, {side.rounding} rounding){accuracy}")
    say(counted(found.samples, "seeded random sample" if found.is_random else "sample"))
    say()
    headings = ("output", "shape", "error", "SNR", "largest", "differing", "same top")
    rows = (
        (
            _shortened(y.name),
            shape_text(y.shape),
            f"{y.difference.error:.3g}",
            _level(y.difference),
            f"{y.difference.largest:.3g}",
            _share(y.difference.differing),
            _share(y.same_top),
        )
        for y in found.outputs
    )
    print_table(headings, rows, figures=headings[2:])
    if found.layers:
        _print_layers(found, lists_all)
    if found.tolerance is not None:
        say()
        say(f"{'within' if found.is_within else 'beyond'} the tolerance of {found.tolerance:g}")


def _print_layers(found: Comparison, lists_all: bool) -> None:
    matched = [x for x in found.layers if x.accumulated]
    say()
    say(f"{len(matched):,} of B's {counted(len(found.layers), 'tensor')} have a counterpart in A")
    if rescaled := sum(x.rescaled for x in matched):
        say(f"factors on the channels of {counted(rescaled, 'tensor')} were undone")
    if found.first_difference is None:
        say("none of them differs")
    else:
        first = found.layers[found.first_difference]
        say(f"first to differ: {_title(first)} {_shortened(first.name)}".rstrip())
    ranked = [found.layers[index] for index in found.ranking[:_RANKED]]
    if shown := found.layers if lists_all else ranked:
        say()
        headings = ("layer", "shape", "own SNR", "accumulated", "clipped", "name")
        rows = (
            (
                _title(x),
                shape_text(x.shape),
                _level(x.own),
                _level(x.accumulated),
                _share(x.clipped),
                _shortened(x.name),
            )
            for x in shown
        )
        print_table(headings, rows, figures=headings[2:5])
    if advised := [x for x in ranked if x.remedy]:
        say()
        for layer in advised:
            say(f"{_title(layer)}: {layer.remedy}")


def _title(layer: Layer) -> str:
    return layer.operator if layer.node is None else f"{layer.node} {layer.operator}"


def _level(difference: Difference | None) -> str:
    if difference is None:
        return ""
    if difference.non_finite:
        return f"{difference.non_finite:,} not finite"
    return "equal" if difference.snr_db is None else f"{difference.snr_db:.1f} dB"


def _share(share: float | None) -> str:
    if share is None:
        return ""
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def _shortened(name: str) -> str:
    """Converters join the names of all that they fuse, and the first says most."""
    return name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 3]}..."
