"""Files that no converter writes are refused, or quantised as far as makes sense."""

import numpy as np
import pytest

import nnkiln
from support.tflite_models import Operator, Tensor, const, model, one_operator

X = np.float32([[1, -2]])


def dense(x, weights, y):
    return one_operator("FULLY_CONNECTED", [x, weights, None], y, "FullyConnected")


@pytest.mark.parametrize("scheme", ["int8", "dynamic", "float16"])
@pytest.mark.parametrize("op", ["PADV2", "FULLY_CONNECTED"])
def test_a_layer_without_results_is_refused(op, scheme):
    x = Tensor("float16", (1, 2))
    operands = [x, const([[0, 0], [1, 2]], "int8", scale=1), const([0], "float16")]
    data = model([Operator(op, operands, [])], outputs=[x])
    with pytest.raises(nnkiln.GraphError, match=rf"node 0 \({op}\): it has 0 results, but gives 1"):
        nnkiln.quantize(data, [X.astype(np.float16)], scheme=scheme)


def test_a_wrong_declared_shape_changes_nothing():
    def scale(declared):
        data = dense(Tensor("float32", (1, 2)), const(X, "float32"), Tensor("float32", declared))
        return nnkiln.quantize(data, [X], calibration="minmax").outputs[0].scale

    assert scale((1, 2**31 - 1)) == scale((1, 1)) == pytest.approx(5 / 255)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheme", ["dynamic", "float16"])
def test_stored_weights_that_overflow_float32_stay_infinite(scheme):
    weights = const(np.full((32, 32), 100), "int8", scale=3e38)
    data = dense(Tensor("float32", (1, 32)), weights, Tensor("float32", (1, 32)))
    run = nnkiln.compile(nnkiln.quantize(data, scheme=scheme), target="reference")
    assert np.isposinf(run(np.ones((1, 32), np.float32))).all()


def test_a_product_of_integers_and_float_weights_is_left_alone():
    data = dense(Tensor("int32", (1, 2)), const(X, "float32"), Tensor("int32", (1, 1)))
    notes = nnkiln.quantize(data, [X.astype(np.int32)]).notes
    assert "stays float: its input and its result are not both float32" in notes[0]
