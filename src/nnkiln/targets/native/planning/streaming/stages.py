"""A layer as a stage: the work for one row of its result, and the rows that this reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from nnkiln.core.builder import Builder
from nnkiln.core.ops import OPS, Kind
from nnkiln.ir.graph import Graph, Node, Value
from nnkiln.ir.sizes import resized
from nnkiln.ir.types import Shape, TensorType
from nnkiln.passes.fusion import anchor_of
from nnkiln.targets.native.problems import WINDOWED_OPS, Demand, demand
from nnkiln.targets.native.processors import Processor
from nnkiln.targets.native.views import Border

ROWS = 1  # the axis
_PLAIN = Demand(None, Border())


@dataclass(frozen=True, slots=True)
class Tap:
    """Row r of the stage reads `height` rows of an image, from row `first + r * stride` on."""

    image: Value
    first: int = 0
    stride: int = 1
    height: int = 1
    demand: Demand = _PLAIN

    @property
    def shape(self) -> Shape:
        return resized(self.demand.border.around(self.image.shape), ROWS, self.height)

    def start(self, row: int) -> int:
        return self.first + row * self.stride


@dataclass(frozen=True, slots=True, eq=False)
class Stage:
    """The inputs of `row` are what the `taps` read, and then the `fixed` operands."""

    row: Graph
    taps: tuple[Tap, ...]
    fixed: tuple[Value, ...]
    result: Value

    @property
    def rows(self) -> int:
        return self.result.shape[ROWS]


@dataclass(frozen=True, slots=True)
class Link:
    """Neighbouring nodes that stream together or not at all. If they cannot, it has no stages."""

    nodes: tuple[Node, ...]
    stages: tuple[Stage, ...]


def links_of(fused: Graph, cpu: Processor) -> Iterator[Link]:
    consumers, position = fused.consumers(), 0
    while position < len(fused.nodes):
        node, *following = fused.nodes[position : position + 2]
        is_private = (
            node.op == "reshape"
            and consumers.get(node.output) == following != []
            and node.output not in fused.outputs
        )
        if is_private and (stages := _sum_of_pixels(node, following[0])):
            link = Link((node, *following), stages)
        else:
            link = Link((node,), _stages(node, cpu))
        position += len(link.nodes)
        yield link


def copying(image: Value) -> Stage:
    """A stage whose result is the same image, to be stored in another way."""
    row = Value(TensorType(image.dtype, Tap(image).shape))
    return Stage(Graph((row,), (), (row,)), (Tap(image),), (), Value(image.type))


def _is_image(x: Value) -> bool:
    return len(x.shape) == 4 and x.shape[0] == 1 and x.shape[ROWS] > 1 and x.type.size > 0


def _varies_by_row(x: Value) -> bool:
    return len(x.shape) >= 3 and x.shape[-3] > 1


def _have_rows_apart(nodes: Iterable[Node]) -> bool:
    """Whether all that these nodes read row by row is an image that the graph computes."""
    return all(
        x.data is None and _is_image(x)
        for node in nodes
        for x in node.inputs[: 1 if node.op in WINDOWED_OPS else None]
        if _varies_by_row(x)
    )


def _stages(node: Node, cpu: Processor) -> tuple[Stage, ...]:
    if node.op in ("concat", "pad"):
        return _widening(node)
    if node.op != "composite":
        return ()
    body = node.attrs["body"]
    anchor = anchor_of(body)
    if anchor and anchor.op == "reduce_sum" and anchor.attrs["axis"] == ROWS:
        return _summing(node, dict(zip(body.inputs, node.inputs, strict=True)), across=False)
    if not _is_image(node.output) or not _have_rows_apart(body.nodes):
        return ()
    if anchor is None or OPS[anchor.op].kind is Kind.REDUCTION:
        return (_row_by_row(node, None),)
    if (
        anchor.op in WINDOWED_OPS
        and anchor.inputs[0] in body.inputs
        and _is_image(anchor.inputs[0])
    ):
        image = node.inputs[body.inputs.index(anchor.inputs[0])]
        return (_row_by_row(node, _window(image, anchor, cpu)),)
    return ()


def _window(image: Value, anchor: Node, cpu: Processor) -> Tap:
    if anchor.op == "max_pool2d":
        height = anchor.attrs["kernel"][0]
    else:
        taps = anchor.inputs[1].shape[1 if anchor.op == "conv2d" else 0]
        height = (taps - 1) * anchor.attrs["dilation"][0] + 1
    top, stride = anchor.attrs["pad"][0], anchor.attrs["stride"][0]
    return Tap(image, -top, stride, height, demand(cpu, anchor))


def _widening(node: Node) -> tuple[Stage, ...]:
    """Joining or padding that adds columns or channels, but no rows."""
    parts = node.inputs[: 1 if node.op == "pad" else None]
    constants = node.inputs[len(parts) :]
    if not (
        _is_image(node.output)
        and all(
            x.data is None and x.shape[:2] == node.output.shape[:2] and _is_image(x) for x in parts
        )
        and all(x.data is not None for x in constants)
    ):
        return ()
    b, taps = Builder(node.origin), tuple(map(Tap, parts))
    rows = [b.input(tap.image.dtype, tap.shape) for tap in taps]
    row = b.op(node.op, *rows, *constants, **node.attrs)
    return (Stage(b.graph(row), taps, (), node.output),)


def _row_by_row(node: Node, window: Tap | None) -> Stage:
    """`window` is what the anchor reads, if that is more than the row of its result."""
    body, b = node.attrs["body"], Builder(node.origin)
    anchor = anchor_of(body) if window else None
    read = {x for each in body.nodes if each is not anchor for x in each.inputs}
    operands = {p: x for p, x in zip(body.inputs, node.inputs, strict=True) if p in read}
    taps = {p: Tap(x) for p, x in operands.items() if _varies_by_row(x)}
    fixed = {p: x for p, x in operands.items() if p not in taps}
    under_window = [b.input(window.image.dtype, window.shape)] if window else []
    current = {p: b.input(p.dtype, tap.shape) for p, tap in taps.items()}
    current |= {p: b.input(p.dtype, p.shape) for p in fixed}
    for each in body.nodes:
        if anchor and each is anchor:
            unpadded = {**each.attrs, "pad": (0, 0, 0, 0)}
            current[each.output] = b.op(each.op, *under_window, *each.inputs[1:], **unpadded)
        else:
            _replay(b, [each], current)
    row = _as_one_kernel(b.graph(current[body.outputs[0]]), node)
    return Stage(row, (*filter(None, [window]), *taps.values()), (*fixed.values(),), node.output)


def _sum_of_pixels(reshape: Node, node: Node) -> tuple[Stage, ...]:
    """A global average, whose pixels were put in one line."""
    (image,), anchor = reshape.inputs, node.op == "composite" and anchor_of(node.attrs["body"])
    if not (anchor and anchor.op == "reduce_sum" and _is_image(image) and len(node.inputs) == 1):
        return ()
    _, height, width, channels = image.shape
    axis = anchor.attrs["axis"]
    if axis not in (1, 2) or reshape.output.shape != (*[1] * axis, height * width, channels):
        return ()
    return _summing(node, {node.attrs["body"].inputs[0]: image}, across=True)


def _summing(node: Node, images: dict[Value, Value], across: bool) -> tuple[Stage, ...]:
    """One stage adds each row, or the sum `across` it, to those above. Another finishes the sum."""
    body = node.attrs["body"]
    anchor = anchor_of(body)
    assert anchor
    before = Graph(body.inputs, body.nodes, anchor.inputs).pruned().nodes
    after = [each for each in body.nodes if each is not anchor and each not in before]
    made = {each.output for each in (anchor, *after)}
    constants = [x for each in before for x in each.inputs if x.data is not None]
    if not (
        images
        and all(_is_image(x) and p.shape == anchor.inputs[0].shape for p, x in images.items())
        and all(x.type.size in (1, *x.shape[-1:]) for x in constants)
        and all(x.data is not None or x in made for each in after for x in each.inputs)
    ):
        return ()
    _, height, width, channels = next(iter(images.values())).shape
    sums = Value(TensorType(anchor.output.dtype, (1, height, 1 if across else width, channels)))
    above = Tap(sums, first=-1, demand=Demand(None, Border((1, 0, 0, 0))))

    b = Builder(node.origin)
    current = {p: b.input(p.dtype, Tap(x).shape) for p, x in images.items()}
    _replay(b, before, current)
    row = current[anchor.inputs[0]]
    if across:
        row = b.op(anchor.op, row, axis=2)
    adding = _as_one_kernel(b.graph(b.op("add", row, b.input(sums.dtype, above.shape))), node)

    b = Builder(node.origin)
    current = {anchor.output: b.input(sums.dtype, above.shape)}
    _replay(b, after, current)
    finishing = _as_one_kernel(b.graph(current[body.outputs[0]]), node)
    return (
        Stage(adding, (*map(Tap, images.values()), above), (), sums),
        Stage(finishing, (Tap(sums, first=height - 1),), (), node.output),
    )


def _replay(b: Builder, nodes: Sequence[Node], current: dict[Value, Value]) -> None:
    for node in nodes:
        operands = (current.get(x, x) for x in node.inputs)
        current[node.output] = b.op(node.op, *operands, **node.attrs)


def _as_one_kernel(body: Graph, like: Node) -> Graph:
    if not body.nodes:
        return body
    inputs, outputs = (tuple(Value(x.type) for x in side) for side in (body.inputs, body.outputs))
    node = replace(like, inputs=inputs, outputs=outputs, attrs={**like.attrs, "body": body})
    return Graph(inputs, (node,), outputs)
