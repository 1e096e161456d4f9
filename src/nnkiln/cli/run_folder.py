"""`nnkiln run MODEL FOLDER -o DIR`."""

from __future__ import annotations

import argparse
from contextlib import nullcontext
from pathlib import Path

from nnkiln.cli import options, outputs, result_files, scoring_on_ray
from nnkiln.cli.inputs import preparation_of
from nnkiln.cli.labels import read_labels
from nnkiln.cli.result_files import Row
from nnkiln.cli.scoring import Scorer
from nnkiln.cli.terminal import complain, note, print_json, say
from nnkiln.datasets import load_samples
from nnkiln.datasets.folders import open_folder
from nnkiln.datasets.progress import with_progress
from nnkiln.errors import Error, OptionError
from nnkiln.model import Model
from nnkiln.wording import counted, printable

SOME_FAILED = 1


def execute(args: argparse.Namespace, model: Model, root: Path) -> int:
    if args.output is None:
        raise OptionError(f"{root} is a folder of samples; name one for the results with -o DIR")
    if args.output.resolve().is_relative_to(root.resolve()):
        raise OptionError(f"{args.output} lies in {root}, where results would pass for samples")
    if args.ray:
        scoring_on_ray.require_ray()
    rows = _score(args, model, root)
    table = args.output / result_files.TABLE
    result_files.save_table(table, rows)
    failed = sum(not row["result"] for row in rows)
    if args.json:
        print_json({"model": model.name, "table": str(table), "failed": failed, "samples": rows})
    else:
        say(f"scored {len(rows) - failed:,} of {counted(len(rows), 'sample')}; see {table}")
    return SOME_FAILED if failed else 0


def _score(args: argparse.Namespace, model: Model, root: Path) -> list[Row]:
    """Writes each sample's results, and returns its row of the table."""
    labels = read_labels(args.labels) if args.labels else None
    files = result_files.result_names(open_folder(root, note).names)
    keys = outputs.member_names([tensor.name for tensor in model.outputs])
    listen = load_samples(root, notes=note).listen
    scorer, names = _scorer(args, model, root), list(files)
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OptionError(f"{args.output}: cannot be made a folder ({error.strerror})") from None

    rows: dict[str, Row] = {name: {"sample": name, "result": "", "error": ""} for name in names}
    on_ray = scoring_on_ray.scored_on_ray
    with on_ray(scorer, names) if args.ray else nullcontext(map(scorer, names)) as results:
        for name, outcome, choices in with_progress(results, "scoring", len(names)):
            for choice in choices:
                listen(*choice)
            if isinstance(outcome, OptionError):  # It would fail every sample.
                raise outcome
            if isinstance(outcome, Error):
                problem = str(outcome).removeprefix(str(scorer.root / name)).lstrip(": ")
                complain(printable(f"{root / name}: {problem}"))
                rows[name]["error"] = problem
                (args.output / files[name]).unlink(missing_ok=True)  # an earlier run's
                continue
            summaries = outputs.summaries(outcome, model.outputs, labels, args.top)
            outputs.save(args.output / files[name], outcome, keys)
            rows[name] |= {"result": files[name]} | result_files.columns_of(summaries)
    return list(rows.values())


def _scorer(args: argparse.Namespace, model: Model, root: Path) -> Scorer:
    tensors = options.shaped_inputs(model, args.shape)
    shapes = options.new_shapes(model, [tensor.shape for tensor in tensors])
    if args.ray and args.threads is None:
        args.threads = 1  # Each worker has one core.
    run = options.compile_with(args, model, shapes)
    return Scorer(run, tuple(tensors), preparation_of(args), root.absolute())
