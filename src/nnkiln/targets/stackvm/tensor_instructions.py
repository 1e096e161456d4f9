"""The 42 tensor functions: their numbers, operands and stack in each dialect."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from nnkiln.targets.bytecode.encoding import F32, I32, U8, U16, U32, Kind, choice, integer
from nnkiln.targets.stackvm.container import DATATYPES
from nnkiln.targets.stackvm.dialects import since
from nnkiln.targets.stackvm.rows import StackOpcode, slots
from nnkiln.targets.stackvm.scalar_instructions import padding_slots

PREFIX = b"\x5e"

# The value of a register operand is the register's number.
SHAPE_REGISTER = integer("shape register", "<B", "s")
PADDING_REGISTER = integer("padding register", "<B", "p")

_TRUTH = choice("bool", ("false", "true"))
_BOOL = Kind(
    "bool",
    lambda at: _TRUTH.read(at) == "true",
    lambda value: bytes([bool(value)]),
    lambda value: str(bool(value)).lower(),
    lambda line: _TRUTH.parse(line) == "true",
)

# In the tables below, `word@1.4` exists from dialect 1.4 on, and `word@1.3..1.6` from 1.3 until
# 1.6 removed it. A code is a position among the words that exist in the dialect.
_ENUMERATIONS = {
    "datatype": " ".join(DATATYPES),
    "reduce_op": "mean min max sum",
    "reduce_arg_op": "min max",
    "binary_op": "add sub mul div min max pow floor_div floor_mod bitwise_and bitwise_or "
    "bitwise_xor logical_and logical_or logical_xor",
    "unary_op": "abs acos@1.0 asin@1.0 ceil cos exp floor log neg round rsqrt sign@1.1 sin sqrt "
    "square tanh bitwise_not logical_not erf@1.8",
    "compare_op": "equal not_equal greater greater_equal less less_equal",
    "pad_mode": "constant reflect symmetric edge",
    "image_resize_mode": "bilinear nearest",
    "onehot_mode": "normal wrap",
    "roi_align_mode": "average max",
    "direction": "forward reverse both",
}
# Some of these have a number and no instruction.
_NUMBERING = """
    batch_to_space binary broadcast call compare@1.6 clamp concat@seed..jul2021 conv2d
    conv2d_transpose convert copy@jul2021 cumsum@1.0 dequantize equal@1.3..1.6 gather@jul2021
    gather_nd@jul2021 hardmax@1.0 logistic lut1d matmul onehot@jul2021 pad quantize
    random_normal@1.1 random_uniform@1.1 reduce reduce_arg@1.0 reduce_prod@1.1 reduce_window2d
    resize_image roi_align@1.2 sigmoid@1.2 slice softmax space_to_batch take ternary@1.1 topk@1.2
    transpose trilu@1.2 unary gru@1.7.1 tflite_detection_postprocess@1.7.1 layer_normalization@1.8
    compress@1.8 gather_elements@1.8
"""
_KINDS = {
    **{kind.name: kind for kind in (U8, U16, U32, I32, integer("i64", "<q"), F32, _BOOL)},
    "paddings": PADDING_REGISTER,
    "": SHAPE_REGISTER,
}


@dataclass(frozen=True, slots=True)
class TensorFunction:
    """A field is `name:kind`. Without a kind, it is an enumeration's name or a shape register."""

    name: str
    fields: str
    pops: str
    meaning: str
    each: tuple[str, ...] = ()  # how often what stands before a * in `pops` is there


_SOURCE = "rshape_src rstride_src"
_MAP = f"{_SOURCE} rstride_dest"
_TWO_SOURCES = "rshape_src1 rstride_src1 rshape_src2 rstride_src2"
_TWO_TYPES = "in_datatype:datatype dst_datatype:datatype"
_GATHER = "datatype rshape_src rshape_dest rstride_src rstride_dest rshape_indices"
_BLOCKS = f"datatype {_MAP} rshape_block rpad_crops:paddings"
_CLAMP = "fused_clamp_low:f32 fused_clamp_high:f32"
_STEPS = "stride_h:u16 stride_w:u16 dilation_h:u16 dilation_w:u16"

FUNCTIONS = (
    TensorFunction(
        "batch_to_space",
        _BLOCKS,
        "src dst",
        "Move blocks from the batch to the last axes, and crop those.",
    ),
    TensorFunction(
        "binary",
        f"datatype {_TWO_SOURCES} rshape_dest@1.4 rstride_dest binary_op {_CLAMP}",
        "a b dst",
        "Combine the elements of two tensors, which are broadcast, and clamp.",
    ),
    TensorFunction(
        "broadcast",
        f"datatype {_SOURCE} rshape_dest rstride_dest",
        "src dst",
        "Repeat a tensor to fill a shape. The last axes line up.",
    ),
    TensorFunction(
        "call",
        "function_id:u32@1.0beta module_id:u32@seed..1.0beta module_id:u16@1.0beta "
        "num_src:u8 num_dst:u8",
        "addr dtype shape_reg stride_reg *",
        "Run a function on these buffers: first its inputs, then its outputs. "
        "The datatype and the registers are pushed as numbers.",
        each=("num_src", "num_dst"),
    ),
    TensorFunction(
        "compare",
        f"datatype {_TWO_SOURCES} rshape_dest rstride_dest compare_op",
        "a b dst",
        "Compare the elements of two tensors, which are broadcast. Each result is a u8, 0 or 1.",
    ),
    TensorFunction(
        "compress",
        "input_shape_src condition_shape_src axis:f32",
        "src cond dst",
        "Keep the f32 slices along an axis for which the u8 condition holds.",
    ),
    TensorFunction(
        "concat",
        "datatype num_src:u8 axis:u8 rshape_dims rshape_dest rstride_dest",
        "addr stride_reg * dst",
        "Join tensors along an axis, on which they have the lengths in `rshape_dims`.",
        each=("num_src",),
    ),
    TensorFunction(
        "conv2d",
        f"datatype {_SOURCE} rshape_kernel rstride_kernel rstride_bias rstride_dest groups:u16 "
        f"{_STEPS} {_CLAMP}",
        "src weights bias dst {paddings}",
        "Convolve an NCHW f32 tensor with OIHW weights, add a bias, and clamp.",
    ),
    TensorFunction(
        "convert",
        f"{_TWO_TYPES} {_MAP}",
        "src dst",
        "Change the datatype. A float becomes an integer by rounding to zero.",
    ),
    TensorFunction(
        "copy",
        "datatype rshape rstride_src rstride_dest",
        "src dst",
        "Copy from one strided window to another.",
    ),
    TensorFunction(
        "cumsum",
        "datatype rshape_src axis:i32 exclusive:bool reverse:bool",
        "src dst",
        "Running sums along an axis of a dense tensor.",
    ),
    TensorFunction(
        "dequantize",
        f"{_TWO_TYPES} {_MAP}",
        "src dst scale:real bias:real",
        "src * scale + bias, from 8-bit integers to f32.",
    ),
    TensorFunction(
        "equal",
        f"datatype {_TWO_SOURCES} rstride_dest",
        "a b dst",
        "`tensor.compare` for equality, in the dialects before it.",
    ),
    TensorFunction(
        "gather",
        f"{_GATHER} axis:u8",
        "src dst indices",
        "Pick slices along an axis by dense i32 indices.",
    ),
    TensorFunction(
        "gather_elements",
        "input_shape_src indices_shape_src axis:i32",
        "src indices dst",
        "Pick one f32 element along an axis for each i64 index. All three tensors are dense.",
    ),
    TensorFunction(
        "gather_nd",
        f"{_GATHER} batch_dims:u8",
        "src dst indices",
        "Pick slices by rows of i32 coordinates.",
    ),
    TensorFunction(
        "gru",
        "input_shape_src w_shape_src direction linear_before_reset:bool@1.9",
        "x w r b h0 y y_h",
        "A gated recurrent unit over an f32 sequence, with the operands of ONNX's GRU.",
    ),
    TensorFunction(
        "hardmax",
        f"datatype {_SOURCE} axis:i32",
        "src dst",
        "1 at the greatest element along an axis, and 0 elsewhere. nncase marks none where none "
        "is positive.",
    ),
    TensorFunction(
        "layer_normalization",
        "datatype input_shape axis:i32 epsilon:f32",
        "src scale bias dst",
        "Normalise a dense f32 tensor over the axes from `axis` on, then scale it and add a bias.",
    ),
    TensorFunction(
        "lut1d",
        f"datatype {_MAP} table_len:u16",
        "src table dst min:any max:any",
        "Look up each u8 in a table. `min`, `max` and `table_len` play no part.",
    ),
    TensorFunction(
        "matmul@1.3",
        "rshape_src1 rstride_src1@1.4 rshape_src2 rstride_src2@1.4 rshape_dest@1.4 "
        f"rstride_dest@1.4 {_CLAMP}",
        "a b bias dst",
        "Multiply dense f32 matrices, add a bias to each column, and clamp.",
    ),
    TensorFunction(
        "onehot",
        "datatype rshape_indices rshape_dest rstride_dest axis:u8 onehot_mode",
        "indices depth_addr on_addr off_addr dst",
        "Expand each i32 index to a row that is `on` there and `off` elsewhere.",
    ),
    TensorFunction(
        "pad",
        f"datatype {_MAP} rpaddings:paddings pad_mode",
        "src dst value:any",
        "Add elements before, after and between those of each axis.",
    ),
    TensorFunction(
        "quantize",
        f"{_TWO_TYPES} {_MAP}",
        "src dst scale:real bias:real",
        "src * scale + bias, rounded with ties to even and saturated to 8 bits.",
    ),
    TensorFunction(
        "random_normal",
        "datatype_dest:datatype rshape_dest mean:f32 std:f32 seed:f32",
        "dst",
        "Fill with normally distributed f32. The numbers differ from nncase's.",
    ),
    TensorFunction(
        "random_uniform",
        "datatype_dest:datatype rshape_dest low:f32 high:f32 seed:f32",
        "dst",
        "Fill with uniformly distributed f32. The numbers differ from nncase's.",
    ),
    TensorFunction(
        "reduce",
        f"datatype {_MAP} reduce_op rshape_axis keep_dims:bool",
        "src dst init:real",
        "Reduce the listed axes, starting from `init`.",
    ),
    TensorFunction(
        "reduce_arg",
        f"datatype_src:datatype {_SOURCE} datatype_dest:datatype rstride_dest reduce_arg_op "
        "rshape_axis keep_dims:bool select_last_idx:bool",
        "src dst",
        "The position of the least or greatest f32 along the one listed axis.",
    ),
    TensorFunction(
        "reduce_prod",
        f"datatype@1.6 {_MAP} rshape_axes keep_dims:bool",
        "src dst",
        "Multiply along the listed axes.",
    ),
    TensorFunction(
        "reduce_window2d",
        f"datatype reduce_op {_MAP} filter_h:u16 filter_w:u16 {_STEPS} {_CLAMP}",
        "src init:real dst {paddings}",
        "Pool an NCHW f32 tensor, and clamp. Padding counts for nothing, even in a mean.",
    ),
    TensorFunction(
        "resize_image@jul2021",
        f"datatype {_MAP} align_corners:bool half_pixel_centers:bool image_resize_mode",
        "out_h out_w src dst",
        "Resize an NCHW tensor, with TensorFlow's coordinates.",
    ),
    TensorFunction(
        "roi_align",
        "datatype rshape_src rshape_dest mode:roi_align_mode spatial_scale:f32 sampling_ratio:i64",
        "src rois batch_indices dst",
        "Pool regions of an f32 tensor, as ONNX's RoiAlign does. The batch indices are i64.",
    ),
    TensorFunction(
        "sigmoid", f"datatype {_SOURCE} rstride_dest@1.3", "src dst", "1 / (1 + exp(-src))."
    ),
    TensorFunction(
        "slice",
        f"datatype {_MAP} rbegins rends rstrides",
        "src dst",
        "Take a range with a step on each axis. With a negative step, an end of -1 includes 0.",
    ),
    TensorFunction(
        "softmax@1.6",
        f"datatype {_MAP} axis:i32 beta:f32",
        "src dst",
        "The softmax of beta * src along an axis.",
    ),
    TensorFunction(
        "space_to_batch@1.8",
        _BLOCKS,
        "src dst",
        "Pad the last axes with zeros, and move blocks from them to the batch. dst is dense.",
    ),
    TensorFunction(
        "ternary",
        f"datatype {_TWO_SOURCES} rshape_src3 rstride_src3 rstride_dest",
        "cond a b dst",
        "a where the f32 condition is not 0, and b elsewhere. All three are broadcast.",
    ),
    TensorFunction(
        "tflite_detection_postprocess",
        "box_shape_src score_shape_src anchor_shape_src max_detections:i32 "
        "max_classes_per_detection:i32 detections_per_class:i32 "
        "use_regular_non_max_suppression:bool nms_score_threshold:f32 nms_iou_threshold:f32 "
        "num_classes:i32 y_scale:f32 x_scale:f32 h_scale:f32 w_scale:f32",
        "boxes scores anchors out_boxes out_classes out_scores out_count",
        "Decode an SSD's boxes and suppress those that overlap, as TFLite's custom operator does.",
    ),
    TensorFunction(
        "topk",
        f"datatype {_SOURCE} rshape_dest1 rstride_dest1 rshape_dest2 rstride_dest2 k:i64 "
        "axis:i32 largest:bool sorted:bool",
        "src values indices",
        "The k greatest or least f32 along an axis, and their positions as i64.",
    ),
    TensorFunction(
        "transpose",
        f"datatype {_MAP} rshape_perm",
        "src dst",
        "Reorder the axes: axis i of dst is axis perm[i] of src.",
    ),
    TensorFunction(
        "trilu",
        "datatype rshape_src upper:bool k:i64",
        "src dst",
        "Keep a triangle of each dense matrix, from diagonal k on, and zero the rest.",
    ),
    TensorFunction(
        "unary",
        f"datatype {_MAP} unary_op",
        "src dst",
        "Apply a function to each element, which is an f32 whatever `datatype` says.",
    ),
)


def _present(words: str, dialect: str) -> list[str]:
    found = []
    for word, _, span in (each.partition("@") for each in words.split()):
        first, _, removal = span.partition("..")
        if since(dialect, first or "seed") and not (removal and since(dialect, removal)):
            found.append(word)
    return found


def enumerations(dialect: str) -> dict[str, list[str]]:
    """The words of each, in the order of their codes."""
    return {name: _present(words, dialect) for name, words in _ENUMERATIONS.items()}


def tensor_opcodes(dialect: str) -> Iterator[StackOpcode]:
    kinds = _KINDS | {name: choice(name, words) for name, words in enumerations(dialect).items()}
    numbering = _present(_NUMBERING, dialect)
    paddings = f"{padding_slots(dialect, 'h_')} {padding_slots(dialect, 'w_')}"
    for function in FUNCTIONS:
        name = function.name.partition("@")[0]
        if name not in numbering or not _present(function.name, dialect):
            continue
        fields = (field.partition(":") for field in _present(function.fields, dialect))
        repeated, _, single = function.pops.format(paddings=paddings).rpartition("*")
        yield StackOpcode(
            f"tensor.{name}",
            PREFIX + U16.write(numbering.index(name)),
            {key: kinds[kind or (key if key in _ENUMERATIONS else "")] for key, _, kind in fields},
            function.meaning,
            pops=(*slots(repeated, function.each), *slots(single)),
            family="tensor",
            function=name,
            names_fields=True,
        )
