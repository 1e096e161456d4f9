"""The commands of `nnkiln debug`, which drive a `Process` of any machine."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import re
import shlex
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnkiln.api import TensorInfo
from nnkiln.cli import outputs
from nnkiln.cli.terminal import say
from nnkiln.errors import Error, OptionError
from nnkiln.targets.machine import Position, Process
from nnkiln.wording import shape_text

_MOST_PREVIEWED = 6
_OFFSET = re.compile(r"[Ll@]?(\d{1,18})")
_COMMANDS = {
    "step s": "step",
    "next n": "step_over",
    "finish": "finish",
    "continue c run": "resume",
    "break b": "add_breakpoint",
    "delete": "delete_breakpoint",
    "trace": "set_trace",
    "where bt": "where",
    "locals stack": "list_values",
    "print p": "print_value",
    "save": "save_value",
    "restart": "restart",
    "help": "help",
}
_METHODS = {word: method for words, method in _COMMANDS.items() for word in words.split()}


class Debugger:
    """The docstring of each command is its line in `help`."""

    def __init__(self, start: Callable[[], Process], results: Sequence[TensorInfo]) -> None:
        self._start, self._results = start, results
        self._breakpoints: list[Position | str] = []  # a string is a mnemonic
        self._is_tracing = False
        self.restart()
        self._mnemonics = self._process.mnemonics()

    def obey(self, line: str) -> bool:
        """Returns whether to go on."""
        try:
            words = shlex.split(line)
        except ValueError as error:
            raise OptionError(f"{line.strip()}: {error}") from None
        if not words:
            return True
        word, *arguments = words
        if word.lower() in ("quit", "q"):
            return False
        if word.lower() not in _METHODS:
            raise OptionError(f"there is no command '{word}'; `help` lists them")
        command = getattr(self, _METHODS[word.lower()])
        try:
            inspect.signature(command).bind(*arguments)
        except TypeError:
            raise OptionError(f"{word}: {command.__doc__}") from None
        command(*arguments)
        return True

    def step(self, count: str = "1") -> None:
        """[N] executes one instruction, or N"""
        if not count.isdecimal() or int(count) < 1:
            raise OptionError(f"'{count}' is not a whole number above 0")
        steps = itertools.count(1)
        self._run_until(lambda: next(steps) == int(count))

    def step_over(self) -> None:
        """executes one instruction, and all of a call"""
        depth = len(self._process.frames())
        self._run_until(lambda: len(self._process.frames()) <= depth)

    def finish(self) -> None:
        """runs until this function returns"""
        depth = len(self._process.frames())
        self._run_until(lambda: len(self._process.frames()) < depth)

    def resume(self) -> None:
        """runs to a breakpoint, a break instruction or the end; Ctrl-C stops it sooner"""
        self._run_until(lambda: False)

    def add_breakpoint(self, place: str = "") -> None:
        """[PLACE] stops before [FUNCTION:]OFFSET, a label or a mnemonic; alone, it lists them"""
        if place and (point := self._breakpoint_at(place)) not in self._breakpoints:
            self._breakpoints.append(point)
        say(f"breakpoints: {', '.join(map(_named, self._breakpoints)) or 'none'}")

    def delete_breakpoint(self, place: str = "") -> None:
        """[PLACE] removes that breakpoint, or all"""
        if not place:
            self._breakpoints.clear()
        elif (point := self._breakpoint_at(place)) in self._breakpoints:
            self._breakpoints.remove(point)
        else:
            raise OptionError(f"there is no breakpoint '{place}'; `break` lists them")

    def set_trace(self, setting: str = "on") -> None:
        """[on|off] prints each instruction as it is executed"""
        if setting.lower() not in ("on", "off"):
            raise OptionError(f"trace is on or off, not '{setting}'")
        self._is_tracing = setting.lower() == "on"

    def where(self) -> None:
        """shows the calls in progress and the next instruction"""
        for caller in self._process.frames()[:-1]:
            say(str(caller))
        self._show_position()

    def list_values(self) -> None:
        """shows the stack, registers, locals and tensors"""
        for name, value in self._process.values().items():
            say(f"{name} = {_preview(value)}")

    def print_value(self, name: str) -> None:
        """NAME shows one of those in full"""
        value = self._value(name)
        say(f"{name} = {_preview(value)}")
        if isinstance(value, np.ndarray) and value.size > _MOST_PREVIEWED:
            whole = np.array2string(value, threshold=value.size, floatmode="unique")
            for line in whole.split("\n"):
                say(line)

    def save_value(self, name: str, file: str) -> None:
        """NAME FILE.npy writes one of those to a file"""
        outputs.check_destination(Path(file), 1)
        outputs.save(Path(file), [np.asarray(self._value(name))], [name])

    def restart(self) -> None:
        """goes back to the first instruction, and keeps the breakpoints"""
        self._process = self._start()
        self._has_failed = False
        self._show_position()

    def help(self) -> None:
        """lists the commands"""
        for words, method in _COMMANDS.items():
            say(f"{', '.join(words.split()):<18}{getattr(self, method).__doc__}")
        say(f"{'quit, q':<18}leaves")

    def _run_until(self, is_done: Callable[[], bool]) -> None:
        if self._has_failed or not self._process.frames():
            ending = "failed" if self._has_failed else "finished"
            raise OptionError(f"the program has {ending}; `restart` begins again")
        with _noting_interrupts() as interrupted:
            while not (self._execute_one() or is_done() or interrupted.is_set()):
                pass
        self._show_position()

    def _execute_one(self) -> bool:
        """Returns whether the program has finished or must stop."""
        position = self._process.frames()[-1]
        if self._is_tracing:
            say(f"  {position}: {self._process.instruction()}")
        try:
            event = self._process.step()
        except Error:
            self._has_failed = True
            raise
        if event and event.kind == "trace":
            say(f"trace at {position}: {_preview(event.value)}")
        elif event:
            say(f"break at {position}")
            return True
        return not self._process.frames() or self._is_at_breakpoint()

    def _breakpoint_at(self, place: str) -> Position | str:
        """A place that can never be reached is refused, as it would look like code never run."""
        function, colon, where = place.rpartition(":")
        if offset := _OFFSET.fullmatch(where):
            frames = self._process.frames()
            if not colon and not frames:
                raise OptionError("the program has finished, so name the function too")
            return self._position(function if colon else frames[-1].function, int(offset[1]))
        if colon:
            raise OptionError(f"'{where}' is not an offset")
        used = sorted(set(self._mnemonics.values()))
        if place.lower() not in used:
            raise OptionError(f"the program has no '{place}', but only {', '.join(used)}")
        return place.lower()

    def _position(self, function: str, offset: int) -> Position:
        offsets = [each.offset for each in self._mnemonics if each.function == function]
        if not offsets:
            functions = ", ".join(dict.fromkeys(each.function for each in self._mnemonics))
            raise OptionError(f"there is no code in a function '{function}', but in {functions}")
        nearest = min(offsets, key=lambda each: abs(each - offset))
        if nearest != offset:
            raise OptionError(
                f"no instruction of {function} begins at {offset}; the nearest is at {nearest}"
            )
        return Position(function, offset)

    def _is_at_breakpoint(self) -> bool:
        position = self._process.frames()[-1]
        reached = [at for at in self._breakpoints if at in (position, self._mnemonics[position])]
        if reached:
            say(f"breakpoint {_named(reached[0])}")
        return bool(reached)

    def _show_position(self) -> None:
        if frames := self._process.frames():
            say(f"{frames[-1]}: {self._process.instruction()}")
            return
        say("finished")
        for tensor, array in zip(self._results, self._process.outputs(), strict=True):
            say(f"{tensor.name} = {_preview(array)}")

    def _value(self, name: str) -> Any:
        values = dict(self._process.values())
        if not self._process.frames():
            values.update(
                zip((y.name for y in self._results), self._process.outputs(), strict=True)
            )
        if name not in values:
            raise OptionError(f"nothing is named '{name}' here; `locals` lists what is")
        return values[name]


def _named(point: Position | str) -> str:
    return point if isinstance(point, str) else f"{point.function}:{point.offset}"


def _preview(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return str(value)
    more = " ..." if value.size > _MOST_PREVIEWED else ""
    first = " ".join(map(str, value.flat[:_MOST_PREVIEWED]))
    return f"{value.dtype.name}{shape_text(value.shape)} {first}{more}".rstrip()


@contextlib.contextmanager
def _noting_interrupts() -> Iterator[threading.Event]:
    """Ctrl-C then stops between two instructions, and not in the middle of one."""
    interrupted = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupted
        return
    before = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, before)
