"""A data set, prepared for a model's inputs one sample at a time."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnkiln.datasets.folders import Folder, open_folder
from nnkiln.datasets.iterables import Listed, Spool
from nnkiln.datasets.preparing import carry_over, prepare
from nnkiln.datasets.progress import with_progress
from nnkiln.datasets.records import Notes, Records
from nnkiln.datasets.stacks import Stack, open_stacks, stored_arrays
from nnkiln.errors import FormatError, InputError, OptionError
from nnkiln.input_files.fitting import Preparation, Source
from nnkiln.inputs import TensorInfo
from nnkiln.ir.types import Array
from nnkiln.wording import counted

Numbers: TypeAlias = float | Sequence[float]
SampleSource: TypeAlias = (
    "str | os.PathLike[str] | Iterable[Any] | Callable[[], Iterable[Any]] | DataSet"
)

_AS_THEY_ARE = Preparation()
_log = logging.getLogger("nnkiln").info


class Sample(NamedTuple):
    name: str
    arrays: tuple[Array, ...]


@dataclass(frozen=True, slots=True, eq=False)
class DataSet:
    """Samples and how to prepare them, for whichever model they are given to."""

    records_for: Callable[[Sequence[TensorInfo], Notes], Records] = field(repr=False)
    preparation: Preparation
    notes: Notes = field(repr=False)
    _said: set[str] = field(default_factory=set, repr=False)

    def note(self, line: str, kind: str = "") -> None:
        """Each kind of choice is told once, however many files and passes there are."""
        if (kind or line) not in self._said:
            self._said.add(kind or line)
            self.notes(line)

    def listen(self, path: Path, choice: str, kind: str) -> None:
        self.note(f"{path.name}: {choice}", kind)


@dataclass(frozen=True, slots=True, eq=False)
class Samples:
    """Can be iterated again and again, and holds one sample at a time."""

    data: DataSet
    records: Records = field(repr=False)
    inputs: tuple[TensorInfo, ...]
    progress: bool = False
    # Those of another model that these stand for, and whether their channels move to the end.
    original: Samples | None = field(default=None, repr=False)
    channels_last: bool = field(default=False, repr=False)

    @property
    def count(self) -> int | None:
        """None until a generator has been read to its end."""
        return self.records.count

    def __iter__(self) -> Iterator[Sample]:
        if self.original:
            yield from (self._carried_over(x, self.original.inputs) for x in self.original)
            return
        for record in self.records:
            arrays = prepare(record, self.inputs, self.data.preparation, self.data.listen)
            yield Sample(record.name, arrays)

    def passing(self, description: str) -> Iterator[Sample]:
        return with_progress(self, description, self.count) if self.progress else iter(self)

    def for_inputs(self, inputs: Sequence[TensorInfo], channels_last: bool = False) -> Samples:
        """The same real values for another model, whose inputs may be quantised otherwise.

        Inputs are matched by name if the names are the same, and otherwise in order. Channels move
        if the shapes demand it, or if `channels_last` says that they move to the end.
        """
        if tuple(inputs) == self.inputs and not channels_last:
            return self
        if len(inputs) != len(self.inputs):
            raise InputError(
                f"the samples are for {counted(len(self.inputs), 'input')}, "
                f"and cannot serve a model with {len(inputs)}"
            )
        return replace(self, inputs=tuple(inputs), original=self, channels_last=channels_last)

    def _carried_over(self, sample: Sample, old_inputs: Sequence[TensorInfo]) -> Sample:
        old = list(zip(sample.arrays, old_inputs, strict=True))
        by_name = {tensor.name: (array, tensor) for array, tensor in old}
        if all(tensor.name in by_name for tensor in self.inputs):
            old = [by_name[tensor.name] for tensor in self.inputs]
        sources = (Source(Path(sample.name), x, _AS_THEY_ARE, self._listen) for x in self.inputs)
        arrays = (
            carry_over(array, tensor, source, self.channels_last)
            for (array, tensor), source in zip(old, sources, strict=True)
        )
        return Sample(sample.name, tuple(arrays))

    def _listen(self, path: Path, choice: str, kind: str) -> None:
        """Quantising and reshaping are what was asked for here, but clipping loses data."""
        if kind.startswith("clipped"):
            self.data.listen(path, choice, kind)


def load_samples(
    source: SampleSource,
    *,
    range: tuple[float, float] | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    quantized: bool = False,
    notes: Notes | None = None,
) -> DataSet:
    """Samples for `quantize` and `compare`, prepared as `nnkiln run` does with these options.

    `notes` is called with each choice that was made in reading them. By default those go to the
    logger "nnkiln", at the level INFO.
    """
    if isinstance(source, DataSet | Samples):
        raise OptionError("these samples are loaded already, with a preparation of their own")
    ends: Any = _numbers("range", range)  # Preparation checks that there are two
    preparation = Preparation(ends, _numbers("mean", mean), _numbers("std", std), quantized)
    return DataSet(_opener(source), preparation, notes or _log)


def open_samples(
    source: SampleSource,
    inputs: Sequence[TensorInfo],
    preparation: Preparation = _AS_THEY_ARE,
    progress: bool = False,
    notes: Notes | None = None,
) -> Samples:
    """A `DataSet` or `Samples` keeps the preparation and the notes that it has."""
    if isinstance(source, Samples):
        samples = source.for_inputs(inputs)
        return replace(samples, progress=True) if progress and not samples.progress else samples
    if not inputs:
        raise InputError("the model has no inputs, and so takes no samples")
    if not isinstance(source, DataSet):
        source = DataSet(_opener(source), preparation, notes or _log)
    records = source.records_for(inputs, source.note)
    if next(iter(records), None) is None:
        raise InputError("there are no samples: the iterable is empty, or was used up before")
    return Samples(source, records, tuple(inputs), progress)


def _opener(source: object) -> Callable[[Sequence[TensorInfo], Notes], Records]:
    if isinstance(source, str | os.PathLike):
        path = Path(os.fsdecode(source))
        return lambda inputs, notes: _open_path(path, inputs, notes)
    if isinstance(source, np.ndarray | Mapping):
        arrays = _stacked(source if isinstance(source, Mapping) else {"": source})
        return lambda inputs, notes: open_stacks(Path("samples"), arrays, inputs, notes)
    items: Any = source() if callable(source) and not isinstance(source, Iterable) else source
    if isinstance(items, bytes) or not (
        isinstance(items, Iterable) or hasattr(items, "__getitem__")
    ):
        raise InputError(
            "samples are a path, an array, an iterable or a function that returns one, "
            f"not {type(items).__name__}"
        )
    records = Listed(items) if isinstance(items, list | tuple) else Spool(items)
    return lambda inputs, notes: records


def _open_path(path: Path, inputs: Sequence[TensorInfo], notes: Notes) -> Records:
    try:
        if path.is_dir():
            return open_folder(path, notes)
        if not path.is_file():
            problem = "not a file or a folder" if path.exists() else "no such file or folder"
            raise FormatError(f"{path}: {problem}")
    except OSError as error:
        raise FormatError(f"{error.filename}: {error.strerror}") from None
    if path.suffix.lower() in (".npy", ".npz"):
        return open_stacks(path, stored_arrays(path), inputs, notes)
    return Folder(path.parent, [path.name])


def _stacked(given: Mapping[Any, Any]) -> dict[str, Stack]:
    try:
        arrays = {str(name): np.asarray(stack) for name, stack in given.items()}
    except (ValueError, TypeError) as error:
        raise InputError(f"the samples cannot be made into arrays: {error}") from None
    if any(array.dtype.hasobject for array in arrays.values()):
        raise InputError("the samples are an array of Python objects; pass them as a list")
    return dict(arrays)


def _numbers(option: str, given: Numbers | None) -> tuple[float, ...] | None:
    if given is None:
        return None
    try:
        numbers = np.asarray(given, np.float64).reshape(-1)
    except (ValueError, TypeError):
        numbers = np.zeros(0)
    if not numbers.size or not np.isfinite(numbers).all():
        raise OptionError(f"{option} must be finite numbers, not {given!r}")
    return tuple(numbers.tolist())
