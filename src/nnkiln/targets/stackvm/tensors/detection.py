"""What detectors need: resizing, regions of interest, and the last step of SSD."""

from __future__ import annotations

import functools
import itertools

from nnkiln.core.builder import Builder
from nnkiln.core.control import for_loop
from nnkiln.core.idioms import gathered, sliced
from nnkiln.errors import GraphError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import FLOAT32, INT32, INT64, is_float
from nnkiln.layers.common.rows import filled, positions
from nnkiln.layers.movement.basics import check_between
from nnkiln.layers.movement.resizing import bilinear_float, checked_samplings, nearest
from nnkiln.layers.searching.detection import checked_options, detect
from nnkiln.layers.table import Operand
from nnkiln.targets.stackvm.tensors.products import CHANNELS_FIRST, CHANNELS_LAST
from nnkiln.targets.stackvm.tensors.table import Number, Operation, defines, expect_rank, integer

# Along one side of a bin. The loop over a bin's samples must end whatever the regions are.
_MOST_SAMPLES = 64


@defines("resize_image")
def resize_image(op: Operation, height: Number, width: Number, src: Number, dst: Number) -> None:
    b, x = op.b, op.source(src)
    counts = [integer(height, "the height"), integer(width, "the width")]
    flags = op["align_corners"], op["half_pixel_centers"]
    samplings = checked_samplings(expect_rank(x, 4)[2:], counts, *flags)
    x = b.transpose(x, CHANNELS_LAST)
    if op["image_resize_mode"] == "nearest":
        y = nearest(b, x, samplings)
    else:
        y = bilinear_float(b, b.cast(x, FLOAT32), samplings)
        if not is_float(x.dtype):
            y = b.op("cast", b.op("add", y, 0.5), dtype=x.dtype, rounding="truncate")
    op.write(dst, b.transpose(b.cast(y, x.dtype), CHANNELS_FIRST))


@defines("tflite_detection_postprocess")
def tflite_detection_postprocess(op: Operation, *addresses: Number) -> None:
    options = checked_options(
        {**op.fields, "use_regular_nms": op["use_regular_non_max_suppression"]}
    )
    op.allow(FLOAT32, (options.max_detections, options.max_classes_per_detection, 4))
    operands = [
        Operand(role, FLOAT32, None, op.read(address, FLOAT32, f"{role}_shape_src"))
        for role, address in zip(("box", "score", "anchor"), addresses[:3], strict=True)
    ]
    for dst, y in zip(addresses[3:], detect(op.b, options, *operands), strict=True):
        if options.use_regular_nms and len(y.shape) > 1:
            y = sliced(op.b, y, 1, 0, options.max_detections)
        op.write(dst, y)


@defines("roi_align")
def roi_align(op: Operation, src: Number, rois: Number, batches: Number, dst: Number) -> None:
    """Each turn takes one sample of every bin. Arrays are [region, row, column, channel]."""
    b, x, shape = op.b, op.read(src, FLOAT32, "rshape_src"), op.shape("rshape_dest")
    images, channels, height, width = expect_rank(x, 4)
    if len(shape) != 4 or shape[1] != channels or not all((*shape, *x.shape)):
        raise GraphError(f"regions of {x.type} cannot have the shape {list(shape)}")
    op.allow(FLOAT32, shape)
    count, _, rows, columns = shape
    corners = b.op("mul", op.read(rois, FLOAT32, (count, 1, 1, 4)), op["spatial_scale"])
    image = op.read(batches, INT64, (count, 1, 1, 1))
    check_between(b, image, 0, images - 1, f"a batch index is outside a batch of {images}")
    pixels = b.reshape(b.transpose(x, CHANNELS_LAST), (images * height * width, channels))
    down = _Bins(b, corners, 1, (1, rows, 1, 1), height, op["sampling_ratio"])
    across = _Bins(b, corners, 0, (1, 1, columns, 1), width, op["sampling_ratio"])
    is_mean = op["mode"] != "max"
    combine, neutral = ("add", 0.0) if is_mean else ("maximum", float("-inf"))

    def sample(b: Builder, turn: Value, total: Value) -> list[Value]:
        row = b.op("intdiv", turn, across.most)
        column = b.op("sub", turn, b.op("mul", row, across.most))
        terms = []
        for (y, high), (x, wide) in itertools.product(down.cells(b, row), across.cells(b, column)):
            line = b.op("add", b.op("mul", image, height), y)
            places = b.reshape(b.op("add", b.op("mul", line, width), x), (count, rows, columns))
            terms.append(b.op("mul", gathered(b, pixels, 0, places), b.op("mul", high, wide)))
        value = functools.reduce(functools.partial(b.op, combine), terms)
        counts = b.op("logical_and", down.has(b, row), across.has(b, column))
        return [b.op("select", counts, b.op(combine, total, value), total)]

    start = filled(b, neutral, FLOAT32, (count, rows, columns, channels))
    (y,) = for_loop(b, b.op("mul", down.most, across.most), [start], sample)
    if is_mean:
        y = b.op("divide", y, b.op("mul", down.samples, across.samples))
    op.write(dst, b.transpose(y, CHANNELS_FIRST))


class _Bins:
    """How the regions divide along one axis of the image, which has `length` cells."""

    def __init__(
        self, b: Builder, corners: Value, side: int, shape: tuple[int, ...], length: int, ratio: int
    ) -> None:
        start, end = (sliced(b, corners, 3, side + offset, 1) for offset in (0, 2))
        self.length = length
        self.size = b.op("divide", b.op("maximum", b.op("sub", end, start), 1), max(shape))
        numbers = b.reshape(b.cast(positions(b, max(shape)), FLOAT32), shape)
        self.starts = b.op("add", start, b.op("mul", numbers, self.size))
        self.samples = constant([ratio], FLOAT32) if ratio > 0 else b.op("ceil", self.size)
        message = f"a region's bins need over {_MOST_SAMPLES} samples along one side"
        check_between(b, self.samples, 1, _MOST_SAMPLES, message)
        most = b.cast(b.op("reduce_max", self.samples, axis=0), INT32)
        self.most = b.reshape(most, ())

    def has(self, b: Builder, sample: Value) -> Value:
        return b.op("greater", self.samples, b.cast(sample, FLOAT32))

    def cells(self, b: Builder, sample: Value) -> list[tuple[Value, Value]]:
        """The cells on either side of each bin's sample, with weights that are 0 outside."""
        step = b.op("mul", b.op("add", b.cast(sample, FLOAT32), 0.5), self.size)
        place = b.op("add", self.starts, b.op("divide", step, self.samples))
        is_inside = b.op("equal", place, b.op("clamp", place, low=-1, high=self.length))
        place = b.op("clamp", place, low=0, high=self.length - 1, nan_mode="ignore")
        first = b.op("floor", place)
        second = b.op("minimum", b.op("add", first, 1), self.length - 1)
        weight = b.op("sub", place, first)
        return [
            (b.cast(cell, INT64), b.op("select", is_inside, share, 0))
            for cell, share in ((first, b.op("sub", 1, weight)), (second, weight))
        ]
