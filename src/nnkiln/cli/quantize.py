"""`nnkiln quantize`."""

from __future__ import annotations

import argparse
import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from nnkiln import api
from nnkiln.api import Model, TensorInfo
from nnkiln.cli import options
from nnkiln.cli.convert import channels_last
from nnkiln.cli.inputs import add_preparation_options, preparation_of
from nnkiln.cli.tensors import tensor_report, tensor_row
from nnkiln.cli.terminal import counted, note, print_json, print_table, say
from nnkiln.comparison.differences import Tally
from nnkiln.compiled import as_tuple
from nnkiln.datasets import Sample, Samples, open_samples
from nnkiln.errors import OptionError, UnsupportedError, within
from nnkiln.formats.replacing import replacing
from nnkiln.input_files import check_rescaling
from nnkiln.input_files.fitting import Preparation
from nnkiln.inputs import real_values
from nnkiln.ir.types import Shape
from nnkiln.quantization import METHODS, SCHEMES, STEPS, Trial, quantize
from nnkiln.seeded import seeded_inputs
from nnkiln.sources import noting_external
from nnkiln.targets.machine import Options

EXAMPLE = "nnkiln quantize mobilenet.onnx photos/ -o mobilenet.tflite --range -1,1 --layout nhwc"

Report = dict[str, Any]

_FORMATS = {".tflite": "tflite", ".circle": "circle"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a float .tflite or .onnx file")
    parser.add_argument(
        "samples",
        nargs="?",
        type=Path,
        metavar="SAMPLES",
        help="real inputs: a folder of images, audio or arrays, or one .npy or .npz with the "
        "samples along its first axis",
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT", help="a .tflite or .circle file"
    )
    options.add_json_option(parser)

    group = parser.add_argument_group("quantising")
    defaults = inspect.signature(quantize).parameters
    for name, choices, meaning in (
        ("scheme", SCHEMES, "the last two change only the weights, and need no samples"),
        ("calibration", METHODS, "how each tensor's range is chosen"),
        ("io", ("integer", "float"), "the type of the inputs and outputs"),
    ):
        group.add_argument(
            f"--{name}",
            choices=choices,
            default=defaults[name].default,
            help=f"{meaning} (default: %(default)s)",
        )
    group.add_argument(
        "--skip",
        action="append",
        default=[],
        choices=STEPS,
        help="a step not to try; each of the others is kept if it helps; may be repeated",
    )
    group.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="LAYER[=int16]",
        help="a layer that stays float, or gets int16: its number, its operator, or its output's "
        "name or a glob; may be repeated",
    )

    group = parser.add_argument_group("the model's interface")
    options.add_signature_option(group)
    options.add_shape_option(group)
    options.add_layout_option(group)
    add_preparation_options(parser)


def execute(args: argparse.Namespace) -> int:
    preparation = preparation_of(args)
    with noting_external() as external:
        source = api.load(args.model).for_signature(args.signature)
    source_bytes = args.model.stat().st_size + sum(part.length for part in set(external))
    format_name = _format_of(args.output, args.model)
    trials: list[Trial] = []
    with replacing(args.output) as file:
        source, shapes, samples = _prepared(source, preparation, args)
        quantized = quantize(
            source,
            samples,
            scheme=args.scheme,
            calibration=args.calibration,
            skip=args.skip,
            keep=args.keep,
            io=args.io,
            shapes=shapes,
            progress=True,
            on_trial=trials.append,
        )
        data = b"".join(api.export(quantized, format_name, None, "litert", Options()).chunks)
        result = replace(api.load(data), name=args.output.name).for_signature(args.signature)
        check = _check(source, result, shapes, samples)
        file.write(data)
    report = {
        "source": {"path": str(args.model), "bytes": source_bytes},
        "destination": {"path": str(args.output), "bytes": len(data)},
        "scheme": args.scheme,
        "inputs": list(map(tensor_report, result.inputs)),
        "outputs": list(map(tensor_report, result.outputs)),
        "trials": list(map(asdict, trials)),
        "notes": list(quantized.notes),
        "check": check,
    }
    (print_json if args.json else _print_report)(report)
    return 0


def _format_of(output: Path, model: Path) -> str:
    if output.suffix.lower() not in _FORMATS:
        raise OptionError(
            f"{output}: must end in {' or '.join(_FORMATS)}; nnkiln convert writes other formats"
        )
    if output.exists() and output.samefile(model):
        raise OptionError(f"{output} is the float model itself; choose another name")
    return _FORMATS[output.suffix.lower()]


def _prepared(
    source: Model, preparation: Preparation, args: argparse.Namespace
) -> tuple[Model, dict[str, Shape], Samples | None]:
    """The model in the layout that is asked for, the shapes that --shape gives, and the samples."""
    if args.layout and source.format != "onnx":
        raise OptionError(f"--layout applies only to ONNX models, not to .{source.format} files")
    inputs = options.shaped_inputs(source, args.shape)
    options.require_sizes(source, inputs)
    shapes = {x.name: x.shape for x in inputs if x not in source.inputs}
    samples = None
    if args.samples:
        settled = [replace(x, free_axes=(), is_open=False) for x in inputs]
        samples = open_samples(args.samples, settled, preparation, progress=True, notes=note)
    else:
        check_rescaling(preparation, readers=())
    if not args.layout:
        return source, shapes, samples
    turned = channels_last(source, inputs)
    return turned, {}, samples and samples.for_inputs(turned.inputs, channels_last=True)


def _check(
    source: Model, result: Model, shapes: Mapping[str, Shape], samples: Samples | None
) -> Report:
    """How close the written file's outputs are to the float model's."""
    inputs = [replace(x, shape=shapes.get(x.name, x.shape)) for x in source.inputs]
    report: Report = {"samples": 0, "is_random": samples is None, "outputs": []}
    if samples is None and inputs:
        samples = open_samples([seeded_inputs(inputs)], inputs)
    own_shapes = [x.shape for x in inputs]
    try:
        run_source = api.compile(source, shapes=options.new_shapes(source, own_shapes))
        run_result = api.compile(result, shapes=options.new_shapes(result, own_shapes))
    except UnsupportedError as error:
        return report | {"not_checked": f"nnkiln cannot run {'; '.join(error.blockers) or error}"}
    tallies = [Tally() for _ in result.outputs]
    for real, stored in _pairs(samples, result.inputs):
        with within(real.name):
            expected = as_tuple(run_source(*real.arrays))
            got = as_tuple(run_result(*stored.arrays))
        for tally, wanted, array, tensor in zip(
            tallies, expected, got, result.outputs, strict=True
        ):
            tally.add(wanted, real_values(array, tensor))
        report["samples"] += 1
    outputs = [
        {"name": tensor.name, **asdict(tally.difference())}
        for tensor, tally in zip(result.outputs, tallies, strict=True)
    ]
    return report | {"outputs": outputs, "not_checked": None}


def _pairs(
    samples: Samples | None, inputs: Sequence[TensorInfo]
) -> Iterable[tuple[Sample, Sample]]:
    """Each sample for the float model, and for these quantised inputs."""
    if samples is None:
        return [(Sample("no inputs", ()),) * 2]
    pairs = zip(inputs, samples.inputs, strict=True)
    stored = samples.for_inputs([replace(new, shape=old.shape) for new, old in pairs])
    return zip(samples.passing("checking"), stored, strict=True)


def _print_report(report: Report) -> None:
    before, after, check = report["source"], report["destination"], report["check"]
    share = f"{after['bytes'] / before['bytes']:.0%} of the size"
    say(f"{before['path']}: {counted(before['bytes'], 'byte')}")
    say(f"{after['path']}: {counted(after['bytes'], 'byte')}, {report['scheme']}, {share}")
    say()
    rows = [tensor_row(end, x) for end in ("input", "output") for x in report[f"{end}s"]]
    print_table(("", "name", "type", "scale", "zero point"), rows)
    say()
    if trials := [Trial(**fields) for fields in report["trials"]]:
        rows = [(x.step, f"{x.decibels:.1f} dB", "kept" if x.kept else "not kept") for x in trials]
        print_table(("tried", "SNR", ""), rows, ["SNR"])
        say()
    for line in report["notes"]:
        say(line)
    if check["not_checked"]:
        say(f"not compared: {check['not_checked']}")
    inputs = "a random input" if check["is_random"] else counted(check["samples"], "sample")
    for output in check["outputs"]:
        say(f"output '{output['name']}' on {inputs}: {_closeness(output)}")


def _closeness(output: Report) -> str:
    if output["non_finite"]:
        return f"{counted(output['non_finite'], 'value')} NaN or infinite in only one of the models"
    if output["snr_db"] is None:
        return "the same as the float model's"
    return (
        f"signal-to-noise ratio {output['snr_db']:.1f} dB, "
        f"largest difference {output['largest']:.3g}"
    )
