"""The functions that a program calls, and the constants that they use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from nnkiln.ir.types import INT32, UINT8, Array, limits
from nnkiln.targets.native.code.builder import POINTER, Function, Reg
from nnkiln.targets.native.code.languages import print_in
from nnkiln.targets.native.code.llvm_text import Printed
from nnkiln.targets.native.firmware.image import DeviceImage
from nnkiln.targets.native.processors import Processor


class Expected(NamedTuple):
    """Bounds on integers. Floats compare as signed integers, a negative one's low bits flipped."""

    least: Array
    most: Array
    holds_floats: bool


class Vector(NamedTuple):
    inputs: Sequence[Array]
    runs: int  # two, if the first leaves state for the next
    outputs: Sequence[Expected]


class Unit(NamedTuple):
    """All that one object or C file holds. A function comes after those that it calls."""

    functions: list[Printed]
    exported: dict[str, str]  # the function that does the work of each name in the header
    constants: dict[str, Array]  # bytes


def unit_of(image: DeviceImage, cpu: Processor, name: str, vector: Vector | None) -> Unit:
    return _Writer(image, cpu, name).write(vector)


class _Writer:
    def __init__(self, image: DeviceImage, cpu: Processor, name: str) -> None:
        self._image, self._cpu, self._name = image, cpu, name
        self._unit = Unit(list(image.functions), {}, {})

    def write(self, vector: Vector | None) -> Unit:
        self._export("init", self._init)
        for noun, offsets in (("input", self._image.inputs), ("output", self._image.outputs)):
            for position, offset in enumerate(offsets):
                f = Function(POINTER, self._cpu.index)
                f.return_(f.address(f.parameter(POINTER), offset))
                self._add(f"{noun}_{position}", f)
        self._export("run", self._run)
        if vector:
            self._export("self_test", lambda f, arena: self._self_test(f, arena, vector))
        return self._unit

    def _export(self, suffix: str, body: Callable[[Function, Reg], Reg | int]) -> None:
        f = Function(INT32, self._cpu.index)
        f.return_(body(f, f.parameter(POINTER)))
        self._add(suffix, f)

    def _add(self, suffix: str, f: Function) -> None:
        self._unit.exported[f"{self._name}_{suffix}"] = symbol = self._symbol(suffix)
        self._unit.functions.append(print_in(self._cpu.language, f, symbol))

    def _symbol(self, suffix: str) -> str:
        """C tells apart types that machine code does not, and so needs adapters to the header."""
        return f"{self._name}_{suffix}{'_untyped' * (self._cpu.language == 'c')}"

    def _constant(self, f: Function, suffix: str, data: Array) -> Reg:
        symbol = f"{self._name}_{suffix}"
        self._unit.constants[symbol] = data.ravel().view(UINT8)
        return f.address_of(symbol)

    def _init(self, f: Function, arena: Reg) -> int:
        for position, (offset, first) in enumerate(self._image.variables.items()):
            self._fill(f, f.address(arena, offset), f"state_{position}", first)
        return 0

    def _run(self, f: Function, arena: Reg) -> Reg:
        has_weights = self._image.weights.size > 0
        weights = self._constant(f, "weights", self._image.weights) if has_weights else arena
        return f.call(self._image.functions[-1].name, INT32, weights, arena, arena)

    def _fill(self, f: Function, place: Reg, suffix: str, data: Array) -> None:
        """One byte that repeats takes no flash."""
        stored = data.ravel().view(UINT8)
        if not stored.size:
            return
        source = self._constant(f, suffix, stored) if (stored != stored[0]).any() else None
        with f.loop(stored.size) as at:
            byte = f.literal(int(stored[0]), UINT8) if source is None else f.load(source, at, UINT8)
            f.store(place, at, byte)

    def _self_test(self, f: Function, arena: Reg, vector: Vector) -> Reg:
        verdict = f.variable(f.literal(0, INT32))
        f.call(self._symbol("init"), INT32, arena)
        with f.loop(vector.runs):
            for position, data in enumerate(vector.inputs):
                place = f.address(arena, self._image.inputs[position])
                self._fill(f, place, f"test_input_{position}", data)
            status = f.call(self._symbol("run"), INT32, arena)
            with f.when(status > 0):
                f.return_(status)
        for position, expected in reversed(list(enumerate(vector.outputs))):
            if expected.least.size:
                with f.loop(expected.least.size) as at:
                    offset = at * expected.least.itemsize
                    with f.when(self._is_wrong(f, arena, position, expected, f.compute(offset))):
                        verdict.set(-1 - position)
        f.call(self._symbol("init"), INT32, arena)
        return verdict.get()

    def _is_wrong(self, f: Function, arena: Reg, position: int, expected: Expected, at: Reg) -> Reg:
        dtype = expected.least.dtype
        value = f.load(arena, at.index + self._image.outputs[position], dtype)
        if expected.holds_floats:
            value = (value ^ limits(dtype)[1]).where(value < 0, value)
        least = f.load(self._constant(f, f"test_least_{position}", expected.least), at.index, dtype)
        if expected.most is expected.least:
            return ~value.equals(least)
        most = f.load(self._constant(f, f"test_most_{position}", expected.most), at.index, dtype)
        return (value < least) | (value > most)
