"""Runs cases in worker processes, and says where those went wrong that crashed or hung."""

import faulthandler
import multiprocessing
import re
import resource
import signal
import tempfile
import traceback
import warnings
from collections import deque
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

from fuzz import cases, guards

_MEMORY = 4 << 30  # of address space, much of which libraries reserve and never use
_SECONDS_ASLEEP = 300
_FRAME = re.compile(r'File ".*/(?:src/nnkiln|fuzz)/(.*?)", line (\d+)')


class Outcome(NamedTuple):
    number: int
    executed: bool = False
    place: str | None = None  # of a finding; those with the same place are likely one fault
    details: str = ""


def outcomes(name, numbers, workers, seconds):
    """`seconds` is the processor time after which a case counts as hung."""
    cases.seeds_of(name)
    waiting, busy = deque(numbers), {}

    def employ(worker):
        if waiting:
            worker.begin(waiting.popleft())
            busy[worker.pipe] = worker
        else:
            worker.stop()

    try:
        for _ in range(workers):
            employ(_Worker(name, seconds))
        while busy:
            for pipe in wait(list(busy)):
                worker = busy.pop(pipe)
                try:
                    outcome = pipe.recv()
                except (EOFError, ConnectionError):
                    outcome, worker = worker.post_mortem(), _Worker(name, seconds)
                employ(worker)
                yield outcome
    finally:
        for worker in busy.values():
            worker.stop()


class _Worker:
    def __init__(self, name, seconds):
        self.pipe, far_end = multiprocessing.Pipe()
        self.log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = multiprocessing.get_context("fork").Process(
            target=_work, args=(name, far_end, self.log, seconds), daemon=True
        )
        self.process.start()
        far_end.close()

    def begin(self, number):
        self.number = number
        self.pipe.send(number)

    def stop(self):
        self.process.kill()
        self.process.join()
        self.log.close()

    def post_mortem(self):
        self.process.join()
        code, stacks = self.process.exitcode, Path(self.log.name).read_text(errors="replace")
        self.log.close()
        hung = -code in (signal.SIGPROF, signal.SIGALRM)
        cause = "hang" if hung else signal.Signals(-code).name if code < 0 else f"exit {code}"
        frames = _FRAME.findall(stacks)
        return Outcome(self.number, False, _place(cause, frames[:1]), stacks)


def _work(name, pipe, log, seconds):
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(log)
    for alarm in (signal.SIGPROF, signal.SIGALRM):
        faulthandler.register(alarm, log, chain=True)
    warnings.simplefilter("error", RuntimeWarning)  # NumPy's, which would reach the user
    guards.install()
    while True:
        signal.alarm(_SECONDS_ASLEEP)
        number = pipe.recv()
        signal.setitimer(signal.ITIMER_PROF, seconds)
        pipe.send(_attempt(name, number))


def _attempt(name, number):
    try:
        return Outcome(number, cases.run(name, number))
    except Exception as error:
        details = traceback.format_exc()
        place = _place(type(error).__name__, _FRAME.findall(details)[-1:])
        return Outcome(number, False, place, details)


def _place(cause, frames):
    return " at ".join([cause, *map(":".join, frames)])
