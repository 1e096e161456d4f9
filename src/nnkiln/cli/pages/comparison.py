"""The page of `nnkiln compare --html`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnkiln import api
from nnkiln.cli.pages.arena import arena_of
from nnkiln.cli.pages.content import Fact, Layer, Measure, Notice, Outline, Page, Subgraph, Tensor
from nnkiln.cli.pages.document import render
from nnkiln.cli.pages.outline import outline_of
from nnkiln.cli.terminal import counted
from nnkiln.compiled import Shapes
from nnkiln.errors import Error
from nnkiln.layers.lowering import Remainder, lower_stage
from nnkiln.wording import shape_text

Report = dict[str, Any]

_INPUT = "INPUT"
_ERROR = "The root mean square of B - A over that of A"
_MEASURES = [
    Measure("own", "Own error", "share", f"{_ERROR}, when each layer is given A's values."),
    Measure("accumulated", "Accumulated", "share", f"{_ERROR}, when B runs from its inputs."),
    Measure("clipped", "Clipped", "share", "The share of A's values that lie outside B's range."),
]


def comparison_page(report: Report, model: api.Model | None = None, cpu: str | None = None) -> str:
    """`report` is what `compare --json` prints. B as `model` adds scales, options and the arena."""
    notices = [Notice("Notes", report["notes"])] if report["notes"] else []
    rows = [row for row in report["layers"] if row["counterpart"] is not None]
    outline, arena = _outline_in(report), None
    layers = {row["index"]: outline.layers[row["index"]] for row in rows}
    if model:
        rounding, shapes = report["b"]["rounding"], _input_shapes(report, model)
        in_file = _with_inputs(_outline_in_file(model, shapes, rounding))
        found = {layer.id.rpartition(":")[2]: layer for layer in in_file.layers if not layer.graph}
        # Converting from ONNX may make layers that stand for none of the file's.
        if all(layer.id in found for layer in layers.values()):
            outline, layers = in_file, {index: found[x.id] for index, x in layers.items()}
        try:
            arena = arena_of(model, outline, shapes, cpu, rounding) if shapes is not None else None
        except Error as error:
            notices.append(Notice("The arena is unknown", [str(error)]))
    _enter_errors(rows, report["ranking"], layers)

    a, b = report["a"], report["b"]
    samples = counted(report["samples"], "random sample" if report["is_random"] else "sample")
    subtitle = f"B on {_engine(b)}, against A: {Path(a['name']).name} on {_engine(a)}; {samples}"
    labels: dict[int | None, str] = {index: f"{x.id} {x.op}" for index, x in layers.items()}
    errors = [output["difference"]["error"] for output in report["outputs"]]
    verdict = {None: None, True: "met", False: "exceeded"}[report["is_within"]]
    facts = [
        Fact("Output error", max(errors, default=None), "share"),
        Fact(f"Tolerance of {100 * (report['tolerance'] or 0):.3g}%", verdict, "text"),
        Fact("Accuracy of A", a["accuracy"], "share"),
        Fact("Accuracy of B", b["accuracy"], "share"),
        Fact("First difference", labels.get(report["first_difference"]), "text"),
        Fact("Most own error", labels.get(next(iter(report["ranking"]), None)), "text"),
    ]
    return render(Page(Path(b["name"]).name, subtitle, facts, notices, outline, _MEASURES, arena))


def _engine(side: Report) -> str:
    return f"{side['target']} ({side['rounding']} rounding)"


def _outline_in(report: Report) -> Outline:
    """Each layer with one result, which has the layer's own position."""
    layers, tensors, inputs = [], [], itertools.count()
    for row in report["layers"]:
        number = f"({row['index']})" if row["node"] is None else str(row["node"])
        number = f"in{next(inputs)}" if row["operator"] == _INPUT else number
        layers.append(Layer(number, row["operator"], row["name"], row["inputs"], [row["index"]]))
        tensors.append(Tensor(row["name"], row["dtype"] + shape_text(row["shape"])))
    names = {output["name"] for output in report["outputs"]}
    outputs = [position for position, tensor in enumerate(tensors) if tensor.name in names]
    return Outline([Subgraph("main", [], outputs)], layers, tensors)


def _input_shapes(report: Report, model: api.Model) -> Shapes | None:
    """Those that were compared. None if sizes are free and the report does not settle them."""
    shapes = [tuple(row["shape"]) for row in report["layers"] if row["operator"] == _INPUT]
    if len(shapes) != len(model.inputs):
        return None if any(x.free_axes or x.is_open for x in model.inputs) else {}
    pairs = zip(model.inputs, shapes, strict=True)
    return {x.name: shape for x, shape in pairs if x.is_open or shape != x.shape}


def _outline_in_file(model: api.Model, shapes: Shapes | None, rounding: str) -> Outline:
    if model.format != "onnx" or shapes is None:
        return outline_of(model.graph, {})
    sizes = [tuple(shapes.get(tensor.name, tensor.shape)) for tensor in model.inputs]
    return outline_of(model.graph, lower_stage(Remainder(model.graph), sizes, (), rounding).types)


def _with_inputs(outline: Outline) -> Outline:
    """The inputs become layers, because quantising them has an error too."""
    main, *others = outline.graphs
    inputs = [
        Layer(f"in{number}", _INPUT, outline.tensors[x].name, [], [x])
        for number, x in enumerate(main.inputs)
    ]
    return Outline([replace(main, inputs=[]), *others], inputs + outline.layers, outline.tensors)


def _enter_errors(rows: list[Report], ranking: list[int], layers: Mapping[int, Layer]) -> None:
    """An operator of the file that became several layers shows the one with most own error."""
    ranks = {index: rank for rank, index in enumerate(ranking, 1)}
    for row in sorted(rows, key=lambda row: ranks.get(row["index"], math.inf)):
        layer = layers[row["index"]]
        if layer.values:
            continue
        layer.remedy = row["remedy"]
        layer.values |= {key: row[key]["error"] for key in ("own", "accumulated") if row[key]}
        if row["clipped"] is not None:
            layer.values["clipped"] = row["clipped"]
        if row["index"] in ranks:
            layer.notes.append(("Rank", f"{ranks[row['index']]} of {len(ranks)}"))
        layer.notes += _notes_on(row)


def _notes_on(row: Report) -> Iterator[tuple[str, str]]:
    for key, title in (("own", "Own SNR"), ("accumulated", "SNR")):
        if row[key] and row[key]["snr_db"] is not None:
            yield title, f"{row[key]['snr_db']:.1f} dB"
    if difference := row["accumulated"]:
        yield "Largest difference", f"{difference['largest']:.3g}"
        if difference["non_finite"]:
            yield "Not finite", counted(difference["non_finite"], "value")
    if row["rescaled"]:
        yield "Channels", "rescaled to A's"
    if row["counterpart"] not in ("", row["name"]):
        yield "In A", row["counterpart"]
