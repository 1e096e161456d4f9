"""Runs ONNX's own node tests: those in the default domain, on tensors of the usual number types.

A test must pass, be refused with a named blocker, or be one of `ROUNDED_OTHERWISE` and miss by no
more than rounding. Any other outcome fails the run.
"""

import argparse
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import nnkiln

LEAST_PASSED = 1650
# The first two expect their author's rounding error, 1.9e-7, where the exact result is 0. The last
# allows two steps of float16 after a chain of roundings. None of them counts as passed.
ROUNDED_OTHERWISE = (
    "test_dft_inverse",
    "test_dft_inverse_opset19",
    "test_attention_4d_causal_fp16_expanded",
)
USUAL_TYPES = {
    getattr(onnx.TensorProto, name)
    for name in (
        "FLOAT16",
        "FLOAT",
        "DOUBLE",
        "BOOL",
        *(f"{u}INT{8 << n}" for u in ("", "U") for n in range(4)),
    )
}


def is_usual(model: onnx.ModelProto) -> bool:
    ends = (*model.graph.input, *model.graph.output)
    return all(node.domain in ("", "ai.onnx") for node in model.graph.node) and all(
        end.type.tensor_type.elem_type in USUAL_TYPES for end in ends
    )


def operator_of(case: Any, originals: dict[str, Any]) -> str:
    """An expanded test counts for the function that it expands."""
    original = originals.get(case.name.partition("_expanded")[0], case)
    return original.model.graph.node[-1].op_type


def as_array(stored: Any) -> np.ndarray:
    is_proto = isinstance(stored, onnx.TensorProto)
    return onnx.numpy_helper.to_array(stored) if is_proto else np.asarray(stored)


def difference(got: Sequence[np.ndarray], expected: Sequence[np.ndarray], case: Any) -> str:
    """By the rule of ONNX's own runner."""
    for y, wanted in zip(got, expected, strict=True):
        if (y.dtype, y.shape) != (wanted.dtype, wanted.shape):
            return f"{y.dtype}{list(y.shape)} for {wanted.dtype}{list(wanted.shape)}"
        try:
            np.testing.assert_allclose(y, wanted, case.rtol, case.atol)
        except AssertionError as error:
            return " ".join(str(error).split())[:300]
    return ""


def is_within_rounding(y: np.ndarray, wanted: np.ndarray) -> bool:
    bound = np.finfo(wanted.dtype).eps * np.abs(wanted).max()
    return (y.dtype, y.shape) == (wanted.dtype, wanted.shape) and np.abs(y - wanted).max() <= bound


def verdict(case: Any, target: str) -> tuple[str, str]:
    try:
        run = nnkiln.compile(case.model.SerializeToString(), target=target)
        for inputs, outputs in case.data_sets:
            returned = run(*map(as_array, inputs))
            got = returned if isinstance(returned, tuple) else (returned,)
            expected = list(map(as_array, outputs))
            if how := difference(got, expected, case):
                is_known = case.name in ROUNDED_OTHERWISE
                is_close = is_known and all(map(is_within_rounding, got, expected))
                return "inexact" if is_close else "wrong", how
    except nnkiln.UnsupportedError as error:
        return "refused", "; ".join(error.blockers) or str(error)
    except nnkiln.Error as error:
        return "failed", str(error)
    except Exception:
        return "traceback", traceback.format_exc(limit=-4)
    return "passed", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", help="or the names of tests (default: all)")
    parser.add_argument("--target", default="native")
    args = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        cases = {case.name: case for case in load_model_tests(kind="node")}
    counts = Counter()
    for name, case in cases.items():
        is_chosen = not args.operators or {name, operator_of(case, cases)} & {*args.operators}
        if is_chosen and is_usual(case.model):
            outcome, reason = verdict(case, args.target)
            counts[outcome] += 1
            if reason:
                print(f"{outcome}: {name}: {reason}", flush=True)
    print(
        f"{args.target}: of {counts.total()} tests,",
        ", ".join(f"{n} {k}" for k, n in counts.items()),
    )
    is_enough = args.operators or counts["passed"] >= LEAST_PASSED
    return 0 if is_enough and counts.keys() <= {"passed", "refused", "inexact"} else 1


if __name__ == "__main__":
    sys.exit(main())
