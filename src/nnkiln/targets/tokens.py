"""The lines of an assembly text, for all instruction sets.

    .directive word "string" name=value     ; a comment
    label:
        mnemonic 1, [2, 3], name=value

Commas count as spaces. Mnemonics and directives may be in any letter case.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import TypeVar

from nnkiln.errors import FormatError, within

_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')
# An open string takes the rest of the line, or each later quote would search all of it again.
_TOKEN = re.compile(_STRING.pattern + r'|[\[\](){}=:]|[^\s\[\](){}=:;,"]+|[;"].*')
_MOST_BITS = 128  # No field is as wide, and arithmetic on wider numbers is slow or fails.
_LINE_END = re.compile(r"\r\n|\r|\n")
_Choice = TypeVar("_Choice")


class Line:
    """The tokens of one line, which are taken from the left."""

    def __init__(self, number: int, tokens: Iterable[str], comment: str = "") -> None:
        self.number, self.comment = number, comment
        self._reversed = list(tokens)[::-1]

    def __bool__(self) -> bool:
        return bool(self._reversed)

    def peek(self, ahead: int = 0) -> str:
        """A token that has not been taken, or "" past the end."""
        return self._reversed[-1 - ahead] if ahead < len(self._reversed) else ""

    def take(self, what: str = "an operand") -> str:
        if not self._reversed:
            raise FormatError(f"the line ends where {what} should be")
        return self._reversed.pop()

    def skip(self, token: str) -> bool:
        """Take the next token if it is this one."""
        found = self.peek().lower() == token.lower()
        if found:
            self._reversed.pop()
        return found

    def expect(self, token: str) -> None:
        if not self.skip(token):
            raise FormatError(f"expected '{token}', but found {self._next_described()}")

    def integer(self, what: str = "an integer") -> int:
        token = self.take(what)
        with contextlib.suppress(ValueError):
            return bounded(int(token, 16 if "x" in token.lower() else 10))
        raise FormatError(f"expected {what}, but found {token!r}")

    def string(self, what: str = "a name") -> str:
        """A word, or any text in double quotes with JSON's escapes."""
        token = self.take(what)
        try:
            return str(json.loads(token)) if token.startswith('"') else token
        except ValueError:
            raise FormatError(f"{token!r} is not a valid string") from None

    def choice(self, choices: dict[str, _Choice], what: str) -> _Choice:
        """The keys of `choices` are in lower case."""
        token = self.take(what)
        if token.lower() not in choices:
            raise FormatError(f"{what} must be one of {', '.join(choices)}, not {token!r}")
        return choices[token.lower()]

    def items(self, opening: str = "[", closing: str = "]") -> Iterator[Line]:
        """Yields this line once for each item in brackets, for the caller to take the item."""
        self.expect(opening)
        while not self.skip(closing):
            if not self:
                raise FormatError(f"the '{opening}' is never closed")
            yield self

    @contextlib.contextmanager
    def reading(self) -> Iterator[Line]:
        """Errors name the line, and all of it must be taken."""
        with within(f"line {self.number}"):
            yield self
            if self:
                raise FormatError(f"expected the line to end, but found {self._next_described()}")

    def _next_described(self) -> str:
        return repr(self.peek()) if self else "the end of the line"


def bounded(number: int) -> int:
    if number.bit_length() > _MOST_BITS:
        raise FormatError(f"a number of {number.bit_length():,} bits does not fit any field")
    return number


def lines_of(text: str) -> list[Line]:
    """The lines that hold more than a comment. A label is on a line of its own."""
    lines = []
    for number, written in enumerate(_LINE_END.split(text), 1):
        tokens = _TOKEN.findall(written)
        comment = tokens.pop()[1:].strip() if tokens and tokens[-1].startswith(";") else ""
        if tokens and tokens[-1].startswith('"') and not _STRING.fullmatch(tokens[-1]):
            raise FormatError(f"line {number}: a string is never closed")
        if len(tokens) > 2 and tokens[1] == ":":
            lines.append(Line(number, tokens[:2]))
            del tokens[:2]
        if tokens:
            lines.append(Line(number, tokens, comment))
    return lines


def quoted(text: str) -> str:
    """For `Line.string`. It is ASCII, so nothing in a model's names can act on a terminal."""
    return json.dumps(text).replace("\x7f", "\\u007f")


def with_comment(line: str, comment: str) -> str:
    return f"{line:<56} ; {quoted(comment)[1:-1]}" if comment else line
