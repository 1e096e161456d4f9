"""Small TFLite and Circle files: each family of layer cases, and what no single operator has."""

import functools

import numpy as np

from support.layer_cases import FAMILIES
from support.subgraphs import Body, counted_loop, file_of, int32, starting_at
from support.tflite_models import Signature, Tensor, const, is_circle, model, pack, schema, unpack

_CIRCLE_TYPES = ("float32", "uint8", "int16")
_COPIES_OF_A_STRUCTURE = 8  # so that they are not lost among the operators


def layer_seeds(circle):
    """For Circle, its own operators, and some that it shares with TFLite."""
    files = [data for data in _operators() if is_circle(data) == circle]
    if circle:
        shared = [family.case(0) for family in FAMILIES[::3] if family.variant in _CIRCLE_TYPES]
        files = files * 4 + [model([case.operator], circle=True) for case in shared]
    structures = [make(circle=circle) for make in (_loop, _branch, _variable, _network, _dynamic)]
    return files + structures * _COPIES_OF_A_STRUCTURE


@functools.cache
def _operators():
    return [family.case(0).data for family in FAMILIES]


def _floats(*shape):
    return const(np.random.default_rng(shape).normal(size=shape), "float32")


def _loop(**options):
    main = Body(Tensor("float32", (2, 4)))

    def step(body, index, x):
        return [body.op("ADD", [x, body.op("GATHER", [_floats(3, 4), index], shape=(4,))])]

    subgraphs, (y,) = counted_loop(main, const(3, "int32"), main.inputs, step)
    return file_of(main.giving(y), *subgraphs, **options)


def _branch(**options):
    main = Body(Tensor("bool"), Tensor("int32", (3,)))
    then, otherwise = Body(Tensor("int32", (3,))), Body(Tensor("int32", (3,)))
    (y,) = main.branch(main.inputs[0], main.inputs[1:], [Tensor("int32", (3,))])
    product = then.op("MUL", [*then.inputs, int32(1, 2, 3)])
    subgraphs = then.giving(product), otherwise.giving(*otherwise.inputs)
    return file_of(main.giving(y), *subgraphs, **options)


def _variable(**options):
    main, other = Body(Tensor("int32", (2,))), Body(Tensor("int32", (2,)))
    main.ops("CALL_ONCE", [], [], "CallOnce", init_subgraph_index=1)
    y, z = (body.add_to_variable(body.inputs[0]) for body in (main, other))
    signatures = {
        "first": Signature({"x": main.inputs[0]}, {"y": y}),
        "second": Signature({"x": other.inputs[0]}, {"z": z}, 2),
    }
    subgraphs = starting_at(int32(5, 6)), other.giving(z)
    return file_of(main.giving(y), *subgraphs, signatures=signatures, **options)


def _network(**options):
    main = Body(Tensor("float32", (1, 4, 4, 2), name="image", free_axes=(0,)))
    steps = {"stride_h": 1, "stride_w": 1}
    operands = [*main.inputs, _floats(3, 3, 3, 2), _floats(3)]
    x = main.op("CONV_2D", operands, shape=(1, 4, 4, 3), kind="Conv2D", **steps)
    x = main.op("ADD", [main.op("RELU", [x]), x])
    x = main.op("MAX_POOL_2D", [x], kind="Pool2D", filter_height=2, filter_width=2, **steps)
    x = main.op("MEAN", [x, int32(1, 2)], shape=(1, 3), kind="Reducer")
    x = main.op("FULLY_CONNECTED", [x, _floats(2, 3), None], shape=(1, 2), kind="FullyConnected")
    y = main.op("SOFTMAX", [x], kind="Softmax", beta=1.0)
    signatures = {"serve": Signature({"x": main.inputs[0]}, {"y": y})}
    file = unpack(file_of(main.giving(y), signatures=signatures, **options))
    entry = schema().MetadataT()
    entry.name, entry.buffer = "min_runtime_version", 1
    file.metadata = [entry]
    return pack(file)


def _dynamic(**options):
    main = Body(Tensor("int32", (5,)))
    mask = main.op("GREATER", [*main.inputs, const(0, "int32")], "bool")
    places = main.op("WHERE", [mask], "int64", (1, 1))
    y = main.op("GATHER_ND", [*main.inputs, places], shape=(1,))
    return file_of(main.giving(main.op("ADD", [y, y])), **options)
