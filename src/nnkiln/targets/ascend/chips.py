"""The chips, as data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from nnkiln.errors import OptionError

KIB = 1024
BLOCK = 32  # bytes: what on-chip addresses and rows are aligned to
FRACTAL_ROWS = 16
EVENT_IDS = 8
LIBRARY_EVENT_IDS = (0, 7)  # what the library's routines use between their own steps
SEMAPHORES = 16  # between a cube core and one of its vector cores
_FRACTAL = FRACTAL_ROWS * BLOCK
# Of addresses, where that is not BLOCK.
ALIGNMENTS = {"L0A": _FRACTAL, "L0B": _FRACTAL, "L0C": 2 * _FRACTAL, "BT": 2 * BLOCK}

PIPES = {
    "aic": ("S", "M", "MTE1", "MTE2", "MTE3", "FIX"),
    "aiv": ("S", "V", "MTE2", "MTE3"),
    "cpu": ("S",),
}
# The parts of the fixpipe's buffer, each with addresses of its own.
_FIX_PARTS = ("FIX", "FIX_QUANT_PRE", "FIX_RELU_PRE", "FIX_RELU_POST", "FIX_QUANT_POST")
_FIX_PARTS_OF_ANTIQUANTISATION = ("FIX_ELT_ANTIQ", "FIX_MTE2_ANTIQ")


@dataclass(frozen=True, slots=True, eq=False)
class Chip:
    name: str
    cores: Mapping[str, int]  # by kind
    megahertz: int | None  # None where it is not published
    capacities: Mapping[str, int]  # the bytes of each memory
    l2_bytes: int
    paths: frozenset[tuple[str, str]]  # from one memory to another; FIX stands for its parts
    l0a_layout: str
    cube_step: tuple[int, int]  # the rows and columns of one cycle, over 32 bytes of depth
    cube_types: Mapping[str, str]  # of the operands, and of their sums
    signals_one_core: bool = False  # or else a cube core signals, and waits for, all of its cluster


def _capacities(gm_gib: int, fix_kib: tuple[int, ...], **kib: int) -> dict[str, int]:
    """Which part has which of the published sizes is inferred; those that are left get the last."""
    parts = (*_FIX_PARTS[1:], *_FIX_PARTS_OF_ANTIQUANTISATION)
    fix = {part: fix_kib[min(i, len(fix_kib) - 1)] for i, part in enumerate(parts)}
    sizes = {**kib, "FIX": sum(fix_kib), **fix}
    return {"GM": gm_gib << 30} | {memory: size * KIB for memory, size in sizes.items()}


def _paths(text: str) -> frozenset[tuple[str, str]]:
    common = "GM>UB UB>GM UB>UB GM>L1 L1>L1 L1>L0A L1>L0B L1>BT L1>FIX L0C>GM L0C>L1"
    pairs = (path.partition(">") for path in f"{common} {text}".split())
    return frozenset((source, target) for source, _, target in pairs)


_CUBE_TYPES = {"float16": "float32", "bfloat16": "float32", "float32": "float32", "int8": "int32"}
_SMALL_FLOATS = dict.fromkeys(("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"), "float32")

CHIPS = {
    chip.name: chip
    for chip in (
        Chip(
            "910b",
            {"aic": 24, "aiv": 48, "cpu": 6},
            1850,
            _capacities(64, (2, 1, 2, 2), UB=192, L1=512, L0A=64, L0B=64, L0C=128, BT=1),
            192 << 20,
            _paths("L1>GM"),
            "zz",
            (16, 16),
            _CUBE_TYPES,
        ),
        Chip(
            "950",
            {"aic": 28, "aiv": 56, "cpu": 5},
            1650,
            _capacities(
                128, (4, 2), UB=248, L1=512, L0A=64, L0B=64, L0C=256, BT=4, L0AMX=4, L0BMX=4
            )
            | {"VECTOR_REG": 8 * KIB},  # not published: 32 registers is our figure
            128 << 20,
            _paths("L0C>UB UB>L1 L1>UB L1>L0AMX L1>L0BMX UB>VECTOR_REG VECTOR_REG>UB"),
            "nz",
            (16, 16),
            _CUBE_TYPES | _SMALL_FLOATS,
            signals_one_core=True,
        ),
        # Its control CPUs and its memory are not published, so those two figures are ours.
        Chip(
            "kirin9030",
            {"aic": 1, "aiv": 1, "cpu": 1},
            None,
            _capacities(4, (2, 1, 1, 2, 1), UB=128, L1=512, L0A=32, L0B=32, L0C=64, BT=1),
            0,
            _paths("L0C>UB UB>L1 L1>UB"),
            "nz",
            (16, 8),
            {"float16": "float32", "int8": "int32"},
        ),
    )
}


def chip_named(name: str | None) -> Chip:
    key = "910b" if name is None else str(name).lower()
    if key not in CHIPS:
        raise OptionError(f"chip must be one of {', '.join(map(repr, CHIPS))}, not {name!r}")
    return CHIPS[key]
