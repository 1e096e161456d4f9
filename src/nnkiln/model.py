"""Reading a model, describing it and writing it."""

from __future__ import annotations

import importlib
import numbers
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from nnkiln import files, formats, layers, pipeline, sources
from nnkiln.compiled import Shapes
from nnkiln.errors import (
    GraphError,
    OptionError,
    naming,
)
from nnkiln.float_mode import default_float_mode
from nnkiln.formats.replacing import replacing
from nnkiln.inputs import TensorInfo
from nnkiln.ir.graph import Graph, Value
from nnkiln.ir.module import Module
from nnkiln.ir.types import is_integer
from nnkiln.layers.blockers import blockers_for_any_shape
from nnkiln.limits import Limits, honoured, in_force, tallying
from nnkiln.locks import delaying_forks
from nnkiln.sources import Contents, Source
from nnkiln.targets.machine import Options
from nnkiln.targets.machines import TARGET_OF


@dataclass(frozen=True, slots=True, eq=False)
class Model:
    """A model as its file describes it, seen through one of its signatures or its main subgraph."""

    name: str
    format: str
    module: Module = field(repr=False)
    signature: str | None = None
    code: files.Code | None = None  # of a file for one of the machines
    notes: tuple[str, ...] = ()  # from `quantize`: what stayed float, and why
    limits: Limits = field(default_factory=in_force, repr=False)  # that it was loaded with

    def __deepcopy__(self, memo: object) -> Model:
        """Nothing in a model changes, so its copies share the graph and the weights."""
        return replace(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, tuple(getattr(self, member.name) for member in fields(self))

    @property
    def graph(self) -> Graph:
        """Layer ops or core ops. Of code that cannot be lifted, only the inputs and outputs."""
        if self.signature is None:
            return self.module.graph
        entry = self.module.signatures[self.signature]
        inputs = tuple(entry.graph.inputs[position] for position in entry.inputs.values())
        outputs = tuple(entry.graph.outputs[position] for position in entry.outputs.values())
        return replace(entry.graph, inputs=inputs, outputs=outputs)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        names = self.signature is not None and self.module.signatures[self.signature].inputs
        return _describe(self.graph.inputs, "input", names or ())

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        names = self.signature is not None and self.module.signatures[self.signature].outputs
        return _describe(self.graph.outputs, "output", names or ())

    @property
    def signatures(self) -> tuple[str, ...]:
        return tuple(self.module.signatures)

    def for_signature(self, key: str | None) -> Model:
        """The model with that signature's inputs and outputs, under the signature's names."""
        if key is not None:
            if not self.signatures:
                raise OptionError(f"{self.name} has no signatures, and so none named {key!r}")
            check_choice("signature", key, self.signatures)
            entry = self.module.signatures[key]
            if sorted(entry.inputs.values()) != list(range(len(entry.graph.inputs))):
                raise GraphError(f"{self.name}: signature {key!r} must name each input once")
        return replace(self, signature=key)

    @honoured
    def save(
        self,
        path: str | os.PathLike[str],
        shapes: Shapes | None = None,
        rounding: str = "litert",
        dialect: str | None = None,
        chip: str | None = None,
        layout: str | None = None,
        *,
        limits: Limits | None = None,
    ) -> tuple[str, ...]:
        """Write the model, in the format that the path's extension names.

        .tflite and .circle hold all of it. The others hold the graph of this signature, with
        `shapes` and `rounding` as for `compile`. `dialect` is the nncase release that a .kmodel is
        for, and `chip` the one that a .tile is for. Returns notes on what the file lacks.

        An ONNX model gets fixed shapes in every format. With `layout="nhwc"`, its inputs and
        outputs of four axes are channels-last; `shapes` are still in the source's order.
        """
        path = Path(os.fsdecode(path))
        options = Options(dialect, chip=chip)
        exported = export(self, files.format_of(path), shapes, rounding, options, layout)
        with replacing(path) as file:
            file.writelines(exported.chunks)
        return exported.notes

    @default_float_mode()
    @honoured
    def blockers(self) -> tuple[str, ...]:
        """Everything that the model needs and nnkiln lacks, a line for each."""
        if self.code and self.code.obstacle:
            return (self.code.obstacle,)
        if not has_settled_shapes(self, None):
            return blockers_for_any_shape(self.graph)
        return layers.find_blockers(self.graph)


def _unpickled(name: str, format: str, *members: Any) -> Model:
    if format == "onnx":  # Its operators are registered with its reader, which may not have run.
        importlib.import_module("nnkiln.formats.onnx.operators")
    return Model(name, format, *members)


@honoured
def load(source: Source, dialect: str | None = None, *, limits: Limits | None = None) -> Model:
    """Read a model from a path or from bytes. The format is told from the content.

    So is the nncase release that wrote a .kmodel, unless `dialect` names it. The model keeps its
    `limits` for all that is done with it later.
    """
    contents = sources.read(source)
    with naming(contents.name):
        return parse(contents, dialect)


@delaying_forks()
@default_float_mode()
def parse(contents: Contents, dialect: str | None = None) -> Model:
    with tallying(file_bytes=-len(contents.data)):
        format, module, code = files.read(contents.data, dialect, contents.path)
    return Model(contents.name, format, module, code=code)


@honoured
def graph_at(
    model: Model, stage: str, *, rounding: str = "litert", shapes: Shapes | None = None
) -> Graph:
    """A model's graph after one of `pipeline.STAGES`."""
    check_choice("stage", stage, pipeline.STAGES)
    settings = settings_for(model, rounding, shapes)
    with naming(model.name):
        return pipeline.advance(whole_graph(model), stage, settings)


@delaying_forks()
@default_float_mode()
@honoured
def export(
    model: Model,
    format: str,
    shapes: Shapes | None,
    rounding: str,
    options: Options,
    layout: str | None = None,
) -> files.Exported:
    """The bytes that `Model.save` writes."""
    settings = settings_for(model, rounding, shapes)
    files.check_dialect(options.dialect, format)
    check_chip(options.chip, TARGET_OF.get(format))
    if layout is not None:
        check_choice("layout", layout, ("nhwc",))
        if model.format != "onnx":
            raise OptionError(f"layout applies only to ONNX models, not to .{model.format} files")
    with naming(model.name):
        if model.format == "onnx":
            guessed = [x.name for x in model.inputs if x.is_open and x.name not in (shapes or {})]
            return files.onnx_file(model.module, format, settings, options, layout, guessed)
        if format in TARGET_OF:
            settings = replace(settings, target=TARGET_OF[format], machine=options)
            return files.machine_file(model.graph, model.code, settings)
        graph = whole_graph(model)
        module = Module(graph) if format in files.LOWERED_FORMATS else model.module
        return files.Exported(
            formats.to_chunks(module, format, settings.shapes if shapes else None, rounding)
        )


def whole_graph(model: Model) -> Graph:
    if model.code:
        model.code.require_graph()
    return model.graph


def check_chip(chip: str | None, target: str | None) -> None:
    if chip is not None and target != "ascend":
        raise OptionError("chip applies only to the target 'ascend' and to .tile files")


def _describe(values: Sequence[Value], noun: str, names: Iterable[str]) -> tuple[TensorInfo, ...]:
    """Names serve as keys, so a missing or repeated one is made unique by its position."""
    infos: dict[str, TensorInfo] = {}
    for position, (value, given) in enumerate(zip_longest(values, names)):
        name = given or value.name or f"{noun}_{position}"
        while name in infos:
            name += f"_{position}"
        info = TensorInfo(name, value.shape, value.dtype, free_axes=value.type.free_axes)
        if value.type.is_open:
            unknown_rank, axis_names = value.type.unknown_rank, value.type.axis_names
            info = replace(info, is_open=True, unknown_rank=unknown_rank, axis_names=axis_names)
        quantization = value.type.quantization
        if quantization and not quantization.per_channel and is_integer(value.dtype):
            info = replace(
                info, scale=quantization.scales[0], zero_point=quantization.zero_points[0]
            )
        infos[name] = info
    return tuple(infos.values())


def settings_for(model: Model, rounding: str, shapes: Shapes | None) -> pipeline.Settings:
    check_choice("rounding", rounding, layers.ROUNDINGS)
    if shapes is not None and not isinstance(shapes, Mapping):
        raise OptionError(f"shapes must be a dict from input names to shapes, not {shapes!r}")
    infos = {info.name: info for info in model.inputs}
    chosen = {name: info.shape for name, info in infos.items()}
    for name, shape in (shapes or {}).items():
        check_choice("a name in shapes", name, chosen)
        info, rank = infos[name], len(chosen[name])
        if not (
            isinstance(shape, Collection)
            and (info.unknown_rank or len(shape) == rank)
            and all(is_count(size, least=0 if info.is_open else 1) for size in shape)
        ):
            sizes = "sizes" if info.unknown_rank else f"{rank} positive integers"
            raise OptionError(
                f"the shape of {name!r} must be {sizes}, such as {chosen[name]}, not {shape!r}"
            )
        chosen[name] = tuple(map(int, shape))
    return pipeline.Settings(tuple(chosen.values()), rounding)


def has_settled_shapes(model: Model, shapes: Shapes | None) -> bool:
    """Whether every input has a shape that the file or the caller means."""
    return all(not info.is_open or info.name in (shapes or {}) for info in model.inputs)


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"{option} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def is_count(value: object, least: int = 1) -> bool:
    return (
        isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least
    )
