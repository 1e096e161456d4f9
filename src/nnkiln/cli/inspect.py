"""`nnkiln inspect`."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nnkiln import api
from nnkiln.api import Model, TensorInfo
from nnkiln.cli import options, work
from nnkiln.cli.tensors import tensor_row
from nnkiln.cli.terminal import counted, note, print_json, print_table, say
from nnkiln.core.text import to_text
from nnkiln.errors import OptionError, UnsupportedError
from nnkiln.ir.graph import Node, Origin, Value
from nnkiln.ir.module import reachable
from nnkiln.ir.types import UNKNOWN, Shape, TensorType
from nnkiln.layers.lowering import Remainder, lower_stage
from nnkiln.pipeline import STAGES
from nnkiln.wording import shape_text

EXAMPLE = "nnkiln inspect keywords.tflite"

Report = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument(
        "--ir",
        choices=list(STAGES),
        metavar="STAGE",
        help=f"print the graph instead, at one of the stages {', '.join(STAGES)}",
    )
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="also write a page with the graph and the times"
    )
    parser.add_argument(
        "--no-timing", action="store_true", help="do not run the model to time it for --html"
    )
    options.add_json_option(parser)
    options.add_model_options(parser)


def execute(args: argparse.Namespace) -> int:
    if args.ir and (args.json or args.html):
        raise OptionError("--ir prints the text form, so it does not go with --json or --html")
    if args.no_timing and not args.html:
        raise OptionError("--no-timing applies only to --html")
    model = options.load_model(args.model, args)
    inputs = options.shaped_inputs(model, args.shape)
    shapes = options.new_shapes(model, [tensor.shape for tensor in inputs])
    shapes |= {x.name: x.shape for x, of in zip(inputs, model.inputs, strict=True) if of.is_open}
    if args.ir:
        if args.ir != "layers":
            options.require_sizes(model, inputs)
        graph = api.graph_at(model, args.ir, rounding=args.rounding, shapes=shapes)
        for line in to_text(graph, weights=False).rstrip("\n").split("\n"):
            say(line)
        return 0
    if wanted := options.sizes_wanted(inputs):
        note(f"sizes are left open; for shapes and figures, give numbers in {wanted}")
        compiled = _Compiled(model.blockers())
    else:
        for tensor in inputs:
            if tensor.free_axes:
                note(f"figures are for '{tensor.name}' as {shape_text(tensor.shape)}; see --shape")
        compiled = _compile(model, shapes, args)
    report = _report(model, compiled)
    if args.html:
        from nnkiln.cli.pages import inspection_page, write_page

        write_page(args.html, inspection_page(model, report, compiled.types, shapes, args))
    (print_json if args.json else _print_report)(report)
    return 0


@dataclass(frozen=True, slots=True)
class _Compiled:
    """What only compiling can tell. A figure is None if it is not known before the model runs."""

    unsupported: Sequence[str] = ()
    products: Counter[Origin | None] | None = None
    arena_bytes: int | None = None
    variables: Mapping[str, int] = field(default_factory=dict)  # the bytes of each
    data_dependent_from: str | None = None
    types: Mapping[Value, TensorType] = field(default_factory=dict)  # where the file has none


def _compile(model: Model, shapes: Mapping[str, Shape], args: argparse.Namespace) -> _Compiled:
    if unsupported := model.blockers():
        return _Compiled(unsupported)
    try:
        compiled = api.compile(model, cpu=args.cpu, rounding=args.rounding, shapes=shapes)
    except UnsupportedError as error:
        return _Compiled(error.blockers or (str(error),))
    input_shapes = [shapes.get(tensor.name, tensor.shape) for tensor in model.inputs]
    stage = lower_stage(Remainder(model.graph), input_shapes, (), args.rounding)
    variables = {name: initial.nbytes for name, initial in stage.initials.items()}
    inputs = zip(model.graph.inputs, stage.graph.inputs, strict=True)
    types = {**stage.types, **{x: settled.type for x, settled in inputs if x.type.is_open}}
    if stage.rest:
        stop = stage.rest.graph.nodes[0].place
        return _Compiled(variables=variables, data_dependent_from=stop, types=types)
    products = work.multiply_accumulates(stage.graph)
    return _Compiled((), products, compiled.arena_bytes, variables, types=types)


def _report(model: Model, compiled: _Compiled) -> Report:
    nodes = [node for graph in reachable([model.graph]) for node in graph.nodes]
    # The reader puts nodes for stored tensors before an operator's own, under the same origin.
    layers: dict[Origin, list[Node]] = {}
    for node in nodes:
        if node.origin:
            layers.setdefault(node.origin, []).append(node)
    return {
        "model": model.name,
        "format": model.format,
        "details": dict(model.code.details) if model.code else {},
        "inputs": list(map(_tensor, model.inputs)),
        "outputs": list(map(_tensor, model.outputs)),
        "signatures": {
            key: {"inputs": list(signature.inputs), "outputs": list(signature.outputs)}
            for key, signature in model.module.signatures.items()
        },
        "layers": [_layer(*item, compiled) for item in layers.items()],
        "multiply_accumulates": None if compiled.products is None else compiled.products.total(),
        "weight_bytes": work.weight_bytes(nodes),
        "arena_bytes": compiled.arena_bytes,
        "variables": len(compiled.variables),
        "state_bytes": sum(compiled.variables.values()),
        "data_dependent_from": compiled.data_dependent_from,
        "unsupported": list(compiled.unsupported),
    }


def _tensor(tensor: TensorInfo) -> Report:
    return {
        "name": tensor.name,
        "dtype": tensor.dtype.name,
        "shape": list(tensor.shape),
        "free_axes": list(tensor.free_axes),
        **({"unknown_rank": True} if tensor.unknown_rank else {}),
        "scale": tensor.scale,
        "zero_point": tensor.zero_point,
    }


def _layer(origin: Origin, nodes: Sequence[Node], compiled: _Compiled) -> Report:
    """The nodes before the last make its stored operands, or are the rest of a function."""
    *helpers, node = nodes
    inner = {y for helper in helpers if helper.op != "VARIABLE" for y in helper.outputs}
    earlier = dict.fromkeys(x for helper in helpers for x in helper.inputs if x not in node.inputs)
    inputs = [x for x in (*earlier, *node.inputs) if x.data is None and x not in inner]
    products = compiled.products

    def type_text(value: Value) -> str:
        tensor = compiled.types.get(value, value.type)
        return "?" if tensor.dtype == UNKNOWN else str(tensor)

    return {
        "subgraph": origin.subgraph,
        "index": origin.index,
        "op": origin.op,
        "inputs": list(map(type_text, inputs)),
        "outputs": list(map(type_text, node.outputs)),
        "multiply_accumulates": None if products is None else products[origin],
        "weight_bytes": work.weight_bytes(nodes),
    }


def _print_report(report: Report) -> None:
    is_only_code = report["details"] and report["unsupported"] and not report["layers"]
    content = "bytecode" if is_only_code else counted(len(report["layers"]), "layer")
    say(f"{report['model']}: {report['format']}, {content}")
    for name, detail in report["details"].items():
        say(f"{name}: {detail}")
    say()
    ends = [(end, tensor) for end in ("input", "output") for tensor in report[f"{end}s"]]
    print_table(("", "name", "type", "scale", "zero point"), [tensor_row(*end) for end in ends])
    say()
    if signatures := report["signatures"].items():
        rows = [(key, *map(", ".join, names.values())) for key, names in signatures]
        print_table(("signature", "inputs", "outputs"), rows)
        say()
    if is_only_code:
        for obstacle in report["unsupported"]:
            say(obstacle)
        return
    print_table(
        ("#", "layer", "from", "to", "MACs", "weight bytes"),
        map(_layer_row, report["layers"]),
        figures=("#", "MACs", "weight bytes"),
    )
    say()
    for title, key, unit in (
        ("work", "multiply_accumulates", "multiply-accumulates (MACs)"),
        ("weights", "weight_bytes", "bytes"),
        ("activations", "arena_bytes", "bytes, in the native target's arena"),
    ):
        figure = "unknown" if report[key] is None else f"{report[key]:,} {unit}"
        say(f"{title:<13}{figure}")
    if report["variables"]:
        variables = counted(report["variables"], "variable")
        say(f"{'state':<13}{report['state_bytes']:,} bytes, in {variables}")
    if report["data_dependent_from"]:
        say(f"{'shapes':<13}depend on data from {report['data_dependent_from']} on")
    say(f"{'unsupported':<13}{len(report['unsupported']) or 'nothing'}")
    for blocker in report["unsupported"]:
        say(f"  {blocker}")


def _layer_row(layer: Report) -> Sequence[str]:
    types = (" ".join(layer[key]) for key in ("inputs", "outputs"))
    counts = (layer[key] for key in ("multiply_accumulates", "weight_bytes"))
    number = f"{layer['subgraph']}:{layer['index']}" if layer["subgraph"] else str(layer["index"])
    return number, layer["op"], *types, *(f"{n:,}" if n else "" for n in counts)
