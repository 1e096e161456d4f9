"""Expands the operators that ONNX defines in terms of others, where they have no translator.

The definitions come from the `onnx` package, which is imported only for such an operator.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from nnkiln.errors import FormatError, GraphError, UnsupportedError
from nnkiln.formats.onnx.reader import PREFIX, attribute_array, read_function
from nnkiln.formats.onnx.translation import Translation
from nnkiln.ir.graph import ABSENT, Graph, Node
from nnkiln.layers.scope import STRUCTURAL_OPS, Scope, identity, structural

OpSchema: TypeAlias = Any  # The stubs of `onnx` lack what a schema says of functions.

# Each refuses an attribute of another kind.
_ATTRIBUTE_GETTERS: dict[str, Callable[[Translation, str], object]] = {
    "INT": Translation.integer,
    "INTS": Translation.integers,
    "FLOAT": Translation.real,
    "FLOATS": Translation.reals,
    "STRING": Translation.text,
    "STRINGS": Translation.texts,
}


def enter_functions(graph: Graph) -> None:
    """Make the graph's functions known to the lowering. Its other unknown ops stay blockers."""
    for op in {node.op for node in graph.walk()} - STRUCTURAL_OPS.keys():
        name = op.removeprefix(PREFIX)
        if name != op and "." not in name and name in function_names():
            structural(op)(expand_function)


@functools.cache
def function_names() -> frozenset[str]:
    import onnx.defs

    schemas = onnx.defs.get_all_schemas_with_history()
    return frozenset(each.name for each in schemas if not each.domain and _versions(each))


def expand_function(scope: Scope, node: Node) -> None:
    body = _body(Translation(scope, node))
    enter_functions(body)
    lacking = {each.op for each in body.walk()} - STRUCTURAL_OPS.keys()
    if lacking:
        raise UnsupportedError(f"through the operator {', '.join(sorted(lacking))}")
    following = functools.partial(identity, outputs=node.outputs, origin=node.origin)
    scope.splice(body, [x for x in node.inputs if x is not ABSENT], following)


def _body(t: Translation) -> Graph:
    import onnx

    name = t.node.op.removeprefix(PREFIX)
    try:
        schema: OpSchema = onnx.defs.get_schema(name, max(t.opset, 0))
    except onnx.defs.SchemaError:
        raise GraphError(f"opset {t.opset} has no such operator") from None
    if not (versions := _versions(schema)):
        raise UnsupportedError(f"of opset {t.opset}")
    # An operator can be older than its definition as a function.
    version = max((each for each in versions if each <= t.opset), default=min(versions))
    rejections = onnx.checker.ValidationError, onnx.shape_inference.InferenceError
    try:
        call = _checked_call(t, schema)
        types = [_type_of(t, position) for position in range(len(t.node.inputs))]
        if version in schema.context_dependent_function_opset_versions:
            data = schema.get_context_dependent_function_with_opset_version(version, call, types)
        else:
            data = schema.get_function_with_opset_version(version)
    except (*rejections, RuntimeError, ValueError, TypeError) as error:
        raise GraphError(str(error).partition("\n")[0]) from None
    if not data:
        raise UnsupportedError("with these operands and attributes")
    declared = schema.attributes.values()
    defaults = [each.default_value.SerializeToString() for each in declared]
    try:
        return read_function(data, t.node, {"": version}, filter(None, defaults))
    except FormatError as error:
        raise GraphError(str(error)) from None


def _checked_call(t: Translation, schema: OpSchema) -> bytes:
    """The node as ONNX spells it. What builds a body relies on its being valid."""
    import onnx

    node = t.node
    inputs = ["" if x is ABSENT else f"x{i}" for i, x in enumerate(node.inputs)]
    outputs = [f"y{i}" if y.name else "" for i, y in enumerate(node.outputs)]
    call = onnx.helper.make_node(schema.name, inputs, outputs)
    for name in node.attrs.keys() & schema.attributes.keys():
        kind = schema.attributes[name].type
        if kind.name == "TENSOR":
            value: Any = onnx.numpy_helper.from_array(attribute_array(node.attrs[name]))
        elif kind.name in _ATTRIBUTE_GETTERS:
            value = _ATTRIBUTE_GETTERS[kind.name](t, name)
        else:
            raise UnsupportedError(f"with the attribute {name}")
        call.attribute.append(onnx.helper.make_attribute(name, value, attr_type=kind.value))
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": t.opset}
    onnx.checker.check_node(call, context)
    return bytes(call.SerializeToString())


def _type_of(t: Translation, position: int) -> bytes:
    import onnx

    if t.node.inputs[position] is ABSENT:
        return b""
    x = t.scope.tensor(t.node.inputs[position])
    code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    return bytes(onnx.helper.make_tensor_type_proto(code, x.shape).SerializeToString())


def _versions(schema: OpSchema) -> list[int]:
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]
