"""What the API and the commands need of an instruction set that has a file format of its own."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from nnkiln.errors import FormatError
from nnkiln.ir.graph import Graph
from nnkiln.ir.module import Module
from nnkiln.ir.types import Array
from nnkiln.limits import Limits, in_force

_MOST_FAULTS_SHOWN = 10


@dataclass(frozen=True, slots=True)
class Options:
    dialect: str | None = None  # None: detected when reading, and the newest when writing
    imports: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # of arrays, by name
    limits: Limits = field(default_factory=in_force)
    entry: str | None = None  # the signature to run; None for the main function
    chip: str | None = None  # of the Ascend target
    kept: dict[Hashable, Array] | None = None  # where the code keeps buffers between calls


@dataclass(frozen=True, slots=True)
class Contents:
    """A file as a model. `module` has the inputs and outputs, under their true types and names.

    It has the core ops too, unless `obstacle` says why the code cannot be turned into a graph.
    `details` are for `nnkiln inspect`.
    """

    module: Module
    obstacle: str | None = None
    details: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Written:
    """`notes` tell the user what the file cannot hold."""

    data: bytes
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Finding:
    """A fault that shows without running the code. A warning does not stop it from running."""

    place: str
    message: str
    is_warning: bool = False


def refuse_errors(findings: Iterable[Finding]) -> None:
    """How every machine turns down code that its verifier finds faulty."""
    if errors := [f"{each.place}: {each.message}" for each in findings if not each.is_warning]:
        if hidden := errors[_MOST_FAULTS_SHOWN:]:
            errors[_MOST_FAULTS_SHOWN:] = [f"and {len(hidden):,} more, which `nnkiln check` lists"]
        raise FormatError("\n  ".join(errors))


@dataclass(frozen=True, slots=True)
class Position:
    function: str
    offset: int

    def __str__(self) -> str:
        return f"function {self.function}, offset {self.offset}"


@dataclass(frozen=True, slots=True)
class Event:
    """What an instruction has for the debugger: a "break", or a "trace" of some `value`."""

    kind: str
    value: Any = None


class Process(Protocol):
    """A call in progress, which the debugger drives."""

    def frames(self) -> Sequence[Position]:
        """The calls in progress, with the next instruction last. Empty once it has finished."""

    def mnemonics(self) -> Mapping[Position, str]:
        """Of every instruction of the program."""

    def instruction(self) -> str:
        """The next instruction as text, with its source layer as a comment where that is known."""

    def step(self) -> Event | None:
        """Execute the next instruction."""

    def values(self) -> Mapping[str, Any]:
        """The stack, registers, locals and tensors in sight: numbers, tuples or arrays, by name."""

    def outputs(self) -> Sequence[Array]:
        """Once it has finished."""


@dataclass(frozen=True, slots=True)
class Machine:
    """Each function takes a file's bytes first, unless it says otherwise, and `Options` last."""

    read: Callable[[bytes, Options], Contents]
    # Takes a core graph without composites and variables, and a graph of which only the inputs and
    # outputs matter: they give the names and the quantisation of the core graph's.
    write: Callable[[Graph, Graph, Options], Written]
    # Decodes and verifies the code. The function takes arrays that fit the inputs that `read` gave,
    # may be called by several threads at once, changes no input, and returns fresh arrays.
    program: Callable[[bytes, Options], Callable[[Sequence[Array]], Sequence[Array]]]
    assemble: Callable[[str, Options], bytes]  # takes text
    disassemble: Callable[[bytes, Options], Iterable[str]]
    check: Callable[[bytes, Options], Sequence[Finding]]
    start: Callable[[bytes, Sequence[Array], Options], Process]
    manual: Callable[[], str]  # Markdown
    # The same code in another dialect. It takes the options for reading and those for writing.
    rewrite: Callable[[bytes, Options, Options], Written] | None = None
