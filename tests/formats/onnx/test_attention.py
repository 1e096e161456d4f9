"""Attention and RotaryEmbedding."""

import numpy as np
import pytest

import nnkiln
from support.onnx_models import Stored, agrees, in_evaluator, one_node, ours
from support.targets import TARGETS


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("mode", range(4))
def test_shared_heads_with_a_cache(mode):
    operands = normal(2, 3, 16), normal(2, 3, 8), normal(2, 3, 10), normal(3, 5)
    cache = normal(2, 2, 2, 4), normal(2, 2, 2, 5)
    attrs = {"q_num_heads": 4, "kv_num_heads": 2, "is_causal": 1, "qk_matmul_output_mode": mode}
    attrs |= {"softcap": 2.0} if mode else {}
    agrees("Attention", *operands, *cache, outputs=4, opset=23, engine=in_evaluator, **attrs)


@pytest.mark.parametrize("attrs", [{"is_causal": 1}, {"left_window_size": 1, "scale": 2.0}])
def test_short_masks_and_queries_that_see_no_key(attrs):
    operands = normal(2, 2, 3, 4), normal(2, 1, 6, 4), normal(2, 1, 6, 4, seed=1)
    rest = normal(2, 1, 3, 5) > 0, None, None, np.array([1, 5])
    agrees("Attention", *operands, *rest, opset=25, engine=in_evaluator, **attrs)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    options = {"interleaved": interleaved, "opset": 23}
    tables = Stored(normal(9, 2)), Stored(normal(9, 2, seed=1)), np.array([[8, 0, 3], [1, 1, 2]])
    agrees("RotaryEmbedding", normal(2, 2, 3, 6), *tables, rotary_embedding_dim=4, **options)
    tables = normal(2, 3, 3), normal(2, 3, 3, seed=1)
    agrees("RotaryEmbedding", normal(2, 3, 12), *tables, num_heads=2, **options)


@pytest.mark.parametrize("target", TARGETS)
def test_positions_are_checked(target):
    operands = normal(1, 1, 1, 2), normal(9, 1), normal(9, 1), np.array([[2**32]])
    with pytest.raises(nnkiln.Error, match="index"):
        ours(*one_node("RotaryEmbedding", *operands, opset=23), target)
