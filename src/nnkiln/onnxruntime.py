"""ONNX Runtime's interface for inference: `import nnkiln.onnxruntime as ort`."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nnkiln import api
from nnkiln.compiled import as_tuple
from nnkiln.errors import FormatError, InputError, OptionError
from nnkiln.ir.types import Array

_PROVIDER = "CPUExecutionProvider"
# Where ONNX's name for an element type is not NumPy's.
_TYPE_NAMES = {"float32": "float", "float64": "double"}


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True)
class SessionOptions:
    """Only `intra_op_num_threads` has an effect. The others tune what nnkiln does not have."""

    intra_op_num_threads: int = 0  # 0 leaves it open
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0


@dataclass(frozen=True, slots=True)
class NodeArg:
    """A free axis has its name in place of a size, or None. An unknown rank is no axes."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True, slots=True)
class ModelMetadata:
    producer_name: str
    domain: str
    description: str
    graph_name: str
    graph_description: str
    custom_metadata_map: dict[str, str]
    version: int = 2**63 - 1  # what ONNX Runtime says of a file that gives none


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: api.Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        target: str = "native",
    ) -> None:
        """The `providers` must allow the processor. `target` is nnkiln's own."""
        _check_providers(providers)
        self._options = SessionOptions() if sess_options is None else sess_options
        if not hasattr(self._options, "intra_op_num_threads"):
            raise OptionError(f"sess_options must be a SessionOptions, not {sess_options!r}")
        self._model = model = api.load(path_or_bytes)
        if model.format != "onnx":
            raise FormatError(f"{model.name} is a .{model.format} model; use nnkiln.compile")
        threads = self._options.intra_op_num_threads or None
        self._run = api.compile(model, target=target, threads=threads)
        self._input_names = dict.fromkeys(info.name for info in model.inputs)
        self._positions = {info.name: n for n, info in enumerate(model.outputs)}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: None = None,
    ) -> list[Array]:
        """No names stand for all the outputs."""
        name, positions = self._model.name, self._positions
        if run_options is not None:
            raise OptionError("run_options are not supported")
        wanted = _listed(output_names)
        if wanted is None or not all(isinstance(y, str) and y in positions for y in wanted):
            raise OptionError(
                f"output_names must be a list from {list(positions)}, not {output_names!r}"
            )
        if not isinstance(input_feed, Mapping) or input_feed.keys() != self._input_names.keys():
            given = list(input_feed) if isinstance(input_feed, Mapping) else type(input_feed)
            raise InputError(
                f"{name}: input_feed must be a dict with the keys {list(self._input_names)}, "
                f"but got {given}"
            )
        returned = self._run(*(input_feed[x] for x in self._input_names))
        results = as_tuple(returned)
        return [results[positions[y]] for y in wanted] if wanted else list(results)

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self._model.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self._model.outputs))

    def get_providers(self) -> list[str]:
        return get_available_providers()

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_modelmeta(self) -> ModelMetadata:
        module = self._model.module
        custom = {key: value.decode(errors="replace") for key, value in module.metadata.items()}
        return ModelMetadata(
            description=module.description,
            graph_name=module.graph.name,
            custom_metadata_map=custom,
            **{name: value for name, value in module.provenance.items() if value is not None},
        )


def get_available_providers() -> list[str]:
    return [_PROVIDER]


def get_device() -> str:
    return "CPU"


def _listed(given: object) -> list[Any] | None:
    """The items of an optional list, read once. None if it is something else."""
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else None


def _check_providers(providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None) -> None:
    listed = _listed(providers)
    names = [each[0] if isinstance(each, tuple) and each else each for each in listed or ()]
    if listed is None or (names and _PROVIDER not in names):
        raise OptionError(f"providers must be a list that includes {_PROVIDER}, not {providers!r}")


def _node_arg(info: api.TensorInfo) -> NodeArg:
    names = dict(enumerate(info.axis_names))
    shape: list[int | str | None] = [
        names.get(axis) or None if axis in info.free_axes else size
        for axis, size in enumerate(info.shape)
    ]
    element = _TYPE_NAMES.get(info.dtype.name, info.dtype.name.replace("_", ""))
    return NodeArg(info.name, f"tensor({element})", shape)
