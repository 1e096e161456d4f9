"""One side of a comparison: a model, and the options that every graph made from it runs with."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from nnkiln import probing
from nnkiln.compiled import Shapes, as_tuple
from nnkiln.errors import GraphError, OptionError
from nnkiln.executable import Executable, compile
from nnkiln.inputs import TensorInfo
from nnkiln.ir.graph import Value
from nnkiln.ir.module import Module
from nnkiln.ir.types import Array, Shape, TensorType
from nnkiln.limits import Limits, in_force
from nnkiln.model import Model, graph_at, settings_for
from nnkiln.wording import shape_text

# Code that runs on its own machine may be a stranger's that never ends.
_MOST_STEPS = 20_000_000
_STATEFUL = {"VARIABLE", "VAR_HANDLE", "variable"}


def code_limits() -> Limits:
    return replace(in_force(), steps=in_force().steps or _MOST_STEPS)


@dataclass(frozen=True, slots=True)
class Runner:
    model: Model
    target: str
    rounding: str
    cpu: str | None
    shapes: Shapes

    @property
    def input_shapes(self) -> tuple[Shape, ...]:
        return settings_for(self.model, self.rounding, self.shapes).shapes

    @property
    def inputs(self) -> list[TensorInfo]:
        return [
            replace(x, shape=shape, free_axes=(), is_open=False, unknown_rank=False)
            for x, shape in zip(self.model.inputs, self.input_shapes, strict=True)
        ]

    @property
    def has_state(self) -> bool:
        return any(node.op in _STATEFUL for node in self.model.graph.walk())

    def shaped_like(self, other: Runner) -> Runner:
        """Sizes that this side leaves open are those of the other's input, in either layout."""
        if len(self.model.inputs) != len(other.model.inputs):
            return self
        fitting: dict[str, list[Shape]] = {}
        theirs = dict(zip((y.name for y in other.model.inputs), other.input_shapes, strict=True))
        for x, at_position in zip(self.model.inputs, other.model.inputs, strict=True):
            y = next((y for y in other.model.inputs if y.name == x.name), at_position)
            is_settled = y.name in other.shapes or (x.is_open and not y.is_open)
            if x.name not in self.shapes and is_settled:
                shape = theirs[y.name]
                turned = (shape[:1] + shape[-1:] + shape[1:-1], shape[:1] + shape[2:] + shape[1:2])
                fitting[x.name] = list(filter(x.accepts, (shape, *turned))) or [x.shape]
        # Where even the channels are free, only the layers know which layout is right.
        layouts = [
            {**self.shapes, **{name: each[turn % len(each)] for name, each in fitting.items()}}
            for turn in range(max(map(len, fitting.values()), default=1))
        ]
        working = filter(self._can_take, layouts if len(layouts) > 1 else ())
        return replace(self, shapes=next(working, layouts[0]))

    def _can_take(self, shapes: Shapes) -> bool:
        try:
            graph_at(self.model, "core", rounding=self.rounding, shapes=shapes)
        except GraphError:
            return False
        return True

    def require_sizes(self) -> None:
        """A free first axis is a batch of one."""
        for x in self.model.inputs:
            if x.is_open and x.free_axes != (0,) and x.name not in self.shapes:
                raise OptionError(
                    f"{self.model.name} leaves the sizes of input {x.name!r} open, as "
                    f"{shape_text(x.shape, x.free_axes, x.unknown_rank)}; give them with --shape, "
                    "or with shapes= in Python"
                )

    def whole(self) -> Executable:
        return self._compiled(self.model, self.input_shapes)

    def showing(self, layers: Model, tensors: Sequence[Value]) -> Executable:
        return self._compiled(probing.showing(layers, tensors), self.input_shapes)

    def severed(self, layers: Model, cuts: dict[Value, Shape], shown: Collection[Value]) -> Severed:
        """The graph in which whoever reads one of `cuts` reads an input instead."""
        graph = layers.graph
        fresh = {
            x: Value(TensorType(x.dtype, shape, x.type.quantization)) for x, shape in cuts.items()
        }
        nodes = tuple(
            node.reading(tuple(fresh.get(x, x) for x in node.inputs)) for node in graph.nodes
        )
        graph = replace(graph, inputs=tuple(fresh.values()), nodes=nodes, outputs=tuple(shown))
        model = Model(layers.name, layers.format, Module(graph.pruned()))
        return Severed(self._compiled(model, tuple(cuts.values())), tuple(cuts), tuple(shown))

    def _compiled(self, model: Model, shapes: Sequence[Shape]) -> Executable:
        is_mere_code = model.code and model.code.obstacle and model.code.target == self.target
        named = zip(model.inputs, shapes, strict=True)
        return compile(
            model,
            target=self.target,
            rounding=self.rounding,
            cpu=self.cpu,
            shapes={x.name: shape for x, shape in named if x.is_open or shape != x.shape},
            limits=code_limits() if is_mere_code else None,
        )


@dataclass(frozen=True, slots=True)
class Severed:
    run: Executable
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    def __call__(self, given: dict[Value, Array]) -> dict[Value, Array]:
        results = as_tuple(self.run(*(given[x] for x in self.inputs)))
        return dict(zip(self.outputs, results, strict=True))
