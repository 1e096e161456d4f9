"""Builds models, runs them under QEMU against the reference, and prints a table of their costs."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from common import inputs_for, model_files

import nnkiln
from nnkiln.targets.native.driver import Driver

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.boards import BOARDS
from support.built_models import MLPERF_TINY, built, reference_results, run_steps
from support.engines import assert_same
from support.outside import SHARED

HEADING = """\
| Model | Arena | Stack | RAM | TFLite Micro's tensors | Flash | File | Instructions \
| Published M4 cycles |
|---|--:|--:|--:|--:|--:|--:|--:|--:|"""


def measured(path: Path, arguments: argparse.Namespace) -> Iterator[str]:
    """A row of the table, and the lines for its kernels."""
    model, cpu, rounding = nnkiln.load(path), arguments.cpu, arguments.rounding
    inputs = inputs_for(model)
    options = {
        "float_abi": arguments.float_abi,
        "ram": "1G" if arguments.whole else arguments.ram,
        "shapes": {tensor.name: x.shape for tensor, x in zip(model.inputs, inputs, strict=True)},
    }
    # The object file does not say which layers a kernel serves.
    with mock.patch.object(Driver, "call", autospec=True, side_effect=Driver.call) as calls:
        report, program = built(model, cpu, rounding=rounding, **options)
    (run,) = run_steps(report, [(program, inputs)])
    assert run.status == 0 and run.stack_bytes <= report.stack_bytes, run
    assert_same(tuple(run.outputs), *reference_results(model, [inputs], rounding), tolerance=1e-4)

    profile, instructions = {}, run.instructions
    if arguments.kernels or instructions is None:
        run_steps(report, [(program, inputs)], profile)
        instructions = sum(share.instructions for share in profile.values())
    tensor_bytes, cycles = MLPERF_TINY.get(path.stem, (None, None))
    ram = report.arena_bytes, report.stack_bytes, report.arena_bytes + report.stack_bytes
    figures = *ram, tensor_bytes, report.flash_bytes, path.stat().st_size, instructions, cycles
    yield f"| {path.stem} | {' | '.join('' if n is None else f'{n:,}' for n in figures)} |"

    if arguments.kernels:
        layers = defaultdict(dict)
        for (_, call, *_), _ in calls.call_args_list:
            layers[call.code.name][str(call.origin or "a copy")] = None
        for symbol, (count, instructions) in profile.items():
            users = next((users for name, users in layers.items() if symbol.endswith(name)), ())
            yield f"{instructions:>12,} in {count:>6,} calls  {symbol[:20]:20} {', '.join(users)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    mlperf = [SHARED / "models" / f"{name}.tflite" for name in MLPERF_TINY]
    parser.add_argument("models", nargs="*", type=Path, default=mlperf, help="default: MLPerf Tiny")
    parser.add_argument("--cpu", choices=BOARDS, default="cortex-m4")
    parser.add_argument("--float-abi", help="for Cortex-M")
    parser.add_argument("--rounding", default="litert")
    parser.add_argument("--ram", help="a budget, as for nnkiln build")
    parser.add_argument("--whole", action="store_true", help="the fastest plan, in any RAM")
    parser.add_argument("--kernels", action="store_true", help="count for each kernel too")
    arguments = parser.parse_args()
    paths = model_files(arguments.models)
    print(HEADING)
    for path in paths:
        print(*measured(path, arguments), sep="\n", flush=True)


if __name__ == "__main__":
    main()
