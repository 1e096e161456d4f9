"""`nnkiln build`."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path

from nnkiln.building import BuildReport, build
from nnkiln.building.report import layers_text
from nnkiln.cli import options
from nnkiln.cli.tensors import tensor_report
from nnkiln.cli.terminal import note, print_json, say
from nnkiln.targets.native.firmware.cores import CHOICES, may_have_fpu

EXAMPLE = "nnkiln build keywords.tflite --cpu cortex-m4 --name kws --ram 16K -o generated"

_MOST_HELPERS_NAMED = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="in any format that nnkiln reads")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path(),
        metavar="DIR",
        help="where NAME.h and NAME.o or NAME.c go (default: the current directory)",
    )
    parser.add_argument("--name", help="begins every symbol (default: from the model's file name)")
    parser.add_argument("--cpu", help=f"needed for an object; {CHOICES}")
    parser.add_argument(
        "--float-abi",
        metavar="ABI",
        help="soft, softfp or hard (default: for Cortex-M, code that links with any of them; "
        "elsewhere hard, if there is an FPU)",
    )
    parser.add_argument("--emit", default="object", help="object (default), or c for portable C99")
    parser.add_argument(
        "--ram", metavar="SIZE", help="the most for the arena and the stack, such as 32K"
    )
    parser.add_argument(
        "--flash", metavar="SIZE", help="the most for the weights and the code, such as 1M"
    )
    parser.add_argument(
        "--self-test", action="store_true", help="add a test vector, and NAME_self_test to check it"
    )
    options.add_json_option(parser)
    group = parser.add_argument_group("reading the model")
    group.add_argument(
        "--signature", metavar="KEY", help="the entry point to use (default: the main subgraph)"
    )
    options.add_lowering_options(group)
    options.add_dialect_option(group)


def execute(args: argparse.Namespace) -> int:
    model = options.load_model(args.model, args)
    inputs = options.shaped_inputs(model, args.shape)
    options.require_sizes(model, inputs)
    report = build(
        model,
        args.output,
        cpu=args.cpu,
        name=args.name,
        emit=args.emit,
        float_abi=args.float_abi,
        rounding=args.rounding,
        ram=args.ram,
        flash=args.flash,
        self_test=args.self_test,
        shapes={tensor.name: tensor.shape for tensor in inputs},
    )
    if args.cpu and not report.cpu:
        note(f"the C file is the same for every processor, {args.cpu} included")
    if report.software_floats and not args.float_abi and report.cpu and may_have_fpu(report.cpu):
        note("if the chip has an FPU, add --float-abi hard to compute the floats with it")
    if args.json:
        print_json(_as_json(report))
    else:
        _show(report)
    return 0


def _as_json(report: BuildReport) -> dict[str, object]:
    fields = {field.name: getattr(report, field.name) for field in dataclasses.fields(report)}
    return fields | {
        "files": list(map(str, report.files)),
        "inputs": list(map(tensor_report, report.inputs)),
        "outputs": list(map(tensor_report, report.outputs)),
    }


def _show(report: BuildReport) -> None:
    target = f"{report.cpu}, float ABI {report.float_abi}" if report.cpu else "any processor"
    say(f"wrote {' and '.join(map(str, report.files))} for {target}")
    allowance = f"with {report.helper_stack_bytes} allowed for helpers" if report.helpers else ""
    rows = [
        ("RAM", report.arena_bytes + (report.stack_bytes or 0), ""),
        ("  arena", report.arena_bytes, f"peak at {layers_text(report.peak_layers)}"),
        ("  stack", report.stack_bytes, allowance),
        ("flash", report.flash_bytes, ""),
        ("  weights", report.weights_bytes, ""),
        ("  code", report.code_bytes, "shortened to fit, and slower" * report.short_code),
        ("  self-test", report.self_test_bytes or None, ""),
    ]
    for label, size, remark in rows:
        if size is not None:
            say(f"{label:<12}{size:>11,} bytes  {remark}".rstrip())
    if report.cpu is None:
        say("The stack and the code are not counted: their sizes depend on your C compiler.")
    if report.software_floats:
        say("Floats are computed in software.")
    if report.helpers:
        more = ", ..." * (len(report.helpers) > _MOST_HELPERS_NAMED)
        named = ", ".join(report.helpers[:_MOST_HELPERS_NAMED])
        say(f"Not counted in flash: the compiler's helpers ({named}{more}).")
