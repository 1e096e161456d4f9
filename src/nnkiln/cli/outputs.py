"""Summarises and saves what a model returns."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnkiln.api import TensorInfo
from nnkiln.cli.labels import Labels
from nnkiln.cli.terminal import note, print_table, say
from nnkiln.errors import OptionError
from nnkiln.formats.replacing import replacing
from nnkiln.inputs import real_values
from nnkiln.ir.types import Array
from nnkiln.wording import shape_text

Summary = dict[str, Any]

_MOST_VALUES_LISTED = 16


def summaries(
    arrays: Sequence[Array], tensors: Sequence[TensorInfo], labels: Labels | None, top: int
) -> list[Summary]:
    """For each output its figures, in real values and ready for JSON."""
    reals = [real_values(array, tensor) for array, tensor in zip(arrays, tensors, strict=True)]
    names: dict[int, dict[int, str] | None] = {}
    if labels:
        names = {real.size: labels.for_classes(real.size) for real in reals if _is_scores(real)}
        if not any(names.values()):
            raise labels.misfit(list(names))
    return [
        {"name": tensor.name, "dtype": array.dtype.name, "shape": list(array.shape)}
        | _figures(real)
        | (_ranking(real, names.get(real.size), top) if _is_scores(real) else {})
        for array, real, tensor in zip(arrays, reals, tensors, strict=True)
    ]


def _is_scores(real: Array) -> bool:
    return real.dtype.kind == "f" and real.squeeze().ndim == 1 and real.size > 1


def _figures(real: Array) -> Summary:
    figures: Summary = {}
    if real.size:
        with np.errstate(all="ignore"):
            extremes = {"min": real.min(), "mean": real.mean(), "max": real.max()}
        figures = {name: _plain(figure) for name, figure in extremes.items()}
    if real.size <= _MOST_VALUES_LISTED:
        figures["values"] = list(map(_plain, real.flat))
    return figures


def _ranking(real: Array, names: Mapping[int, str] | None, top: int) -> Summary:
    scores = real.ravel()
    best = np.argsort(-scores, kind="stable")[:top].tolist()
    rows = [{"index": index, "score": _plain(scores[index])} for index in best]
    if names:
        rows = [row | {"label": names.get(i, "")} for row, i in zip(rows, best, strict=True)]
    return {"top": rows}


def _plain(number: np.generic) -> Any:
    """JSON has no numbers for NaN and infinity, so they are spelt out."""
    value: Any = number.item()
    return value if math.isfinite(value) else str(value)


def print_summary(summary: Summary) -> None:
    say(f"{summary['name']}: {summary['dtype']}{shape_text(summary['shape'])}")
    if "values" in summary:
        say(f"values: {' '.join(map(_number_text, summary['values']))}")
    else:
        say(", ".join(f"{name} {_number_text(summary[name])}" for name in ("min", "mean", "max")))
    if rows := summary.get("top"):
        cells = [list(map(_number_text, row.values())) for row in rows]
        print_table(list(rows[0]), cells, figures=("index", "score"))


def _number_text(value: object) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def check_destination(path: Path, output_count: int) -> None:
    """Refuse before the model runs what could not be saved after."""
    if path.suffix.lower() not in (".npz", ".npy"):
        raise OptionError(f"{path}: outputs are saved as .npz, or a single one as .npy")
    if path.suffix.lower() == ".npy" and output_count != 1:
        raise OptionError(f"{path}: the model has {output_count} outputs, which takes an .npz")


def save(path: Path, arrays: Sequence[Array], names: Sequence[str]) -> None:
    """Write the outputs as they are stored. The file appears whole or not at all."""
    with replacing(path) as file:
        if path.suffix.lower() == ".npy":
            np.lib.format.write_array(file, arrays[0], allow_pickle=False)
        else:
            # np.savez takes names as keywords, and has keywords of its own.
            with zipfile.ZipFile(file, "w") as archive:
                _fill(archive, arrays, names)


def _fill(archive: zipfile.ZipFile, arrays: Sequence[Array], names: Sequence[str]) -> None:
    for array, key in zip(arrays, member_names(names), strict=True):
        with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array(member, array, allow_pickle=False)


def member_names(names: Sequence[str]) -> list[str]:
    keys = []
    for index, name in enumerate(names):
        key = name
        # A member's name becomes a path when the archive is unpacked.
        if not name or not name.isprintable() or ".." in name or name in names[:index]:
            key = f"output_{index}"
            while key in names:
                key += "_"
            note(f"output '{name}' is saved as '{key}'")
        keys.append(key)
    return keys
