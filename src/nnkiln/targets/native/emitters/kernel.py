"""A kernel under construction, and its way to read and write tensors."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from nnkiln.ir.types import INT32, INT64, Array, Shape
from nnkiln.targets.native.code.builder import POINTER, ZERO, Function, Index, Reg, join
from nnkiln.targets.native.code.index import weighted_sum
from nnkiln.targets.native.constants import Piece
from nnkiln.targets.native.processors import Processor
from nnkiln.targets.native.schedules import sharing
from nnkiln.targets.native.views import View, at_rank, dense_strides


@dataclass(frozen=True, slots=True, eq=False)
class Site:
    """The elements that one vector stands for: lane i is the element at origin + lanes[i].

    Lanes may be in any order and span several axes, so emitters can arrange them as suits their
    instructions, and the fused operators never need to know.
    """

    origin: tuple[Index, ...]
    lanes: Array  # [lane, axis]

    @staticmethod
    def along(origin: Sequence[Index], axis: int, offsets: Sequence[int] | Array) -> Site:
        lanes = np.zeros((len(offsets), len(origin)), INT64)
        if origin:
            lanes[:, axis] = offsets
        return Site(tuple(origin), lanes)

    def __len__(self) -> int:
        return len(self.lanes)

    def every_other(self, first: int) -> Site:
        return Site(self.origin, self.lanes[first::2])

    def locate(self, strides: Shape) -> tuple[Index, _Access]:
        """Where the origin lies in a tensor, and where the lanes lie from there."""
        strides = at_rank(strides, len(self.origin))
        access = _access(self.lanes.tobytes(), len(self), strides)
        return weighted_sum(self.origin, strides), access


def _shapes_code(number: float) -> bool:
    """Whether LLVM gains by seeing a constant. Others are loaded, so that layers share kernels."""
    return isinstance(number, int) and (abs(number) <= 64 or number.bit_count() == 1)


@dataclass(frozen=True, slots=True, eq=False)
class _Access:
    offsets: Array  # of each lane
    runs: tuple[tuple[int, int], ...]  # the start and length of each stretch that they cover
    sources: tuple[int, ...]  # for each lane, its position in the runs when those are joined

    @property
    def is_cheap(self) -> bool:
        """One load, or one broadcast."""
        in_order = self.sources == tuple(range(len(self.sources)))
        return len(self.runs) == 1 and (in_order or not any(self.sources))


@lru_cache(maxsize=1024)
def _access(lanes: bytes, count: int, strides: Shape) -> _Access:
    offsets = np.frombuffer(lanes, INT64).reshape(count, len(strides)) @ np.array(strides, INT64)
    distinct, sources = np.unique(offsets, return_inverse=True)
    stretches = np.split(distinct, np.flatnonzero(np.diff(distinct) != 1) + 1)
    runs = tuple((int(stretch[0]), len(stretch)) for stretch in stretches)
    return _Access(offsets, runs, tuple(sources.tolist()))


@dataclass(frozen=True, slots=True)
class _Rows:
    """Takes the elements at these offsets from each start."""

    starts: range
    offsets: tuple[int, ...]

    def __call__(self, array: Array) -> Array:
        return np.take(array, np.add.outer(self.starts, self.offsets))


class Kernel:
    """A function of a pointer to its constants, and then of its `arguments`.

    It returns 0, or the number (from 1) of one of its `failures`. It does not know where its
    tensors are, so equal layers share one function, as do the bands of a layer. Nothing in it
    depends on the values of the `interchangeable` arrays, and each is the source of its pieces.
    """

    def __init__(self, cpu: Processor, interchangeable: Iterable[Array] = ()) -> None:
        self.cpu = cpu
        self.f = Function(INT32, cpu.index)
        self.arguments: list[View | int] = []
        self.failures: list[str] = []
        self.constants = self.f.parameter(POINTER)
        self.packed: list[tuple[int, Piece]] = []
        self.packed_bytes = 0
        self.shares, self.share, self.shared_cycles = 1, ZERO, 0.0
        self._pointers: dict[View, Reg] = {}
        self._places: dict[Hashable, int] = {}
        self._interchangeable = set(map(id, interchangeable))
        self._referenced: list[Array] = []

    def pointer(self, view: View) -> Reg:
        """The address of the view's first element."""
        if view not in self._pointers:
            self._pointers[view] = self.f.parameter(POINTER)
            self.arguments.append(view)
        return self._pointers[view]

    def displace(self, view: View, elements: Index) -> None:
        """From here on, the view stands for the like of itself so many elements further."""
        distance = elements * view.encoding.dtype.itemsize
        self._pointers[view] = self.f.address(self.pointer(view), distance)

    def number(self, value: int) -> Reg:
        """An argument: unlike a literal, it lets other calls share the function."""
        self.arguments.append(value)
        return self.f.parameter(self.f.index)

    def pack(self, piece: Piece) -> int:
        """Add to the kernel's constants. Returns the place, in bytes."""
        place = self.packed_bytes
        self.packed.append((place, piece))
        self.packed_bytes += self.cpu.aligned(piece.nbytes)
        return place

    def pack_once(self, array: Array, rows: _Rows | None = None) -> int:
        piece = Piece(array, array.nbytes)
        if rows:
            piece = Piece(array, len(rows.starts) * len(rows.offsets) * array.itemsize, rows)
        is_interchangeable = id(array) in self._interchangeable
        key = (id(array), rows) if is_interchangeable else piece.arrange(array).tobytes()
        if key not in self._places:
            self._places[key] = self.pack(piece)
        return self._places[key]

    def allow_flushing(self) -> None:
        """For a kernel that sums float products, where subnormal numbers may become zero."""
        if self.cpu.flushing_feature and not self.cpu.strict:
            self.f.features = f"{self.cpu.machine.features},+{self.cpu.flushing_feature}"

    def fail_if(self, condition: Reg, message: str) -> None:
        if message not in self.failures:
            self.failures.append(message)
        first, *others = condition.split(1)
        for other in others:
            first |= other
        with self.f.when(first):
            self.f.return_(self.failures.index(message) + 1)

    @contextmanager
    def loops(self, counts: Sequence[int]) -> Iterator[list[Index]]:
        if not counts:
            yield []
            return
        with self.f.loop(counts[0]) as first, self.loops(counts[1:]) as rest:
            yield [first, *rest]

    def share_out(self, shares: int, cycles: float) -> None:
        """Make it a kernel that is called once for each `share`, its second parameter."""
        if shares > 1:
            self.shares, self.shared_cycles = shares, cycles
            self.share = self.f.parameter(self.f.index).index
            self.f.parameters.insert(1, self.f.parameters.pop())

    def own_part(self, count: int, rounds_up: bool = True) -> tuple[Index, Index]:
        """Where this share's part of `count` turns starts, and how many it has."""
        spare = self.shares - 1 if rounds_up else 0
        first, end = (
            self.f.divide((self.share + i) * count + spare, self.shares)[0] for i in (0, 1)
        )
        return first, end - first

    @contextmanager
    def own_loop(self, count: int, is_shared: bool, rounds_up: bool = True) -> Iterator[Index]:
        if not is_shared or self.shares == 1:
            with self.f.loop(count) as turn:
                yield turn
            return
        first, own = self.own_part(count, rounds_up)
        with self.f.loop(own) as turn:
            counter = self.f.compute(first + turn)
            counter.extent = count
            yield counter.index

    @contextmanager
    def shared_loops(self, counts: Sequence[int], cycles: float) -> Iterator[list[Index]]:
        """The kernel's outermost loops, whose turns are independent and take `cycles` in all."""
        shares = sharing.shares_for(self.cpu, cycles)
        chosen = sharing.shared_loop(counts, shares)
        self.share_out(min(shares, counts[chosen]), cycles)
        with ExitStack() as nest:
            loops = (self.own_loop(count, i == chosen) for i, count in enumerate(counts))
            yield list(map(nest.enter_context, loops))

    def tile_start(self, tile: Index, size: int, total: int) -> Index:
        """A last tile that would be partial overlaps the one before, so there is no other code."""
        return self.f.least(tile * size, total - size) if total % size else tile * size

    def load(self, view: View, site: Site) -> Reg:
        """Elements as they are stored. It reads no byte but theirs."""
        start, access = site.locate(view.strides)
        base, dtype = self.pointer(view), view.encoding.dtype
        parts = [
            self.f.read(base, (start + first) * dtype.itemsize, dtype, length)
            for first, length in access.runs
        ]
        return join(parts).pick(access.sources)

    def store(self, view: View, site: Site, stored: Reg) -> None:
        start, access = site.locate(view.strides)
        lanes = sorted(range(len(site)), key=access.sources.__getitem__)
        for first, length in access.runs:
            place = (start + first) * stored.dtype.itemsize
            self.f.store(self.pointer(view), place, stored.pick(lanes[:length]))
            lanes = lanes[length:]

    def constant(self, array: Array, site: Site) -> Reg:
        """Elements of an array that broadcasts over the kernel's result."""
        if array.size == 1 and _shapes_code(array.item()):
            return self.f.literal(array, array.dtype, len(site))
        start, access = site.locate(dense_strides(array.shape))
        key = id(array), start, access
        self._referenced.append(array)  # keeps its id its own
        return self.f.once(key, lambda: self._load_constant(array, start, access))

    def _load_constant(self, array: Array, start: Index, access: _Access) -> Reg:
        lanes, size = len(access.sources), array.dtype.itemsize
        runs, sources, chosen = access.runs, access.sources, None
        counter, step = start.terms[0] if len(start.terms) == 1 else (None, 0)
        rows = len(start.terms) == 0 if counter is None else counter.extent
        if rows and not access.is_cheap:
            # Store the lanes as they will be read, which saves shuffling them each time.
            starts = range(start.constant, start.constant + (step or 1) * rows, step or 1)
            chosen = _Rows(starts, tuple(access.offsets.tolist()))
            start = ZERO if counter is None else counter.index * lanes
            runs, sources = ((0, lanes),), tuple(range(lanes))
        place = start * size + self.pack_once(array, chosen)
        parts = [self.f.read(self.constants, place + i * size, array.dtype, n) for i, n in runs]
        return join(parts).pick(sources)
