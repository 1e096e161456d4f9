"""Free axes of ONNX models, and what the specialisations of one executable share."""

import gc
import tracemalloc

import numpy as np
import pytest
from onnx import helper

import nnkiln
from nnkiln.core import builder
from nnkiln.core.memo import Content
from nnkiln.targets.native.code import compiler
from support.onnx_models import in_runtime, matches, model, with_shapes
from support.targets import TARGETS

RNG = np.random.default_rng(0)
node = helper.make_node


def floats(*shape):
    return RNG.uniform(-1, 1, shape).astype(np.float32)


def open_model(nodes, shape, stored=None):
    return with_shapes(model(nodes, {"x": floats(1)}, ["y"], stored), x=shape, y=None)


def dense(width):
    nodes = [node("Mul", ["v", "half"], ["w"]), node("MatMul", ["x", "w"], ["y"])]
    return open_model(nodes, ["n", width], {"v": floats(width, width), "half": np.float32(0.5)})


def check(run, built, x):
    np.testing.assert_allclose(run(x), in_runtime(built, {"x": x})[0], atol=1e-4, strict=True)


def test_sizes_of_one_are_not_tried():
    built = open_model([node("Reshape", ["x", "s"], ["y"])], ["n"], {"s": np.array([-1, 2])})
    run = nnkiln.compile(built.SerializeToString())
    assert (run.output_shapes, run.arena_bytes) == ((None,), None)
    check(run, built, floats(6))
    assert run.output_shapes == ((3, 2),)
    with pytest.raises(nnkiln.InputError, match=r"cannot take the shapes 'x' \[5\]"):
        run(floats(5))
    assert nnkiln.compile(run.model, shapes={"x": (4,)}).output_shapes == ((2, 2),)
    with pytest.raises(nnkiln.GraphError):
        nnkiln.compile(run.model, shapes={"x": (1,)})


def test_blockers_come_before_the_first_call():
    built = open_model([node("Mystery", ["x"], ["y"], domain="org.example")], ["n"])
    with pytest.raises(nnkiln.UnsupportedError, match="Mystery"):
        nnkiln.compile(built.SerializeToString())


@pytest.mark.parametrize("target", TARGETS)
def test_unknown_rank_and_no_elements(target):
    built = open_model([node("Add", ["x", "x"], ["y"])], None)
    run = nnkiln.compile(built.SerializeToString(), target=target)
    for shape in ((), (2, 3), (0,), (2, 0, 3)):
        check(run, built, floats(*shape))
    built = dense(8)
    run = nnkiln.compile(built.SerializeToString(), target=target, shapes={"x": (0, 8)})
    check(run, built, floats(0, 8))


def test_new_shapes_add_no_copy_of_the_weights():
    built = dense(512)
    run = nnkiln.compile(built.SerializeToString())
    check(run, built, floats(24, 512))
    tracemalloc.start()
    try:
        for rows in (48, 72, 96):
            check(run, built, floats(rows, 512))
        arenas = sum((48, 72, 96)) * 512 * 4
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held - arenas < 512 * 512 * 4


def test_borrowed_weights_and_kernels_outlive_their_first_owner(monkeypatch):
    monkeypatch.setattr("nnkiln.specialisation._MOST_SPECIALISATIONS", 1)
    nodes = [node("ReduceMean", ["x"], ["m"], axes=[0]), node("MatMul", ["m", "w"], ["y"])]
    built = open_model(nodes, ["n", 256], {"w": floats(256, 512)})
    built.opset_import[0].version = 13
    run, texts, folded = nnkiln.compile(built.SerializeToString()), [], []
    compile_text, fold = compiler.object_code, builder.evaluate_node
    monkeypatch.setattr(compiler, "object_code", lambda *a: texts.append(a[0]) or compile_text(*a))
    monkeypatch.setattr(builder, "evaluate_node", lambda *a: folded.append(a[0]) or fold(*a))
    work = []
    for rows in (2, 3, 4):
        run(floats(rows, 256))
        gc.collect()
        check(run, built, floats(rows, 256))
        large = sum(each.inputs[0].type.size > 10_000 for each in folded)
        work.append(("".join(texts).count("define "), large))
        del texts[:], folded[:]
    assert work[0][1] > 0
    assert all(kernels < work[0][0] and large == 0 for kernels, large in work[1:])


def test_contents_differ_by_any_bit():
    x = np.zeros((40, 50), np.float32)
    assert Content(x) == Content(np.asfortranarray(x))
    assert hash(Content(x)) == hash(Content(np.asfortranarray(x)))
    y = x.copy()
    y[0, 1] = -0.0
    assert Content(x) not in (Content(y), Content(x.view(np.int32)), Content(x.reshape(50, 40)))


def test_repeated_layers_keep_their_own_constants():
    """The first has equal constants where the others do not, and the last another exponent."""
    nodes, stored, x = [], {}, "x"
    for n, exponent in enumerate((2, 2, 2, 3)):
        same = floats(19)
        gain, shift = (floats(19), floats(19)) if n else (same, same.copy())
        stored |= {f"w{n}": floats(19, 19) / 4, f"g{n}": gain, f"s{n}": shift}
        stored[f"e{n}"] = np.float32(exponent)
        for op, operand in (("MatMul", "w"), ("Pow", "e"), ("Mul", "g"), ("Add", "s")):
            nodes.append(node(op, [x, f"{operand}{n}"], [x := f"{op}{n}"]))
    inputs = {"x": floats(5, 19)}
    matches(model(nodes, inputs, [x], stored), inputs)
