"""The result types of every core op. Generated code may trust whatever passes these rules.

A rule takes the operands' types, and the attributes by name.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from nnkiln.core.checks import Rule, check_choice, check_instance, check_signature, check_tensor
from nnkiln.core.ops import NAN_MODES, OPS
from nnkiln.core.type_rules import arithmetic, extra, movement, signal, windows
from nnkiln.errors import GraphError
from nnkiln.ir.types import TensorType

RULES: dict[str, Rule] = (
    windows.RULES | arithmetic.RULES | movement.RULES | signal.RULES | extra.RULES
)


def result_types(
    op: str, types: Sequence[TensorType], attrs: Mapping[str, Any]
) -> tuple[TensorType, ...]:
    """`attrs` must be complete, defaults included."""
    if op not in OPS:
        raise GraphError(f"{op!r} is not a core op")
    try:
        check_signature(OPS[op], len(types), attrs)
        for operand in types:
            check_tensor(operand)
        for name in attrs.keys() & _SHARED_ATTRIBUTES:
            _SHARED_ATTRIBUTES[name](name, attrs[name])
        found = RULES[op](*types, **attrs)
        results = found if isinstance(found, tuple) else (found,)
        for result in results:
            check_tensor(result)
    except GraphError as error:
        raise GraphError(f"{op}: {error}") from None
    return results


# Attributes whose legal values do not depend on the op or on its operands.
_SHARED_ATTRIBUTES: dict[str, Callable[[str, Any], None]] = {
    "nan_mode": partial(check_choice, choices=NAN_MODES),
    "inverse": partial(check_instance, kind=bool),
    "round": partial(check_instance, kind=bool),
}
