"""Train a float classifier of digits, and write it as ONNX with two folders of pictures.

    python examples/float_digits.py build/tutorial

This is where docs/tutorial.md starts. The network and the data, with its credit, are those of
train_digits.py. The model is laid out as PyTorch would export it: channels first, a free batch
size, and scores without a softmax.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image
from train_digits import HELD_OUT, SEED, split_digits, train

EPOCHS = 8
FOR_CALIBRATION = 200


def onnx_model(weights, biases):
    channels_first = weights | {"dense": weights["dense"].reshape(10, 4, 4, 32)}
    weights = {name: weight.transpose(0, 3, 1, 2) for name, weight in channels_first.items()}
    weights["dense"] = weights["dense"].reshape(10, -1)
    constants = [
        numpy_helper.from_array(array, f"{name}.{kind}")
        for kind, arrays in (("weight", weights), ("bias", biases))
        for name, array in arrays.items()
    ]
    same = {"pads": [1, 1, 1, 1]}
    layers = [
        ("Conv", "conv1", ["picture", "conv1.weight", "conv1.bias"], same),
        ("Relu", "relu1", ["conv1"], {}),
        ("Conv", "conv2", ["relu1", "conv2.weight", "conv2.bias"], same),
        ("Relu", "relu2", ["conv2"], {}),
        ("AveragePool", "pool", ["relu2"], {"kernel_shape": [2, 2], "strides": [2, 2]}),
        ("Flatten", "flat", ["pool"], {}),
        ("Gemm", "scores", ["flat", "dense.weight", "dense.bias"], {"transB": 1}),
    ]
    graph = helper.make_graph(
        [helper.make_node(op, used, [name], name, **options) for op, name, used, options in layers],
        "digits",
        [helper.make_tensor_value_info("picture", onnx.TensorProto.FLOAT, ["batch", 1, 8, 8])],
        [helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, ["batch", 10])],
        constants,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def save_picture(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where digits.onnx, calibration/ and test/ go")
    folder = parser.parse_args().folder

    rng = np.random.default_rng(SEED)
    pictures, x, labels, held_out, training = split_digits(rng)
    weights, biases = train(x[training], labels[training], rng, EPOCHS)

    for index in training[:FOR_CALIBRATION]:
        save_picture(pictures[index], folder / "calibration" / f"{index}.png")
    for index in held_out:
        save_picture(pictures[index], folder / "test" / str(labels[index]) / f"{index}.png")
    onnx.save(onnx_model(weights, biases), folder / "digits.onnx")
    print(f"digits.onnx, {FOR_CALIBRATION} pictures in calibration/ and {HELD_OUT} in test/")


if __name__ == "__main__":
    main()
