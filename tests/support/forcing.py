"""Makes the native target take valid schedules at random, in place of those it finds fastest."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np

from nnkiln.targets.native import samples, winograd
from nnkiln.targets.native.planning import arithmetic, planner
from nnkiln.targets.native.schedules import contraction, scalar_contraction, sharing, window
from nnkiln.targets.native.schedules import winograd as winograd_schedules


def every_kernel_shared():
    """However little work it has."""
    return mock.patch.multiple(sharing, LEAST_SHARE_CYCLES=1e-3, LEAST_MODEL_CYCLES=0)


@contextmanager
def random_schedules(*seed):
    """The same seed gives the same schedules, whatever the number of threads."""
    chooser = _Chooser(seed)
    replacements = [
        # A schedule is the `min` of its candidates by cost, so new candidates are drawn too.
        *((module, "min", chooser.any_of) for module in (contraction, window, winograd_schedules)),
        (scalar_contraction, "min", chooser.any_of),
        (winograd_schedules, "cycles", chooser.winograd_cycles),
        (winograd_schedules, "schedule_contraction", chooser.contraction),
        (arithmetic, "schedule_contraction", chooser.direct),
        (arithmetic, "schedule_winograd", chooser.winograd),
        (arithmetic, "schedule_window", chooser.window),
        (planner, "schedule_nest", chooser.nest),
        (samples, "_LEAST_BYTES_KEPT_PER_BYTE_COPIED", 0),
        *((module, "shared_loop", chooser.shared_loop) for module in (contraction, sharing)),
    ]
    with ExitStack() as stack:
        for module, name, new in replacements:
            stack.enter_context(mock.patch.object(module, name, new, create=name == "min"))
        yield


class _Chooser:
    def __init__(self, seed):
        self.seed, self.rng = seed, np.random.default_rng(seed)
        self.schedule_nest = planner.schedule_nest

    def reseed(self, *sizes):
        """By the kernel alone, since threads change which others there are, and what they draw."""
        self.rng = np.random.default_rng([*self.seed, *sizes])

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def any_of(self, *items, key=None, **default):
        if key is None:
            return min(*items, **default)
        candidates = list(*items)
        return self.pick(candidates) if candidates else default["default"]

    def shared_loop(self, counts, _):
        return self.pick([i for i, count in enumerate(counts) if count > 1] or [0])

    def winograd_cycles(self, cpu, problem, *_):
        """The direct convolution mostly loses. Winograd's own products are the batched ones."""
        return 0 if problem.batched else self.pick([0, np.inf, np.inf, np.inf])

    def direct(self, cpu, problem, *rest):
        self.reseed(*problem.pixels, problem.channels, problem.steps)
        return self.contraction(cpu, problem, *rest)

    def contraction(self, cpu, problem, *rest):
        schedule = contraction.schedule_contraction(cpu, problem, *rest)
        block = self.pick([1, int(self.rng.integers(schedule.tiles(problem))) + 1])
        permutes = schedule.permutes and self.pick([True, True, False])
        return replace(schedule, block=block, permutes=permutes)

    def winograd(self, cpu, node, direct, *rest):
        self.reseed(*direct.x.shape, direct.channels)
        schedule = winograd_schedules.schedule_winograd(cpu, node, direct, *rest)
        if schedule is None:
            return None
        block = int(self.rng.integers(schedule.block)) + 1
        problem, results = winograd.products(direct, schedule.algorithm, block)
        products = self.contraction(cpu, problem, [results.strides])
        return replace(schedule, block=block, products=products)

    def window(self, cpu, problem, *rest):
        self.reseed(*problem.x.shape, *problem.kernel)
        schedule = window.schedule_window(cpu, problem, *rest)
        fold = self.pick([schedule.fold, int(self.rng.integers(schedule.fold)) + 1])
        unrolled = schedule.unrolled and self.pick([True, False])
        return replace(schedule, fold=fold, unrolled=unrolled)

    def nest(self, shape, strides, lanes, *rest):
        self.reseed(*shape)
        lanes = self.pick([lanes, lanes, 1, 2, 4, 8, 16, 32])
        return self.schedule_nest(shape, strides, lanes, *rest)
