"""Small files that ask for more than a default limit allows, and models that loop for ever."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from support import onnx_models
from support.onnx_text import parsed
from support.subgraphs import Body, copies, file_of, int32
from support.tflite_models import Tensor, const

OWN = '<domain: "own", opset_import: ["": 21, "own": 1]>'
NEARLY_4_GB = 10**9  # float32 elements


def tflite_negation(shape, layers=1):
    main = Body(y := Tensor("float32", shape))
    for _ in range(layers):
        y = main.op("NEG", [y])
    return file_of(main.giving(y))


def onnx_negation(shape, layers=1):
    nodes = " ".join(f"t{i + 1} = Neg(t{i})" for i in range(layers))
    sizes = ",".join(map(str, shape))
    return _onnx(f"g (float[{sizes}] t0) => (float[{sizes}] t{layers}) {{ {nodes} }}")


def tflite_sums(size):
    """Three results of that size."""
    main = Body(x := Tensor("float32", (size,)))
    return file_of(main.giving(*(main.op(op, [x]) for op in ("NEG", "ABS", "FLOOR"))))


def onnx_sums(size):
    outputs = ", ".join(f"float[{size}] {name}" for name in "abc")
    return _onnx(f"g (float[{size}] x) => ({outputs}) {{ a = Neg(x) b = Abs(x) c = Floor(x) }}")


def tflite_doubling(times):
    """A constant is joined to itself again and again."""
    main, y = Body(x := Tensor("float32", (1,))), const(np.arange(1024), "float32")
    for _ in range(times):
        y = main.concat(y, y, shape=(2 * y.shape[0],))
    return file_of(main.giving(main.op("ADD", [y, x])))


def onnx_doubling(times):
    nodes = [helper.make_node("Concat", [f"t{i}"] * 2, [f"t{i + 1}"], axis=0) for i in range(times)]
    nodes.append(helper.make_node("Add", [f"t{times}", "x"], ["y"]))
    inputs, stored = {"x": np.zeros(1, np.float32)}, {"t0": np.arange(1024, dtype=np.float32)}
    return onnx_models.model(nodes, inputs, ["y"], stored).SerializeToString()


def onnx_sparse(size):
    built = parsed(f"g (float[1] x) => (float[{size}] y) {{ y = Add(x, w) }}")
    values = numpy_helper.from_array(np.ones(1, np.float32), "w")
    indices = numpy_helper.from_array(np.zeros(1, np.int64))
    built.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [size]))
    return built.SerializeToString()


def onnx_external(tensors, size):
    """The data is to be in `weights.bin`."""
    names = [f"w{i}" for i in range(tensors)]
    built = parsed(f"g (float[1] x) => (float[{size}] y) {{ y = Sum(x, {', '.join(names)}) }}")
    for position, name in enumerate(names):
        tensor = built.graph.initializer.add(name=name, dims=[size], data_type=1)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="weights.bin")
        tensor.external_data.add(key="offset", value=str(4 * size * position))
    return built.SerializeToString()


def tflite_nested(depth, calls=1):
    """Each subgraph calls the next, `calls` times in each branch."""
    graphs = []
    for level in range(depth + 1):
        body = Body(y := Tensor("float32", (1,)))
        for _ in range(calls if level < depth else 0):
            (y,) = body.branch(
                const(True), [y], copies([y]), level + 1, level + 1 if calls > 1 else depth
            )
        graphs.append(body.giving(body.op("NEG", [y])))
    return file_of(*graphs)


def onnx_nested(depth, calls=1):
    def function(level):
        op = f"own.F{level + 1}" if level + 1 < depth else "Neg"
        nodes = " ".join(f"t{i + 1} = {op}(t{i})" for i in range(calls))
        return f"{OWN} F{level} (t0) => (t{calls}) {{ {nodes} }}"

    main = "g (float[1] x) => (float[1] y) { y = own.F0(x) }"
    return _onnx(main + "".join(map(function, range(depth))))


def tflite_growing(turns):
    """A loop that makes a tensor longer, and so is inlined."""
    main = Body(x := Tensor("float32", (1,)))
    carried = [const(0, "int32"), x]
    test, body = Body(*copies(carried)), Body(*copies(carried))
    index, y = body.inputs
    return file_of(
        main.giving(main.loop(carried)[1]),
        test.giving(test.op("LESS", [test.inputs[0], const(turns, "int32")], "bool")),
        body.giving(body.op("ADD", [index, const(1, "int32")]), body.op("PAD", [y, int32([0, 1])])),
    )


def onnx_growing(turns):
    return _onnx(f"""g (float[1] x) => (float[N] y)
    <int64 n = {{{turns}}}, int64[2] p = {{0, 1}}> {{
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[M] v) => (bool c, float[K] w) {{
            w = Pad(v, p)
        }}>
    }}""")


def tflite_endless(shape=(1,), has_state=True):
    """It doubles a copy of x while that is positive, and gives the sum of every x so far."""
    main = Body(x := Tensor("float32", shape))
    total = main.add_to_variable(x) if has_state else x
    test, body = Body(*copies([x])), Body(*copies([x]))
    axes = int32(*range(len(shape)))
    peak = test.op("REDUCE_MAX", [test.inputs[0], axes], shape=(), kind="Reducer")
    return file_of(
        main.giving(total, *main.loop([x])),
        test.giving(test.op("GREATER", [peak, const(0, "float32")], "bool")),
        body.giving(body.op("ADD", body.inputs * 2)),
    )


def onnx_endless(step="w = Add(v, v)", shape="1"):
    """It never ends if x has a positive element."""
    tensor = f"float[{shape}]"
    return _onnx(f"""g ({tensor} x) => ({tensor} y) <float zero = {{0}}, bool go = {{1}}> {{
        y = Loop("", go, x) <body = b (int64 i, bool c, {tensor} v) => (bool d, {tensor} w) {{
            {step}
            peak = ReduceMax <keepdims = 0> (w)
            d = Greater(peak, zero)
        }}>
    }}""")


def _onnx(text):
    return parsed(text).SerializeToString()
