"""Opcodes that fill tiles: with constants, ranges, indicators and random numbers."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from nnkiln.core.ops import REQUIRED
from nnkiln.errors import FormatError
from nnkiln.ir.sizes import ceil_div
from nnkiln.ir.types import Array
from nnkiln.targets.ascend import costs
from nnkiln.targets.ascend.chips import Chip
from nnkiln.targets.ascend.opcodes import vector_rules as rules
from nnkiln.targets.ascend.opcodes.table import enter
from nnkiln.targets.ascend.opcodes.vector_rules import Types, row
from nnkiln.targets.ascend.program import Instruction

_FAMILY = "fill-generate"
_FILLED = Types("bool f16 bf16 f32 i8 u8 i16 u16 i32 u32", "i64 u64")
_PADDED = Types("f16 bf16 f32 i8 u8 i16 u16 i32 u32")
_CLASSES = Types("i8 i16 i32 i64")

# Philox4x32, of Salmon, Moraes, Dror and Shaw: "Parallel random numbers: as easy as 1, 2, 3".
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_WORD = (1 << 32) - 1


def _filled(it: Instruction) -> Array:
    return np.full(it.output.shape, rules.scalar_of(it.attrs["scalar"], it.output.dtype))


def _padded(it: Instruction, a: Array) -> Array:
    whole = _filled(it)
    whole[tuple(map(slice, a.shape))] = a
    return whole


def _need_no_smaller(chip: Chip, it: Instruction) -> None:
    part, whole = it.inputs[0].shape, it.output.shape
    if len(part) != len(whole) or part[:-2] != whole[:-2] or np.greater(part, whole).any():
        raise FormatError(f"{list(part)} cannot become {list(whole)} by gaining rows and columns")


def _range(it: Instruction) -> Array:
    tile = it.output
    wide = np.int64 if rules.is_whole(tile.dtype) else np.float64
    start, step = (rules.scalar_of(it.attrs[key], tile.dtype) for key in ("start", "step"))
    return np.reshape(start.astype(wide) + np.arange(tile.size) * step.astype(wide), tile.shape)


def _need_class_axis(chip: Chip, it: Instruction) -> None:
    rules.need_shape(it.output, "the result", (*it.inputs[0].shape, it.output.shape[-1]))


def _triangle(it: Instruction, a: Array) -> Array:
    diagonals = np.arange(a.shape[-1]) - np.arange(a.shape[-2])[:, None]
    keeps = np.greater_equal if it.attrs["upper"] else np.less_equal
    return np.where(keeps(diagonals, it.attrs["diagonal"]), a, np.zeros((), a.dtype))


def _need_matrices(chip: Chip, it: Instruction) -> None:
    if len(it.output.shape) < 2:
        raise FormatError("a triangle needs rows and columns, and the tile has one axis")
    rules.need_integer(it.attrs["diagonal"], "diagonal", -(2**31), 2**31 - 1)


def _philox(key: int, counter: int, blocks: int, rounds: int) -> Array:
    """Four words for each of `blocks` successive values of a 128-bit counter."""
    carry: Array = np.arange(blocks, dtype=np.uint64)
    words: list[Array] = []
    for shift in range(0, 128, 32):
        total = carry + (counter >> shift & _WORD)
        words.append(total & _WORD)
        carry = total >> 32
    for done in range(rounds):
        first, second = (words[2 * i] * factor for i, factor in enumerate(_PHILOX_MULTIPLIERS))
        low, high = (
            ((key >> 32 * i) + done * step) & _WORD for i, step in enumerate(_PHILOX_KEY_STEPS)
        )
        words = [
            (second >> 32) ^ words[1] ^ low,
            second & _WORD,
            (first >> 32) ^ words[3] ^ high,
            first & _WORD,
        ]
    return np.stack(words, -1).ravel()


def _uniform(it: Instruction) -> Array:
    tile, (low, high) = it.output, it.attrs["counter"]
    words = _philox(it.attrs["key"], high << 64 | low, ceil_div(tile.size, 4), it.attrs["rounds"])
    steps = 1 << ml_dtypes.finfo(tile.dtype).nmant
    return np.reshape(words[: tile.size] % steps / steps, tile.shape)


def _need_stream(chip: Chip, it: Instruction) -> None:
    if not isinstance(counter := it.attrs["counter"], tuple) or len(counter) != 2:
        raise FormatError(f"counter must list its low and its high 64 bits, not {counter!r}")
    for value in (it.attrs["key"], *counter):
        rules.need_integer(value, "the key, and each half of the counter,", 0, 2**64 - 1)
    if it.attrs["rounds"] not in (7, 10):
        raise FormatError(f"rounds must be 7 or 10, not {it.attrs['rounds']!r}")


_PADDINGS = {
    "PAD": "Puts a in the first rows and columns of a larger tile, and `scalar` in the rest.",
    "FILLPAD": "Sets a buffer's unused rows and columns to `scalar`. a is the part that is in use,"
    " and the result is the whole.",
}

enter(
    *(
        row(
            name,
            _FAMILY,
            meaning,
            _padded,
            costs.vector("fill", "copy"),
            (rules.keeps(_PADDED), _need_no_smaller, rules.scalars("scalar")),
            attrs={"scalar": 0.0},
        )
        for name, meaning in _PADDINGS.items()
    ),
    row(
        "RANGE",
        _FAMILY,
        "Counts from `start` in steps of `step`, row after row.",
        _range,
        costs.vector("fill", "scalar", "scalar"),
        (rules.keeps(Types("f16 f32 i16 i32")), rules.scalars("start", "step")),
        inputs=0,
        attrs={"start": 0.0, "step": 1.0},
        pipes="S>V",
    ),
    row(
        "ONEHOT",
        _FAMILY,
        "Adds a last axis, which has 1 at the index that a names, if there is one, and else 0.",
        lambda it, a: a[..., None] == np.arange(it.output.shape[-1]),
        costs.vector("fill", "gather"),
        (rules.converts(_CLASSES, _CLASSES), _need_class_axis),
    ),
    row(
        "TRIUL",
        _FAMILY,
        "Clears what lies above a diagonal, or with `upper`, below it. `diagonal` counts to the"
        " right from the main one.",
        _triangle,
        costs.vector("fill", "select"),
        (
            rules.keeps(Types("f16 bf16 f32 i8 i16 i32", "u16 u32")),
            rules.need_one_shape,
            _need_matrices,
        ),
        attrs={"upper": False, "diagonal": 0},
    ),
    row(
        "UNIFORM",
        _FAMILY,
        "Random fractions from 0 up to 1. Each is the low bits of one word of Philox4x32, whose"
        " `counter` goes up after every four.",
        _uniform,
        costs.vector("software"),
        (rules.keeps(Types("", "f16 bf16 f32")), _need_stream),
        inputs=0,
        scratch=1,
        attrs={"key": 0, "counter": (0, 0), "rounds": 10},
    ),
    row(
        "VEC_DUP",
        _FAMILY,
        "Sets every element to `scalar`.",
        _filled,
        costs.vector("fill"),
        (rules.keeps(_FILLED), rules.scalars("scalar")),
        inputs=0,
        attrs={"scalar": REQUIRED},
    ),
)
