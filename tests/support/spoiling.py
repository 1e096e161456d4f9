"""Damages one layer of a quantised model, and leaves the rest as a quantiser would."""

from dataclasses import replace

import numpy as np
from PIL import Image

from nnkiln.ir.module import Module
from support.outside import shared

PRODUCTS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_SAME_SCALE = ("AVERAGE_POOL_2D", "MAX_POOL_2D", "RESHAPE")


def with_values(model, changed):
    """The model in which each of these tensors is replaced."""

    def swapped(values):
        return tuple(changed.get(x, x) for x in values)

    graph = model.graph
    nodes = (replace(n, inputs=swapped(n.inputs), outputs=swapped(n.outputs)) for n in graph.nodes)
    graph = replace(
        graph, inputs=swapped(graph.inputs), nodes=tuple(nodes), outputs=swapped(graph.outputs)
    )
    return replace(model, module=Module(graph))


def scrambled(model):
    """Each tensor that an operator makes has the name of another."""
    made = [y for node in model.graph.nodes for y in node.outputs]
    names = np.random.default_rng(0).permutation([y.name for y in made]).tolist()
    return with_values(model, {y: replace(y, name=n) for y, n in zip(made, names, strict=True)})


def _times(x, factor):
    scales = x.type.quantization
    scales = replace(scales, scales=tuple(np.float32(np.multiply(scales.scales, factor)).tolist()))
    return replace(x, type=replace(x.type, quantization=scales))


def _requantised(x, factor):
    """The same real values, with scales that are this much larger."""
    others = [axis for axis in range(x.data.ndim) if axis != x.type.quantization.axis]
    divisor = np.expand_dims(factor, others) if np.ndim(factor) else factor
    return replace(_times(x, factor), data=np.rint(x.data / divisor).astype(x.dtype))


def _for_input_scale(weights, bias, factor):
    """Where a bias would overflow, its filter gets a larger scale."""
    room = np.maximum(np.abs(bias.data / factor) / 2**30, 1)
    room = room if weights.type.quantization.per_channel else room.max()
    return {weights: _requantised(weights, room), bias: _requantised(bias, factor * room)}


def _output_scale(model, node, factor):
    changed = {node.output: _times(node.output, factor)}
    for reader in model.graph.nodes:
        if reader.inputs and reader.inputs[0] in changed:
            if reader.op in _SAME_SCALE:
                changed[reader.output] = _times(reader.output, factor)
            elif reader.op in PRODUCTS:
                changed |= _for_input_scale(*reader.inputs[1:3], factor)
    return with_values(model, changed)


def _weight_scale(model, node, factor):
    return with_values(model, {x: _times(x, factor) for x in node.inputs[1:3]})


# For each kind of damage: the operators that it applies to, how it is done, and the factor.
DAMAGE = {
    "coarse": ((*PRODUCTS, "ADD"), _output_scale, 32),
    "clipping": ((*PRODUCTS, "ADD"), _output_scale, 1 / 16),
    "weights": (PRODUCTS, _weight_scale, 2),
}


def spoilable(model, kind):
    return [node.origin.index for node in model.graph.nodes if node.op in DAMAGE[kind][0]]


def spoiled(model, index, kind):
    _, damage, factor = DAMAGE[kind]
    node = next(n for n in model.graph.nodes if n.origin.index == index and n.op in DAMAGE[kind][0])
    return damage(model, node, factor)


def photos(side, white):
    """Whole photographs as one stack of float samples."""
    names = ("astronaut", "cat", "coffee")
    images = (Image.open(shared(f"models/inputs/photo_{name}.png")) for name in names)
    pixels = np.stack([image.convert("RGB").resize((side, side)) for image in images])
    return (pixels * (white / 255)).astype(np.float32)
