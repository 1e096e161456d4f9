"""`nnkiln run`."""

from __future__ import annotations

import argparse
from pathlib import Path

from nnkiln.cli import options, outputs
from nnkiln.cli.inputs import add_preparation_options, preparation_of, read_inputs
from nnkiln.cli.labels import read_labels
from nnkiln.cli.terminal import print_json, say
from nnkiln.compiled import as_tuple
from nnkiln.errors import GraphError, InputError, OptionError, UnsupportedError

EXAMPLE = "nnkiln run mobilenet.tflite cat.jpg --range -1,1 --labels labels.txt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument(
        "inputs",
        nargs="*",
        default=[],
        metavar="INPUT",
        help="FILE or NAME=FILE: .npy, .npz, CSV, raw .bin, an image or WAV; or one FOLDER",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="OUT",
        help="save the outputs, as they are stored: to an .npz, or for a FOLDER to a directory",
    )
    parser.add_argument(
        "--ray",
        action="store_true",
        help="score a FOLDER on Ray Data: at RAY_ADDRESS, or else on a local cluster",
    )
    parser.add_argument("--labels", type=Path, metavar="FILE", help="the names of the classes")
    parser.add_argument(
        "--top",
        type=options.positive_count,
        default=5,
        metavar="N",
        help="how many of the highest scores to show (default: 5)",
    )
    options.add_json_option(parser)
    add_preparation_options(parser)
    options.add_compile_options(parser)


def execute(args: argparse.Namespace) -> int:
    preparation = preparation_of(args)
    model = options.load_model(args.model, args)
    runs_own_code = model.code and model.code.target == options.target_for(model, args)
    if not runs_own_code and (blockers := model.blockers()):
        raise UnsupportedError(f"{model.name} cannot be run:", blockers)
    if len(args.inputs) == 1 and args.inputs[0] and Path(args.inputs[0]).is_dir():
        from nnkiln.cli import run_folder

        return run_folder.execute(args, model, Path(args.inputs[0]))
    if args.ray:
        raise OptionError("--ray scores a folder of samples: nnkiln run MODEL FOLDER -o DIR --ray")
    if args.output:
        outputs.check_destination(args.output, len(model.outputs))
    labels = read_labels(args.labels) if args.labels else None
    tensors = options.shaped_inputs(model, args.shape)
    inputs = read_inputs(args.inputs, tensors, preparation)

    shapes = options.new_shapes(model, [array.shape for array in inputs])
    try:
        returned = options.compile_with(args, model, shapes)(*inputs)
    except (GraphError, InputError) as error:
        if wanted := options.sizes_wanted(tensors):
            error.args = (f"{error}\nto resize an image or audio, give numbers in {wanted}",)
        raise
    results = as_tuple(returned)

    summaries = outputs.summaries(results, model.outputs, labels, args.top)
    if args.output:
        outputs.save(args.output, results, [tensor.name for tensor in model.outputs])
    if args.json:
        print_json({"model": model.name, "outputs": summaries})
        return 0
    for index, summary in enumerate(summaries):
        if index:
            say()
        outputs.print_summary(summary)
    return 0
