"""Compares random graphs, built for a device and run under QEMU, with the reference."""

from nnkiln.targets.native.firmware.cores import core_named
from nnkiln.targets.native.firmware.image import device_image
from support.boards import run_image
from support.graph_trials import Trial
from support.random_graphs import random_graph
from support.random_layers import CHANNELS, RandomLayers


class DeviceTrial(Trial):
    """Three in four take the least RAM."""

    @classmethod
    def of(cls, number, processor, graph, arrays):
        return cls(number, graph, arrays, processor, False, False, False, 1)

    def _compiled(self, graph, threads):
        cpu, _ = core_named(self.processor)
        image = device_image(graph, cpu, 0 if self.number % 4 else None)
        run = run_image(image, cpu, self.arrays, graph.outputs)
        assert run.status == 0
        return lambda: run.outputs


def any_graph(number, processor):
    return DeviceTrial.of(number, processor, *random_graph(number))


def chain_of_layers(number, processor, dtype):
    """Such chains stream their rows. Outputs from the middle make more of the values count."""
    random = RandomLayers(number, dtype.num)
    sides = random.between(3, 14), random.between(1, 11)
    y, outputs = random.input(dtype, (1, *sides, random.pick(CHANNELS[:12]))), []
    layers = [random.convolution, random.depthwise, random.residual, random.pool]
    for position in random.rng.permutation(len(layers)):
        y = layers[position](y)
        outputs += [y] if random.between(0, 3) == 0 else []
    graph = random.b.graph(*dict.fromkeys([*outputs, y]))
    return DeviceTrial.of(number, processor, graph, random.arrays)
