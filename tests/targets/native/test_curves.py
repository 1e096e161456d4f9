"""The int16 sigmoid and tanh on microcontrollers: the bits of the tables, without the tables."""

import numpy as np
import pytest

from nnkiln.core.builder import Builder
from nnkiln.ir.graph import constant
from nnkiln.ir.types import INT8, INT16, INT32, UINT8
from nnkiln.layers.common import int16_activations as curves
from nnkiln.targets.native.compiling import build_image
from nnkiln.targets.native.devices import DEVICES
from nnkiln.targets.native.legalization.curves import with_curves_computed
from support.native import assert_matches_reference

CORES = ["cortex-m4", "cortex-m55"]
every_core = pytest.mark.parametrize("cpu", [DEVICES[name].emulated() for name in CORES], ids=CORES)
CURVES = [
    (curves.sigmoid_fixed_point,),
    (curves.tanh_fixed_point, 3),
    (curves.interpolated_sigmoid, 3, 0),
    (curves.interpolated_tanh, 23456, 12),
]


def looking_up(table, count=4):
    b = Builder()
    return b.graph(curves.look_up(b, b.input(INT16, (count,)), table))


def has_gather(graph):
    return any(node.op == "gather" for node in graph.nodes)


@every_core
@pytest.mark.parametrize("curve", CURVES, ids=lambda curve: curve[0].__name__)
def test_a_curve_takes_little_flash_and_gives_the_entries_of_its_table(cpu, curve):
    graph, edges = looking_up(curves.table_of(*curve), 2048), [-(2**15), -1, 0, 1, 2**15 - 1]
    x = np.append(np.random.default_rng(0).integers(-(2**15), 2**15, 2048 - len(edges)), edges)
    assert build_image(graph, cpu).weights.nbytes < 2048
    assert_matches_reference(graph, cpu, [x.astype(INT16)])


def test_any_parameters_of_a_lowering_are_computed():
    rng = np.random.default_rng(0)
    scales = [(int(rng.integers(2**14, 2**15)), shift) for shift in (1, 11, 14, 27)]
    scales += [(2**18, 0), (2**15, 0), (2**15 - 1, 31), (0, 31), (3 << 6, 3)]
    cases = [(curves.tanh_fixed_point, bits) for bits in range(7)]
    cases += [(curves.interpolated_sigmoid, *scale) for scale in scales]
    cases += [(curves.interpolated_tanh, *scale) for scale in scales]
    for case in cases:
        assert not has_gather(with_curves_computed(looking_up(curves.table_of(*case)))), case


@pytest.mark.parametrize(
    "name",
    ["tanh_fixed_point 2", "tanh_fixed_point", "tanh_fixed_point 999999", "interpolated_tanh 1 99"],
)
def test_a_table_that_only_bears_the_name_of_a_curve_is_kept(name):
    table = constant(curves.table_of(curves.tanh_fixed_point, 3).data, name=name)
    assert has_gather(with_curves_computed(looking_up(table)))


@every_core
@pytest.mark.parametrize("dtype", [INT8, UINT8])
def test_the_flat_ends_of_a_table_of_bytes_are_not_stored(cpu, dtype):
    b, middle = Builder(), np.random.default_rng(0).integers(0, 2**31, 40)
    entries = constant(np.pad(middle, (110, 106), mode="edge"), INT32)
    graph = b.graph(b.op("table", b.input(dtype, (256,)), entries))
    assert build_image(graph, cpu).weights.nbytes < 512
    assert_matches_reference(graph, cpu, [np.arange(256).astype(dtype)])
