"""`nnkiln convert`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnkiln import api, files, formats, layers
from nnkiln.api import Model, TensorInfo
from nnkiln.cli import options
from nnkiln.cli.terminal import counted, note, print_json, say
from nnkiln.comparison.differences import Tally
from nnkiln.comparison.running import code_limits
from nnkiln.compiled import as_tuple
from nnkiln.errors import Error, GraphError, OptionError, UnsupportedError, within
from nnkiln.formats.replacing import replacing
from nnkiln.ir.types import Array, DType, is_float
from nnkiln.layers import rewrites
from nnkiln.seeded import seeded_inputs
from nnkiln.targets.machine import Options
from nnkiln.wording import shape_text

EXAMPLE = "nnkiln convert network.circle network.tflite --optimize"

Report = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SOURCE")
    parser.add_argument(
        "destination",
        type=Path,
        metavar="DESTINATION",
        help=f"a .tflite, .circle, .{', .'.join(files.LOWERED_FORMATS)} file",
    )
    parser.add_argument(
        "--optimize",
        action="store_true",
        help="also fold constants and batch norms, fuse activations and remove transposes",
    )
    parser.add_argument("--no-check", action="store_true", help="do not run the two models")
    options.add_lowering_options(
        parser.add_argument_group("from .onnx, or to all but .tflite and .circle")
    )
    options.add_layout_option(parser.add_argument_group("from .onnx"))
    group = parser.add_argument_group("for .kmodel")
    group.add_argument("--dialect", help="the nncase release to write for (default: 1.9)")
    group.add_argument(
        "--source-dialect", help="the release that wrote the source (default: detected)"
    )
    options.add_chip_option(parser.add_argument_group("for .tile"))
    options.add_json_option(parser)


def execute(args: argparse.Namespace) -> int:
    format_name = files.format_of(args.destination)
    # Where only the source is a .kmodel, --dialect can mean nothing else.
    dialect = args.dialect if format_name == "kmodel" or args.source_dialect else None
    source = api.load(args.source, args.source_dialect or (None if dialect else args.dialect))
    inputs = options.shaped_inputs(source, args.shape)
    is_lowered = format_name in files.LOWERED_FORMATS or source.format == "onnx"
    if args.rounding not in layers.ROUNDINGS:
        raise OptionError(f"--rounding must be one of {', '.join(layers.ROUNDINGS)}")
    with replacing(args.destination) as file:
        exported = _converted(source, format_name, inputs, Options(dialect, chip=args.chip), args)
        data = b"".join(exported.chunks)
        result = replace(api.load(data, dialect), name=args.destination.name)
        if args.layout:
            source = channels_last(source, inputs)
            inputs = list(source.inputs)
        if args.no_check:
            checks = []
        elif is_lowered:
            checks = [_check(source, result, None, inputs, args.rounding, exported.state)]
        else:
            checks = [_check(source, result, key) for key in _entry_points(source)]
        file.write(data)
    if is_lowered:
        for change in (*exported.notes, *_changes(source, result, inputs, args.rounding)):
            note(change)
    elif dropped := [name for name in source.module.metadata if name not in result.module.metadata]:
        note(f"left out metadata that describes the old file's layout: {', '.join(dropped)}")
    report = {
        "source": _summary(args.source, source),
        "destination": _summary(args.destination, result) | {"bytes": len(data)},
        "checks": checks,
    }
    (print_json if args.json else _print_report)(report)
    return 0


def _converted(
    source: Model,
    format_name: str,
    inputs: Sequence[TensorInfo],
    machine: Options,
    args: argparse.Namespace,
) -> files.Exported:
    if source.format == "onnx":
        given = {x.name: x.shape for x in inputs if x not in source.inputs}
        return api.export(source, format_name, given, args.rounding, machine, args.layout)
    shapes = {tensor.name: tensor.shape for tensor in inputs} if args.shape else None
    if args.optimize and source.format not in files.LOWERED_FORMATS:
        with within(source.name):
            source = replace(source, module=rewrites.optimize(source.module))
    return api.export(source, format_name, shapes, args.rounding, machine, args.layout)


def channels_last(source: Model, inputs: Sequence[TensorInfo]) -> Model:
    from nnkiln.formats.onnx.converting import with_channels_last

    return replace(source, module=with_channels_last(source.module, [x.shape for x in inputs]))


def _changes(
    source: Model, result: Model, inputs: Sequence[TensorInfo], rounding: str
) -> Iterator[str]:
    """What a caller must know, and a lowered graph cannot hold."""
    if source.code and source.format == result.format:
        return
    for tensor in inputs:
        if tensor.free_axes and not tensor.is_open:
            fixed = shape_text(tensor.shape)
            yield f"input '{tensor.name}' is fixed at {fixed}; --shape chooses other sizes"
    sides = {"input": (inputs, result.inputs), "output": (source.outputs, result.outputs)}
    for noun, (before, after) in sides.items():
        for old, new in zip(before, after, strict=False):
            if old.dtype != new.dtype:
                kept = "bits" if _keeps_bits(old.dtype, new.dtype) else "values"
                yield f"{noun} '{old.name}' is {new.dtype}, with the {kept} of the {old.dtype}"
    if source.format in files.LOWERED_FORMATS:
        return
    if others := [key for key in _entry_points(source) if key is not None]:
        yield f"only the main subgraph is written, and not the signatures {', '.join(others)}"
    if result.format not in formats.TOSA_FORMATS:
        return
    shapes = {tensor.name: tensor.shape for tensor in inputs if all(tensor.shape)}
    core = api.graph_at(source, "core", rounding=rounding, shapes=shapes)
    for lost in dict.fromkeys(node.place for node in core.walk() if node.op == "check"):
        yield f"{lost} no longer checks its operands; bad ones give unpredictable results"


def _keeps_bits(old: DType, new: DType) -> bool:
    return old.kind == "u" and old.itemsize == new.itemsize


def _recast(array: Array, like: Array | TensorInfo) -> Array:
    """Across a change of the interface. Between signed and unsigned, this keeps the bits."""
    if not (is_float(array.dtype) or is_float(like.dtype)):
        array = array.astype(like.dtype)
    return array.reshape(like.shape) if {array.shape, like.shape} == {(), (1,)} else array


def _entry_points(model: Model) -> list[str | None]:
    """The main subgraph, and each signature that leads to another."""
    module = model.module
    return [None, *(key for key, to in module.signatures.items() if to.graph is not module.graph)]


def _check(
    source: Model,
    result: Model,
    signature: str | None,
    tensors: Sequence[TensorInfo] | None = None,
    rounding: str = "litert",
    state: Mapping[str, Array] | None = None,
) -> Report:
    """A source that cannot be run is no failure, but a result that runs worse than it is."""
    report: Report = {"signature": signature, "largest_difference": None, "largest_value": None}
    try:
        shapes = options.new_shapes(source, [x.shape for x in tensors]) if tensors else None
        run = _compiled(source, signature=signature, shapes=shapes, rounding=rounding)
        inputs = seeded_inputs(tensors or run.model.inputs)
        expected = as_tuple(run(*inputs))
    except UnsupportedError as error:
        return report | {"not_checked": f"nnkiln cannot run {'; '.join(error.blockers) or error}"}
    except Error as error:
        return report | {"not_checked": str(error)}
    run = _compiled(result, signature=signature)
    if result.format in files.LOWERED_FORMATS:
        returned = run(*map(_recast, inputs, result.inputs), *(state or {}).values())
        got = tuple(map(_recast, as_tuple(returned), expected))
    else:
        got = as_tuple(run(*inputs))
    if [(y.dtype, y.shape) for y in got] != [(y.dtype, y.shape) for y in expected]:
        raise GraphError(f"{result.name}: its outputs would differ in type or shape; not written")
    tally = Tally()
    for theirs, ours in zip(expected, got, strict=True):
        tally.add(theirs, ours)
    if tally.non_finite:
        return report | {"not_checked": "the outputs differ in which values are NaN or infinite"}
    return report | {
        "largest_difference": tally.largest,
        "largest_value": tally.peak,
        "not_checked": None,
    }


def _compiled(model: Model, **options: Any) -> api.Executable:
    if model.code:
        return api.compile(model, target=model.code.target, limits=code_limits(), **options)
    return api.compile(model, target="reference", **options)


def _summary(path: Path, model: Model) -> Report:
    places = {node.origin for graph in model.module.graphs() for node in graph.nodes}
    layers = None if model.code and model.code.obstacle else len(places - {None})
    return {"path": str(path), "format": model.format, "layers": layers}


def _summary_text(summary: Report) -> str:
    content = "bytecode" if summary["layers"] is None else counted(summary["layers"], "layer")
    return f"{summary['path']}: {summary['format']}, {content}"


def _print_report(report: Report) -> None:
    source, result = report["source"], report["destination"]
    say(_summary_text(source))
    say(f"{_summary_text(result)}, {counted(result['bytes'], 'byte')}")
    for check in report["checks"]:
        entry = "" if check["signature"] is None else f"signature '{check['signature']}': "
        if check["not_checked"]:
            say(f"{entry}not compared: {check['not_checked']}")
        else:
            say(
                f"{entry}largest difference on seeded inputs: {check['largest_difference']:.3g}, "
                f"in outputs that reach {check['largest_value']:.3g}"
            )
