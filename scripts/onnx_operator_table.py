"""Rewrites the tables that end docs/onnx-operators.md from the table of ONNX's translators."""

import textwrap
from collections.abc import Iterable
from pathlib import Path

import onnx.defs

from nnkiln.formats.onnx import operators  # noqa: F401 - it fills the table
from nnkiln.formats.onnx.functions import function_names
from nnkiln.formats.onnx.reader import OLDEST_OPSET
from nnkiln.formats.onnx.translation import ONNX_OPS

MANUAL = Path(__file__).resolve().parents[1] / "docs" / "onnx-operators.md"
MARK = "<!-- `make docs` writes everything below. -->\n"


def manual() -> str:
    defined = {each.name for each in onnx.defs.get_all_schemas_with_history() if not each.domain}
    untranslated = defined - ONNX_OPS.keys() - {"Constant"}
    sections = {
        "Translated": table(),
        "Expanded as functions": listed(untranslated & function_names()),
        "Refused": listed(untranslated - function_names()),
    }
    introduction, _ = MANUAL.read_text(encoding="utf-8").split(MARK)
    return introduction + MARK + "".join(f"\n## {k}\n\n{text}\n" for k, text in sections.items())


def table() -> str:
    lines = ["| Operator | Operands | Notes |", "|---|---|---|"]
    for name, op in sorted(ONNX_OPS.items()):
        if name.startswith("nnkiln."):  # No file holds these.
            continue
        since = f"From opset {op.since}" if op.since > OLDEST_OPSET else ""
        note = " ".join(each.removesuffix(".") + "." for each in (since, op.note) if each)
        cells = [name, ", ".join(op.operands), note]
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(lines)


def listed(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(sorted(names)) + ".", 100)


if __name__ == "__main__":
    MANUAL.write_text(manual(), encoding="utf-8")
