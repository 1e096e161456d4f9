"""Operators that put a tensor's elements in another order."""

from __future__ import annotations

from nnkiln.core.checks import WIDE, check_elements, check_rank
from nnkiln.errors import GraphError
from nnkiln.formats.onnx.operators.shapes import distinct_axes
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value

_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


@onnx_op("Transpose", "data")
def transpose(t: Translation, x: Value) -> Value:
    rank = len(x.shape)
    order = t.integers("perm", tuple(reversed(range(rank))))
    return t.builder.transpose(x, distinct_axes(order, rank))


@onnx_op("DepthToSpace", "input")
def depth_to_space(t: Translation, x: Value) -> Value:
    """Channels-last, as the convolutions around it are."""
    b, (block, is_depth_outermost) = t.builder, _blocks(t, x)
    batch, channels, height, width = x.shape
    depth, spare = divmod(channels, block * block)
    if spare:
        raise GraphError(f"{channels} channels do not make whole blocks of {block * block}")
    y = b.transpose(x, _TO_CHANNELS_LAST)
    if is_depth_outermost:
        y = b.transpose(
            b.reshape(y, (batch, height, width, depth, block, block)), (0, 1, 4, 2, 5, 3)
        )
        y = b.reshape(y, (batch, height * block, width * block, depth))
    else:
        y = t.layer("DEPTH_TO_SPACE", y, block_size=block)
    return b.transpose(y, _TO_CHANNELS_FIRST)


@onnx_op("SpaceToDepth", "input")
def space_to_depth(t: Translation, x: Value) -> Value:
    b, (block, is_depth_outermost) = t.builder, _blocks(t, x)
    y = t.layer("SPACE_TO_DEPTH", b.transpose(x, _TO_CHANNELS_LAST), block_size=block)
    if is_depth_outermost:
        cells = b.reshape(y, (*y.shape[:3], block * block, x.shape[1]))
        y = b.reshape(b.transpose(cells, (0, 1, 2, 4, 3)), y.shape)
    return b.transpose(y, _TO_CHANNELS_FIRST)


def _blocks(t: Translation, x: Value) -> tuple[int, bool]:
    """The side of a block, and whether the cells of one lie together among the channels."""
    check_rank("the input", x.type, 4)
    if (block := t.integer("blocksize")) < 1:
        raise GraphError(f"blocksize is {block}; it must be at least 1")
    return block, t.choice("mode", ("DCR", "CRD")) == "CRD"


@onnx_op("ReverseSequence", "input sequence_lens")
def reverse_sequence(t: Translation, x: Value, lengths: Value) -> Value:
    check_elements("the lengths", lengths.dtype, WIDE)
    batch, time = distinct_axes(
        [t.integer("batch_axis", 1), t.integer("time_axis", 0)], len(x.shape)
    )
    return t.layer("REVERSE_SEQUENCE", x, lengths, batch_dim=batch, seq_dim=time)
