"""The processors that `nnkiln build` writes code for, beside those that run it in place."""

from __future__ import annotations

from dataclasses import replace

from nnkiln.ir.types import FLOAT32, INT8, INT16, INT32, INT64, DType
from nnkiln.targets.native.code.machine import Machine
from nnkiln.targets.native.processors import PROCESSORS, Dot, Processor

_X86_LINUX = PROCESSORS["x86-64"].machine.triple

_FLOATS = Dot(FLOAT32, FLOAT32, FLOAT32, accumulates=False)
_BYTES = Dot(INT8, INT8, INT32)
_SMLAD = Dot(
    INT8, INT8, INT32, depth=4, intrinsics={4: "arm.smlad"}, unpacking=("arm.sxtb16", "arm.sxtab16")
)
_DSP_DOTS = (
    _FLOATS,
    _SMLAD,
    replace(_SMLAD, data=INT16),
    replace(_SMLAD, data=INT16, weights=INT16, depth=2),
    _BYTES,
)


def _vmladav(data: DType, weights: DType, sums: DType, depth: int) -> Dot:
    """Loads widen the operands for free, so that they fill a vector."""
    total = {sums.itemsize: f"vector.reduce.add.v{depth}i{8 * sums.itemsize}"}
    return Dot(data, weights, sums, depth, intrinsics=total, across=True)


_HELIUM_DOTS = (
    Dot(FLOAT32, FLOAT32, FLOAT32, intrinsics={16: "fma.v4f32"}),
    _vmladav(INT8, INT8, INT32, 16),
    _vmladav(INT8, INT8, INT32, 8),
    _vmladav(INT8, INT8, INT32, 4),
    _vmladav(INT8, INT16, INT32, 8),
    _vmladav(INT16, INT8, INT32, 8),
    _vmladav(INT16, INT8, INT64, 8),
    _BYTES,
)

_SCALAR = Processor(
    name="cortex-m0plus",
    machine=Machine("thumbv6m-unknown-none-eabi", "cortex-m0plus"),
    needs=frozenset(),
    vector_bytes=4,
    registers=8,
    dots=(_FLOATS, _BYTES),
    narrows=(),
    float_mode=None,
    has_fma=False,
    has_rounding=False,
    square_roots=(),
    index=INT32,
    alignment=4,
    is_microcontroller=True,
)
_DSP = replace(
    _SCALAR,
    name="cortex-m4",
    machine=Machine("thumbv7em-unknown-none-eabi", "cortex-m4"),
    registers=14,
    dots=_DSP_DOTS,
    # Not r7, which may point to the frame.
    tile_registers=("r8", "r9", "r10", "r11", "r12", "lr", "r5", "r4", "r6", "r3", "r2", "r1"),
    has_unaligned_words=True,
    byte_differences={4: "arm.uqsub8"},
)
_HELIUM = replace(
    _DSP,
    name="cortex-m55",
    machine=Machine("thumbv8.1m.main-unknown-none-eabi", "cortex-m55", "-mve.fp"),
    flushing_feature="mve.fp",
    vector_bytes=16,
    registers=8,
    dots=_HELIUM_DOTS,
)
_RISC_V = replace(
    _SCALAR,
    name="rv32imac",
    machine=Machine("riscv32-unknown-none-elf", "generic-rv32", "+m,+a,+c"),
    registers=27,
)
# For any compiler and processor. Short code has half the lines to review, and GCC 12 compiles it
# sooner; on Cortex-M4 it runs a fifth more instructions in convolutions, and fewer in dense layers.
PORTABLE_C = replace(_SCALAR, name="c99", registers=14, alignment=8, short_code=True, language="c")


def _core(base: Processor, triple: str, name: str) -> Processor:
    return replace(base, name=name, machine=replace(base.machine, triple=triple, cpu=name))


def _risc_v(bits: int, extensions: str) -> Processor:
    """The medium code model reaches code and constants at any address."""
    features = ",".join(f"+{letter}" for letter in extensions.replace("g", "imafd")[1:])
    triple, index = f"riscv{bits}-unknown-none-elf", INT32 if bits == 32 else INT64
    machine = Machine(triple, f"generic-rv{bits}", features, "", "static", "medium")
    name = f"rv{bits}{extensions}"
    return replace(_RISC_V, name=name, machine=machine, index=index, alignment=bits // 8)


DEVICES = {
    processor.name: processor
    for processor in (
        replace(_SCALAR, has_long_multiply=False, has_load_offsets=False),
        _DSP,
        _core(_DSP, "thumbv7em-unknown-none-eabi", "cortex-m7"),
        _core(_DSP, "thumbv8m.main-unknown-none-eabi", "cortex-m33"),
        _HELIUM,
        *(_risc_v(32, extensions) for extensions in ("imc", "imac", "imafc")),
        *(_risc_v(64, extensions) for extensions in ("imac", "gc")),
        _core(PROCESSORS["armv8-a"], "aarch64-unknown-linux-gnu", "cortex-a53"),
        _core(PROCESSORS["armv8-a+dotprod"], "aarch64-unknown-linux-gnu", "cortex-a76"),
        _core(replace(PROCESSORS["x86-64"], has_rounding=True), _X86_LINUX, "x86-64-v2"),
        *PROCESSORS.values(),
    )
}
