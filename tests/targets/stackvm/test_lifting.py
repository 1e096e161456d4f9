import itertools
from collections import Counter

import numpy as np
import pytest

import nnkiln
from nnkiln import passes, pipeline
from nnkiln.targets.machine import Options
from nnkiln.targets.stackvm import MACHINE
from support.outside import shared
from support.stackvm_tensor_cases import WORDS, set_shape

SAMPLES = (
    *("ad01_f32_v1_9", "kws_f32_v1_0", "mixops_f32_v1_1"),
    *("resnet8_f32_v1_9", "resnet8_ptq_v1_0", "vww_f32_v1_4"),
)
X = np.arange(1, 13, dtype=np.float32).reshape(3, 4)


def assembled(*lines):
    return MACHINE.assemble("\n".join(lines), Options())


def copy(source, destination, shape, source_strides, destination_strides, datatype="f32"):
    registers = map(set_shape, range(3), (shape, source_strides, destination_strides))
    return [
        *(f"lea_buffer {pool}, 0, {offset}" for pool, offset in (source, destination)),
        *(line for lines in registers for line in lines),
        f"tensor.copy datatype={datatype}, rshape=s0, rstride_src=s1, rstride_dest=s2",
    ]


def optimized_ops(model):
    settings = pipeline.Settings(tuple(x.shape for x in model.graph.inputs), "litert")
    graph = passes.optimize(pipeline.advance(model.graph, "core", settings))
    return Counter(node.op for node in graph.nodes)


def check(data, x, wanted, targets=("stackvm", "reference")):
    for target in targets:
        np.testing.assert_array_equal(nnkiln.compile(data, target=target)(x), wanted, target)


def check_sample(name, run):
    folder = shared("samples/kmodel")
    inputs, outputs = (
        [*map(np.load, sorted(folder.glob(f"{name}.{role}?.npy")))] for role in ("in", "out")
    )
    found = run(*inputs)
    for got, wanted in zip(found if len(outputs) > 1 else [found], outputs, strict=True):
        tolerance = 1e-5 * max(1, np.abs(wanted).max())
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance, strict=True)


@pytest.mark.parametrize("name", SAMPLES)
def test_lifted_samples_give_what_nncase_gave(name):
    model = nnkiln.load(shared(f"samples/kmodel/{name}.kmodel"))
    check_sample(name, nnkiln.compile(model))


@pytest.mark.parametrize("name", ["mixops_f32_v1_1", "resnet8_ptq_v1_0"])
def test_samples_convert_to_tosa(name, tmp_path):
    nnkiln.load(shared(f"samples/kmodel/{name}.kmodel")).save(tmp_path / "model.tosa")
    run = nnkiln.compile(tmp_path / "model.tosa", target="reference")
    folder = shared("samples/kmodel")
    found = run(*map(np.load, sorted(folder.glob(f"{name}.in?.npy"))))
    first = found[0] if isinstance(found, tuple) else found
    np.testing.assert_allclose(first, np.load(folder / f"{name}.out0.npy"), atol=1e-5)


@pytest.mark.parametrize("name", ["kws_f32_v1_0", "resnet8_f32_v1_9", "vww_f32_v1_4"])
def test_no_transpose_is_left_of_a_model_that_was_nhwc(name):
    assert "transpose" not in optimized_ops(nnkiln.load(shared(f"samples/kmodel/{name}.kmodel")))


def random_window(rng, dtype, shape, size, is_written):
    """The offset of a view into `size` bytes, and its strides in elements."""
    while True:
        strides = [int(n) for n in rng.choice([-8, -1, 0, 1, 1, 2, 3, 4, 8], len(shape))]
        places = np.tensordot(strides, np.indices(shape), 1) * dtype.itemsize
        low, high = -places.min(), size - places.max() - dtype.itemsize
        if low <= high and not (is_written and np.unique(places).size < places.size):
            offset = int(rng.integers(low, high + 1))
            return offset if rng.random() < 0.1 else offset - offset % dtype.itemsize, strides


@pytest.mark.parametrize("seed", range(50))
def test_random_overlapping_windows(seed):
    rng, size = np.random.default_rng(seed), 128
    dtypes = [*map(np.dtype, ["i4"] if seed % 2 else ["u1", "i2", "i4", "u8"])]
    pools = {"input": rng.integers(0, 256, size, np.uint8)}
    pools |= {"data": np.zeros(size, np.uint8), "output": np.zeros(size, np.uint8)}
    x = pools["input"].view(np.int32).reshape(4, 8).copy()
    lines = [f".pool data {size}", ".input i32 [4, 8]", ".output i32 [2, 4, 4]"]
    for turn in range(8):
        dtype, shape = rng.choice(dtypes), rng.integers(1, 5, rng.integers(1, 4)).tolist()
        shape[0] = min(shape[0], max(1, 12 // np.prod(shape[1:], dtype=int)))
        ends = rng.choice([*pools]) if turn > 1 else "input", rng.choice(["data", "output"])
        windows = [random_window(rng, dtype, shape, size, written) for written in (False, True)]
        source, destination = (
            np.ndarray(shape, dtype, pools[pool], offset, [n * dtype.itemsize for n in strides])
            for pool, (offset, strides) in zip(ends, windows, strict=True)
        )
        destination[...] = source.copy()
        offsets, strides = zip(*windows, strict=True)
        lines += copy(*zip(ends, offsets, strict=True), shape, *strides, WORDS[dtype])
    targets = ("stackvm", "reference", *["native"] * (seed < 2))
    check(assembled(*lines), x, pools["output"].view(np.int32).reshape(2, 4, 4), targets)


@pytest.mark.parametrize(
    ("copies", "wanted", "ops"),
    [
        ([(0, 0, (12,), (1,), (1,))], X.reshape(2, 6), {"reshape"}),
        ([(20, 0, (2, 2), (4, 1), (2, 1))], X[1:, 1:3], {"slice"}),
        ([(0, 0, (4, 3), (1, 4), (3, 1))], X.T, {"transpose"}),
        ([(0, 0, (3, 4), (4, 1), (1, 3))], X.T, {"transpose"}),
        ([(12, 0, (2, 4), (0, -1), (4, 1))], X[[0, 0], ::-1], {"slice", "reverse", "tile"}),
        ([(0, at, (3, 4), (4, 1), (8, 1)) for at in (0, 16)], np.hstack([X, X]), {"concat"}),
    ],
)
def test_regular_windows_need_no_gather(copies, wanted, ops):
    lines = [".input f32 [3, 4]", f".output f32 {list(wanted.shape)}"]
    for source, destination, *layout in copies:
        lines += copy(("input", source), ("output", destination), *layout)
    check(assembled(*lines), X, wanted)
    assert set(optimized_ops(nnkiln.load(assembled(*lines)))) | {"reshape"} == ops | {"reshape"}


def call(function, *buffers):
    lines = []
    for index, (pool, offset, shape, strides) in enumerate(buffers):
        lines += set_shape(2 * index, shape) + set_shape(2 * index + 1, strides)
        lines += [f"lea_buffer {pool}, 0, {offset}", "ldc_i4 9"]
        lines += [f"ldc_i4 {2 * index}", f"ldc_i4 {2 * index + 1}"]
    return [*lines, f"tensor.call function_id={function}, module_id=0, num_src=1, num_dst=1"]


def test_calls_are_inlined_with_dense_and_strided_buffers():
    data = assembled(
        *(".input f32 [3, 4]", ".output f32 [2, 4]"),
        *call(1, ("input", 32, (2, 2), (2, 1)), ("output", 0, (2, 2), (4, 1))),
        *call(1, ("input", 4, (2, 2), (1, 4)), ("output", 8, (2, 2), (4, 1))),
        *(".function", ".input f32 [2, 2]", ".output f32 [2, 2]"),
        *("lea_buffer input, 0, 0", "lea_buffer output, 0, 0"),
        *set_shape(0, (4,)),
        *set_shape(1, (1,)),
        "tensor.unary datatype=f32, rshape_src=s0, rstride_src=s1, rstride_dest=s1, unary_op=neg",
    )
    check(data, X, -np.hstack([X[2].reshape(2, 2), X[:2, 1:3].T]))


def test_endless_recursion_is_reported():
    whole = (3, 4), (4, 1)
    code = call(0, ("input", 0, *whole), ("output", 0, *whole))
    data = assembled(".input f32 [3, 4]", ".output f32 [3, 4]", *code)
    with pytest.raises(nnkiln.Error, match="calls in progress"):
        nnkiln.compile(data)


def test_a_buffer_written_in_too_many_pieces_is_left_to_the_interpreter(monkeypatch):
    def stores(*places):
        lines = ((f"lea_buffer output, 0, {4 * n}", f"ldc_r4 {n}", "stind_r4") for n in places)
        return assembled(".input f32 [3, 4]", ".output f32 [4]", *itertools.chain(*lines))

    monkeypatch.setattr("nnkiln.targets.stackvm.lifting.contents._MOST_PIECES", 3)
    check(stores(1, 2, 3, 1, 2, 3), X, [0, 1, 2, 3])
    check(stores(0, 1, 2, 3), X, [0, 1, 2, 3], ["stackvm"])
    with pytest.raises(nnkiln.UnsupportedError, match="in over 3 pieces"):
        nnkiln.compile(stores(0, 1, 2, 3))


def test_scalar_work_on_constants_is_lifted():
    data = assembled(
        *(".input f32 [3, 4]", ".output f32 [3]"),
        *copy(("input", 0), ("output", 0), (3,), (1,), (1,)),
        *("ldarg_1", "ldc_i4 3", "dup", "div", "lea_buffer rdata, 0, 0", "ldind_r4"),
        *("ldc_r4 2.0", "mul", "stelem_r4", "ret", "ldc_i4 1", "throw"),
        *('.section ".rdata"', ".values f32 3.5"),
    )
    check(data, X, [1, 7, 3])


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (["br on", "on:", "ldc_r4 1.0"], "offset 7: br: the code branches"),
        (["lea_buffer input, 0, 0", "ldind_r4"], "offset 14: ldind_r4: .* known only at run time"),
    ],
)
def test_what_cannot_be_lifted_says_why_and_is_interpreted(code, reason):
    ports = ".input f32 [3, 4]", ".output f32 [1]"
    data = assembled(*ports, "lea_buffer output, 0, 0", *code, "stind_r4")
    check(data, X, [1], ["stackvm"])
    with pytest.raises(nnkiln.UnsupportedError, match=f'{reason}; target="stackvm" runs it'):
        nnkiln.compile(data)
