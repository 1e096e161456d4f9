"""How many cores this process may use."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

# The files that hold a control group's quota and period, by controller. Version 2 names none.
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def usable_cores(most: int | None = None, root: Path = Path("/")) -> int:
    """Those of its affinity, but no more whole cores than its container's quota pays for."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return max(min((cores, int(most or cores), *map(math.floor, _quotas(root)))), 1)


def _quotas(root: Path) -> Iterator[float]:
    try:
        groups = (root / "proc/self/cgroup").read_text().splitlines()
    except (OSError, ValueError):
        return
    for _, controllers, group in (line.split(":", 2) for line in groups):
        for controller in _QUOTA_FILES.keys() & controllers.split(","):
            own = Path(group.lstrip("/"))
            for level in (own, *own.parents):
                folder = root / "sys/fs/cgroup" / controller / level
                with contextlib.suppress(OSError, ValueError):  # No limit is written "max" or -1.
                    texts = ((folder / name).read_text() for name in _QUOTA_FILES[controller])
                    quota, period = map(int, " ".join(texts).split())
                    if quota > 0:
                        yield quota / period
