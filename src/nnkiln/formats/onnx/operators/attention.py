"""Attention and rotary position embeddings."""

from __future__ import annotations

import functools
import math

from nnkiln.core.builder import Builder
from nnkiln.core.checks import INTEGERS, check_elements, check_int, check_rank
from nnkiln.core.idioms import sliced
from nnkiln.errors import GraphError
from nnkiln.formats.onnx.operand_checks import check_broadcasts_to, check_floats, check_shape
from nnkiln.formats.onnx.operators.matrices import product, swapped
from nnkiln.formats.onnx.tensors import element_type
from nnkiln.formats.onnx.translation import Translation, onnx_op
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import BOOL, FLOAT64, INT32, INT64, DType, Shape
from nnkiln.layers.common.floats import widened
from nnkiln.layers.common.rows import positions, take

_HEADS_AND_TIME = (0, 2, 1, 3)


@onnx_op(
    "Attention",
    "query key value mask? past_key? past_value? key_counts?",
    note="16-bit floats are computed in float32, whatever `softmax_precision` says.",
)
def attention(
    t: Translation,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    key_counts: Value | None,
) -> list[Value]:
    b = t.builder
    check_floats(query, key, past_key)
    check_floats(value, past_value)
    if bool(past_key) != bool(past_value):
        raise GraphError("it must have both past_key and past_value, or neither")
    queries = _heads_first(t, "query", query, "q_num_heads")
    keys = _after(b, past_key, _heads_first(t, "key", key, "kv_num_heads"))
    values = _after(b, past_value, _heads_first(t, "value", value, "kv_num_heads"))
    (batch, heads, length, depth), (_, shared, total, _) = queries.shape, keys.shape
    check_shape("key", keys, batch, shared, total, depth)
    check_shape("value", values, batch, shared, total, values.shape[3])
    if not shared or heads % shared:
        raise GraphError(f"{heads} heads of queries cannot share {shared} heads of keys")

    def times(x: Value, matrices: Value) -> Value:
        """The heads that share a key are more rows for it, so it is not repeated."""
        rows = b.reshape(x, (batch, shared, heads // shared * length, x.shape[3]))
        y = product(t, rows, b.cast(matrices, x.dtype))
        return b.reshape(y, (batch, heads, length, matrices.shape[3]))

    scale, cap = t.real("scale", max(depth, 1) ** -0.5), t.real("softcap", 0.0)
    scores = t.op("mul", times(widened(b, queries), swapped(b, keys)), scale)
    capped = t.op("mul", t.op("tanh", t.op("divide", scores, cap)), cap) if cap > 0 else scores
    rules = _visibility(t, scores.shape, past_key, key_counts)
    bias = _bias(b, mask, rules, scores.shape, scores.dtype)
    biased = t.op("add", capped, bias) if bias else capped
    weights = _weights(t, biased, bias)
    y = times(weights, values)
    if len(query.shape) == 3:
        y = b.reshape(b.transpose(y, _HEADS_AND_TIME), (batch, length, heads * y.shape[3]))
    check_int("qk_matmul_output_mode", stage := t.integer("qk_matmul_output_mode", 0), 0, 3)
    shown = (scores, capped, biased, weights)[stage]
    return [b.cast(y, query.dtype), keys, values, b.cast(shown, query.dtype)]


@onnx_op("RotaryEmbedding", "input cos sin position_ids?")
def rotary_embedding(t: Translation, x: Value, cos: Value, sin: Value, ids: Value | None) -> Value:
    b = t.builder
    check_floats(x, cos, sin)
    heads = widened(b, _split_heads(t, "input", x, "num_heads"))
    batch, length, size = x.shape[0], x.shape[-2], heads.shape[3]
    turned, interleaved = t.integer("rotary_embedding_dim", 0) or size, t.integer("interleaved", 0)
    if turned % 2 or not 0 <= turned <= size:
        raise GraphError(f"it cannot rotate {turned} of a head's {size} values in pairs")

    def for_each_value(role: str, table: Value) -> Value:
        check_rank(f"the {role} table", table.type, 2 if ids else 3)
        check_shape(f"{role} table", table, *table.shape[:-1], turned // 2)
        table = widened(b, _looked_up(b, table, ids) if ids else table)
        check_broadcasts_to(f"{role} table", table, (batch, length, turned // 2))
        places = (*table.shape[:2], 1) if len(x.shape) == 3 else (table.shape[0], 1, table.shape[1])
        pairs = b.reshape(table, (*table.shape, 1)) if interleaved else table
        return b.reshape(t.op("concat", pairs, pairs, axis=len(pairs.shape) - 1), (*places, turned))

    tables = for_each_value("sin", sin), for_each_value("cos", cos)
    mode = "GPT_J" if interleaved else "GPT_NEOX"
    y = t.layer("ROPE", sliced(b, heads, 3, 0, turned), *tables, mode=mode)
    if turned < size:
        y = t.op("concat", y, sliced(b, heads, 3, turned, size - turned), axis=3)
    return b.cast(b.reshape(y, x.shape), x.dtype)


def _looked_up(b: Builder, table: Value, ids: Value) -> Value:
    check_elements("the position_ids", ids.dtype, INTEGERS)
    check_rank("the position_ids", ids.type, 2)
    # Narrowing must not bring a wild position into range.
    bounded = b.op("clamp", b.cast(ids, INT64), low=-1, high=table.shape[0])
    rows = take(b, table, b.reshape(b.cast(bounded, INT32), (ids.type.size,)))
    return b.reshape(rows, (*ids.shape, table.shape[1]))


def _split_heads(t: Translation, role: str, x: Value, attribute: str) -> Value:
    """[batch, time, heads * size] gets an axis for the heads, and four axes stay as they are."""
    if len(x.shape) == 4:
        return x
    if len(x.shape) != 3:
        raise GraphError(f"the {role} must have 3 or 4 axes, but is {x.type}")
    if (heads := t.integer(attribute)) < 1 or x.shape[2] % heads:
        raise GraphError(f"the {role} is {x.type}, which cannot be split into {heads} heads")
    return t.builder.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))


def _heads_first(t: Translation, role: str, x: Value, attribute: str) -> Value:
    split = _split_heads(t, role, x, attribute)
    return x if split is x else t.builder.transpose(split, _HEADS_AND_TIME)


def _after(b: Builder, past: Value | None, x: Value) -> Value:
    return b.op("concat", past, x, axis=2) if past else x


def _visibility(
    t: Translation, shape: Shape, past: Value | None, key_counts: Value | None
) -> list[Value]:
    """The conditions on which a query sees a key."""
    b, (batch, _, length, total) = t.builder, shape
    keys, rules = positions(b, total), []
    offset = constant(past.shape[2] if past else 0, INT32)
    if key_counts:
        check_elements("the key_counts", key_counts.dtype, INTEGERS)
        check_shape("key_counts", key_counts, batch)
        counts = t.op("clamp", b.cast(key_counts, INT64), low=0, high=2**30)
        counts = b.reshape(b.cast(counts, INT32), (batch, 1, 1, 1))
        rules.append(t.op("greater", counts, keys))
        offset = offset if past else t.op("sub", counts, length)
    ahead = t.op("sub", keys, t.op("add", b.reshape(positions(b, length), (length, 1)), offset))
    left, right = (min(t.integer(f"{side}_window_size", -1), 2**30) for side in ("left", "right"))
    if min(left, right) < -1:
        raise GraphError(f"a window cannot have the size {min(left, right)}")
    right = 0 if t.integer("is_causal", 0) else right
    if left >= 0:
        rules.append(t.op("greater_equal", ahead, -left))
    if right >= 0:
        rules.append(t.op("greater_equal", right, ahead))
    return rules


def _bias(
    b: Builder, mask: Value | None, rules: list[Value], shape: Shape, dtype: DType
) -> Value | None:
    """What is added to the scores. A mask that is too short hides the last keys."""
    zero = constant(0, dtype)
    if mask:
        is_bool = mask.dtype == BOOL
        mask = b.op("select", mask, zero, -math.inf) if is_bool else b.cast(mask, dtype)
        if mask.shape and (missing := shape[3] - mask.shape[-1]) > 0:
            padding = (*[(0, 0)] * (len(mask.shape) - 1), (0, missing))
            mask = b.op("pad", mask, -math.inf, padding=padding)
        check_broadcasts_to("mask", mask, shape)
    if not rules:
        return mask
    is_visible = functools.reduce(functools.partial(b.op, "logical_and"), rules)
    return b.op("select", is_visible, mask or zero, -math.inf)


def _weights(t: Translation, scores: Value, bias: Value | None) -> Value:
    """A query that sees no key has the weights 0."""
    b, dtype = t.builder, scores.dtype
    if not scores.type.size:
        return scores
    if element_type(t.integer("softmax_precision", 1)) == FLOAT64:
        scores = b.cast(scores, FLOAT64)
    weights = b.cast(t.layer("SOFTMAX", scores, beta=1.0), dtype)
    if not bias:
        return weights
    greatest = t.op("reduce_max", bias, axis=len(bias.shape) - 1) if bias.shape else bias
    is_blind = t.op("equal", greatest, -math.inf)
    if is_blind.data is not None and not is_blind.data.any():
        return weights
    return t.op("select", is_blind, 0, weights)
