"""Loading a model, compiling it and calling it."""

from __future__ import annotations

import contextlib
import numbers
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeAlias

from nnkiln import files, formats, layers, pipeline
from nnkiln.cores import usable_cores
from nnkiln.errors import (
    Error,
    ExecutionError,
    FormatError,
    GraphError,
    InputError,
    OptionError,
    UnsupportedError,
)
from nnkiln.formats.replacing import replacing
from nnkiln.inputs import TensorInfo, conform
from nnkiln.ir.graph import Graph, Value
from nnkiln.ir.module import Module
from nnkiln.ir.types import Array, Shape, is_integer
from nnkiln.layers.blockers import blockers_for_any_shape
from nnkiln.layers.custom import CustomOp, register_custom_op
from nnkiln.layers.lowering import Remainder
from nnkiln.specialisation import Specialisations, State, Step, StoredCode, caller
from nnkiln.targets.machine import Limits, Options
from nnkiln.targets.machines import TARGET_OF

__all__ = [
    "CustomOp",
    "Executable",
    "Limits",
    "Model",
    "TensorInfo",
    "compile",
    "graph_at",
    "load",
    "register_custom_op",
]

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview
Shapes: TypeAlias = Mapping[str, Sequence[int]]


@dataclass(frozen=True, slots=True, eq=False)
class Model:
    """A model as its file describes it, seen through one of its signatures or its main subgraph."""

    name: str
    format: str
    module: Module = field(repr=False)
    signature: str | None = None
    code: files.Code | None = None  # of a file for one of the machines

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
            _check_choice("signature", key, self.signatures)
            entry = self.module.signatures[key]
            if sorted(entry.inputs.values()) != list(range(len(entry.graph.inputs))):
                raise GraphError(f"{self.name}: signature {key!r} must name each input once")
        return replace(self, signature=key)

    def save(
        self,
        path: str | os.PathLike[str],
        shapes: Shapes | None = None,
        rounding: str = "litert",
        dialect: str | None = None,
        chip: str | None = None,
        layout: str | None = None,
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

    def blockers(self) -> tuple[str, ...]:
        """Everything that the model needs and nnkiln lacks, a line for each."""
        if self.code and self.code.obstacle:
            return (self.code.obstacle,)
        if not _is_settled(self, None):
            return blockers_for_any_shape(self.graph)
        return layers.find_blockers(self.graph)


class Executable:
    """A compiled model. Several threads may call it at once; if it has state, they take turns."""

    def __init__(
        self,
        model: Model,
        settings: pipeline.Settings,
        state: State | None = None,
        is_settled: bool = True,
    ) -> None:
        """Unless `settings.shapes` are settled, nothing is compiled before the first call."""
        self.model = model
        self._inputs = tuple(
            replace(info, shape=shape)
            for info, shape in zip(model.inputs, settings.shapes, strict=True)
        )
        self._output_names = tuple(info.name for info in model.outputs)
        self._settings = settings
        self._state = state or State()
        self._specialisations: Specialisations | StoredCode
        if model.code and model.code.target == settings.target:
            entered = replace(settings, machine=replace(settings.machine, entry=model.signature))
            self._specialisations = StoredCode(model.code, model.graph, entered)
        else:
            self._specialisations = Specialisations(Remainder(_whole(model)), settings, self._state)
        self._latest: Step | None = None
        self._latest_call: Callable[..., Any] = lambda *_: NotImplemented
        if is_settled:
            self._specialise(settings.shapes)
        elif blockers := model.blockers():
            raise UnsupportedError("the model needs what nnkiln does not support:", blockers)

    def __call__(self, *inputs: Any) -> Any:
        """Run on inputs in the file's order. Returns one fresh array, or a tuple for several."""
        try:
            result = self._latest_call(*inputs)
        except (Error, MemoryError) as error:
            raise _named(error, self.model.name) from None
        return self._convert_and_call(inputs) if result is NotImplemented else result

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Run on inputs by name. Returns the outputs by name."""
        names = [info.name for info in self._inputs]
        if not isinstance(inputs, Mapping) or set(inputs) != set(names):
            given = list(inputs) if isinstance(inputs, Mapping) else f"a {type(inputs).__name__}"
            raise InputError(
                f"{self.model.name}: run() takes a dict with the keys {names}, but got {given}"
            )
        results = self(*(inputs[name] for name in names))
        results = results if isinstance(results, tuple) else (results,)
        return dict(zip(self._output_names, results, strict=True))

    def for_signature(self, key: str | None, shapes: Shapes | None = None) -> Executable:
        """Compile another signature of the same model. The two share their variables."""
        model = self.model.for_signature(key)
        settings = replace(
            self._settings, shapes=_settings(model, self._settings.rounding, shapes).shapes
        )
        with _naming(model.name):
            return Executable(model, settings, self._state, _is_settled(model, shapes))

    def reset(self) -> None:
        """Put every variable back to what it held before the first call."""
        self._state.reset()
        if isinstance(self._specialisations, StoredCode):
            self._specialisations.reset()

    @property
    def arena_bytes(self) -> int | None:
        """The working memory for the latest shapes, on a target that plans it ahead."""
        return self._latest.program.arena_bytes if self._latest else None

    @property
    def output_shapes(self) -> tuple[Shape | None, ...]:
        """For the latest input shapes; None for one that is not known before the model runs."""
        if not self._latest:
            return (None,) * len(self._output_names)
        stage = self._latest.stage
        return tuple(
            None
            if stage.rest or position in stage.sized or stage.graph.outputs[position].type.free_axes
            else stage.graph.outputs[position].shape
            for position in range(len(self._output_names))
        )

    def _convert_and_call(self, inputs: Sequence[object]) -> Any:
        with _naming(self.model.name):
            names = [info.name for info in self._inputs]
            if len(inputs) == 1 and isinstance(inputs[0], Mapping):
                raise InputError("to pass inputs by name, use run()")
            if len(inputs) != len(names):
                raise InputError(
                    f"the model takes one argument for each of its inputs {names}, "
                    f"but got {len(inputs)}"
                )
            arrays = list(map(conform, inputs, self._inputs))
            try:
                call = self._specialise(tuple(array.shape for array in arrays))
            except GraphError as error:
                given = ", ".join(
                    f"{n!r} {list(a.shape)}" for n, a in zip(names, arrays, strict=True)
                )
                raise InputError(f"the model cannot take the shapes {given}: {error}") from None
            result = call(*arrays)
        assert result is not NotImplemented, "a program refused inputs that conform"
        return result

    def _specialise(self, shapes: tuple[Shape, ...]) -> Callable[..., Any]:
        """The function for these shapes, which becomes the one that calls try first."""
        step = self._specialisations.for_shapes(shapes)
        call = caller(self.model.graph, step, self._state)
        self._latest, self._latest_call = step, call
        return call


def load(source: Source, dialect: str | None = None) -> Model:
    """Read a model from a path or from bytes. The format is told from the content.

    So is the nncase release that wrote a .kmodel, unless `dialect` names it.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        name, data, path = "<bytes>", bytes(source), None
    elif isinstance(source, str | os.PathLike):
        path = Path(os.fsdecode(source))
        name, data = path.name, _read_file(path)
    else:
        raise FormatError(f"a model is given as a path or as bytes, not as {type(source).__name__}")
    with _naming(name):
        format, module, code = files.read(data, dialect, path)
    return Model(name, format, module, code=code)


def compile(
    model: Model | Source,
    *,
    target: str = "native",
    threads: int | None = None,
    cpu: str | None = None,
    rounding: str = "litert",
    shapes: Shapes | None = None,
    signature: str | None = None,
    chip: str | None = None,
    strict: bool = False,
    imports: Mapping[str, Callable[..., Any]] | None = None,
    limits: Limits | None = None,
) -> Executable:
    """Compile a model for its stored shapes, or for `shapes`, which maps input names to shapes.

    A call with other sizes on the free axes compiles again. An ONNX file suggests no size for
    them, so without `shapes` the first call compiles.

    `rounding` names the engine whose integers are reproduced. `cpu` defaults to NNKILN_CPU, and
    then to this processor. `threads` is an upper bound for native code, and changes no result.
    With `strict`, native code keeps subnormal numbers, and lets an infinity or a NaN reach only
    the results that depend on it.
    Bytecode runs within `limits`, and `imports` has the functions that it calls, by name.
    `chip` is the one that the target "ascend" simulates.
    """
    _check_choice("target", target, pipeline.TARGETS)
    if threads is not None and not _is_count(threads):
        raise OptionError(f"threads must be None or a positive integer, not {threads!r}")
    if cpu is not None and not isinstance(cpu, str):
        raise OptionError(f"cpu must be None or the name of a processor, not {cpu!r}")
    if cpu is not None and target != "native":
        raise OptionError(f"cpu applies only to the target 'native', not to {target!r}")
    _check_chip(chip, target)
    machine = replace(_machine_options(target, imports, limits), chip=chip)
    cpu = cpu or os.environ.get("NNKILN_CPU") or None
    model = model if isinstance(model, Model) else load(model)
    model = model if signature is None else model.for_signature(signature)
    settings = replace(
        _settings(model, rounding, shapes),
        target=target,
        cpu=cpu,
        strict=bool(strict),
        threads=usable_cores(threads),
        machine=machine,
    )
    with _naming(model.name):
        return Executable(model, settings, is_settled=_is_settled(model, shapes))


def graph_at(
    model: Model, stage: str, *, rounding: str = "litert", shapes: Shapes | None = None
) -> Graph:
    """A model's graph after one of `pipeline.STAGES`."""
    _check_choice("stage", stage, pipeline.STAGES)
    settings = _settings(model, rounding, shapes)
    with _naming(model.name):
        return pipeline.advance(_whole(model), stage, settings)


def export(
    model: Model,
    format: str,
    shapes: Shapes | None,
    rounding: str,
    options: Options,
    layout: str | None = None,
) -> files.Exported:
    """The bytes that `Model.save` writes."""
    settings = _settings(model, rounding, shapes)
    files.check_dialect(options.dialect, format)
    _check_chip(options.chip, TARGET_OF.get(format))
    if layout is not None:
        _check_choice("layout", layout, ("nhwc",))
        if model.format != "onnx":
            raise OptionError(f"layout applies only to ONNX models, not to .{model.format} files")
    with _naming(model.name):
        if model.format == "onnx":
            guessed = [x.name for x in model.inputs if x.is_open and x.name not in (shapes or {})]
            return files.onnx_file(model.module, format, settings, options, layout, guessed)
        if format in TARGET_OF:
            settings = replace(settings, target=TARGET_OF[format], machine=options)
            return files.machine_file(model.graph, model.code, settings)
        graph = _whole(model)
        module = Module(graph) if format in files.LOWERED_FORMATS else model.module
        return files.Exported(
            formats.to_chunks(module, format, settings.shapes if shapes else None, rounding)
        )


def _whole(model: Model) -> Graph:
    if model.code:
        model.code.require_graph()
    return model.graph


def _check_chip(chip: str | None, target: str | None) -> None:
    if chip is not None and target != "ascend":
        raise OptionError("chip applies only to the target 'ascend' and to .tile files")


def _machine_options(
    target: str, imports: Mapping[str, Callable[..., Any]] | None, limits: Limits | None
) -> Options:
    if (imports or limits) and target not in TARGET_OF.values():
        raise OptionError(
            f"imports and limits apply only to bytecode, not to the target {target!r}"
        )
    if imports is not None and not (
        isinstance(imports, Mapping) and all(map(callable, imports.values()))
    ):
        raise OptionError(f"imports must be a dict from names to functions, not {imports!r}")
    if limits is not None and not isinstance(limits, Limits):
        raise OptionError(f"limits must be an nnkiln.Limits, not {limits!r}")
    limits = limits or Limits()
    if not all(
        map(_is_count, (limits.depth, limits.memory, 1 if limits.steps is None else limits.steps))
    ):
        raise OptionError(f"each limit must be a positive integer, but they are {limits}")
    return Options(imports=imports or {}, limits=limits)


@contextlib.contextmanager
def _naming(model_name: str) -> Iterator[None]:
    """Begin the message of any error about the model with the model's name."""
    try:
        yield
    except Error as error:
        _named(error, model_name)
        raise
    except MemoryError as error:
        raise _named(error, model_name) from None


def _named(error: Error | MemoryError, model_name: str) -> Error:
    if isinstance(error, MemoryError):
        return ExecutionError(f"{model_name}: out of memory. {error}".rstrip())
    if not isinstance(error, OptionError):
        error.args = (f"{model_name}: {error}",)
    return error


def _read_file(path: Path) -> bytes:
    try:
        if path.is_char_device():  # Such a device may never end.
            raise FormatError(f"{path}: cannot be read: it is a device")
        return path.read_bytes()
    except OSError as error:
        raise FormatError(f"{path}: cannot be read: {error.strerror}") from None
    except ValueError:
        raise FormatError("a model's path cannot hold NUL; pass its content as bytes") from None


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


def _settings(model: Model, rounding: str, shapes: Shapes | None) -> pipeline.Settings:
    _check_choice("rounding", rounding, layers.ROUNDINGS)
    if shapes is not None and not isinstance(shapes, Mapping):
        raise OptionError(f"shapes must be a dict from input names to shapes, not {shapes!r}")
    infos = {info.name: info for info in model.inputs}
    chosen = {name: info.shape for name, info in infos.items()}
    for name, shape in (shapes or {}).items():
        _check_choice("a name in shapes", name, chosen)
        info, rank = infos[name], len(chosen[name])
        if not (
            isinstance(shape, Collection)
            and (info.unknown_rank or len(shape) == rank)
            and all(_is_count(size, least=0 if info.is_open else 1) for size in shape)
        ):
            sizes = "sizes" if info.unknown_rank else f"{rank} positive integers"
            raise OptionError(
                f"the shape of {name!r} must be {sizes}, such as {chosen[name]}, not {shape!r}"
            )
        chosen[name] = tuple(map(int, shape))
    return pipeline.Settings(tuple(chosen.values()), rounding)


def _is_settled(model: Model, shapes: Shapes | None) -> bool:
    """Whether every input has a shape that the file or the caller means."""
    return all(not info.is_open or info.name in (shapes or {}) for info in model.inputs)


def _check_choice(option: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"{option} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def _is_count(value: object, least: int = 1) -> bool:
    return (
        isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least
    )
