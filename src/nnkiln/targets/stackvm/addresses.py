"""What an address is: an integer that names a region of memory and a byte in it."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nnkiln.errors import ExecutionError
from nnkiln.targets.stackvm.container import Function, KModel

# Regions lie this far apart, so that an address that strays from one is still reported against it.
_SPACING = 1 << 40
_MODULE_POOLS = ("rdata", "data")


class Region(NamedTuple):
    name: str
    size: int
    is_writable: bool = True


def split(address: int) -> tuple[int, int]:
    """The number of the nearest region, and the offset from its start."""
    number = (address + _SPACING // 2) // _SPACING
    return number, address - number * _SPACING


def start_of(region: int) -> int:
    return region * _SPACING


def pool_region(module: int, location: str) -> int:
    return 1 + len(_MODULE_POOLS) * module + _MODULE_POOLS.index(location)


def buffer_address(
    module: int, function: Function, ports: Sequence[int], location: str, offset: int
) -> int:
    """What `lea_buffer` pushes. `ports` has the addresses of the inputs, then of the outputs."""
    if location in _MODULE_POOLS:
        return start_of(pool_region(module, location)) + offset
    if location not in function.starts:
        raise ExecutionError(f"StackVM code cannot address the location {location}")
    before = bisect.bisect_left(function.starts[location], (offset + 1, 0))
    if not before:
        raise ExecutionError(f"no {location} starts at or before byte {offset} of its pool")
    start, index = function.starts[location][before - 1]
    return ports[index] + offset - start


@dataclass(frozen=True, slots=True)
class AddressMap:
    """Region 0 is nothing. Then come each module's two pools, the ports of `function`, and
    the `copies` that calls in progress have made of strided buffers.
    """

    model: KModel
    function: Function
    copies: list[Region] = field(default_factory=list)

    @property
    def first_port(self) -> int:
        return 1 + len(_MODULE_POOLS) * len(self.model.modules)

    @property
    def first_copy(self) -> int:
        return self.first_port + len(self.function.inputs) + len(self.function.outputs)

    def regions(self) -> range:
        return range(1, self.first_copy + len(self.copies))

    def ports(self) -> tuple[int, ...]:
        return tuple(map(start_of, range(self.first_port, self.first_copy)))

    def region(self, number: int) -> Region:
        if number >= self.first_copy:
            return self.copies[number - self.first_copy]
        if number >= self.first_port:
            index, inputs = number - self.first_port, self.function.inputs
            if index < len(inputs):
                return Region(f"input{index}", inputs[index].size)
            index -= len(inputs)
            return Region(f"output{index}", self.function.outputs[index].size)
        index, is_data = divmod(number - 1, len(_MODULE_POOLS))
        module, prefix = self.model.modules[index], f"module{index}." if index else ""
        if is_data:
            return Region(f"{prefix}data", module.pool_size("data"))
        return Region(f"{prefix}rdata", len(module.section(".rdata")), is_writable=False)

    def locate(self, address: int, size: int, writes: bool) -> tuple[int, int]:
        """`split`, for an access that must lie inside its region."""
        number, offset = split(address)
        verb = "writes" if writes else "reads"
        if number not in self.regions():
            raise ExecutionError(f"it {verb} at {address}, which is not an address")
        region = self.region(number)
        if offset < 0 or offset + size > region.size:
            raise ExecutionError(
                f"it {verb} {size} bytes at byte {offset} of {region.name}, which has {region.size}"
            )
        if writes and not region.is_writable:
            raise ExecutionError(f"it writes to {region.name}, which is constant")
        return number, offset

    def shown(self, address: int) -> str | None:
        """Such as data+64, if it is an address."""
        number, offset = split(address)
        return f"{self.region(number).name}{offset:+}" if number in self.regions() else None
