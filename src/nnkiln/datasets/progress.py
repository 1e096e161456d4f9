"""A progress bar on standard error."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from nnkiln.wording import printable

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], description: str, count: int | None) -> Iterator[Item]:
    """The bar is shown only on a terminal, and leaves no trace."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield from items
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(printable(description), total=count)
        for item in items:
            yield item
            bar.advance(task)
