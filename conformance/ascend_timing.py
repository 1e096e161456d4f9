"""Compares the Ascend timing model with published times, or fits it again with --fit.

The fit sees the GEMMs alone. The convolutions are held out.
"""

import argparse
import gc
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from nnkiln.targets.ascend.costs import RATES
from nnkiln.targets.ascend.lowering import lower
from nnkiln.targets.ascend.program import Program
from nnkiln.targets.ascend.simulator.estimate import Estimate, estimate
from nnkiln.targets.ascend.simulator.timing import Work, prepare, schedule
from nnkiln.targets.ascend.verifier import verify
from support.ascend_schedules import CHIP, CONVOLUTIONS, GEMMS, compiled_gemm, convolution, gemm

GEMM_TOLERANCE, CONVOLUTION_TOLERANCE = 0.15, 0.25
OUR_SIZE, LEAST_BUSY = 3072, 0.7
CUBE = ("aic", "M")


def fit() -> None:
    """Gauss-Newton on the relative errors, for the rate of loads and the cycles of a launch."""
    works = [prepare(gemm(size, size, size)) for size in GEMMS]
    published = np.array([time * CHIP.megahertz for time, _ in GEMMS.values()])
    rate = 80.0
    for _ in range(3):
        cycles = cycles_without_launch(works, rate)
        slopes = cycles_without_launch(works, rate + 1) - cycles
        jacobian = np.column_stack((slopes, np.ones(len(works)))) / published[:, None]
        (step, launch), *_ = np.linalg.lstsq(jacobian, 1 - cycles / published)
        rate += step
        print(f"loads at {rate:.1f} bytes per cycle, and a launch of {launch:.0f} cycles")


def cycles_without_launch(works: list[Work], load_rate: float) -> np.ndarray:
    rates = RATES[CHIP.name]
    trial = replace(rates, paths={**rates.paths, ("GM", "L1"): load_rate}, launch=0)
    with mock.patch.dict(RATES, {CHIP.name: trial}):
        return np.array([schedule(work).cycles for work in works])


def estimated(program: Program) -> Estimate:
    """One core is verified, since the others differ only in their addresses or their share."""
    findings = list(verify(replace(program, tasks=program.tasks[:1])))
    assert not findings, findings
    return estimate(program)


def compare(name: str, program: Program, time: float, busy: float, tolerance: float) -> bool:
    ours = estimated(program)
    error = ours.microseconds / time - 1
    cells = (
        f"{time:.1f} | {ours.microseconds:.1f} | {error:+.1%}",
        f"{busy:.1%} | {ours.utilisation[CUBE]:.1%}",
    )
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return abs(error) <= tolerance


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true", help="print the parameters for costs.py")
    # The largest program has millions of steps, and the collector would walk them again and again.
    gc.disable()
    if parser.parse_args().fit:
        fit()
        return 0
    print("| Kernel | Published, us | Estimate, us | Error | Cube busy, published | Estimate |")
    verdicts = [
        compare(f"GEMM {size}", gemm(size, size, size), *published, GEMM_TOLERANCE)
        for size, published in GEMMS.items()
    ]
    verdicts += (
        compare(f"Convolution {sizes}", convolution(*sizes), *published, CONVOLUTION_TOLERANCE)
        for sizes, published in CONVOLUTIONS.items()
    )
    ours = estimated(lower(compiled_gemm(OUR_SIZE)))
    busy = ours.utilisation[CUBE]
    print(f"nnkiln's own GEMM {OUR_SIZE}: {ours.microseconds:.1f} us, the cube {busy:.1%} busy")
    verdicts.append(busy >= LEAST_BUSY)
    print(f"{sum(verdicts)} of {len(verdicts)} are within their bounds")
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
