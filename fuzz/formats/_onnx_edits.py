"""Changes to an ONNX model that leave it a well-formed protocol buffer.

Each takes a model and a generator, and changes the model in place. One that finds nothing to change
raises IndexError.
"""

import functools
import math

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from nnkiln.formats.onnx import operators  # noqa: F401 - it fills the table
from nnkiln.formats.onnx.schema import ELEMENT_TYPES
from nnkiln.formats.onnx.translation import ONNX_OPS

SMALL = [-3, -2, -1, -1, 0, 0, 0, 1, 1, 1, 2, 2, 3, 4, 5, 7]
WILD = [-(2**63), -(2**31) - 1, -(2**31), -100, 33, 64, 255, 2**31 - 1, 2**31, 2**32, 2**63 - 1]
REALS = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 1e-45, 1e-20, 1e20, 3e38, math.inf, -math.inf, math.nan]
SIZES = [0, 1, 1, 2, 3, 4, 5, 8, 17]
USUAL_TYPES = [1, 1, 2, 3, 5, 6, 7, 7, 9, 10, 11, 12, 13, 16]
WORDS = """ NOTSET VALID SAME_UPPER SAME_LOWER constant edge reflect wrap nearest linear cubic none
add mul max min mean sum avg zeros border reflection half_pixel align_corners asymmetric
tf_crop_and_resize not_larger not_smaller floor ceil forward reverse bidirectional Relu Tanh Affine
LEFT RIGHT DCR CRD tanh ii->i ...i,...i ij,jk->ikk i...j->... -> , é\0"""


def integer(rng):
    return rng.choice(SMALL if rng.random() < 0.8 else WILD)


def word(rng):
    return rng.choice(WORDS.replace("\n", " ").split(" ")).encode()


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def bodies(model):
    return [each for top in (model.graph, *model.functions) for each in graphs(top)]


def nodes(model):
    return [node for body in bodies(model) for node in body.node]


def tensors(model):
    attributes = (each for node in nodes(model) for each in node.attribute)
    return [*model.graph.initializer, *(each.t for each in attributes if each.HasField("t"))]


def names(model):
    stored = (x.name for x in (*model.graph.input, *model.graph.initializer))
    return ["", *stored, *(name for node in nodes(model) for name in node.output)]


def edit_list(items, rng, fresh):
    """Of a list, or a repeated field of numbers or strings."""
    values, at = list(items), rng.randrange(len(items) + 1)
    before, after = values[:at], values[at + 1 :]
    at = min(at, len(values) - 1)
    replaced = [fresh() if i == at else each for i, each in enumerate(values)]
    ways = [
        *[replaced] * 4,
        [fresh() for _ in values],
        [fresh()] * len(values),
        before + after,
        [*values, fresh()],
        before,
        values[::-1],
    ]
    items[:] = rng.choice(ways)


def fill(attribute, rng):
    makers = {
        AttributeProto.INTS: (attribute.ints, lambda: integer(rng)),
        AttributeProto.FLOATS: (attribute.floats, lambda: rng.choice(REALS)),
        AttributeProto.STRINGS: (attribute.strings, lambda: word(rng)),
    }
    if attribute.type in makers:
        items, fresh = makers[attribute.type]
        if not items:
            items.extend(fresh() for _ in range(rng.choice([1, 2, 2, 4])))
        edit_list(items, rng, fresh)
    elif attribute.type == AttributeProto.TENSOR:
        attribute.t.CopyFrom(fresh_tensor(rng, ""))
    else:
        attribute.i, attribute.f, attribute.s = integer(rng), rng.choice(REALS), word(rng)


def fresh_tensor(rng, name):
    shape = [rng.choice(SIZES[:-1]) for _ in range(rng.choice([0, 0, 1, 1, 1, 2, 3]))]
    values = np.array([rng.choice(SMALL) for _ in range(math.prod(shape))]).reshape(shape)
    return numpy_helper.from_array(values.astype(dtype_of(element(rng))), name)


def element(rng):
    return rng.choice(USUAL_TYPES if rng.random() < 0.85 else list(ELEMENT_TYPES))


def dtype_of(code):
    is_number = code != TensorProto.STRING and code in helper.get_all_tensor_dtypes()
    return helper.tensor_dtype_to_np_dtype(code if is_number else TensorProto.FLOAT)


def store(tensor, array):
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(array), tensor.name))


def array_of(tensor):
    try:
        return numpy_helper.to_array(tensor).astype(dtype_of(tensor.data_type))
    except Exception as error:  # An earlier change has spoiled it.
        raise IndexError from error


def resize(tensor, shape):
    array = array_of(tensor)
    store(tensor, np.resize(array, shape) if array.size else np.ones(shape, array.dtype))


@functools.cache
def schema_attributes(op):
    found = {}
    for schema in schemas():
        if schema.name == op:
            found |= {name: int(each.type) for name, each in schema.attributes.items()}
    return sorted(found.items())


@functools.cache
def schemas():
    return onnx.defs.get_all_schemas_with_history()


def attribute_value(model, rng):
    fill(rng.choice([each for node in nodes(model) for each in node.attribute]), rng)


def new_attribute(model, rng):
    node = rng.choice(nodes(model))
    name, kind = rng.choice(schema_attributes(node.op_type))
    present = [each for each in node.attribute if each.name == name]
    fill(present[0] if present else node.attribute.add(name=name, type=kind), rng)


def attribute_kind(model, rng):
    node = rng.choice(nodes(model))
    attribute = rng.choice(node.attribute)
    match rng.randrange(5):
        case 0:
            node.attribute.remove(attribute)
        case 1:
            attribute.name = rng.choice(["opset", "captured", "stated_opset", "body", "value", ""])
        case 2:
            attribute.ref_attr_name = rng.choice(["by", "factor", attribute.name])
        case _:
            attribute.type = rng.randrange(15)
            fill(attribute, rng)


def tensor_values(model, rng):
    tensor = rng.choice(tensors(model))
    array = array_of(tensor)
    is_real = array.dtype.kind not in "iub"
    values = array.ravel().astype(np.float64 if is_real else np.int64).tolist()
    edit_list(values, rng, lambda: rng.choice(REALS) if is_real else integer(rng))
    edited = np.array(values, np.float64 if is_real else np.int64).astype(array.dtype)
    store(tensor, edited.reshape(array.shape) if edited.size == array.size else edited)


def tensor_shape(model, rng):
    tensor = rng.choice(tensors(model))
    shape = list(array_of(tensor).shape)
    edit_list(shape, rng, lambda: rng.choice(SIZES[:-1]))
    resize(tensor, shape)


def tensor_type(model, rng):
    tensor = rng.choice(tensors(model))
    store(tensor, array_of(tensor).astype(dtype_of(element(rng))))


def tensor_storage(model, rng):
    """Sizes and types that the data does not match, other files, and sparse forms."""
    tensor = rng.choice(tensors(model))
    match rng.randrange(4):
        case 0:
            edit_list(tensor.dims, rng, lambda: integer(rng))
        case 1:
            tensor.data_type = rng.randrange(30)
        case 2:
            tensor.data_location = TensorProto.EXTERNAL
            places = ["weights.bin", "model.onnx", "", ".", "missing", "a\0b", "x" * 300]
            tensor.external_data.add(key="location", value=rng.choice(places))
            for key in rng.sample(["offset", "length"], rng.randrange(3)):
                tensor.external_data.add(key=key, value=str(rng.choice([integer(rng), "", "1e3"])))
        case 3:
            sparse = model.graph.sparse_initializer.add(dims=tensor.dims)
            sparse.values.CopyFrom(tensor)
            resize(sparse.values, [2])
            shape = rng.choice([[2], [2, len(tensor.dims)], [2, 1], []])
            store(sparse.indices, np.resize([rng.randrange(2), integer(rng)], shape))


def input_shape(model, rng):
    shape = rng.choice(model.graph.input).type.tensor_type.shape
    sizes = [dim.dim_value for dim in shape.dim]
    edit_list(sizes, rng, lambda: rng.choice(SIZES))
    del shape.dim[:]
    for size in sizes:
        shape.dim.add(dim_value=size)


def open_shape(model, rng):
    tensor = rng.choice(model.graph.input).type.tensor_type
    if rng.random() < 0.3:
        tensor.ClearField("shape")
    else:
        rng.choice(tensor.shape.dim).dim_param = rng.choice(["n", "m"])


def every_size(model, rng):
    """One size becomes another wherever it is, so that the operands go on fitting each other."""
    dims = [dim for x in model.graph.input for dim in x.type.tensor_type.shape.dim]
    old, new = rng.choice(dims).dim_value, rng.choice([0, *SIZES])
    for dim in dims:
        if dim.dim_value == old:
            dim.dim_value = new
    for tensor in model.graph.initializer:
        resize(tensor, [new if size == old else size for size in array_of(tensor).shape])


def every_type(model, rng):
    ends = [x.type.tensor_type for x in (*model.graph.input, *model.graph.output)]
    old, new = rng.choice(ends).elem_type, element(rng)
    for end in ends:
        if end.elem_type == old:
            end.elem_type = new
    for tensor in tensors(model):
        if tensor.data_type == old:
            store(tensor, array_of(tensor).astype(dtype_of(new)))


def declared_type(model, rng):
    end = rng.choice([*model.graph.input, *model.graph.input, *model.graph.output])
    end.type.tensor_type.elem_type = rng.choice([0, element(rng), element(rng)])


def to_input(model, rng):
    """What was a constant, such as a shape or an index, is then given at run time."""
    tensor = rng.choice(model.graph.initializer)
    model.graph.input.append(
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
    )
    model.graph.initializer.remove(tensor)


def to_constant(model, rng):
    x = rng.choice(model.graph.input)
    shape = [dim.dim_value for dim in x.type.tensor_type.shape.dim]
    values = np.resize([rng.choice(SMALL) for _ in range(5)], shape)
    array = values.astype(dtype_of(x.type.tensor_type.elem_type))
    model.graph.initializer.append(numpy_helper.from_array(array, x.name))


def operands(model, rng):
    node = rng.choice(nodes(model))
    edit_list(node.input, rng, lambda: rng.choice(names(model)))


def new_operand(model, rng):
    node, name = rng.choice(nodes(model)), f"new{len(model.graph.initializer)}"
    model.graph.initializer.append(fresh_tensor(rng, name))
    edit_list(node.input, rng, lambda: name)


def results(model, rng):
    node = rng.choice(nodes(model))
    edit_list(node.output, rng, lambda: rng.choice(["", "extra", "extra", *names(model)]))
    if "extra" in node.output:
        model.graph.output.add(name="extra")


def interface(model, rng):
    graph = rng.choice(list(graphs(model.graph)))
    ends = rng.choice([graph.input, graph.output, graph.output])
    match rng.randrange(3):
        case 0:
            ends.remove(rng.choice(ends))
        case 1:
            ends.add(name=rng.choice(names(model)))
        case 2:
            rng.choice(ends).name = rng.choice(names(model))


def operator(model, rng):
    node = rng.choice(nodes(model))
    fitting = [op for op, row in ONNX_OPS.items() if len(row.operands) >= len(node.input)]
    own = [f"{each.domain}.{each.name}" for each in model.functions] * 50
    node.domain, _, node.op_type = rng.choice(sorted(fitting) + own).rpartition(".")
    if node.domain not in (each.domain for each in model.opset_import):
        model.opset_import.add(domain=node.domain, version=1)
    untyped_outputs(model, rng)


def following_operator(model, rng):
    """So that a result also meets the operators that fuse with it, or that need its size."""
    y = rng.choice(model.graph.output)
    unary = ["Shape", "Size", "NonZero", "Transpose", "Neg", "ReduceMax", "Flatten", "Squeeze"]
    op = rng.choice([*unary, "ConstantOfShape", "SequenceConstruct", "Optional", "ArgMax"])
    model.graph.node.append(helper.make_node(op, [y.name], [f"{y.name}+"]))
    y.CopyFrom(helper.make_empty_tensor_value_info(f"{y.name}+"))


def inside_branch(model, rng):
    """The whole graph becomes both branches of an If."""
    graph = model.graph
    outputs = [y.name for y in graph.output]
    branch = helper.make_graph(graph.node, "branch", [], graph.output)
    graph.input.append(helper.make_tensor_value_info("taken", TensorProto.BOOL, []))
    del graph.node[:]
    graph.node.append(
        helper.make_node("If", ["taken"], outputs, then_branch=branch, else_branch=branch)
    )


def untyped_outputs(model, rng):
    for y in model.graph.output:
        y.ClearField("type")


def opset(model, rng):
    rng.choice(model.opset_import).version = rng.choice([integer(rng), *range(7, 30)])


# Each with how often it is chosen.
EDITS = {
    attribute_value: 8, new_attribute: 8, attribute_kind: 2,
    tensor_values: 8, tensor_shape: 4, tensor_type: 3, tensor_storage: 1,
    input_shape: 6, open_shape: 1, every_size: 5, every_type: 4, declared_type: 2,
    to_input: 3, to_constant: 3,
    operands: 3, new_operand: 3, results: 2, interface: 1,
    operator: 4, following_operator: 1, inside_branch: 1, untyped_outputs: 1, opset: 3,
}  # fmt: skip
