"""Spreads a `Scorer` over a Ray cluster. Workers only read, so one that dies leaves no trace."""

from __future__ import annotations

import importlib.util
import logging
import math
import os
import pickle
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any
from unittest import mock

from nnkiln.cli.scoring import Scored, Scorer
from nnkiln.cores import usable_cores
from nnkiln.errors import ExecutionError, OptionError

_SAMPLES_PER_TASK = 16
# Ray Data retries for ever by default, which a sample that always kills its worker makes a hang.
_MOST_RETRIES = 3
# Ray reads these as it is imported. The second keeps it on loopback, on Linux too; otherwise it
# finds its address by a route to a public server, and listens there.
_PRIVATE_CLUSTER = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def require_ray() -> None:
    if not all(map(importlib.util.find_spec, ("ray", "pyarrow"))):
        raise OptionError("--ray needs Ray Data; install it with: pip install 'nnkiln[ray]'")


@contextmanager
def scored_on_ray(scorer: Scorer, names: Sequence[str]) -> Iterator[Iterator[Scored]]:
    """The results come in any order."""
    address = os.environ.get("RAY_ADDRESS") or "local"
    if address == "local":
        os.environ.update(_PRIVATE_CLUSTER)
    import ray

    with redirect_stdout(sys.stderr):  # Ray prints the death of a worker.
        try:
            _connect(address)
            yield _results(scorer, names)
        except ray.exceptions.RayError as error:
            raise ExecutionError(f"Ray could not finish the job: {error}") from None
        finally:
            ray.shutdown()


def _connect(address: str) -> None:
    import ray

    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address != "local":
        try:
            ray.init(address, **quiet)
        except (ConnectionError, ValueError) as error:
            raise OptionError(f"no Ray cluster answers at RAY_ADDRESS={address}: {error}") from None
        return
    # The API server asks the clouds' metadata addresses where it runs, even with the dashboard and
    # usage reporting off, and no option leaves it out. Finding a TPU would ask them too.
    with mock.patch("ray._private.node.Node.start_api_server"):
        resources = {"num_cpus": usable_cores(None), "num_gpus": 0, "resources": {"TPU": 0}}
        ray.init(address, include_dashboard=False, **resources, **quiet)


def _results(scorer: Scorer, names: Sequence[str]) -> Iterator[Scored]:
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    tasks = math.ceil(len(names) / _SAMPLES_PER_TASK)
    workers = max(1, min(tasks, int(ray.cluster_resources().get("CPU", 0))))
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # It has no successor yet.
    rows = [{"name": os.fsencode(name)} for name in names]
    scored = ray.data.from_items(rows, override_num_blocks=tasks).map(
        _Worker,
        fn_constructor_args=([ray.put(scorer)],),  # in a list, Ray passes the reference on
        compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=workers, max_size=tasks),
        num_cpus=1,
        max_task_retries=_MOST_RETRIES,
    )
    for batch in scored.iter_batches(batch_size=None, batch_format="pyarrow"):
        yield from map(pickle.loads, batch["scored"].to_pylist())


class _Worker:
    def __init__(self, references: list[Any]) -> None:
        import ray

        (self._scorer,) = ray.get(references)

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        """Arrow's columns cannot hold every type of array, nor an error."""
        return {"scored": pickle.dumps(self._scorer(os.fsdecode(row["name"])))}
