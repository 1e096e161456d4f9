"""Text as editors and spreadsheets save it."""

from __future__ import annotations

import codecs

from nnkiln.errors import FormatError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def decoded(data: bytes) -> str:
    for encoding in _likely_encodings(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            # DOS tools end a file with Ctrl-Z.
            return text.rstrip("\x1a").replace("\ufeff", "")
    raise FormatError("not text in UTF-8, UTF-16 or Windows-1252")


def _likely_encodings(data: bytes) -> tuple[str, ...]:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return (encoding,)
    if data.count(0) > len(data) // 4:  # the high bytes of ASCII characters in UTF-16
        return ("utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le",)
    return ("utf-8", "cp1252")
