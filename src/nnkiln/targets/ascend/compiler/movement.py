"""The steps that change a view, and those that only copy."""

from __future__ import annotations

from dataclasses import replace

from nnkiln.ir.graph import Node
from nnkiln.targets.ascend.compiler import views
from nnkiln.targets.ascend.compiler.context import Context, step


@step("reshape")
def reshape(context: Context, node: Node) -> None:
    context.define(node.output, context.reshaped(context.view(node.inputs[0]), node.output.shape))


@step("transpose")
def transpose(context: Context, node: Node) -> None:
    context.define(node.output, views.transposed(context.view(node.inputs[0]), node.attrs["perms"]))


@step("slice")
def slice_(context: Context, node: Node) -> None:
    whole = context.view(node.inputs[0])
    context.define(node.output, whole.part(node.attrs["start"], node.output.shape))


@step("bitcast")
def bitcast(context: Context, node: Node) -> None:
    context.define(node.output, replace(context.view(node.inputs[0]), dtype=node.output.dtype))


@step("tile")
def tile(context: Context, node: Node) -> None:
    """Before each axis comes one that repeats it."""
    x = context.view(node.inputs[0])
    shape = [n for pair in zip(node.attrs["multiples"], x.shape, strict=True) for n in pair]
    strides = [n for stride in views.strides_of(x) for n in (0, stride)]
    context.define(node.output, context.reshaped(x.viewed(shape, strides), node.output.shape))


@step("concat")
def concat(context: Context, node: Node) -> None:
    whole, axis, start = context.result(node.output), node.attrs["axis"], 0
    for part in node.inputs:
        context.copy(context.view(part), views.narrowed(whole, axis, start, part.shape[axis]))
        start += part.shape[axis]


@step("pad")
def pad(context: Context, node: Node) -> None:
    x, fill = map(context.view, node.inputs)
    fill, rest = fill.viewed((), ()), context.result(node.output)
    for axis, (before, after) in enumerate(node.attrs["padding"]):
        context.copy(fill, views.narrowed(rest, axis, 0, before))
        context.copy(fill, views.narrowed(rest, axis, before + x.shape[axis], after))
        rest = views.narrowed(rest, axis, before, x.shape[axis])
    context.copy(x, rest)
