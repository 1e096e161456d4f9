"""A model's inputs and outputs in reports."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from nnkiln.api import TensorInfo
from nnkiln.wording import shape_text


def tensor_report(tensor: TensorInfo) -> dict[str, Any]:
    return {
        "name": tensor.name,
        "dtype": tensor.dtype.name,
        "shape": list(tensor.shape),
        "scale": tensor.scale,
        "zero_point": tensor.zero_point,
    }


def tensor_row(end: str, tensor: Mapping[str, Any]) -> Sequence[str]:
    """The end, name, type, scale and zero point. The report may say which axes are free."""
    shape = shape_text(tensor["shape"], tensor.get("free_axes", ()), "unknown_rank" in tensor)
    row = (end, tensor["name"], tensor["dtype"] + shape)
    if tensor["scale"] is None:
        return *row, "", ""
    return *row, f"{tensor['scale']:.6g}", str(tensor["zero_point"])
