"""The Trace Event format, which Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def event_chunks(events: Iterable[Mapping[str, Any]]) -> Iterator[bytes]:
    yield b'{"displayTimeUnit": "ns", "traceEvents": ['
    for number, event in enumerate(events):
        yield f"{',' if number else ''}\n{json.dumps(event)}".encode()
    yield b"\n]}\n"
