"""Lowerings that users write for custom operators of their own."""

from __future__ import annotations

import difflib
import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from nnkiln.core.ops import OPS, REQUIRED, Kind
from nnkiln.errors import GraphError, OptionError, UnsupportedError
from nnkiln.ir.graph import Value, constant
from nnkiln.ir.types import Array
from nnkiln.layers.common.flexible_options import read_map
from nnkiln.layers.table import Layer, Operand, Result, ValueNeeded, layer_op

CustomLowering: TypeAlias = Callable[..., Value | Sequence[Value]]
_Lowering = TypeVar("_Lowering", bound=CustomLowering)

_ANY_TYPE = "bool|int8|int16|int32|int64|uint8|uint16|uint32|uint64|float16|float32|float64"
# The others hold graphs or state, or give no tensor.
_OFFERED = [op for op, each in OPS.items() if each.kind not in (Kind.CONTROL, Kind.EFFECT)]
# The cache cannot hash what a user's function does, and so holds no model with one of these.
REGISTERED_CODES: set[str] = set()


class CustomOp:
    """One use of a custom operator in a model, and the means to say what it computes.

    `inputs` and `outputs` hold what the file declares: a `dtype`, and if quantised a `scale` and a
    `zero_point`. An omitted input is None.
    """

    def __init__(self, layer: Layer, operands: Sequence[Operand | None]) -> None:
        self.inputs: tuple[Result | None, ...] = tuple(operands)
        self.outputs: tuple[Result, ...] = layer.results
        self.raw_options: bytes = layer.options["custom_options"]
        self._builder = layer.builder
        self._operands = {x.value: x for x in operands if x}
        self._computed: set[Value] = set()

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        """The flexbuffer map that converters write an operator's attributes to."""
        return read_map(self.raw_options) if self.raw_options else {}

    def apply(self, op: str, /, *operands: Value | Array | float, **attrs: Any) -> Any:
        """The result of a core op, or a tuple for several. A number takes its neighbours' type."""
        if op not in _OFFERED:
            guesses = difflib.get_close_matches(str(op).lower(), _OFFERED)
            hint = f"; did you mean {' or '.join(guesses)}?" if guesses else ""
            raise GraphError(f"there is no core op {op!r}{hint}")
        taken = OPS[op].attrs
        needed = [name for name, default in taken.items() if default is REQUIRED]
        if not set(needed) <= attrs.keys() <= taken.keys():
            raise GraphError(
                f"{op} takes the attributes {[*taken]} and needs {needed}, but got {[*attrs]}"
            )
        tensors = (x if isinstance(x, int | float) else self._tensor(x) for x in operands)
        plain = {name: np.dtype(x) if name == "dtype" else _plain(x) for name, x in attrs.items()}
        results = self._builder.results(op, *tensors, **plain)
        self._computed.update(results)
        return results[0] if len(results) == 1 else results

    def value_of(self, operand: Value) -> Array:
        """The data of an input. Unless it is constant, each new value causes a compilation."""
        if operand not in self._operands:
            raise GraphError("value_of takes only the operator's own inputs")
        return self._operands[operand].constant().copy()

    def _tensor(self, x: object) -> Value:
        if isinstance(x, np.ndarray | np.generic) and x.dtype.name in _ANY_TYPE.split("|"):
            return constant(np.array(x, x.dtype.name, order="C"))
        if not isinstance(x, Value):
            raise GraphError(f"a tensor or an array of numbers is needed, not {type(x).__name__}")
        if x.data is None and x not in self._computed and x not in self._operands:
            raise GraphError("a tensor that was kept from another call cannot be used")
        return x


def register_custom_op(code: str) -> Callable[[_Lowering], _Lowering]:
    """Make `function(op: CustomOp, *inputs)` the meaning of the custom operator with this code.

    It is called while compiling, with tensors that have a `shape` and a `dtype`, and returns the
    operator's result or results. It replaces any earlier meaning of the code.
    """
    if not isinstance(code, str) or not code:
        raise OptionError(f'write @register_custom_op("TheCode"), not the code {code!r}')

    def register(function: _Lowering) -> _Lowering:
        if not callable(function):
            raise OptionError(f"the lowering of {code!r} must be a function, not {function!r}")
        enter = layer_op(f"CUSTOM:{code}", "inputs?...", [f"{_ANY_TYPE}... -> {_ANY_TYPE}..."])
        REGISTERED_CODES.add(code)
        enter(functools.partial(_lower, code, function))
        return function

    return register


def _lower(
    code: str, function: CustomLowering, layer: Layer, *given: Operand | None
) -> list[Value]:
    operands = list(given)
    while operands and operands[-1] is None:
        operands.pop()
    op = CustomOp(layer, operands)
    try:
        found = function(op, *(x and x.value for x in operands))
        results = [*map(op._tensor, found if isinstance(found, list | tuple) else [found])]
    except ValueNeeded:
        raise
    except UnsupportedError as error:
        raise UnsupportedError(f"{code!r} {error}") from None
    except Exception as error:
        kind = "" if isinstance(error, GraphError) else f"{type(error).__name__}: "
        raise GraphError(f"the lowering of {code!r} failed{_place(error)}: {kind}{error}") from None
    got, declared = ([y.dtype.name for y in side] for side in (results, layer.results))
    if got != declared:
        raise GraphError(f"the lowering of {code!r} gave {got}, but the file declares {declared}")
    return results


def _place(error: Exception) -> str:
    """The line of the user's function that an error came through."""
    frames = (
        each for each in traceback.extract_tb(error.__traceback__) if each.filename != __file__
    )
    return next((f" at {frame.filename}:{frame.lineno}" for frame in frames), "")


def _plain(attr: Any) -> Any:
    """Attributes are Python's own numbers, and tuples of them."""
    attr = attr.tolist() if isinstance(attr, np.ndarray | np.generic) else attr
    return tuple(map(_plain, attr)) if isinstance(attr, list | tuple) else attr
