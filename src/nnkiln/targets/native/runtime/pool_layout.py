"""The words through which a program, the pool's code and its workers talk."""

from __future__ import annotations

from enum import IntEnum, auto

MOST_THREADS = 64
MOST_ARGUMENTS = 16  # of a kernel that the pool runs, beside its constants and its share
SLOT_WORDS = 16  # two cache lines, as some processors fetch them in pairs


class Pool(IntEnum):
    """It fills the room of one slot. A slot for each share follows; the first is not used."""

    ENTER = 0  # these three take the pool and a job
    SHARE = auto()
    LEAVE = auto()
    CLOCK_GETTIME = auto()
    SCHED_YIELD = auto()
    SEM_POST = auto()
    SEM_WAIT = auto()
    IS_TAKEN = 8  # by one inference; any other does all of its work itself
    RESTS_UNTIL = auto()  # in nanoseconds, while other programs need the cores
    LAST_REST = auto()
    LAST_WAKING = auto()


class Slot(IntEnum):
    STATE = 0
    JOB = auto()
    STATUS = auto()
    IS_ASLEEP = auto()
    POOL = auto()
    SHARE = auto()  # its own number
    TIME = auto()  # two words, for clock_gettime
    SEMAPHORE = 8


class State(IntEnum):
    IDLE = 0
    OFFERED = auto()
    RUNNING = auto()


class Job(IntEnum):
    """A kernel call. It lies in the caller's arena."""

    KERNEL = 0
    SHARES = auto()
    FLOAT_MODE = auto()
    HAS_POOL = auto()
    CONSTANTS = auto()
    TIME = auto()  # two words
    ARGUMENTS = 7


JOB_WORDS = Job.ARGUMENTS + MOST_ARGUMENTS
