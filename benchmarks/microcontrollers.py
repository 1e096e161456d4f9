"""Runs models under QEMU, checks them against the reference, and counts their instructions."""

import argparse
import sys
from collections import defaultdict
from pathlib import Path
from unittest import mock

from common import inputs_for, model_files

import nnkiln
from nnkiln.api import graph_at
from nnkiln.targets.native.code.llvm_text import print_module
from nnkiln.targets.native.code.machine import object_code
from nnkiln.targets.native.devices import DEVICES
from nnkiln.targets.native.driver import Driver
from nnkiln.targets.native.firmware.image import device_image

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support import boards
from support.engines import assert_same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--cpu", choices=boards.BOARDS, default="cortex-m4")
    parser.add_argument("--rounding", choices=["litert", "micro"], default="litert")
    parser.add_argument("--whole", action="store_true", help="the fastest plan, in any RAM")
    parser.add_argument("--kernels", action="store_true", help="count for each kernel")
    arguments = parser.parse_args()
    cpu = DEVICES[arguments.cpu]
    for path in model_files(arguments.models):
        model = nnkiln.load(path)
        inputs = inputs_for(model)
        expected = nnkiln.compile(model, target="reference", rounding=arguments.rounding)(*inputs)
        expected = expected if isinstance(expected, tuple) else (expected,)
        graph = graph_at(model, "optimized", rounding=arguments.rounding)
        with mock.patch.object(Driver, "_call", autospec=True, side_effect=Driver._call) as spy:
            image = device_image(graph, cpu, None if arguments.whole else 0)
        is_traced = arguments.kernels or not boards.BOARDS[cpu.name].instructions_per_tick
        profile = {} if is_traced else None
        run = boards.run_image(image, cpu, inputs, expected, profile)
        count = sum(share.instructions for share in profile.values()) if profile else run[1]
        code = len(object_code(print_module(image.functions), cpu.machine))
        print(
            f"{path.stem}: {count:,} instructions, arena {image.arena_bytes:,}, "
            f"stack {run.stack_bytes:,}, weights {len(image.weights):,}, object file {code:,}"
        )
        if arguments.kernels:
            layers = defaultdict(dict)
            for (_, call, *_), _ in spy.call_args_list:
                layers[call.code.name][str(call.origin or "copy")] = None
            for name, share in profile.items():
                users = ", ".join(layers[name])[:70]
                print(
                    f"{share.instructions:>12,} in {share.calls:>6,} calls  {name[:15]:15} {users}"
                )
        assert_same(tuple(run.outputs), expected)


if __name__ == "__main__":
    main()
