"""What a model may ask for, and the checks of it.

Sizes come up in every reader, lowering and pass, so the limits are not passed along: they are in
force for the length of `applied`. Outside that, the defaults are.
"""

from __future__ import annotations

import functools
import math
import numbers
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NoReturn, ParamSpec, TypeVar

from nnkiln.errors import LimitError, OptionError, TimeLimitError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
BYTE_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_GIB = BYTE_UNITS["g"]
# NumPy broadcasts no more axes, and Python's stack holds no more subgraphs.
_CEILINGS = {"rank": 32, "nesting": 64}
_OPTIONAL = ("steps", "seconds")


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """What a model may ask for. Going past a limit is an error that names it."""

    file_bytes: int = 16 * _GIB  # of a model's file, with its external data
    tensor_bytes: int = 4 * _GIB
    arena_bytes: int = 8 * _GIB  # of native code, with its outputs and variables
    weight_bytes: int = 32 * _GIB  # as native code holds them
    folded_bytes: int = _GIB // 2  # of constants computed, beyond a multiple of those stored
    rank: int = 16
    nodes: int = 250_000  # with every call of a subgraph or function expanded
    nesting: int = 32  # of subgraphs and functions
    turns: int = 2048  # of a loop whose shapes change, which is inlined
    seconds: float | None = None  # for one call, and for inlining loops in one compilation
    depth: int = 32  # bytecode: calls in progress
    memory: int = 2 * _GIB  # bytecode: bytes in use at once
    steps: int | None = None  # bytecode: instructions in one call

    def __post_init__(self) -> None:
        for name in self.__dataclass_fields__:
            value, ceiling = getattr(self, name), _CEILINGS.get(name, math.inf)
            if value is None and name in _OPTIONAL:
                continue
            kind = numbers.Real if name == "seconds" else numbers.Integral
            if isinstance(value, bool) or not isinstance(value, kind) or not float(value) > 0:
                noun = "number" if name == "seconds" else "integer"
                raise OptionError(f"the limit {name} must be a positive {noun}, not {value!r}")
            if float(value) > ceiling:
                raise OptionError(f"the limit {name} can be at most {ceiling}, not {value}")


DEFAULTS = Limits()
_IN_FORCE = ContextVar("limits", default=DEFAULTS)
_TALLY: ContextVar[dict[str, int] | None] = ContextVar("tally", default=None)
_DEADLINE = ContextVar("deadline", default=(math.inf, math.inf))  # and the seconds allowed
in_force = _IN_FORCE.get


def chosen(given: object, usual: Limits | None = None, timeout: float | None = None) -> Limits:
    """Those given, or else those of the command or function around this, or else the `usual`."""
    if given is not None and not isinstance(given, Limits):
        raise OptionError(f"limits must be an nnkiln.Limits, not {given!r}")
    limits = given or (usual if usual and in_force() is DEFAULTS else in_force())
    return limits if timeout is None else replace(limits, seconds=timeout)


@contextmanager
def applied(limits: Limits) -> Iterator[None]:
    token = _IN_FORCE.set(limits)
    try:
        yield
    finally:
        _IN_FORCE.reset(token)


def honoured(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Run a function under its keyword `limits`, or those that its models were loaded with."""

    @functools.wraps(function)
    def within_limits(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        own = (getattr(each, "limits", None) for each in (*args, *kwargs.values()))
        usual = next((each for each in own if isinstance(each, Limits) and each != DEFAULTS), None)
        with applied(chosen(kwargs.get("limits"), usual)):
            return function(*args, **kwargs)

    return within_limits


def check(name: str, amount: int, what: object) -> None:
    """`what` has the `amount`."""
    if amount > getattr(in_force(), name):
        refuse(name, amount, what)


def refuse(name: str, amount: int, what: object) -> NoReturn:
    most = getattr(in_force(), name)
    advice = remedy(name) if amount <= _CEILINGS.get(name, amount) else "no limit can allow that"
    raise LimitError(f"{what}: {amount:,} is over the limit {name}={most:,}; {advice}")


def remedy(name: str) -> str:
    return f"raise it with --limit {name}=N, or limits=nnkiln.Limits({name}=N) in Python"


@contextmanager
def tallying(**credits: int) -> Iterator[None]:
    """What `spend` is given adds up within this, less the `credits`."""
    token = _TALLY.set({name: -credit for name, credit in credits.items()})
    try:
        yield
    finally:
        _TALLY.reset(token)


def spend(name: str, amount: int, what: object) -> None:
    """Before the work is done, or the memory taken."""
    if (tally := _TALLY.get()) is not None:
        tally[name] = total = tally.get(name, 0) + amount
        check(name, total, what)


@contextmanager
def timing(seconds: float | None) -> Iterator[None]:
    """Start the clock that `check_time` reads, unless one that ends sooner is running."""
    deadline = _DEADLINE.get()
    token = _DEADLINE.set(
        min(deadline, (time.monotonic() + seconds, seconds)) if seconds else deadline
    )
    try:
        yield
    finally:
        _DEADLINE.reset(token)


def timed(call: Callable[..., Any], seconds: float | None) -> Callable[..., Any]:
    """Each call gets `seconds`. Without a timeout, a call costs nothing more."""
    return call if seconds is None else timing(seconds)(call)


def check_time() -> float:
    """Every loop that a model controls calls this. Returns the seconds that are left."""
    end, seconds = _DEADLINE.get()
    if (left := end - time.monotonic()) < 0:
        raise TimeLimitError(
            f"it was stopped at the limit seconds={seconds:g}; "
            "raise it with --timeout SECONDS, or timeout=SECONDS in Python"
        )
    return left
