"""Everything that nnkiln raises for a bad file, input or option."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator


class Error(Exception):
    """The base of all of nnkiln's errors."""

    def __reduce__(self) -> tuple[object, ...]:
        """Subclasses are not constructed from their messages, so `__init__` is left out."""
        return _with_args, (type(self), self.args), vars(self)


def _with_args(kind: type[Error], args: tuple[object, ...]) -> Error:
    return kind.__new__(kind, *args)


class FormatError(Error):
    """A file cannot be read: it is missing, damaged or of another kind."""


class GraphError(Error):
    """A model breaks a rule of one of its operators."""


class UnsupportedError(Error):
    """A valid model needs something that nnkiln lacks. `blockers` lists all of it."""

    def __init__(self, message: str, blockers: Iterable[str] = ()) -> None:
        self.blockers = tuple(blockers)
        super().__init__("\n  ".join((message, *self.blockers)))


class LimitError(Error):
    """A model asks for more than one of the `Limits` allows."""


class TimeLimitError(LimitError):
    """A model was stopped by its timeout."""


class InputError(Error):
    """An input does not fit the model."""


class OptionError(Error):
    """An option has a value that cannot be honoured."""


class ExecutionError(Error):
    """A model failed while running, on an index out of range for example."""


@contextlib.contextmanager
def within(place: str) -> Iterator[None]:
    """Begin the message of any error with the file, or the part of one, that it is about."""
    try:
        yield
    except Error as error:
        error.args = (f"{place}: {error}",)
        raise


@contextlib.contextmanager
def naming(model_name: str) -> Iterator[None]:
    """Begin the message of any error about the model with the model's name."""
    try:
        yield
    except Error as error:
        named(error, model_name)
        raise
    except MemoryError as error:
        raise named(error, model_name) from None


def named(error: Error | MemoryError, model_name: str) -> Error:
    if isinstance(error, MemoryError):
        return ExecutionError(f"{model_name}: out of memory. {error}".rstrip())
    if not isinstance(error, OptionError):
        error.args = (f"{model_name}: {error}",)
    return error
