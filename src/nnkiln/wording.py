"""Small pieces of messages."""

from __future__ import annotations

from collections.abc import Collection, Sequence


def printable(text: str) -> str:
    """The text with line breaks, escape sequences and other control characters spelt out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shape_text(
    shape: Sequence[int], free_axes: Collection[int] = (), unknown_rank: bool = False
) -> str:
    if unknown_rank:
        return "[...]"
    sizes = ("?" if axis in free_axes else str(size) for axis, size in enumerate(shape))
    return f"[{','.join(sizes)}]"
