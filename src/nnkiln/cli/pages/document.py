"""Puts a page's content, style and scripts into one file that may load nothing."""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import html
import json
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from nnkiln.cli.pages.content import Page
from nnkiln.cli.terminal import printable
from nnkiln.formats.replacing import replacing

# They become one module, in this order.
_SCRIPTS = ("common", "layout", "graph", "table", "charts", "details", "main")


def render(page: Page) -> str:
    style = _asset("page.css")
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    policy = (
        f"default-src 'none'; style-src {_fingerprint(style)}; script-src {_fingerprint(script)}; "
        "base-uri 'none'; form-action 'none'"
    )
    content = _plain(page)
    content |= content.pop("outline")
    # Without a "<", no name can end the element that holds the data, or open a comment in it.
    data = json.dumps(content, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
    return Template(_asset("page.html")).substitute(
        policy=policy, title=html.escape(content["title"]), style=style, script=script, data=data
    )


def write_page(path: Path, page: str) -> None:
    with replacing(path) as file:
        file.write(page.encode())


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _fingerprint(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _plain(item: Any) -> Any:
    """As JSON holds it. Characters that do not print are spelt out, as in the terminal."""
    if isinstance(item, str):
        return item if item.isprintable() else printable(item)
    if isinstance(item, list | tuple):
        return list(map(_plain, item))
    if dataclasses.is_dataclass(item):
        return {field.name: _plain(getattr(item, field.name)) for field in dataclasses.fields(item)}
    return item
