"""Train the demo's digit classifier, quantise it to int8 and write it as a TFLite file.

    pip install -e ".[examples]"
    python examples/train_digits.py src/nnkiln/demo

Data: E. Alpaydin and C. Kaynak (1998), Optical Recognition of Handwritten Digits, UCI Machine
Learning Repository, https://doi.org/10.24432/C50P49, licensed under CC BY 4.0. scikit-learn ships
1,797 of its pictures, with the creators' labels.
"""

import argparse
import importlib
from pathlib import Path

import flatbuffers
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from sklearn.datasets import load_digits

import nnkiln

SEED = 0
HELD_OUT = 360
EPOCHS = 30
BATCH = 32
LEARNING_RATE = 0.03
MOMENTUM = 0.9
# In TFLite's layout, with the output channel first.
WEIGHT_SHAPES = {"conv1": (16, 3, 3, 1), "conv2": (32, 3, 3, 16), "dense": (10, 4 * 4 * 32)}


def patches(x):
    """The 3x3 neighbourhood of each pixel, as [batch, height, width, 3, 3, channels]."""
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    return np.moveaxis(sliding_window_view(padded, (3, 3), axis=(1, 2)), 3, -1)


def convolve(x, weight):
    return np.tensordot(patches(x), weight, axes=((3, 4, 5), (1, 2, 3)))


def forward(weights, biases, x):
    conv1 = np.maximum(convolve(x, weights["conv1"]) + biases["conv1"], 0)
    conv2 = np.maximum(convolve(conv1, weights["conv2"]) + biases["conv2"], 0)
    pooled = conv2.reshape(-1, 4, 2, 4, 2, 32).mean(axis=(2, 4)).reshape(len(x), -1)
    dense = pooled @ weights["dense"].T + biases["dense"]
    return {"conv1": conv1, "conv2": conv2, "pooled": pooled, "dense": dense}


def gradients(weights, biases, x, digits):
    """For each layer, the gradients of the mean cross-entropy by its weight and by its bias."""
    seen = forward(weights, biases, x)
    odds = np.exp(seen["dense"] - seen["dense"].max(axis=1, keepdims=True))
    dense = (odds / odds.sum(axis=1, keepdims=True) - np.eye(10, dtype=x.dtype)[digits]) / len(x)
    pooled = (dense @ weights["dense"]).reshape(-1, 4, 4, 32)
    conv2 = pooled.repeat(2, axis=1).repeat(2, axis=2) / 4 * (seen["conv2"] > 0)
    mirrored = weights["conv2"][:, ::-1, ::-1].swapaxes(0, 3)
    conv1 = convolve(conv2, mirrored) * (seen["conv1"] > 0)
    pixels = (0, 1, 2)
    return {
        "conv1": (np.tensordot(conv1, patches(x), (pixels, pixels)), conv1.sum(pixels)),
        "conv2": (np.tensordot(conv2, patches(seen["conv1"]), (pixels, pixels)), conv2.sum(pixels)),
        "dense": (dense.T @ seen["pooled"], dense.sum(axis=0)),
    }


def train(x, digits, rng, epochs=EPOCHS):
    weights = {
        name: rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape).astype(np.float32)
        for name, shape in WEIGHT_SHAPES.items()
    }
    biases = {name: np.zeros(len(weight), np.float32) for name, weight in weights.items()}
    speeds = {name: (np.zeros_like(weights[name]), np.zeros_like(biases[name])) for name in weights}
    for epoch in range(epochs):
        rate = LEARNING_RATE * (1 - epoch / epochs)
        for batch in np.array_split(rng.permutation(len(x)), len(x) // BATCH):
            for name, slopes in gradients(weights, biases, x[batch], digits[batch]).items():
                pair = (weights[name], biases[name])
                for parameter, speed, slope in zip(pair, speeds[name], slopes, strict=True):
                    speed[...] = MOMENTUM * speed - rate * slope
                    parameter += speed
    return weights, biases


def schema(name):
    """Circle's schema extends TFLite's, so its bindings can write both."""
    return importlib.import_module(f"circle_schema.v0_10.circle.{name}")


def enum(name, member):
    return getattr(getattr(schema(name), name), member)


def table(kind, /, **fields):
    made = getattr(schema(kind), f"{kind}T")()
    for field, value in fields.items():
        setattr(made, field, value)
    return made


class AlignedBuffer(schema("Buffer").BufferT):
    """The schema asks for data on 16-byte boundaries, which its Python bindings leave out."""

    def Pack(self, builder):  # noqa: N802
        builder.Prep(16, len(self.data))
        return super().Pack(builder)


class Chain:
    """A TFLite model in which each operator reads the result of the one before."""

    def __init__(self, name, shape, scale, zero_point):
        self.tensors, self.operators, self.codes = [], [], []
        self.buffers = [table("Buffer")]
        self.last = self.tensor(name, shape, "INT8", [scale], zero_point)

    def tensor(self, name, shape, dtype, scales, zero_point=0, buffer=0):
        quantization = table(
            "QuantizationParameters", scale=list(scales), zeroPoint=[zero_point] * len(scales)
        )
        fields = {"name": name, "shape": shape, "type": enum("TensorType", dtype)}
        self.tensors.append(table("Tensor", buffer=buffer, quantization=quantization, **fields))
        return len(self.tensors) - 1

    def constant(self, name, data, scales=()):
        self.buffers.append(AlignedBuffer())
        self.buffers[-1].data = np.frombuffer(data.tobytes(), np.uint8)
        dtype = data.dtype.name.upper()
        return self.tensor(name, data.shape, dtype, scales, buffer=len(self.buffers) - 1)

    def parameters(self, name, weight, bias):
        """Symmetric int8 weights with a scale for each output channel, and the bias to match."""
        scales = np.abs(weight).reshape(len(weight), -1).max(axis=1) / 127
        bias_scales = scales * self.tensors[self.last].quantization.scale[0]
        stored = np.rint(weight.T / scales).T.astype(np.int8)
        return (
            self.constant(f"{name}/weight", stored, scales),
            self.constant(f"{name}/bias", np.rint(bias / bias_scales).astype("<i4"), bias_scales),
        )

    def add(self, op, name, shape, quantization, constants, options_kind, **options):
        code = enum("BuiltinOperator", op)
        if code not in self.codes:
            self.codes.append(code)
        scale, zero_point = quantization
        result = self.tensor(name, shape, "INT8", [scale], zero_point)
        operator = table(
            "Operator",
            opcodeIndex=self.codes.index(code),
            inputs=[self.last, *constants],
            outputs=[result],
            builtinOptionsType=enum("BuiltinOptions", options_kind),
            builtinOptions=table(options_kind, **options),
        )
        self.operators.append(operator)
        self.last = result

    def to_bytes(self, description):
        ends = {"inputs": [0], "outputs": [self.last]}
        graph = table("SubGraph", tensors=self.tensors, operators=self.operators, **ends)
        codes = [table("OperatorCode", deprecatedBuiltinCode=c, builtinCode=c) for c in self.codes]
        model = table(
            "Model",
            version=3,
            description=description,
            operatorCodes=codes,
            subgraphs=[graph],
            buffers=self.buffers,
        )
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


def covering(values):
    """The int8 scale and zero point whose range holds `values` and zero."""
    low, high = min(values.min(), 0), max(values.max(), 0)
    scale = (high - low) / 255
    return scale, round(-128 - low / scale)


def quantised_model(weights, biases, samples):
    seen = forward(weights, biases, samples)
    chain = Chain("picture", (1, 8, 8, 1), 1 / 255, -128)
    relu = enum("ActivationFunctionType", "RELU")
    conv = {"strideW": 1, "strideH": 1, "fusedActivationFunction": relu}
    for name in ("conv1", "conv2"):
        constants = chain.parameters(name, weights[name], biases[name])
        shape = (1, *seen[name].shape[1:])
        chain.add("CONV_2D", name, shape, covering(seen[name]), constants, "Conv2DOptions", **conv)
    # Pooling and reshaping must keep their input's scale, and softmax has a fixed one.
    kept = covering(seen["conv2"])
    window = {"strideW": 2, "strideH": 2, "filterWidth": 2, "filterHeight": 2}
    chain.add("AVERAGE_POOL_2D", "pool", (1, 4, 4, 32), kept, (), "Pool2DOptions", **window)
    flat = chain.constant("flat/shape", np.array([1, 512], "<i4"))
    chain.add("RESHAPE", "flat", (1, 512), kept, [flat], "ReshapeOptions")
    constants = chain.parameters("dense", weights["dense"], biases["dense"])
    logits = covering(seen["dense"])
    chain.add("FULLY_CONNECTED", "dense", (1, 10), logits, constants, "FullyConnectedOptions")
    chain.add("SOFTMAX", "digit", (1, 10), (1 / 256, -128), (), "SoftmaxOptions", beta=1.0)
    return chain.to_bytes("Trained on UCI's handwritten digits (Alpaydin and Kaynak, CC BY 4.0)")


def split_digits(rng):
    """The pictures as bytes and as inputs, their labels, and the numbers of each part."""
    data = load_digits()
    pictures = np.rint(data.images * 255 / 16).astype(np.uint8)
    x = (pictures[..., None] / 255).astype(np.float32)
    held_out, training = np.split(rng.permutation(len(x)), [HELD_OUT])
    return pictures, x, data.target, held_out, training


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where digits.tflite and sample.png go")
    folder = parser.parse_args().folder

    rng = np.random.default_rng(SEED)
    pictures, x, labels, held_out, training = split_digits(rng)
    weights, biases = train(x[training], labels[training], rng)

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "digits.tflite").write_bytes(quantised_model(weights, biases, x[training]))
    sample = held_out[0]
    Image.fromarray(pictures[sample]).save(folder / "sample.png")
    print(f"sample.png is picture {sample}, held out from training: a {labels[sample]}")

    run = nnkiln.compile(folder / "digits.tflite")
    stored = (pictures[held_out, None, :, :, None].astype(np.int16) - 128).astype(np.int8)
    answers = {
        "float32": forward(weights, biases, x[held_out])["dense"].argmax(axis=1),
        "int8": np.array([run(picture).argmax() for picture in stored]),
    }
    for kind, digits in answers.items():
        right = np.sum(digits == labels[held_out])
        print(f"{kind}: {right} of {HELD_OUT} held-out digits right ({right / HELD_OUT:.1%})")


if __name__ == "__main__":
    main()
