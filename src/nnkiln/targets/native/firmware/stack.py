"""Reads from assembly text how deep a call can take the stack."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from functools import cache
from typing import NamedTuple

_FUNCTION = re.compile(r"^\t\.type\t(\w+),[@%]function$(.*?)^\.Lfunc_end", re.M | re.S)
_X86_WORD = 8


class _Architecture(NamedTuple):
    frame: Callable[[str], int]
    helper_bytes: int  # what is allowed for a routine of the compiler's library
    red_zone: int = 0  # what a function may use beyond the stack pointer


def _arm_frame(body: str) -> int:
    """From the directives that describe the prologue."""
    total = sum(map(int, re.findall(r"\.pad\t#(\d+)", body)))
    for directive, width in (("save", 4), ("vsave", 8)):
        lists = re.findall(rf"\.{directive}\t\{{(.*)\}}", body)
        total += width * sum(len(registers.split(",")) for registers in lists)
    return total


def _described_frame(body: str) -> int:
    """From the call frame information, which follows the stack pointer if none is realigned."""
    assert not re.search(r"\.cfi_def_cfa(_register)? (?!w?sp)", body), "a frame pointer is in use"
    return max(map(int, re.findall(r"\.cfi_def_cfa(?:_offset| w?sp,) (\d+)", body)), default=0)


def _x86_frame(body: str) -> int:
    """The return address, the prologue, and the arguments that are pushed for one call."""
    growths = [
        _X86_WORD * len(re.findall(r"\tpushq\t", stretch))
        + sum(map(int, re.findall(r"\t(?:subq\t\$|addq\t\$-|andq\t\$-)(\d+), %rsp", stretch)))
        for stretch in body.split("\tcallq\t")
    ]
    return _X86_WORD + sum(sorted(growths)[-2:])


# By the start of the triple.
_ARCHITECTURES = {
    "thumb": _Architecture(_arm_frame, helper_bytes=128),
    "riscv": _Architecture(_described_frame, helper_bytes=128),
    "aarch64": _Architecture(_described_frame, helper_bytes=128),
    "x86_64": _Architecture(_x86_frame, helper_bytes=128, red_zone=128),
}


def stack_bytes(
    assembly: str, triple: str, entries: Collection[str], helpers: Collection[str]
) -> int:
    """The deepest path of frames from any of the `entries`. The code must have unwind tables."""
    architecture, bodies = _architecture(triple), dict(_FUNCTION.findall(assembly))

    @cache
    def depth(name: str) -> int:
        if name in helpers:
            return architecture.helper_bytes
        body = bodies[name]
        # Position-independent code calls its own global functions by a local alias.
        words = set(re.findall(r"(?:\.L)?(\w+)", body)) - {name}
        callees = [word for word in words if word in bodies or word in helpers]
        return architecture.frame(body) + max(map(depth, callees), default=0)

    return max(map(depth, entries)) + architecture.red_zone


def helper_allowance(triple: str) -> int:
    return _architecture(triple).helper_bytes


def _architecture(triple: str) -> _Architecture:
    return next(each for start, each in _ARCHITECTURES.items() if triple.startswith(start))
