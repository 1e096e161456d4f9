"""Mutations of TFLite and Circle files, made on the tables that their makers' bindings unpack."""

import copy
import math
import struct

import numpy as np

from fuzz.damage import pick, wild_integer
from fuzz.exercising import WILD_FLOATS
from support.tflite_models import pack, schema, unpack

_SCALES = [0.0, -1.0, math.nan, math.inf, 1e-45, 1e-38, 1e-20, 1e-9, 1e-5, 1, 300, 1e9, 1e20, 3e38]
_TEXTS = [b"", b"a" * 300, b"*/\n#error", b"../x", b"\x1b[2J", b"\xff\0", b'"<b>%s', b"total"]
# The element types that NumPy has, by their codes.
_DTYPES = {0: "f4", 1: "f2", 2: "i4", 3: "u1", 4: "i8", 6: "?", 7: "i2", 8: "c8", 9: "i1", 10: "f8"}
_DTYPES |= {12: "u8", 15: "u4", 16: "u2"}
_MOST_STORED = 1 << 16
_TRIES = 8

mutations = []


def _mutation(weight):
    """Enter `change(file, rng)`, which gives something false if it finds nothing to change."""

    def register(change):
        def mutate(data, rng):
            for _ in range(_TRIES):
                file = unpack(data)
                try:
                    if change(file, rng):
                        return pack(file)
                except (TypeError, OverflowError, struct.error):
                    continue  # The field cannot hold the new value.
            return data if change is any_field else mutations[0](data, rng)

        mutations.extend([mutate] * weight)
        return change

    return register


def _all(file, field):
    return [item for graph in file.subgraphs or () for item in getattr(graph, field) or ()]


def _any(rng, items):
    items = list(items)
    return pick(rng, items) if items else None


def _listed(vector):
    return [] if vector is None else list(np.asarray(vector).tolist())


def _fields(table):
    for name, value in vars(table).items():
        yield table, name
        for inner in value if isinstance(value, list) else [value]:
            if hasattr(inner, "Pack"):
                yield from _fields(inner)


def _changed(value, rng):
    match value:
        case bool():
            return not value
        case int():
            return wild_integer(rng, value)
        case float():
            return float(pick(rng, [*WILD_FLOATS, -value, value * 100, *_SCALES]))
        case bytes() | str():
            return pick(rng, _TEXTS)
        case np.ndarray():
            return _changed(value.tolist(), rng)
        case [_, *_]:
            at = rng.integers(len(value))
            before, item, after = value[:at], value[at], value[at + 1 :]
            if rng.random() < 0.6 and not hasattr(item, "Pack"):
                return [*before, _changed(item, rng), *after]
            return pick(rng, [before + after, [*value, item], [item, *before, *after], []])
    return None


def _change_a_field(table, rng):
    fields = [field for field in _fields(table) if getattr(*field) is not None] if table else []
    if fields:
        owner, name = pick(rng, fields)
        setattr(owner, name, _changed(getattr(owner, name), rng))
    return fields


def _buffer(file, tensor):
    buffers = file.buffers or ()
    if 0 < tensor.buffer < len(buffers) and buffers[tensor.buffer].data is not None:
        return buffers[tensor.buffer]
    return None


def _values(file, tensor):
    """The elements of a plain constant."""
    if not (buffer := _buffer(file, tensor)) or tensor.type not in _DTYPES or tensor.sparsity:
        return None
    dtype = np.dtype(_DTYPES[tensor.type])
    return np.frombuffer(bytes(buffer.data), dtype, len(buffer.data) // dtype.itemsize).copy()


def _store(file, tensor, values):
    with np.errstate(all="ignore"):
        stored = np.ravel(values).astype(_DTYPES[tensor.type])
    _buffer(file, tensor).data = stored.view(np.uint8)


def _reshape(file, tensor, shape):
    """Its data and its scales follow, so that the file is still read."""
    values, parameters = _values(file, tensor), tensor.quantization
    tensor.shape, tensor.shapeSignature = shape, None
    if values is not None and 0 <= math.prod(shape) <= _MOST_STORED:
        _store(file, tensor, np.resize(values, math.prod(shape)))
    if parameters and len(_listed(parameters.scale)) > 1:
        axis = parameters.quantizedDimension
        if 0 <= axis < len(shape) and 0 < shape[axis] <= _MOST_STORED:
            parameters.scale = np.resize(_listed(parameters.scale), shape[axis]).tolist()
            parameters.zeroPoint = _listed(parameters.zeroPoint)[:1] * shape[axis]


@_mutation(4)
def any_field(file, rng):
    return _change_a_field(file, rng)


@_mutation(5)
def option(file, rng):
    if not (operator := _any(rng, _all(file, "operators"))):
        return False
    if custom := _listed(operator.customOptions):
        operator.customOptions = _changed(custom, rng)
        return True
    return _change_a_field(operator.builtinOptions or operator.builtinOptions2, rng)


@_mutation(2)
def quantization_or_sparsity(file, rng):
    tensors = _all(file, "tensors")
    tables = [x.sparsity for x in tensors if x.sparsity] or [x.quantization for x in tensors]
    return _change_a_field(_any(rng, filter(None, tables)), rng)


@_mutation(3)
def extreme_scale(file, rng):
    tables = [x.quantization for x in _all(file, "tensors") if x.quantization]
    if table := _any(rng, (x for x in tables if _listed(x.scale))):
        scale = pick(rng, _SCALES) if rng.random() < 0.5 else 2 ** rng.uniform(-40, 20)
        table.scale = [scale, *_listed(table.scale)[1:]]
    return table


@_mutation(4)
def constant_value(file, rng):
    tensor = _any(rng, (x for x in _all(file, "tensors") if _values(file, x) is not None))
    if not tensor or not len(values := _values(file, tensor)):
        return False
    at = rng.integers(len(values))
    new = (
        pick(rng, WILD_FLOATS) if values.dtype.kind in "fc" else wild_integer(rng, int(values[at]))
    )
    with np.errstate(all="ignore"):
        values[at if rng.random() < 0.7 else ...] = np.array(new).astype(values.dtype)
    _store(file, tensor, values)
    return True


@_mutation(3)
def one_shape(file, rng):
    if tensor := _any(rng, _all(file, "tensors")):
        shape = _listed(tensor.shape)
        others = [[1, *shape], [*shape, 1], shape[1:], [], [1] * 7 + shape, [0, *shape[1:]]]
        _reshape(file, tensor, pick(rng, [*others, *[_changed(shape or [1], rng)] * 4]))
    return tensor


@_mutation(3)
def one_size_everywhere(file, rng):
    tensors = _all(file, "tensors")
    old = _any(rng, (size for x in tensors for size in _listed(x.shape)))
    new = pick(rng, [0, 0, 0, 1, 1, 2, 3, 17, 33, 257, 2**31 - 1])
    for tensor in tensors:
        _reshape(file, tensor, [new if size == old else size for size in _listed(tensor.shape)])
    return old is not None


@_mutation(2)
def element_type(file, rng):
    """Of one tensor, or of all that have it."""
    if not (chosen := _any(rng, tensors := _all(file, "tensors"))):
        return False
    new = pick(rng, [*_DTYPES, 0, 2, 7, 9, int(rng.integers(-8, 24))])
    for tensor in pick(rng, [[chosen], [x for x in tensors if x.type == chosen.type]]):
        values, tensor.type = _values(file, tensor), new
        if values is not None and new in _DTYPES:
            _store(file, tensor, values.real)
    return True


@_mutation(2)
def constant_becomes_input(file, rng):
    graph = _any(rng, file.subgraphs or ())
    tensors = (graph and graph.tensors) or []
    if tensor := _any(rng, (x for x in tensors if x.buffer)):
        tensor.buffer, graph.inputs = 0, [*_listed(graph.inputs), tensors.index(tensor)]
    return tensor


@_mutation(2)
def input_becomes_constant(file, rng):
    graph = _any(rng, file.subgraphs or ())
    if not graph or not graph.tensors or not file.buffers or not (inputs := _listed(graph.inputs)):
        return False
    tensor = graph.tensors[inputs.pop(rng.integers(len(inputs))) % len(graph.tensors)]
    size = math.prod(_listed(tensor.shape))
    if tensor.type not in _DTYPES or not 0 <= size <= _MOST_STORED:
        return False
    graph.inputs, tensor.buffer = inputs, len(file.buffers)
    file.buffers.append(schema().BufferT())
    file.buffers[-1].data = []
    _store(file, tensor, rng.integers(0, 4, size))
    return True


@_mutation(2)
def wiring(file, rng):
    graph = _any(rng, file.subgraphs or ())
    if not graph or not graph.tensors:
        return False
    owner, side = pick(rng, [graph, *(graph.operators or []) * 3]), pick(rng, ["inputs", "outputs"])
    tensors = _listed(getattr(owner, side))
    at, other = rng.integers(len(tensors) + 1), int(rng.integers(-1, len(graph.tensors)))
    tensors[at : at + 1] = pick(rng, [[other], [other], [-1], []])
    setattr(owner, side, tensors)
    return True


@_mutation(1)
def other_operator(file, rng):
    if code := _any(rng, file.operatorCodes or ()):
        code.builtinCode = int(rng.integers(-12, 165))
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    return code


@_mutation(1)
def operator_twice(file, rng):
    """The copy reads the first result of the original."""
    graph = _any(rng, file.subgraphs or ())
    if not graph or not graph.operators or not graph.tensors:
        return False
    again = copy.copy(graph.operators[-1])
    if not (inputs := _listed(again.inputs)) or not (outputs := _listed(again.outputs)):
        return False
    inputs[pick(rng, [0, 0, -1])] = outputs[0]
    again.inputs = inputs
    graph.operators.append(again)
    return True
