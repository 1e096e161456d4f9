"""Modules whose results were recorded from IREE's own interpreter."""

import numpy as np

import nnkiln
from nnkiln.targets.machine import Options
from nnkiln.targets.v0 import MACHINE
from support.v0_programs import assemble, listing, recorded, stored


def test_every_sample_gives_its_recorded_results():
    samples = recorded()
    assert len(samples) == 194
    for data, results in samples:
        found = nnkiln.compile(data, target="v0").run({}).values()
        for array, result in zip(found, results, strict=True):
            expected = np.array(result["values"], result["dtype"]).reshape(result["shape"])
            tolerance = 1e-6 if expected.dtype.kind == "f" else None
            if tolerance:
                np.testing.assert_allclose(
                    array, expected, tolerance, err_msg=listing(data), strict=True
                )
            else:
                np.testing.assert_array_equal(array, stored(expected), listing(data), strict=True)


def test_every_sample_is_assembled_again_to_the_same_bytes():
    for data, _ in recorded():
        assert assemble(listing(data)) == data


def test_no_sample_has_an_error():
    for data, _ in recorded():
        assert all(finding.is_warning for finding in MACHINE.check(data, Options()))
