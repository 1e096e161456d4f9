"""A stand-in for `ai_edge_litert.interpreter` and `tflite_runtime.interpreter`."""

from __future__ import annotations

import enum
import functools
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from nnkiln import pipeline
from nnkiln.api import Executable, Model, load
from nnkiln.compilation import Compilation
from nnkiln.errors import Error
from nnkiln.formats.tflite.tensors import type_name_of
from nnkiln.ir.graph import Node
from nnkiln.ir.module import Module, Numbering
from nnkiln.ir.types import FLOAT32, INT32, Array, DType, Quantization, Shape
from nnkiln.layers.structure.variables import variable_name
from nnkiln.layers.table import core_dtype
from nnkiln.state import State

__all__ = [
    "Interpreter",
    "InterpreterRuntimeError",
    "InterpreterTypeError",
    "InterpreterValueError",
    "OpResolverType",
    "SignatureRunner",
    "load_delegate",
]

Details: TypeAlias = dict[str, Any]

_MOST_COMPILED_SHAPES = 16
_NO_DELEGATES = "nnkiln compiles the whole model itself, and takes no delegates"


class InterpreterValueError(Error, ValueError):
    """Raised where LiteRT raises a ValueError."""


class InterpreterRuntimeError(Error, RuntimeError):
    """Raised where LiteRT raises a RuntimeError."""


class InterpreterTypeError(Error, TypeError):
    """Raised where LiteRT raises a TypeError."""


class OpResolverType(enum.Enum):
    """Whichever is chosen, the results are those of BUILTIN_REF."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


def load_delegate(library: str, options: Mapping[str, Any] | None = None) -> NoReturn:
    raise InterpreterValueError(f"cannot load the delegate {library!r}: {_NO_DELEGATES}")


class Interpreter:
    """Runs a TFLite or Circle model. `allocate_tensors` compiles it for `target`."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Iterable[object] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: enum.Enum = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
        *,
        target: str = "native",
    ) -> None:
        if experimental_delegates:
            raise InterpreterValueError(f"remove experimental_delegates: {_NO_DELEGATES}")
        if getattr(experimental_op_resolver_type, "name", None) not in OpResolverType.__members__:
            raise InterpreterValueError(f"{experimental_op_resolver_type!r} is no OpResolverType")
        if num_threads is not None and not (isinstance(num_threads, int) and num_threads > 0):
            raise InterpreterValueError(f"num_threads must be a positive int, not {num_threads!r}")
        if target not in pipeline.TARGETS:
            raise InterpreterValueError(f"target must be in {[*pipeline.TARGETS]}, not {target!r}")
        self._model, state = _load(model_path, model_content), State()
        settings = pipeline.Settings((), "litert", target, os.environ.get("NNKILN_CPU") or None)
        self._subgraphs = [
            _Subgraph(self._model, numbering, settings, state, experimental_preserve_all_tensors)
            for numbering in self._model.module.numberings
        ]
        self._main = self._subgraphs[0]

    def allocate_tensors(self) -> None:
        self._main.allocate()

    def get_input_details(self) -> list[Details]:
        return list(map(self._main.details, self._main.numbering.inputs))

    def get_output_details(self) -> list[Details]:
        return list(map(self._main.details, self._main.numbering.outputs))

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        subgraph = self._subgraph(subgraph_index)
        return list(map(subgraph.details, range(len(subgraph.numbering.tensors))))

    def num_subgraphs(self) -> int:
        return len(self._subgraphs)

    def set_tensor(self, tensor_index: int, value: ArrayLike) -> None:
        self._main.write(tensor_index, value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        return self._subgraph(subgraph_index).array(tensor_index).copy()

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that returns a view of the tensor's memory."""
        return functools.partial(self._main.view, tensor_index)

    def resize_tensor_input(
        self, input_index: int, tensor_size: ArrayLike, strict: bool = False
    ) -> None:
        """With `strict`, only the axes that are -1 in the shape signature may change."""
        self._main.resize(input_index, tensor_size, strict)

    def invoke(self) -> None:
        self._main.invoke()

    def reset_all_variables(self) -> None:
        """As in LiteRT, this resets variable tensors, but not resource variables."""
        self._main.reset_variables()

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {"inputs": sorted(signature.inputs), "outputs": sorted(signature.outputs)}
            for key, signature in sorted(self._model.module.signatures.items())
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        signatures = self._model.module.signatures
        if signature_key is None and len(signatures) == 1:
            (signature_key,) = signatures
        if signature_key is None or signature_key not in signatures:
            raise InterpreterValueError(
                f"signature_key is {signature_key!r}, but the model has {sorted(signatures)}"
            )
        signature = signatures[signature_key]
        subgraph = next(each for each in self._subgraphs if each.numbering.graph is signature.graph)
        numbering = subgraph.numbering
        inputs = {name: numbering.inputs[at] for name, at in sorted(signature.inputs.items())}
        outputs = {name: numbering.outputs[at] for name, at in sorted(signature.outputs.items())}
        return SignatureRunner(subgraph, inputs, outputs)

    def _subgraph(self, index: int) -> _Subgraph:
        return self._subgraphs[_checked_index(index, len(self._subgraphs), "subgraph")]


class SignatureRunner:
    """Runs one signature, for whatever shapes its inputs have. It shares the model's variables."""

    def __init__(
        self, subgraph: _Subgraph, inputs: Mapping[str, int], outputs: Mapping[str, int]
    ) -> None:
        self._subgraph, self._inputs, self._outputs = subgraph, inputs, outputs

    def __call__(self, /, **inputs: ArrayLike) -> dict[str, Array]:
        subgraph = self._subgraph
        if inputs.keys() != self._inputs.keys():
            raise InterpreterValueError(f"the signature takes {[*self._inputs]}, not {[*inputs]}")
        arrays = {self._inputs[name]: _as_array(value) for name, value in inputs.items()}
        for index, array in arrays.items():
            subgraph.resize(index, array.shape, strict=False)
        subgraph.allocate()
        for index, array in arrays.items():
            subgraph.write(index, array)
        subgraph.invoke()
        return {name: subgraph.array(index).copy() for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._subgraph.details(index) for name, index in self._inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._subgraph.details(index) for name, index in self._outputs.items()}


class _Subgraph:
    """The tensors of a subgraph by their numbers, and its compiled code."""

    def __init__(
        self,
        model: Model,
        numbering: Numbering,
        settings: pipeline.Settings,
        state: State,
        preserves_all: bool,
    ) -> None:
        self.numbering = numbering
        graph, tensors = numbering.graph, numbering.tensors
        producers = {y: node for node in graph.nodes for y in node.outputs}
        self._producers = {i: producers[x] for i, x in enumerate(tensors) if x in producers}
        self._variables = {
            i: variable_name(node) for i, node in self._producers.items() if node.op == "VARIABLE"
        }
        preserved = [i for i in self._producers if preserves_all and not tensors[i].dtype.hasobject]
        self._results = [
            i for i in dict.fromkeys((*numbering.outputs, *preserved)) if i not in self._variables
        ]
        graph = replace(graph, outputs=tuple(tensors[i] for i in self._results))
        model = replace(model, module=Module(graph))
        self._name, self._state = model.name, state

        @functools.lru_cache(_MOST_COMPILED_SHAPES)
        def compiled(shapes: tuple[Shape, ...]) -> Executable:
            return Executable(Compilation(model, replace(settings, shapes=shapes), state))

        self._compiled = compiled
        self._executable: Executable | None = None
        self._shapes = [x.shape for x in tensors]
        self._arrays: dict[int, Array] = {}
        self._viewed: set[int] = set()

    def allocate(self) -> None:
        if self._executable:
            return
        inputs, kept = self.numbering.inputs, self._arrays
        self._arrays, self._viewed = {}, set()
        try:
            executable = self._compiled(tuple(self._shapes[i] for i in inputs))
            for index, shape in zip(self._results, executable.output_shapes, strict=True):
                if shape is not None:
                    self._shapes[index] = shape
                    self._arrays[index] = self._zeros(index)
            self._arrays.update({i: kept[i] if i in kept else self._zeros(i) for i in inputs})
        except (Error, MemoryError) as error:
            self._arrays.clear()
            raise InterpreterRuntimeError(f"{self._name}: {error}") from error
        self._executable = executable
        self.reset_variables()

    def invoke(self) -> None:
        if not self._executable:
            raise InterpreterRuntimeError("the model is not ready; call allocate_tensors() first")
        arrays = self._arrays
        try:
            results = self._executable(*[arrays[index] for index in self.numbering.inputs])
        except Error as error:
            raise InterpreterRuntimeError(str(error)) from error
        results = results if isinstance(results, tuple) else (results,)
        for index, result in zip(self._results, results, strict=True):
            if index in self._viewed and arrays[index].shape == result.shape:
                arrays[index][...] = result
            else:
                arrays[index], self._shapes[index] = result, result.shape

    def reset_variables(self) -> None:
        self._state.reset(self._variables.values())

    def resize(self, index: int, sizes: ArrayLike, strict: bool) -> None:
        index = _checked_index(index, len(self._shapes), "tensor", InterpreterRuntimeError)
        tensor, array = self.numbering.tensors[index], _as_array(sizes, INT32)
        if array.ndim != 1:
            raise InterpreterValueError(f"a shape is a list of sizes, not {sizes!r}")
        shape, old = tuple(array.tolist()), self._shapes[index]
        refusal = f"{self._label(index)} cannot be resized from {list(old)} to {list(shape)}"
        if shape == old:
            return
        if tensor.data is not None or index in self._variables or min(shape, default=0) < 0:
            raise InterpreterRuntimeError(refusal)
        fixed = (axis for axis in range(len(old)) if axis not in tensor.type.free_axes)
        if strict and (len(shape) != len(old) or any(shape[axis] != old[axis] for axis in fixed)):
            raise InterpreterRuntimeError(f"{refusal}: strict=True lets only free axes change")
        self._shapes[index], self._executable = shape, None
        self._arrays.pop(index, None)

    def write(self, index: int, value: ArrayLike) -> None:
        destination, array = self.array(index), _as_array(value)
        if not destination.flags.writeable:
            raise InterpreterValueError(f"{self._label(index)} is a constant")
        if array.dtype.newbyteorder("=") != destination.dtype or array.shape != destination.shape:
            raise InterpreterValueError(
                f"{self._label(index)} is {destination.dtype.name} {list(destination.shape)}, "
                f"but the value is {array.dtype.name} {list(array.shape)}"
            )
        destination[...] = array

    def view(self, index: int) -> Array:
        array = self.array(index)
        self._viewed.add(index)
        return array.view()

    def array(self, index: int) -> Array:
        index = _checked_index(index, len(self._shapes), "tensor")
        if index in self._arrays:
            return self._arrays[index]
        if (data := self.numbering.tensors[index].data) is not None:
            return np.broadcast_to(data, data.shape)  # a view that cannot be written
        if self._executable and self._variables.get(index) in self._state.arrays:
            return self._state.arrays[self._variables[index]]
        if not self._executable:
            remedy = "call allocate_tensors() first"
        elif index in self._results or index in self._variables:
            remedy = "call invoke() first"
        else:
            remedy = "intermediate results are kept only with experimental_preserve_all_tensors"
        raise InterpreterValueError(f"{self._label(index)} has no data; {remedy}")

    def details(self, index: int) -> Details:
        tensor, shape = self.numbering.tensors[index], self._shapes[index]
        free_axes, node = tensor.type.free_axes, self._producers.get(index)
        signature = [-1 if axis in free_axes else size for axis, size in enumerate(tensor.shape)]
        quantization = tensor.type.quantization or Quantization((), ())
        scales, zero_points = quantization.scales, quantization.zero_points
        attrs = node.attrs if node and node.op == "BLOCKWISE_CONSTANT" else {}
        return {
            "name": tensor.name,
            "index": index,
            "shape": np.array(shape, INT32),
            "shape_signature": np.array(signature if free_axes else shape, INT32),
            "dtype": _scalar_type(attrs.get("stored_type", tensor.dtype)),
            "quantization": (scales[0], zero_points[0]) if len(scales) == 1 else (0.0, 0),
            "quantization_parameters": {
                "scales": np.array(scales, FLOAT32),
                "zero_points": np.array(zero_points).astype(INT32),
                "quantized_dimension": quantization.axis,
                "block_size": attrs.get("block_size", 0),
            },
            "sparsity_parameters": _sparsity(node) if node and node.op == "SPARSE_CONSTANT" else {},
        }

    def _zeros(self, index: int) -> Array:
        return np.zeros(self._shapes[index], self.numbering.tensors[index].dtype)

    def _label(self, index: int) -> str:
        return f"tensor {index} ({self.numbering.tensors[index].name!r})"


def _load(path: str | os.PathLike[str] | None, content: bytes | None) -> Model:
    if not (source := path or content) or (path and content):
        raise InterpreterValueError("give either model_path or model_content")
    if path and not isinstance(path, str | bytes | os.PathLike):
        raise InterpreterTypeError(f"model_path must be a path, not {type(path).__name__}")
    if content and not isinstance(content, bytes | bytearray | memoryview):
        raise InterpreterTypeError(f"model_content must be bytes, not {type(content).__name__}")
    try:
        return load(os.fsdecode(path) if path else source)
    except Error as error:
        raise InterpreterValueError(str(error)) from error


def _checked_index(
    index: int, count: int, noun: str, error: type[Error] = InterpreterValueError
) -> int:
    if not isinstance(index, int | numbers.Integral):
        raise InterpreterTypeError(f"a {noun} is given by its index, not by {index!r}")
    if not 0 <= index < count:
        raise error(f"there is no {noun} {index}; the last is {count - 1}")
    return int(index)


def _as_array(value: ArrayLike, dtype: DType | None = None) -> Array:
    try:
        return np.asarray(value, dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise InterpreterValueError(f"the value cannot be made into an array: {error}") from None


def _scalar_type(dtype: DType) -> type:
    if dtype.hasobject:
        return np.bytes_ if type_name_of(dtype) == "STRING" else np.object_
    scalar_type: type = (dtype if dtype.kind == "c" else core_dtype(dtype)).type
    return scalar_type


def _sparsity(node: Node) -> Details:
    vectors = (np.array(x.data, INT32) for x in node.inputs[1:])
    levels = [
        {"format": 0, "dense_size": size}
        if size is not None
        else {"format": 1, "array_segments": next(vectors), "array_indices": next(vectors)}
        for size in node.attrs["dense_sizes"]
    ]
    orders = (name for name in ("traversal_order", "block_map") if node.attrs[name])
    return {**{name: np.array(node.attrs[name], INT32) for name in orders}, "dim_metadata": levels}
