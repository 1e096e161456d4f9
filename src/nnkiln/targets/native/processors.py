"""A processor is a record. Schedules and kernels read it, and never test its name."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from nnkiln.errors import OptionError, UnsupportedError
from nnkiln.ir.sizes import CACHE_LINE, rounded_up
from nnkiln.ir.types import FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8, UINT16, DType
from nnkiln.targets.native.code.machine import Machine, host_features, host_machine

if TYPE_CHECKING:
    from nnkiln.targets.native.code.builder import Function, Reg


@dataclass(frozen=True, slots=True)
class Dot:
    """Adds `depth` neighbouring products to each lane of a vector of sums, exactly for integers.

    `intrinsics` names the instruction for each vector size in bytes. At any other size, the
    portable definition in `primitives` stands in for it.

    If there is a `widening` instruction, the first only sums pairs, in 16 bits. That is exact for
    small weights alone (see `excess`). The pairs of a `chain` of steps are added before widening.

    If there is an `unpacking` instruction, the first multiplies the two halves of a word, and bytes
    must be spread over those (see `primitives.unpack`).
    """

    data: DType
    weights: DType
    sums: DType
    depth: int = 1
    accumulates: bool = True  # otherwise an addition follows, which takes a register too
    intrinsics: Mapping[int, str] = field(default_factory=dict)
    widening: Mapping[int, str] = field(default_factory=dict)
    chain: int = 1
    across: bool = False  # whether a whole vector of products goes into one scalar sum
    unpacking: tuple[str, ...] = ()  # the plain instruction, and one that adds to both halves

    def step_cost(self, chain: int) -> float:
        """Against a product and an addition. Measured on Zen 3."""
        return 0.9 + 0.8 / chain if self.widening else 1


@dataclass(frozen=True, slots=True)
class Narrow:
    """Saturates two vectors into one, taking 16 bytes from each in turn."""

    source: DType
    result: DType
    intrinsics: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class FloatMode:
    """The control register, and the bits in it that flush subnormal numbers to zero."""

    read: str
    write: str
    dtype: DType
    through_memory: bool
    flush: int
    default: int = 0
    flags: int = 0  # the bits that only record what has happened

    def get(self, f: Function) -> Reg:
        return f.effect("get_float_mode", (), self.dtype, 1, (self.read, self.through_memory))

    def set(self, bits: Reg) -> None:
        bits.function.append("set_float_mode", (bits,), (self.write, self.through_memory))


@dataclass(frozen=True, slots=True)
class Processor:
    name: str
    machine: Machine
    needs: frozenset[str]  # features, as LLVM names them
    vector_bytes: int
    registers: int
    dots: tuple[Dot, ...]  # the fastest first
    narrows: tuple[Narrow, ...]
    float_mode: FloatMode | None
    # By size: picks bytes within each block of 16, and gives 0 for a negative index.
    shuffles: Mapping[int, str] = field(default_factory=dict)
    # By size: subtracts the unsigned bytes of two words, and gives 0 in place of a negative one.
    byte_differences: Mapping[int, str] | None = None
    has_fma: bool = True
    has_rounding: bool = True  # floor and rint
    square_roots: tuple[DType, ...] = (FLOAT32, FLOAT64)  # the types that have an instruction
    has_long_multiply: bool = True  # 32 by 32 bits to 64
    strict: bool = False  # whether floats keep subnormals, and NaN stays where it belongs
    # A feature whose floats always flush subnormals, and so serve only sums of products.
    flushing_feature: str = ""
    threads: int = 1  # the most that a kernel is shared between
    pause: tuple[str | int, ...] = ("x86.sse2.pause",)  # for a thread that waits, with its operands
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    index: DType = INT64  # as wide as a pointer
    alignment: int = CACHE_LINE  # of every buffer and every piece of the weights
    # Weights stay as small as they are in the file, and nothing is prefetched.
    is_microcontroller: bool = False
    has_unaligned_words: bool = False  # whether a scalar core loads and stores them at any address
    # Otherwise a load that extends a sign, or reaches past 32 elements, takes a second register.
    has_load_offsets: bool = True
    # In the order that a tile takes them. Where it needs nearly all, LLVM's own choice spills.
    tile_registers: tuple[str, ...] = ()
    short_code: bool = False  # whether to give up speed for flash
    language: str = "llvm"  # that its kernels are printed in

    @property
    def is_scalar(self) -> bool:
        """Whether a register holds one word at most, so that vectors would only unroll code."""
        return self.vector_bytes <= INT32.itemsize

    def aligned(self, nbytes: int) -> int:
        return rounded_up(nbytes, self.alignment)

    def lanes(self, dtype: DType) -> int:
        return max(self.vector_bytes // dtype.itemsize, 1)

    def emulated(self) -> Processor:
        """The same kernels for this machine, with every primitive in its portable form."""
        actual = host()
        return replace(
            self,
            machine=actual.machine,
            needs=actual.needs,
            dots=tuple(replace(dot, intrinsics={}) for dot in self.dots),
            narrows=tuple(replace(narrow, intrinsics={}) for narrow in self.narrows),
            float_mode=actual.float_mode,
            flushing_feature="",
            index=actual.index,
            tile_registers=(),
            shuffles={
                size: name for size, name in actual.shuffles.items() if size in self.shuffles
            },
            byte_differences=None if self.byte_differences is None else {},
            has_fma=self.has_fma and actual.has_fma,
            has_rounding=self.has_rounding and actual.has_rounding,
        )


def _x86(narrowest: str, wider: str) -> dict[int, str]:
    return {16: f"x86.{narrowest}", 32: f"x86.avx2.{wider}", 64: f"x86.avx512.{wider}.512"}


def _vnni(name: str) -> dict[int, str]:
    return {size: f"x86.avx512.{name}.{8 * size}" for size in (16, 32, 64)}


_FMA = Dot(FLOAT32, FLOAT32, FLOAT32)
_PMADDWD = Dot(
    INT16,
    INT16,
    INT32,
    depth=2,
    accumulates=False,
    intrinsics=_x86("sse2.pmadd.wd", "pmadd.wd") | {64: "x86.avx512.pmaddw.d.512"},
)
_PMADDUBSW = Dot(
    UINT8,
    INT8,
    INT32,
    depth=4,
    accumulates=False,
    intrinsics={32: "x86.avx2.pmadd.ub.sw", 64: "x86.avx512.pmaddubs.w.512"},
    widening=_PMADDWD.intrinsics,
)
_VNNI_DOTS = (
    _FMA,
    Dot(UINT8, INT8, INT32, depth=4, intrinsics=_vnni("vpdpbusd")),
    Dot(INT16, INT16, INT32, depth=2, intrinsics=_vnni("vpdpwssd")),
)
_SMLAL = Dot(INT16, INT16, INT32)
_SDOT = Dot(INT8, INT8, INT32, depth=4, intrinsics={16: "aarch64.neon.sdot.v4i32.v16i8"})
_SSE2_PACKS = (
    Narrow(INT32, INT16, _x86("sse2.packssdw.128", "packssdw")),
    Narrow(INT16, INT8, _x86("sse2.packsswb.128", "packsswb")),
    Narrow(INT16, UINT8, _x86("sse2.packuswb.128", "packuswb")),
)

_X86_64 = Processor(
    name="x86-64",
    machine=Machine("x86_64-unknown-linux-gnu", "x86-64"),
    needs=frozenset({"sse2"}),
    vector_bytes=16,
    registers=16,
    dots=(replace(_FMA, accumulates=False), _PMADDWD),
    narrows=_SSE2_PACKS,
    float_mode=FloatMode(
        "x86.sse.stmxcsr", "x86.sse.ldmxcsr", INT32, True, flush=0x8040, default=0x1F80, flags=0x3F
    ),
    has_fma=False,
    has_rounding=False,
)
_AVX2 = replace(
    _X86_64,
    name="x86-64-v3",
    machine=replace(_X86_64.machine, cpu="x86-64-v3"),
    needs=frozenset({"avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}),
    vector_bytes=32,
    dots=(_FMA, *(replace(_PMADDUBSW, chain=chain) for chain in (4, 2, 1)), _PMADDWD),
    narrows=(*_SSE2_PACKS, Narrow(INT32, UINT16, _x86("sse41.packusdw", "packusdw"))),
    shuffles={32: "x86.avx2.pshuf.b"},
    has_fma=True,
    has_rounding=True,
)
_AVX512 = replace(
    _AVX2,
    name="x86-64-v4",
    machine=replace(_AVX2.machine, cpu="x86-64-v4"),
    needs=_AVX2.needs | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    vector_bytes=64,
    registers=32,
    shuffles={**_AVX2.shuffles, 64: "x86.avx512.pshuf.b.512"},
    l2_bytes=1 << 20,
)
_NEON = Processor(
    name="armv8-a",
    machine=Machine("aarch64-unknown-linux-gnu", "generic", "+neon"),
    needs=frozenset({"neon"}),
    vector_bytes=16,
    registers=32,
    dots=(_FMA, _SMLAL),
    narrows=(),  # LLVM finds sqxtn by itself, and that keeps the lanes in order
    float_mode=FloatMode("aarch64.get.fpcr", "aarch64.set.fpcr", INT64, False, flush=1 << 24),
    pause=("aarch64.hint", 1),
)


def _extended(base: Processor, feature: str, dots: tuple[Dot, ...]) -> Processor:
    features = ",".join(filter(None, (base.machine.features, f"+{feature}")))
    machine = replace(base.machine, features=features)
    needs = base.needs | {feature}
    return replace(base, name=f"{base.name}+{feature}", machine=machine, needs=needs, dots=dots)


# Within an architecture, the fastest comes first.
PROCESSORS = {
    processor.name: processor
    for processor in (
        _extended(_AVX512, "avx512vnni", _VNNI_DOTS),
        _AVX512,
        _extended(_AVX2, "avxvnni", _VNNI_DOTS),
        _AVX2,
        _X86_64,
        _extended(_NEON, "dotprod", (_FMA, _SDOT, _SMLAL)),
        _NEON,
    )
}


def host() -> Processor:
    """The best record that this machine can run, with LLVM tuned for its very core."""
    for processor in PROCESSORS.values():
        if processor.needs <= host_features():
            return replace(processor, machine=host_machine())
    raise UnsupportedError(
        f"the native target does not know this processor ({host_machine().triple}); "
        'target="reference" runs anywhere'
    )


def runnable(name: str | None) -> Processor:
    """The processor that a user names, if its code can run here."""
    if name is None or name.lower() == "host":
        return host()
    if name.lower() not in PROCESSORS:
        guesses = difflib.get_close_matches(name.lower(), PROCESSORS, n=1)
        hint = f" (did you mean {guesses[0]}?)" if guesses else ""
        raise OptionError(f"unknown cpu {name!r}{hint}; choose host, {', '.join(PROCESSORS)}")
    processor = PROCESSORS[name.lower()]
    if lacking := sorted(processor.needs - host_features()):
        raise OptionError(
            f"code for cpu {name!r} cannot run on this processor, which lacks {', '.join(lacking)}"
        )
    return replace(processor, machine=replace(processor.machine, triple=host_machine().triple))
