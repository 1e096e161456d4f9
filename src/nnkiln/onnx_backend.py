"""ONNX's standard backend interface. The module itself serves as a backend, as its class does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from nnkiln import api
from nnkiln.compiled import as_tuple
from nnkiln.errors import InputError, OptionError, UnsupportedError


class BackendRep(base.BackendRep):
    def __init__(self, executable: api.Executable) -> None:
        self.executable = executable
        names = [info.name for info in executable.model.outputs]
        self._outputs = base.namedtupledict("Outputs", names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list, a dict or the only array. The results go by position and by name."""
        if isinstance(inputs, Mapping):
            return self._outputs(*self.executable.run(inputs).values())
        returned = self.executable(*(inputs if isinstance(inputs, list | tuple) else [inputs]))
        return self._outputs(*as_tuple(returned))


class Backend(base.Backend):
    """Keywords are those of `nnkiln.compile`. Others, such as a test's tolerances, are ignored."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            return cls.supports_device(device) and not _loaded(model).blockers()
        except UnsupportedError:
            return False

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise OptionError(f"device must be 'CPU', not {device!r}")
        options = {
            name: kwargs[name] for name in api.compile.__kwdefaults__ or () if name in kwargs
        }
        return BackendRep(api.compile(_loaded(model), **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """A list of `inputs` has an array for each operand that is present."""
        arrays = _by_name([name for name in node.input if name], inputs)
        declared = [_declared(name, x.dtype, x.shape) for name, x in arrays.items()]
        names = [name for name in node.output if name]
        results = list(map(helper.make_empty_tensor_value_info, names))
        if outputs_info:
            results = [_declared(name, *of) for name, of in zip(names, outputs_info, strict=True)]
        versions = {node.domain: 1, "": kwargs.get("opset_version", onnx.defs.onnx_opset_version())}
        model = helper.make_model(
            helper.make_graph([node], "node", declared, results),
            opset_imports=[helper.make_opsetid(*each) for each in versions.items()],
        )
        return cls.run_model(onnx.shape_inference.infer_shapes(model), arrays, device, **kwargs)


def _loaded(model: onnx.ModelProto | api.Source) -> api.Model:
    return api.load(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)


def _by_name(names: Sequence[str], inputs: Any) -> dict[str, np.ndarray[Any, Any]]:
    if isinstance(inputs, Mapping) and set(inputs) == set(names):
        return {name: np.asarray(inputs[name]) for name in names}
    if not isinstance(inputs, list | tuple) or len(inputs) != len(names):
        raise InputError(f"the node takes a list or a dict with an array for each of {names}")
    return dict(zip(names, map(np.asarray, inputs), strict=True))


def _declared(name: str, dtype: np.dtype[Any], shape: Sequence[int]) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, shape)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
