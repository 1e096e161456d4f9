"""The small C functions that stand in wherever an operator alone would not be defined."""

from __future__ import annotations

from functools import cache

import numpy as np

from nnkiln.ir.types import BOOL, INT32, DType
from nnkiln.targets.native.code.builder import POINTER

# $T is the type in memory, $H the type that holds it in a variable and $U that one's unsigned twin.
_WRAPPING = "$H $F($H a, $H b) { union { $U u; $H s; } r; r.u = ($U)a %s ($U)b; return r.s; }"
_HELPERS = {
    "add": _WRAPPING % "+",
    "sub": _WRAPPING % "-",
    "mul": _WRAPPING % "*",
    "shl": _WRAPPING % "<<",
    "shr": "$H $F($H a, $H b) { return a < 0 ? ~(~a >> b) : a >> b; }",
    "max": "$H $F($H x, $H bound) { return bound > x ? bound : x; }",
    "min": "$H $F($H x, $H bound) { return bound < x ? bound : x; }",
    "wrap": "$H $F($H x) { return ((x & (2 * $S - 1)) ^ $S) - $S; }",
    "bits": "$U $F($H x) { union { $H x; $U u; } r; r.x = x; return r.u; }",
    "as": "$H $F($U u) { union { $H x; $U u; } r; r.u = u; return r.x; }",
    "clz": "$H $F($H x) { $H n = $B; for (; x != 0; x >>= 1) { --n; } return n; }",
    "load": "$H $F(const uint8_t *p) { $T x; memcpy(&x, p, sizeof x); return x; }",
    "store": "void $F(uint8_t *p, $H x) { $M y = ($M)x; memcpy(p, &y, sizeof y); }",
}
# Characters may alias anything, and so need no memcpy, which -ffreestanding makes a real call.
_FOR_BYTES = {
    "load": "$H $F(const uint8_t *p) { return *(const $T *)p; }",
    "store": "void $F(uint8_t *p, $H x) { *p = (uint8_t)x; }",
}


def held_as(dtype: DType) -> DType:
    """Booleans and narrow integers live in 32 bits, to which C would promote them anyway."""
    return INT32 if dtype.kind in "biu" and dtype.itemsize < 4 else dtype


def unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def c_type(dtype: DType) -> str:
    if dtype.kind == "f":
        return {4: "float", 8: "double"}[dtype.itemsize]
    return {POINTER: "uint8_t *", BOOL: "uint8_t"}.get(dtype, f"{dtype.name}_t")


@cache
def helper(kind: str, dtype: DType) -> tuple[str, str]:
    """Its name and its definition, which needs no other."""
    held, width = held_as(dtype), 8 * dtype.itemsize
    name = f"{kind}_{'pointer' if dtype == POINTER else f'{dtype.kind}{width}'}"
    text = (_HELPERS | _FOR_BYTES if width == 8 else _HELPERS)[kind]
    words = {
        "$F": name,
        "$T": c_type(dtype),
        "$H": c_type(held),
        "$U": c_type(unsigned(held)),
        "$M": c_type(dtype if held == dtype else unsigned(dtype)),
        "$B": str(width),
        "$S": str(1 << (width - 1)),
    }
    for mark, word in words.items():
        text = text.replace(mark, word)
    return name, f"static inline {text}"
