"""The page of `nnkiln compare --html`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from nnkiln import api
from nnkiln.cli.pages.arena import arena_of
from nnkiln.cli.pages.content import Fact, Layer, Measure, Notice, Outline, Page, Subgraph, Tensor
from nnkiln.cli.pages.document import render
from nnkiln.cli.pages.outline import outline_of
from nnkiln.cli.terminal import counted, shape_text
from nnkiln.compiled import Shapes
from nnkiln.errors import Error
from nnkiln.layers.lowering import Remainder, lower_stage

Report = dict[str, Any]

_ERROR = "The root mean square of B - A over that of A"
_MEASURES = [
    Measure("own", "Own error", "share", f"{_ERROR}, when each layer is given A's values."),
    Measure("accumulated", "Accumulated", "share", f"{_ERROR}, when B runs from its inputs."),
    Measure("clipped", "Clipped", "share", "The share of A's values that lie outside B's range."),
]


def comparison_page(
    report: Report, model: api.Model | None = None, shapes: Shapes | None = None
) -> str:
    """`report` is what `compare --json` prints. B as `model` adds scales, options and the arena."""
    notices = [Notice("Notes", report["notes"])] if report["notes"] else []
    outline, arena = _outline_in(report), None
    places = list(range(len(outline.layers)))
    if model and (in_file := _outline_in_file(report, model, shapes)):
        outline, places = in_file
        try:
            cpu = os.environ.get("NNKILN_CPU") or None
            arena = arena_of(model, outline, shapes, cpu, report["b"]["rounding"])
        except Error as error:
            notices.append(Notice("The arena is unknown", [str(error)]))
    _enter_errors(report, [outline.layers[place] for place in places])

    a, b = report["a"], report["b"]
    samples = counted(report["samples"], "random sample" if report["is_random"] else "sample")
    subtitle = f"B on {_engine(b)}, against A: {Path(a['name']).name} on {_engine(a)}; {samples}"
    first = report["first_difference"]
    errors = [output["difference"]["error"] for output in report["outputs"]]
    verdict = {None: None, True: "met", False: "exceeded"}[report["is_within"]]
    facts = [
        Fact("Output error", max(errors, default=None), "share"),
        Fact(f"Tolerance {report['tolerance']}", verdict, "text"),
        Fact("Accuracy of A", a["accuracy"], "share"),
        Fact("Accuracy of B", b["accuracy"], "share"),
        Fact("First difference", None if first is None else _label(outline, places[first]), "text"),
        *(
            Fact("Most own error", _label(outline, places[x]), "text")
            for x in report["ranking"][:1]
        ),
    ]
    return render(Page(Path(b["name"]).name, subtitle, facts, notices, outline, _MEASURES, arena))


def _engine(side: Report) -> str:
    return f"{side['target']} ({side['rounding']} rounding)"


def _label(outline: Outline, position: int) -> str:
    return f"{outline.layers[position].id} {outline.layers[position].op}"


def _outline_in(report: Report) -> Outline:
    """Each layer with one result, which has the layer's own position."""
    layers, tensors = [], []
    for row in report["layers"]:
        number = row["index"] if row["node"] is None else row["node"]
        layers.append(
            Layer(str(number), row["operator"], row["name"], row["inputs"], [row["index"]])
        )
        tensors.append(Tensor(row["name"], row["dtype"] + shape_text(row["shape"])))
    names = {output["name"] for output in report["outputs"]}
    outputs = [position for position, tensor in enumerate(tensors) if tensor.name in names]
    return Outline([Subgraph("main", [], outputs)], layers, tensors)


def _outline_in_file(
    report: Report, model: api.Model, shapes: Shapes | None
) -> tuple[Outline, list[int]] | None:
    """With the position of each of the report's layers. None if a compared one is not there."""
    types = {}
    if model.format == "onnx":
        sizes = [(shapes or {}).get(tensor.name, tensor.shape) for tensor in model.inputs]
        types = lower_stage(Remainder(model.graph), sizes, (), report["b"]["rounding"]).types
    outline = outline_of(model.graph, types)
    positions = outline.positions()
    ids = [str(row["node"]) for row in report["layers"]]
    return (outline, [positions[x] for x in ids]) if positions.keys() >= set(ids) else None


def _enter_errors(report: Report, layers: list[Layer]) -> None:
    """An operator of the file that became several layers shows the one with most own error."""
    ranks = {index: rank for rank, index in enumerate(report["ranking"], 1)}
    pairs = zip(report["layers"], layers, strict=True)
    for row, layer in sorted(pairs, key=lambda x: ranks.get(x[0]["index"], len(layers) + 1)):
        if layer.values or row["counterpart"] is None:
            continue
        if row["remedy"]:
            layer.notes.append(("Remedy", row["remedy"]))
        if row["index"] in ranks:
            layer.notes.append(("Rank", f"{ranks[row['index']]} of {len(ranks)}"))
        if row["clipped"] is not None:
            layer.values["clipped"] = row["clipped"]
        for key in ("own", "accumulated"):
            if row[key]:
                layer.values[key] = row[key]["error"]
                layer.notes.append((key.capitalize(), _difference_text(row[key])))
        factors = ", with its channels' factors undone" * row["rescaled"]
        layer.notes.append(("In A", row["counterpart"] + factors))


def _difference_text(difference: Report) -> str:
    parts = [] if difference["snr_db"] is None else [f"{difference['snr_db']:.1f} dB"]
    parts.append(f"at most {difference['largest']:.3g} apart")
    if difference["non_finite"]:
        parts.append(f"{counted(difference['non_finite'], 'value')} not finite")
    return ", ".join(parts)
