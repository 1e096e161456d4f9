"""Kernels in PyPTO's language, chosen so that its scheduler emits as many opcodes as it can."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pypto as p


@dataclass(frozen=True)
class Operand:
    """Its values lie from `low` up to `high`. Distinct ones differ along the last axis."""

    shape: tuple[int, ...] = (6, 24)
    dtype: str = "float32"
    low: float = -4
    high: float = 4
    step: float | None = None
    is_distinct: bool = False

    def sample(self, random: np.random.Generator) -> np.ndarray:
        if self.is_distinct:
            keys = random.random((*self.shape[:-1], int(self.high)))
            return keys.argsort()[..., : self.shape[-1]].astype(self.dtype)
        values = random.uniform(self.low, self.high, self.shape)
        step = self.step or (None if self.dtype.startswith("float") else 1)
        return (np.floor(values / step) * step if step else values).astype(self.dtype)


@dataclass(frozen=True)
class Kernel:
    body: Callable
    inputs: tuple[Operand, ...]
    output: Operand
    tile: tuple[int, ...] = ()
    cube: tuple[list[int], ...] = ([32, 32], [32, 64], [32, 32])
    turns: int = 0  # of a loop, whose body also gets the output and the index, and returns nothing
    is_interpreted: bool = True  # not where that crashes PyPTO


def kernel(body, *inputs, gives=None, **fields) -> Kernel:
    return Kernel(body, inputs, gives or inputs[0], **fields)


def f32(*shape: int, **fields) -> Operand:
    return Operand(shape, **fields)


f16, i32, i8 = (partial(f32, dtype=dtype) for dtype in ("float16", "int32", "int8"))
X, POSITIVE, HALVES = Operand(), Operand(low=0.5), Operand(step=0.5)
MASK, COLUMN, ROW = Operand(dtype="bool", low=0, high=2), f32(6, 1), f32(1, 24)
WORDS = Operand((6, 32), "int16", -999, 999)
SHIFTS = replace(WORDS, low=0, high=5)
INTEGERS = i32(6, 24, low=1, high=60)
ARITHMETIC = ("add", "sub", "mul", "div", "maximum", "minimum", "fmod", "remainder")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
SHIFTING = ("bitwise_left_shift", "bitwise_right_shift")
FP32, FP16, RELU = p.DT_FP32, p.DT_FP16, p.ReLuType.RELU


def softmax(x):
    return p.softmax(x, -1)


def layer_norm(x, scale, shift):
    centred = x - p.sum(x, -1, True) / 64.0
    return centred / p.sqrt(p.sum(centred * centred, -1, True) / 64.0 + 1e-5) * scale + shift


def attention(queries, keys, values):
    scores = p.softmax(p.matmul(queries, keys, FP32, b_trans=True) * 0.125, -1)
    return p.matmul(p.cast(scores, FP16), values, FP32)


def two_layers(x, first, second):
    return p.matmul(p.cast(p.relu(p.matmul(x, first, FP32)), FP16), second, FP32)


def product(dtype=FP32, **options):
    return lambda a, b: p.matmul(a, b, dtype, **options)


def joined(body):
    """Ends in one tile, since that is all of an output that the interpreter dumps."""

    def with_last_step(*tensors):
        y = body(*tensors)
        p.set_vec_tile_shapes(*(-(-size // 8) * 8 for size in y.shape))
        return y + 0

    return with_last_step


def combined(body):
    """Lets PyPTO pack a column into a row, and broadcast it inline."""

    def with_option(*tensors):
        p.experimental.set_operation_options(combine_axis=True)
        return body(*tensors)

    return with_option


def split_depth(a, b):
    p.set_cube_tile_shapes([32, 32], [32, 32], [32, 32], enable_split_k=True)
    return p.matmul(a, b, FP32)


def looped(x, y, turn):
    rows = p.view(x, [16, 64], [turn * 16, 0], valid_shape=[(40 - turn * 16).min(16), 64])
    p.assemble(p.softmax(rows, -1), [turn * 16, 0], y)


# fmt: off
KERNELS = {
    "softmax": kernel(joined(softmax), f32(64, 256), tile=(32, 256)),
    "softmax_split_rows": kernel(joined(softmax), f32(20, 200), tile=(8, 64)),
    "layer_norm": kernel(joined(layer_norm), f32(24, 64), f32(1, 64), f32(1, 64), tile=(8, 64)),
    "rms_norm": kernel(joined(p.rms_norm), f32(16, 64), tile=(8, 64)),
    "swiglu": kernel(joined(lambda x, y: x * p.sigmoid(x) * y), f32(40, 96), f32(40, 96),
                     tile=(16, 64)),
    "sine": kernel(p.sin, X),
    "attention": kernel(joined(attention), f16(32, 64, low=-1, high=1), f16(64, 64), f16(64, 64),
                        gives=f32(32, 64), tile=(16, 64)),
    "two_layers": kernel(two_layers, f16(32, 64), f16(64, 32), f16(32, 32), gives=f32(32, 32)),
    "gemm": kernel(joined(product()), f16(128, 256), f16(256, 256), gives=f32(128, 256),
                   cube=([128, 128], [64, 128], [128, 128])),
    "gemm_ragged": kernel(joined(product()), f16(40, 72), f16(72, 50), gives=f32(40, 50)),
    "gemm_transposed": kernel(product(a_trans=True, b_trans=True), f16(64, 32), f16(32, 64),
                              gives=f32(32, 32)),
    "gemm_int8": kernel(product(p.DT_INT32), i8(32, 128, low=-128, high=128), i8(128, 32),
                        gives=i32(32, 32)),
    "gemm_bias": kernel(lambda a, b, c: p.matmul(a, b, FP32, extend_params={"bias_tensor": c}),
                        f16(32, 64), f16(64, 32), f32(1, 32), gives=f32(32, 32)),
    **{name: kernel(getattr(p, name), X)
       for name in ["exp", "exp2", "expm1", "abs", "neg", "relu", "sign", "reciprocal"]},
    **{name: kernel(getattr(p, name), POSITIVE) for name in ["sqrt", "rsqrt", "log", "log1p"]},
    **{name: kernel(getattr(p, name), HALVES) for name in ["ceil", "floor", "trunc", "round"]},
    "round_decimals": kernel(lambda x: p.round(x, 1), X),
    **{name: kernel(getattr(p, name), HALVES, gives=MASK)
       for name in ["signbit", "isfinite", "logical_not"]},
    "logical_and": kernel(p.logical_and, MASK, MASK),
    "bitwise_not": kernel(p.bitwise_not, WORDS),
    **{name: kernel(getattr(p, name), X, X)
       for name in (*ARITHMETIC, "hypot", "copysign")},
    **{f"{name}_scalar": kernel(lambda x, name=name: getattr(p, name)(x, -1.5), X)
       for name in ARITHMETIC},
    "remainder_of_scalar": kernel(lambda x: p.remainder(2.5, x), X),
    "pow": kernel(p.pow, POSITIVE, X),
    "lrelu": kernel(lambda x: p.lrelu(x, 0.25), X),
    "prelu": kernel(p.prelu, X, f32(24)),
    "exp_of_difference": kernel(p.expand_exp_dif, X, COLUMN),
    "gcd": kernel(p.gcd, INTEGERS, INTEGERS),
    "gcd_scalar": kernel(lambda x: p.gcd(x, 12), INTEGERS),
    "gcd_column": kernel(p.gcd, INTEGERS, i32(6, 1, low=1, high=60)),
    **{name: kernel(getattr(p, name), WORDS, WORDS) for name in BITWISE},
    **{f"{name}_scalar": kernel(lambda x, name=name: getattr(p, name)(x, 3), WORDS)
       for name in (*BITWISE, *SHIFTING)},
    **{name: kernel(getattr(p, name), WORDS, SHIFTS) for name in SHIFTING},
    **{f"{name}_of_scalar": kernel(lambda x, name=name: getattr(p, name)(-77, x), SHIFTS)
       for name in SHIFTING},
    **{name: kernel(getattr(p, name), HALVES, HALVES, gives=MASK)
       for name in ["eq", "ne", "lt", "le", "gt", "ge"]},
    "ge_scalar": kernel(lambda x: p.ge(x, 0.5), HALVES, gives=MASK),
    "where": kernel(p.where, MASK, X, X, gives=X),
    "where_else_scalar": kernel(lambda mask, x: p.where(mask, x, 2.0), MASK, X, gives=X),
    "where_then_scalar": kernel(lambda mask, x: p.where(mask, 2.0, x), MASK, X, gives=X),
    "where_scalars": kernel(lambda mask: p.where(mask, 2.0, -3.0), MASK, gives=X),
    **{f"cast_{mode.lower()}": kernel(
        lambda x, mode=mode: p.cast(x, p.DT_INT32, getattr(p.CastMode, f"CAST_{mode}")),
        Operand(step=0.25), gives=INTEGERS)
       for mode in ["RINT", "ROUND", "FLOOR", "CEIL", "TRUNC"]},
    **{f"{name}_of_rows": kernel(lambda x, name=name: getattr(p, name)(x, 1, True),
                                 f32(6, 24, low=-2, high=2), gives=COLUMN, tile=(8, 8))
       for name in ["amax", "amin", "sum", "prod"]},
    **{f"{name}_of_columns": kernel(lambda x, name=name: getattr(p, name)(x, 0, True), X, gives=ROW)
       for name in ["amax", "amin", "sum", "prod"]},
    "cumsum": kernel(lambda x: p.cumsum(x, 1), X),
    "triu": kernel(lambda x: p.triu(x, 2), X),
    "tril": kernel(lambda x: p.tril(x, -1), X),
    "full": kernel(lambda x: x + p.full([6, 24], 2.5, FP32), X),
    "arange": kernel(lambda x: x + p.arange(1.0, 49.0, 2.0), f32(24)),
    "one_hot": kernel(lambda x: p.one_hot(x, 8), i32(6, low=0, high=8),
                      gives=Operand((6, 8), "int64"), tile=(8, 8)),
    "pad": kernel(lambda x: p.pad(x, (0, 8, 0, 2)), X, gives=f32(8, 32)),
    "concat": kernel(joined(lambda x, y: p.concat([p.exp(x), y], 1)), X, X, gives=f32(6, 48)),
    "reshape": kernel(lambda x: p.exp(p.reshape(p.abs(x), [3, 48])), X, gives=f32(3, 48)),
    "transpose": kernel(lambda x: p.transpose(x, 0, 1), f32(16, 24), gives=f32(24, 16)),
    "transpose_outer": kernel(lambda x: p.transpose(x, 0, 1), f32(2, 3, 8), gives=f32(3, 2, 8),
                              tile=(4, 4, 8)),
    "gather": kernel(lambda x, at: p.gather(x, 1, at), X, i32(6, 8, low=0, high=24),
                     gives=f32(6, 8)),
    "index_select": kernel(lambda x, at: p.index_select(x, 0, at), X, i32(8, low=0, high=6),
                           gives=f32(8, 24)),
    "gather_mask": kernel(lambda x: p.gathermask(x, 2), f32(6, 32), gives=f32(6, 16)),
    "scatter": kernel(lambda x, at, y: p.scatter(x, 1, at, y),
                      X, i32(6, 8, high=24, is_distinct=True), f32(6, 8)),
    "scatter_scalar": kernel(lambda x, at: p.scatter(x, 1, at, 9.0),
                             X, i32(6, 8, high=24, is_distinct=True)),
    "index_add": kernel(lambda x, at, y: p.index_add(x, 0, at, y, alpha=2),
                        X, i32(8, low=0, high=6), f32(8, 24)),
    "index_put": kernel(lambda at, rows, y, _: p.index_put_(y, (at,), rows),
                        i32(6, high=6, is_distinct=True), X, gives=X, tile=(6,), turns=1,
                        is_interpreted=False),
    "top_values": kernel(lambda x: p.topk(x, 8, -1)[0], f32(4, 64), gives=f32(4, 8)),
    "bottom_indices": kernel(lambda x: p.topk(x, 8, -1, False)[1], f32(4, 64), gives=i32(4, 8)),
    "top_of_tiles": kernel(lambda x: p.topk(x, 8, -1)[1], f32(4, 192), gives=i32(4, 8)),
    "argsort": kernel(lambda x: p.argsort(x, -1, True), f32(4, 64), gives=i32(4, 64)),
    "argsort_of_tiles": kernel(lambda x: p.argsort(x, -1), f32(2, 256), gives=i32(2, 256),
                               tile=(2, 64)),
    "top_of_long_rows": kernel(lambda x: p.topk(x, 8, -1)[1], f32(1, 16384), gives=i32(1, 8),
                               tile=(1, 4096)),
    "sort32": kernel(lambda x: p.sort32(x, 0), f32(1, 128), gives=f32(1, 256), tile=(1, 256)),
    "looped": kernel(looped, f32(40, 64), tile=(16, 64), turns=3),
    "softmax_combined": kernel(combined(softmax), f32(16, 64)),
    "max_combined": kernel(combined(p.maximum), f32(16, 64), f32(16, 1)),
    "gemm_split_depth": kernel(split_depth, f16(32, 128), f16(128, 32), gives=f32(32, 32)),
    "gemm_chained": kernel(lambda a, b, c: p.matmul(p.matmul(a, b, FP16), c, FP32),
                           f16(32, 32, step=1), f16(32, 32, step=1), f16(32, 32),
                           gives=f32(32, 32)),
    "gemm_scaled": kernel(product(FP16, extend_params={"scale": 0.375, "relu_type": RELU}),
                          i8(32, 64), i8(64, 32), gives=f16(32, 32)),
    "argsort_of_long_rows": kernel(joined(lambda x: p.argsort(x, -1)),
                                   f32(1, 16384, high=16384, is_distinct=True),
                                   gives=i32(1, 16384), tile=(1, 4096)),
    "argsort_of_columns": kernel(lambda x: p.argsort(x, 0), f32(64, 8), gives=i32(64, 8)),
    "fillpad": kernel(lambda x: p.fillpad(p.view(x, [8, 32], [0, 0], valid_shape=[6, 24])),
                      f32(8, 32)),
    "transpose_of_load": kernel(lambda x: p.exp(p.transpose(x, 1, 2)), f32(2, 3, 4, 8),
                                gives=f32(2, 4, 3, 8), tile=(4, 4, 4, 8)),
    "paged_gather": kernel(lambda x, at, blocks: p.experimental.gather_in_ub(x, at, blocks, 4, -2),
                           f32(16, 24), i32(1, 8, low=0, high=16),
                           i32(1, 4, high=4, is_distinct=True), gives=f32(8, 24)),
    "cache_update": kernel(lambda x, at, y: p.scatter_update(x, -2, at, y),
                           f32(16, 32), i32(1, 8, high=16, is_distinct=True), f32(8, 32),
                           tile=(8, 32)),
}
# fmt: on
