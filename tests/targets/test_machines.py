"""The machines as a user meets them through the API."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import nnkiln
from nnkiln.core.builder import Builder
from nnkiln.ir.graph import constant
from nnkiln.ir.module import Module
from nnkiln.ir.types import FLOAT32
from nnkiln.targets.ascend.tiles import DTYPES
from nnkiln.targets.machines import TARGET_OF
from support.tflite_models import Operator, Tensor, model

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "src" / "nnkiln" / "demo" / "digits.tflite"
X = np.array([[1, 2, 3]], np.float32)


def running_sum():
    b = Builder()
    x = b.input(FLOAT32, (1, 3), "x")
    total = b.op("add", b.op("variable", constant(np.full((1, 3), 5, FLOAT32)), name="sum"), x)
    b.results("assign", total, name="sum")
    return nnkiln.Model("sum", "tosa", Module(b.graph(total)))


def squares():
    x = Tensor("float32", (1, 3), name="x", free_axes=(0,))
    y = Tensor("float32", (1, 3), name="y", free_axes=(0,))
    return nnkiln.load(model([Operator("MUL", [x, x], [y])], [x], [y]))


def test_the_pages_of_instructions_are_current():
    pages = runpy.run_path(str(ROOT / "scripts" / "instruction_tables.py"))["pages"]()
    assert {path: path.read_text("utf-8") for path in pages} == pages, "run `make docs`"


@pytest.mark.parametrize("target", TARGET_OF.values())
def test_variables_last_between_calls(target):
    run = nnkiln.compile(running_sum(), target=target)
    assert [run(X).tolist(), run(X).tolist()] == [[[6, 7, 8]], [[7, 9, 11]]]
    run.reset()
    assert run(X).tolist() == [[6, 7, 8]]


@pytest.mark.parametrize(("format", "target"), TARGET_OF.items())
def test_in_a_file_a_variable_is_an_input_and_an_output(format, target, tmp_path):
    (note,) = running_sum().save(tmp_path / f"sum.{format}")
    assert "'sum'" in note
    assert "start it at 5" in note
    run = nnkiln.compile(tmp_path / f"sum.{format}", target=target)
    assert [x.name for x in run.model.inputs] == ["x", "sum"]
    assert [y.tolist() for y in run(X, 10 * X)] == [[[11, 22, 33]]] * 2


@pytest.mark.parametrize(("format", "target"), TARGET_OF.items())
def test_free_axes_follow_the_call_but_are_fixed_in_a_file(format, target, tmp_path):
    batch = np.concatenate([X, -2 * X])
    np.testing.assert_array_equal(nnkiln.compile(squares(), target=target)(batch), batch**2)
    squares().save(tmp_path / f"SQUARES.{format.upper()}", shapes={"x": (2, 3)})
    run = nnkiln.compile(tmp_path / f"SQUARES.{format.upper()}", target=target)
    np.testing.assert_array_equal(run.run({"x": batch})["y"], batch**2)
    with pytest.raises(nnkiln.InputError, match=r"must be float32\[2,3\]"):
        run(X)


@pytest.mark.parametrize("target", TARGET_OF.values())
@pytest.mark.parametrize("bias_shape", [(), (1,)])
@pytest.mark.parametrize(
    ("op", "weight_shape"),
    [("conv2d", (2, 1, 1, 1)), ("depthwise_conv2d", (1, 1, 1, 2)), ("conv3d", (2, 1, 1, 1, 1))],
)
def test_one_bias_serves_every_channel(target, bias_shape, op, weight_shape):
    b, axes = Builder(), len(weight_shape) - 2
    x = b.input(FLOAT32, (3, *[1] * axes, 1), "x")
    weights = constant(np.array([2, -1], FLOAT32).reshape(weight_shape))
    window = {"pad": (0, 0) * axes, "stride": (1,) * axes, "dilation": (1,) * axes}
    y = b.op(op, x, weights, constant(np.full(bias_shape, 10, FLOAT32)), **window)
    run = nnkiln.compile(nnkiln.Model(op, "tosa", Module(b.graph(y))), target=target)
    assert run(X.reshape(x.shape)).reshape(3, 2).tolist() == [[12, 9], [14, 8], [16, 7]]


@pytest.mark.parametrize("format", TARGET_OF)
def test_a_file_keeps_the_names_and_scales(format, tmp_path):
    source = nnkiln.load(DIGITS)
    source.save(tmp_path / f"digits.{format}")
    result = nnkiln.load(tmp_path / f"digits.{format}")
    assert (result.format, result.inputs, result.outputs) == (format, source.inputs, source.outputs)


@pytest.mark.parametrize("word", DTYPES)
def test_a_tile_program_takes_and_gives_each_of_its_types(word):
    text = f"""
    .chip 950
    .input x GM(0, {word}[4])
    .output y GM(512, {word}[4])
    .task copy aiv0
        UB_COPY_IN UB(0, {word}[4]) <- GM(0, {word}[4])
        BAR_ALL
        UB_COPY_OUT GM(512, {word}[4]) <- UB(0, {word}[4])
    """
    x = np.array([1.0, 2.0, 4.0, 1.0]).astype(DTYPES[word])
    y = nnkiln.compile(text.encode(), target="ascend")(x)
    assert (y.dtype, y.tobytes()) == (x.dtype, x.tobytes())


def test_code_that_is_no_graph_runs_nowhere_else(tmp_path):
    squares().save(tmp_path / "squares.emod")
    code = nnkiln.load(tmp_path / "squares.emod")
    for target in ("native", "reference", "stackvm"):
        with pytest.raises(nnkiln.UnsupportedError, match="only on the target 'v0'"):
            nnkiln.compile(code, target=target)
    with pytest.raises(nnkiln.UnsupportedError, match="only on the target 'v0'"):
        code.save(tmp_path / "squares.tosa")
    assert [path.name for path in tmp_path.iterdir()] == ["squares.emod"]


@pytest.mark.parametrize("target", ["stackvm", "v0"])
def test_limits_hold(target):
    run = nnkiln.compile(squares(), target=target, limits=nnkiln.Limits(steps=1))
    with pytest.raises(nnkiln.ExecutionError, match=r"function .*offset \d+"):
        run(X)


@pytest.mark.parametrize(
    "options",
    [
        {"imports": {"f": abs}},
        {"target": "v0", "limits": 5},
        {"target": "v0", "imports": {"f": 1}},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(nnkiln.OptionError):
        nnkiln.compile(squares(), **options)


def test_only_a_kmodel_has_a_dialect(tmp_path):
    with pytest.raises(nnkiln.OptionError, match="no dialects"):
        nnkiln.load(DIGITS, dialect="1.0")
    with pytest.raises(nnkiln.OptionError, match="no dialects"):
        squares().save(tmp_path / "squares.emod", dialect="1.0")
