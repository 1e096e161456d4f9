"""A case or more for each tensor function of the StackVM, with results from plain NumPy."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from nnkiln.targets.machine import Options
from nnkiln.targets.stackvm import MACHINE
from nnkiln.targets.stackvm.container import DATATYPES
from nnkiln.targets.stackvm.instructions import instruction_set

WORDS = {dtype: word for word, dtype in DATATYPES.items()}
RNG = np.random.default_rng(0)
CASES = []


@dataclass(eq=False)
class Out:
    array: np.ndarray


@dataclass(eq=False)
class Stored:
    """An operand in `.rdata`."""

    array: np.ndarray


@dataclass
class Case:
    """An array among the `pushed` is an input. In a field, it stands for its shape or strides."""

    name: str
    function: str
    dialect: str
    pushed: tuple
    fields: dict

    def file(self, strided=False):
        """With the inputs and the outputs. If `strided`, tensors lie in Fortran's order."""
        opcode = instruction_set(self.dialect)[f"tensor.{self.function}"]
        inputs = [x for x in self.pushed if isinstance(x, np.ndarray)]
        outputs = [x.array for x in self.pushed if isinstance(x, Out)]
        fields = _usual_fields(inputs, outputs) | self.fields
        fields = {name: fields[name] for name in opcode.fields}
        turned = [x for name, x in fields.items() if strided and name.startswith("rstride")]
        lines, starts, data = [f".kmodel dialect={self.dialect}"], {}, []

        def stored(x):
            return x.T.copy() if any(x is each for each in turned) else x

        for role, arrays in (("input", inputs), ("output", outputs)):
            start = 0
            for x in arrays:
                lines.append(f".{role} {WORDS[x.dtype]} {list(stored(x).shape)}")
                starts[role, id(x)], start = start, start + -(-x.nbytes // 8) * 8
        for x in self.pushed:
            if isinstance(x, np.ndarray):
                lines.append(f"lea_buffer input, 0, {starts['input', id(x)]}")
            elif isinstance(x, Out):
                lines.append(f"lea_buffer output, 0, {starts['output', id(x.array)]}")
            elif isinstance(x, Stored):
                lines.append("lea_buffer rdata, 0, 0")
                data = ['.section ".rdata"', x.array.tobytes().hex()]
            elif isinstance(x, tuple):
                lines += [*set_shape(200 + len(lines), x), f"ldc_i4 {200 + len(lines)}"]
            else:
                lines.append(f"ldc_r4 {x!r}" if isinstance(x, float) else f"ldc_i4 {x}")
        shown = []
        for number, (name, x) in enumerate(fields.items()):
            if isinstance(x, np.ndarray):
                is_turned = any(x is each for each in turned)
                x = _strides(x.shape, is_turned) if name.startswith("rstride") else x.shape
            if isinstance(x, tuple):
                lines, x = lines + set_shape(number, x), f"s{number}"
            elif isinstance(x, list):
                lines += [f"ldc_i4 {n}" for padding in x for n in padding]
                lines, x = [*lines, f"stpaddings {number}, {len(x)}"], f"p{number}"
            shown.append(f"{name}={str(x).lower()}")
        text = "\n".join([*lines, f"{opcode.name} {', '.join(shown)}", *data])
        return MACHINE.assemble(text, Options()), [*map(stored, inputs)], [*map(stored, outputs)]


def set_shape(register, values):
    return [*(f"ldc_i4 {n}" for n in values), f"stshape {register}, {len(values)}"]


def _strides(shape, is_turned):
    parts = (shape[:axis] if is_turned else shape[axis + 1 :] for axis in range(len(shape)))
    return tuple(map(math.prod, parts))


def _usual_fields(inputs, outputs):
    fields = {"fused_clamp_low": -math.inf, "fused_clamp_high": math.inf}
    fields |= dict.fromkeys(("stride_h", "stride_w", "dilation_h", "dilation_w"), 1)
    fields |= dict.fromkeys(("dst_datatype", "datatype_dest"), WORDS[outputs[0].dtype])
    for x in inputs[:1]:
        fields |= dict.fromkeys(("datatype", "in_datatype", "datatype_src"), WORDS[x.dtype])
        fields |= dict.fromkeys(("rshape", "input_shape", "input_shape_src"), x)
    for role, arrays in (("src", inputs), ("dest", outputs)):
        for suffix, x in [*zip([""], arrays, strict=False), *enumerate(arrays, 1)]:
            fields |= {f"rshape_{role}{suffix}": x, f"rstride_{role}{suffix}": x}
    return fields


def case(name, *pushed, dialect="1.9", **fields):
    CASES.append(Case(name, name.split()[0], dialect, pushed, fields))


def floats(*shape, low=-2.0, high=2.0):
    return RNG.uniform(low, high, shape).astype(np.float32)


def ints(low, high, *shape, dtype=np.int32):
    return RNG.integers(low, high, shape).astype(dtype)


def out(array, dtype=np.float32):
    return Out(np.array(array, order="C").astype(dtype))


def _elementwise():
    a, b = floats(2, 3, 4), floats(3, 1)
    i, j = ints(-99, 99, 3, 4), np.array([7, -3, 2, -11], np.int32)
    arithmetic = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
    arithmetic |= {"min": np.minimum, "max": np.maximum}
    arithmetic |= {"floor_div": np.floor_divide, "floor_mod": np.mod}
    clamp = {"fused_clamp_low": -1.5, "fused_clamp_high": 2.0}
    for op, function in (arithmetic | {"div": np.divide}).items():
        case(f"binary {op}", a, b, out(function(a, b).clip(-1.5, 2)), binary_op=op, **clamp)
    bits = {op: getattr(np, op) for op in ("bitwise_and", "bitwise_or", "bitwise_xor")}
    for op, function in (arithmetic | bits | {"div": lambda x, y: np.trunc(x / y)}).items():
        case(f"binary i32 {op}", i, j, out(function(i, j), np.int32), binary_op=op)
    p, q = (np.array(x, np.float32) for x in ([0, 0, 2, -1], [0, 3, 0, 5]))
    for op in ("logical_and", "logical_or", "logical_xor"):
        case(f"binary {op}", p, q, out(getattr(np, op)(p, q)), binary_op=op)
    case("binary pow", abs(a), b, out(abs(a) ** b), binary_op="pow", dialect="1.0")
    big, one = np.array([2**24 + 2], np.int64), np.array([3], np.int64)
    case("binary through f32", big, one, out([2**24 + 4], np.int64), binary_op="add")

    small = ints(0, 3, 4, 5), ints(0, 3, 5)
    for op in ("equal", "not_equal", "greater", "greater_equal", "less", "less_equal"):
        case(f"compare {op}", *small, out(getattr(np, op)(*small), np.uint8), compare_op=op)
    case("equal", *small, out(np.equal(*small), np.uint8), dialect="1.4")
    case("ternary", p, a, b, out(np.where(p != 0, a, b)))

    x = floats(3, 5, low=0.05, high=0.95)
    unary = {op: getattr(np, op) for op in ("cos", "exp", "log", "sin", "sqrt", "square", "tanh")}
    unary |= {"acos": np.arccos, "asin": np.arcsin, "rsqrt": lambda x: x**-0.5}
    for op, function in (unary | {"erf": np.vectorize(math.erf)}).items():
        case(f"unary {op}", x, out(function(x)), unary_op=op)
    halves = np.array([-2.5, -1.5, -0.5, 0, 0.49999997, 0.5, 1.5, 2.5, 2.7, 8388609], np.float32)
    exact = {op: getattr(np, op) for op in ("abs", "ceil", "floor", "sign", "logical_not")}
    for op, function in (exact | {"neg": np.negative, "round": np.rint}).items():
        case(f"unary {op}", halves, out(function(halves)), unary_op=op)
    away = out([-3, -2, -1, 0, 0, 1, 2, 3, 3, 8388609])
    case("unary round away", halves, away, unary_op="round", dialect="1.0")
    case("unary bitwise_not", x, out((~x.view(np.int32)).view(np.float32)), unary_op="bitwise_not")
    case("sigmoid", a, out(1 / (1 + np.exp(-a))))
    y = out(1 / (1 + np.exp(-x[0])))
    case("sigmoid with one stride", x[0], y, dialect="1.2")

    for source, dtype in ((a * 9, "i4"), (a, "f2"), (i, "u1"), (i, "f4"), (a, DATATYPES["bf16"])):
        case(f"convert {source.dtype} to {np.dtype(dtype)}", source, out(source, dtype))
    case("quantize", halves, out(np.rint(halves + 2).clip(0, 255), np.uint8), 1.0, 2.0)
    case("quantize i8", a, out(np.rint(a * 90 - 3).clip(-128, 127), np.int8), 90.0, -3.0)
    byte, table = ints(0, 256, 4, 6, dtype=np.uint8), ints(0, 256, 256, dtype=np.uint8)
    case("dequantize", byte, out(byte * 0.25 - 3), 0.25, -3.0)
    case("lut1d", byte, table, out(table[byte], np.uint8), 0, 255, table_len=256)


def _windows(x, kernel, pad, stride, dilation):
    """[N, C, row, column, tap, tap], with NaN in the padding."""
    x = np.pad(x, [(0, 0), (0, 0), *np.maximum(pad, 0)], constant_values=np.nan)
    (top, bottom), (left, right) = np.maximum(np.negative(pad), 0)
    x = x[:, :, top : x.shape[2] - bottom, left : x.shape[3] - right]
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    views = np.lib.stride_tricks.sliding_window_view(x, spans, (2, 3))
    return views[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def _placement(pad, stride, dilation, dialect="1.9"):
    pushed = [n for pair in pad for n in (*pair, 0)[: 2 if dialect == "1.0" else 3]]
    names = "stride_h", "stride_w", "dilation_h", "dilation_w"
    return pushed, dict(zip(names, (*stride, *dilation), strict=True), dialect=dialect)


def _products():
    x = floats(2, 4, 7, 6)
    plain, odd = ([(1, 1), (0, 1)], (1, 2), (1, 1)), ([(3, 0), (-1, 2)], (2, 1), (2, 2))
    for groups, window, dialect in ((1, plain, "1.9"), (2, odd, "1.0"), (4, plain, "1.1")):
        w, bias = floats(8, 4 // groups, 3, 2), floats(8)
        cells = np.nan_to_num(_windows(x, (3, 2), *window))
        cells = cells.reshape(2, groups, -1, *cells.shape[2:])
        y = np.einsum("ngcyxij,gocij->ngoyx", cells, w.reshape(groups, -1, *w.shape[1:]))
        y = out((y.reshape(2, 8, *y.shape[3:]) + bias[:, None, None]).clip(0, 6))
        pushed, fields = _placement(*window, dialect)
        fields |= {"rshape_kernel": w, "rstride_kernel": w, "rstride_bias": bias, "groups": groups}
        fields |= {"fused_clamp_low": 0.0, "fused_clamp_high": 6.0}
        case(f"conv2d in {groups} groups", x, w, bias, y, *pushed, **fields)
    for (label, window), start in itertools.product({"plain": plain, "odd": odd}.items(), (0, 0.5)):
        cells = _windows(x, (3, 2), *window)
        total = np.nansum(cells, (4, 5)) + start
        results = {"sum": total, "mean": total / (~np.isnan(cells)).sum((4, 5))}
        results["min"] = np.nanmin(cells, (4, 5), initial=start)
        results["max"] = np.nanmax(cells, (4, 5), initial=start)
        for op, y in results.items():
            pushed, fields = _placement(*window)
            fields |= {"reduce_op": op, "filter_h": 3, "filter_w": 2}
            name = f"reduce_window2d {label} {op} from {start}"
            case(name, x, float(start), out(y), *pushed, **fields)
    for left, right, dialect in (((3, 4), (4, 5), "1.3"), ((2, 3, 4), (4, 5), "1.9"),
                                 ((1, 3, 4), (2, 4, 5), "1.9")):  # fmt: skip
        a, b, bias = floats(*left), floats(*right), floats(5)
        y = out(np.maximum(a @ b + bias, -1))
        case(f"matmul {left} {right}", a, b, bias, y, fused_clamp_low=-1.0, dialect=dialect)
    for direction, resets_last in (("forward", False), ("reverse", True), ("both", False)):
        _gru(direction, resets_last)


def _gru(direction, resets_last):
    count = 1 + (direction == "both")
    x, w, r = floats(4, 2, 3), floats(count, 15, 3), floats(count, 15, 5) / 2
    bias, first = floats(count, 30), floats(count, 2, 5)
    y, last = np.zeros((4, count, 2, 5)), first.copy()
    for d in range(count):
        for t in range(4)[:: -1 if d or direction == "reverse" else 1]:
            h = last[d]
            xz, xr, xh = np.split(x[t] @ w[d].T + bias[d, :15], 3, 1)
            hz, hr, hh = np.split(h @ r[d].T + bias[d, 15:], 3, 1)
            z, reset = 1 / (1 + np.exp(-xz - hz)), 1 / (1 + np.exp(-xr - hr))
            hh = reset * hh if resets_last else (reset * h) @ r[d, 10:].T + bias[d, 25:]
            y[t, d] = last[d] = (1 - z) * np.tanh(xh + hh) + z * h
    fields = {"w_shape_src": w, "direction": direction, "linear_before_reset": resets_last}
    fields["dialect"] = "1.8" if direction == "forward" else "1.9"
    case(f"gru {direction}", x, w, r, bias, first, out(y), out(last), **fields)


def _reductions():
    x, i = floats(2, 3, 4), ints(-9, 9, 3, 4)
    some = {"rshape_axis": (0, 2), "keep_dims": True}
    case("reduce sum", x, out(x.sum((0, 2), keepdims=True) + 1), 1.0, reduce_op="sum", **some)
    case("reduce min", x, out(x.min((0, 2), keepdims=True)), -9.0, reduce_op="min", **some)
    y = out(x.max((0, 2), keepdims=True, initial=1.9))
    case("reduce max from a value", x, y, 1.9, reduce_op="max", dialect="1.4", **some)
    every = {"rshape_axis": (0, 1, 2), "keep_dims": False, "reduce_op": "mean"}
    case("reduce mean", x, out([x.mean()]), 0.0, **every)
    y = out(np.trunc(i.mean(1)), np.int32)
    case("reduce i32", i, y, 0.0, **every | {"rshape_axis": (1,)})
    for dialect in ("1.4", "1.9"):
        fields = {"rshape_axes": (1,), "keep_dims": False, "dialect": dialect}
        case(f"reduce_prod {dialect}", x, out(x.prod(1)), **fields)
    tied = np.array([[1, 3, 3, 1], [0.5, 0.4999998, 0.25, 0.2500002]], np.float32)
    for op, last, y in (
        ("max", 0, [1, 0]),
        ("max", 1, [2, 1]),
        ("min", 0, [0, 2]),
        ("min", 1, [3, 3]),
    ):
        fields = {"reduce_arg_op": op, "select_last_idx": bool(last), "keep_dims": False}
        case(f"reduce_arg {op} {last}", tied, out(y, np.int64), rshape_axis=(1,), **fields)
    y = out(x == x.max(1, keepdims=True))
    case("hardmax", x - 3, y, axis=-2, rstride_src=(12, 4, 1))
    for beta in (1.0, -30.0):
        powers = np.exp(x.astype(float) * beta)
        case(f"softmax {beta}", x, out(powers / powers.sum(1, keepdims=True)), axis=-2, beta=beta)
    scale, bias = floats(3, 4), floats(3, 4)
    y = (x - x.mean((1, 2), keepdims=True)) / np.sqrt(x.var((1, 2), keepdims=True) + 0.125)
    case("layer_normalization", x, scale, bias, out(y * scale + bias), axis=1, epsilon=0.125)
    case("cumsum", x, out(x.cumsum(1)), axis=1, exclusive=False, reverse=False)
    y = out(i.sum(1, keepdims=True) - i.cumsum(1), np.int32)
    case("cumsum backwards", i, y, axis=-1, exclusive=True, reverse=True)
    for largest in (True, False):
        order = np.argsort(-x if largest else x, 1)[:, :2]
        results = out(np.take_along_axis(x, order, 1)), out(order, np.int64)
        case(f"topk {largest}", x, *results, k=2, axis=1, largest=largest, sorted=True)


def _indexing():
    x, picks = floats(3, 4, 5), ints(0, 4, 2, 3)
    case("gather", x, out(x[:, picks]), picks, rshape_indices=picks, axis=1)
    pairs = ints(0, 3, 3, 2, 2)
    y = out(x[pairs[..., 0], pairs[..., 1]])
    case("gather_nd", x, y, pairs, rshape_indices=pairs, batch_dims=0)
    y = out(x[np.arange(3)[:, None], pairs[..., 0], pairs[..., 1]])
    case("gather_nd in batches", x, y, pairs, rshape_indices=pairs, batch_dims=1)
    wide = ints(-4, 4, 2, 6, 5, dtype=np.int64)
    y = out(np.take_along_axis(x[:2], wide, 1))
    case("gather_elements", x, wide, y, indices_shape_src=wide, axis=1)
    kept = np.array([1, 0, 2], np.uint8)
    for axis, y in ((1.0, x.compress(kept, 1)), (3.0, x.compress(kept))):
        case(f"compress {axis}", x, Stored(kept), out(y), condition_shape_src=kept, axis=axis)
    picks, on, off = np.array([[0, -1, 3], [7, 2, -4]], np.int32), floats(1), floats(1)
    for mode, places in (("normal", picks), ("wrap", np.where(picks < 0, picks + 4, picks))):
        y = out(np.where(places[:, None] == np.arange(4)[:, None], on, off))
        fields = {"datatype": "f32", "rshape_indices": picks, "axis": 1, "onehot_mode": mode}
        case(f"onehot {mode}", picks, np.array([4], np.int64), on, off, y, **fields)
    case("trilu upper", x, out(np.triu(x, 1)), upper=True, k=1)
    case("trilu lower", x, out(np.tril(x, -1)), upper=False, k=-1)
    case("trilu whole", x, out(x), upper=False, k=2**40)


def _movement():
    x, other = floats(2, 3, 4), floats(2, 1, 4)
    case("copy", x, out(x))
    case("broadcast", other, out(np.broadcast_to(other, (3, 2, 5, 4))))
    case("transpose", x, out(x.transpose(2, 0, 1)), rshape_perm=(2, 0, 1))
    y = out(np.concatenate([x, other], 1))
    fields = {"num_src": 2, "axis": 1, "rshape_dims": (3, 1), "dialect": "seed"}
    case("concat", x, (12, 4, 1), other, (4, 0, 1), y, **fields)
    bounds = {"rbegins": (0, 2, 1), "rends": (9, -1, 4), "rstrides": (1, -2, 2)}
    case("slice", x, out(x[:, ::-2, 1::2]), **bounds)
    margins = [(0, 1), (2, 1), (1, 3)]
    for mode in ("constant", "reflect", "symmetric", "edge"):
        y = out(np.pad(x, margins, mode, **{"constant_values": 1.5} if mode == "constant" else {}))
        case(f"pad {mode}", x, y, 1.5, rpaddings=[(*m, 0) for m in margins], pad_mode=mode)
    byte, y = ints(0, 99, 3, 4, dtype=np.int8), np.full((6, 10), -7)
    y[1::2, ::3] = byte
    fields = {"rpaddings": [(1, 0, 1), (0, -2, 2)], "pad_mode": "constant"}
    case("pad interior", byte, out(y[:, :-2], np.int8), -7, **fields)
    fields = {"rpaddings": [(1, 0), (0, 0)], "pad_mode": "constant", "dialect": "1.0"}
    case("pad in pairs", byte, out(np.pad(byte, [(1, 0), (0, 0)]), np.int8), 0, **fields)
    image = floats(2, 3, 3, 4)
    whole = np.pad(image, [(0, 0), (0, 0), (1, 0), (1, 1)])
    blocks = np.concatenate([whole[:, :, i::2, j::3] for i in range(2) for j in range(3)])
    fields = {"rshape_block": (2, 3), "rpad_crops": [(1, 0, 0), (1, 1, 0)]}
    case("space_to_batch", image, out(blocks), rstride_dest=(12, 4, 2, 1), **fields)
    case("batch_to_space", blocks, out(image), **fields)


def _interpolated(line, place):
    return np.interp(place, np.arange(len(line)), line)


def _resizing():
    x = floats(1, 2, 4, 5)
    for mode, (corners, half) in itertools.product(
        ("bilinear", "nearest"), [(0, 0), (1, 0), (0, 1)]
    ):
        y = x
        for axis, count in ((2, 8), (3, 3)):
            size = y.shape[axis]
            places = (np.arange(count) + half / 2) * (size - corners) / (count - corners)
            if mode == "nearest":
                y = y.take(np.minimum(places + corners / 2, size - 1).astype(int), axis)
            else:
                y = np.apply_along_axis(_interpolated, axis, y, places - half / 2)
        flags = {"align_corners": bool(corners), "half_pixel_centers": bool(half)}
        name = f"resize_image {mode} {corners} {half}"
        case(name, 8, 3, x, out(y), image_resize_mode=mode, **flags)


def _sample(image, y, x, combine):
    height, width = image.shape[1:]
    if not (-1 <= y <= height and -1 <= x <= width):
        return np.zeros(len(image))
    (top, down), (left, across) = (
        divmod(np.clip(y, 0, height - 1), 1),
        divmod(np.clip(x, 0, width - 1), 1),
    )
    rows = (int(top), 1 - down), (min(int(top) + 1, height - 1), down)
    columns = (int(left), 1 - across), (min(int(left) + 1, width - 1), across)
    return combine([image[:, i, j] * u * v for i, u in rows for j, v in columns], 0)


def _regions():
    x, images = floats(2, 3, 6, 7), np.array([1, 0, 1], np.int64)
    rois = np.array([[0.4, 1, 13, 9], [4, 4, 4.5, 4.2], [-6, 3, 18.6, 15]], np.float32)
    for mode, ratio in itertools.product(("average", "max"), (0, 2)):
        y = np.zeros((3, 3, 2, 3))
        for n, row, column in np.ndindex(3, 2, 3):
            left, top, right, bottom = rois[n].astype(float) / 2
            high, wide = max(bottom - top, 1) / 2, max(right - left, 1) / 3
            ys, xs = (
                (np.arange(k) + 0.5) / k for k in (ratio or math.ceil(s) for s in (high, wide))
            )
            combine, finish = (np.max, np.max) if mode == "max" else (np.sum, np.mean)
            places = itertools.product(top + (row + ys) * high, left + (column + xs) * wide)
            y[n, :, row, column] = finish([_sample(x[images[n]], *p, combine) for p in places], 0)
        fields = {"mode": mode, "spatial_scale": 0.5, "sampling_ratio": ratio}
        case(f"roi_align {mode} {ratio}", x, rois, images, out(y), **fields)


def _suppressed(boxes, scores, most):
    def overlap(a, b):
        shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
        return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)

    kept = []
    for index in np.argsort(-scores):
        if scores[index] >= 0.25 and all(overlap(boxes[index], boxes[k]) <= 0.3 for k in kept):
            kept.append(index)
    return kept[:most]


def _detection():
    codes, scores = floats(1, 12, 4), floats(1, 12, 4, low=0, high=1)
    anchors = floats(12, 4, low=0.3, high=0.7)
    centres = codes[0, :, :2] / [10, 8] * anchors[:, 2:] + anchors[:, :2]
    reaches = np.exp(codes[0, :, 2:] / [5, 4]) * anchors[:, 2:] / 2
    boxes, own = np.hstack([centres - reaches, centres + reaches]), scores[0, :, 1:]
    by_box = [(k, own[k].argmax()) for k in _suppressed(boxes, own.max(1), 4)]
    by_class = [(k, c) for c in range(3) for k in _suppressed(boxes, own[:, c], 2)]
    for regular, found in ((False, by_box), (True, sorted(by_class, key=lambda at: -own[at])[:4])):
        rows = np.zeros((1, 4, 6))
        rows[0, : len(found)] = [[*boxes[k], c, own[k, c]] for k, c in found]
        results = map(out, (rows[..., :4], rows[..., 4], rows[..., 5], [len(found)]))
        case(
            f"tflite_detection_postprocess {regular}",
            *(codes, scores, anchors, *results),
            box_shape_src=codes,
            score_shape_src=scores,
            anchor_shape_src=anchors,
            max_detections=4,
            max_classes_per_detection=1,
            detections_per_class=2,
            use_regular_non_max_suppression=regular,
            num_classes=3,
            nms_score_threshold=0.25,
            nms_iou_threshold=0.3,
            y_scale=10.0,
            x_scale=8.0,
            h_scale=5.0,
            w_scale=4.0,
        )


for _add in (_elementwise, _products, _reductions, _indexing, _movement):
    _add()
for _add in (_resizing, _regions, _detection):
    _add()
