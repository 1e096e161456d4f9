"""Mutations of assembly text, for all instruction sets."""

import functools
import re

from fuzz.damage import pick, wild_integer
from fuzz.formats._records import REALS

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[^\s\[\](){}=:,"]+|\S')
_INTEGER = re.compile(r"(?<![\w.-])[%sp@]?(-?[0-9]{1,19})(?![\w.])")
_LIST = re.compile(r"\[([^\[\]\n]*)\]")
_WORD = re.compile(r"[\w.]+")
STRAYS = [
    *("", "[", "]", "(", ")", "{", "=", ":", ";", '"', "\\", "?", "<-", "[]", "[1,2]", "[a]"),
    *("true", "word", "self", "outputs", '""', '"\\ud800"', '"\\u001b[2J"', "\x1b[2J", "\0", "é"),
    *("²", "٣", "0x", "0x10", "1_0", "1e999", "nan#", "nan#ffffffff", "nan#-1", "1e300"),
    *("9" * 30, "9" * 400, "-" + "9" * 400, "9" * 5000, "0x" + "f" * 5000),
    *map(str, REALS),
]


def mutations(words):
    """Functions from text to text. `words` lists groups of words that may stand for each other."""
    renaming = functools.partial(_change_word, words=words)
    return [
        *[_change_number] * 4,
        *[_change_number_everywhere] * 2,
        *[_change_list] * 2,
        *[renaming] * 3,
        _change_token,
        _change_token,
        _move_line,
    ]


def on_bytes(mutation):
    return lambda data, rng: mutation(data.decode(), rng).encode()


def _one_of(pattern, text, rng):
    found = list(pattern.finditer(text))
    return pick(rng, found) if found else None


def _spliced(text, span, new):
    return f"{text[: span[0]]}{new}{text[span[1] :]}"


def _change_number(text, rng):
    if not (number := _one_of(_INTEGER, text, rng)):
        return text
    return _spliced(text, number.span(1), wild_integer(rng, int(number[1])))


def _change_number_everywhere(text, rng):
    """Sizes that must agree still do."""
    if not (number := _one_of(_INTEGER, text, rng)):
        return text
    new = str(wild_integer(rng, int(number[1])))
    return re.sub(rf"(?<![\w.%-]){number[1]}(?![\w.])", new, text)


def _change_list(text, rng):
    if not (found := _one_of(_LIST, text, rng)):
        return text
    items = found[1].split(",")
    others = [], items[1:], items[:-1], items[::-1], ["1", *items], [*items, "1"], ["1"] * 70
    new = f"[{','.join(pick(rng, others))}]"
    return text.replace(found[0], new) if rng.random() < 0.6 else _spliced(text, found.span(), new)


def _change_word(text, rng, words):
    present = _WORD.findall(text)
    choices = [(word, group) for word in dict.fromkeys(present) for group in words if word in group]
    if not choices:
        return text
    word, group = pick(rng, choices)
    pattern, new = re.compile(rf"(?<![\w.]){re.escape(word)}(?![\w.])"), pick(rng, list(group))
    if rng.random() < 0.6:
        return pattern.sub(new, text)
    return _spliced(text, _one_of(pattern, text, rng).span(), new)


def _change_token(text, rng):
    if not (token := _one_of(_TOKEN, text, rng)):
        return text
    return _spliced(text, token.span(), pick(rng, pick(rng, [STRAYS, _TOKEN.findall(text)])))


def _move_line(text, rng):
    """It is moved, copied or dropped."""
    lines = text.split("\n")
    at = rng.integers(len(lines))
    line = lines.pop(at) if rng.random() < 0.6 else lines[at]
    if rng.random() < 0.7:
        lines.insert(rng.integers(len(lines) + 1), line)
    return "\n".join(lines)
