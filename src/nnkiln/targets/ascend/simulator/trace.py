"""A timeline in the Trace Event format, which Perfetto opens."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from nnkiln.formats.trace_events import event_chunks
from nnkiln.targets.ascend.chips import PIPES
from nnkiln.targets.ascend.program import Core
from nnkiln.targets.ascend.simulator.estimate import layer_of, spans
from nnkiln.targets.ascend.simulator.timing import Timeline
from nnkiln.targets.ascend.text import show_instruction

# Where the clock is not published, a cycle is shown as a nanosecond.
_NOMINAL_MEGAHERTZ = 1000


def trace_chunks(timeline: Timeline) -> Iterator[bytes]:
    """A core is a process, with a thread for its tasks and one for each pipe."""
    return event_chunks(_events(timeline))


def _events(timeline: Timeline) -> Iterator[dict[str, Any]]:
    program = timeline.work.program
    megahertz = program.chip.megahertz or _NOMINAL_MEGAHERTZ
    tracks: dict[tuple[int, Core, str], dict[str, int]] = {}
    cores = sorted({(task.rank, task.core) for task in program.tasks})
    for process, (rank, core) in enumerate(cores, 1):
        name = f"rank {rank}, {core}" if program.ranks > 1 else str(core)
        yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}
        for pipe in ("tasks", *PIPES[core.kind]):
            track = tracks[rank, core, pipe] = {"pid": process, "tid": len(cores) + len(tracks) + 1}
            yield {"ph": "M", "name": "thread_name", **track, "args": {"name": pipe}}
    for task, it, start, end in spans(timeline):
        # Whole nanoseconds, since rounding in the viewer could make neighbours overlap.
        first, last = (round(1000 * cycles / megahertz) for cycles in (start, end))
        about = {"instruction": show_instruction(it)} if it else {"layer": layer_of(task)}
        yield {
            "ph": "X",
            "name": it.opcode.name if it else task.name,
            **tracks[task.rank, task.core, it.pipes[1] if it else "tasks"],
            "ts": first / 1000,
            "dur": (last - first) / 1000,
            "args": about | {"cycles": round(end - start, 1)},
        }
