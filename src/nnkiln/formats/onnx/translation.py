"""The table of ONNX's operators, and what a translator is given.

A node is translated while the model is lowered, so every operand has a static shape, and has `data`
if it can be known before the model runs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

from nnkiln.core.builder import Builder, Operand
from nnkiln.core.ops import REQUIRED
from nnkiln.errors import GraphError, UnsupportedError
from nnkiln.formats.onnx.reader import OLDEST_OPSET, PREFIX, UNTYPED
from nnkiln.ir.graph import ABSENT, Node, Value
from nnkiln.ir.types import Array, DType, Quantization, TensorType, is_integer
from nnkiln.layers.scope import Lowered, Scope, roles_of, structural
from nnkiln.layers.table import Sized, ValueNeeded


class Quantized(NamedTuple):
    """Integers with what they stand for, as the operand of a layer op."""

    value: Value
    quantization: Quantization


@dataclass(frozen=True, slots=True)
class Translation:
    """A node that is being translated."""

    scope: Scope
    node: Node

    @property
    def builder(self) -> Builder:
        return self.scope.builder

    @property
    def opset(self) -> int:
        return self.integer("opset")

    def wants(self, result: int) -> bool:
        """Whether the file names that result."""
        return result < len(self.node.outputs) and bool(self.node.outputs[result].name)

    def held(self, lowered: Lowered) -> Value:
        """A name for something already lowered, as the operand of a node that is yet to be."""
        value = Value(UNTYPED)
        self.scope.values[value] = lowered
        return value

    def inside(self, builder: Builder) -> Translation:
        """For the body of a core loop or branch."""
        return replace(self, scope=replace(self.scope, builder=builder))

    def op(self, op: str, /, *operands: Operand, **attrs: Any) -> Value:
        """A core op."""
        return self.builder.op(op, *operands, **attrs)

    def layer(
        self,
        op: str,
        /,
        *operands: Value | Quantized | None,
        dtype: DType | None = None,
        quantization: Quantization | None = None,
        **options: Any,
    ) -> Value:
        """A layer op. Its result has the type of the first operand, unless `dtype` is given."""
        first = operands[0].value if isinstance(operands[0], Quantized) else operands[0]
        assert first is not None
        result = TensorType(first.dtype if dtype is None else dtype, (), quantization)
        (only,) = self.layers(op, operands, [result], **options)
        assert isinstance(only, Value)
        return only

    def layers(
        self,
        op: str,
        operands: Sequence[Value | Quantized | None],
        results: Sequence[TensorType],
        /,
        **options: Any,
    ) -> Sequence[Lowered]:
        """A layer op with results of these types, whose shapes do not matter."""
        scope, inputs = replace(self.scope, values={}), []
        for operand in operands:
            x, quantization = operand if isinstance(operand, Quantized) else (operand, None)
            inputs.append(Value(TensorType(x.dtype, x.shape, quantization)) if x else ABSENT)
            scope.values[inputs[-1]] = x or ABSENT
        node = Node(op, tuple(inputs), tuple(map(Value, results)), options, self.node.origin)
        return scope.apply(node)

    def known(self, x: Value, role: str) -> Array:
        """The data of an operand that decides a shape, or that is needed to translate the node.

        If it is known only at run time, the model is compiled again for each value that it takes.
        """
        if x.data is None:
            raise ValueNeeded(x, role)
        return x.data

    def known_integers(self, x: Value, role: str) -> tuple[int, ...]:
        if not is_integer(x.dtype) or len(x.shape) > 1:
            raise GraphError(f"the {role} must be a list of integers, but is {x.type}")
        return tuple(self.known(x, role).reshape(-1).tolist())

    def integer(self, name: str, default: Any = REQUIRED) -> int:
        value: int = self._attribute(name, default, int)
        return value

    def real(self, name: str, default: Any = REQUIRED) -> float:
        value: float = self._attribute(name, default, float)
        return value

    def integers(self, name: str, default: Any = REQUIRED) -> tuple[int, ...]:
        values: tuple[int, ...] = self._attribute(name, default, tuple, int)
        return values

    def reals(self, name: str, default: Any = REQUIRED) -> tuple[float, ...]:
        values: tuple[float, ...] = self._attribute(name, default, tuple, float)
        return values

    def text(self, name: str, default: Any = REQUIRED) -> str:
        value: str = self._attribute(name, default, str)
        return value

    def texts(self, name: str, default: Any = REQUIRED) -> tuple[str, ...]:
        values: tuple[str, ...] = self._attribute(name, default, tuple, str)
        return values

    def choice(self, name: str, choices: Collection[str]) -> str:
        """The first is the default."""
        word = self.text(name, next(iter(choices)))
        if word not in choices:
            raise UnsupportedError(f"with {name} {word!r}")
        return word

    def _attribute(self, name: str, default: Any, kind: type, item: type | None = None) -> Any:
        if name not in self.node.attrs:
            if default is REQUIRED:
                raise GraphError(f"the attribute {name} is missing")
            return default
        value = self.node.attrs[name]
        items = value if item and isinstance(value, tuple) else ()
        if type(value) is not kind or any(type(each) is not item for each in items):
            wanted = f"a list of {item.__name__}" if item else kind.__name__
            raise GraphError(f"the attribute {name} must be {wanted}")
        return value


# Takes the Translation and then each operand, or None for an absent one. It may give more results
# than the node has, and None for one that is not wanted. It raises GraphError for a broken rule,
# and UnsupportedError with words that can follow the operator's name for a missing feature.
Translator: TypeAlias = Callable[..., Value | Sized | Sequence[Value | Sized | None]]
_Translator = TypeVar("_Translator", bound=Translator)


@dataclass(frozen=True, slots=True)
class OnnxOp:
    """`operands` names them. One that ends in "?" may be absent, and "..." repeats the last."""

    operands: tuple[str, ...]
    translate: Callable[..., Any]
    since: int  # the oldest opset in which it means the same
    note: str  # limits and deviations, for the manual


ONNX_OPS: dict[str, OnnxOp] = {}


def onnx_op(
    names: str, operands: str, note: str = "", since: int = OLDEST_OPSET
) -> Callable[[_Translator], _Translator]:
    """Enter a translator for each of `names`, such as "Add" or "com.microsoft.QLinearAdd"."""

    def register(translate: _Translator) -> _Translator:
        for name in names.split():
            oldest = 1 if "." in name else since
            ONNX_OPS[name] = OnnxOp(tuple(operands.split()), translate, oldest, note)
            structural(PREFIX + name)(_translate)
        return translate

    return register


# Takes the Translation alone and finds the operands itself, since they need not be tensors.
# It gives None if it has put other nodes in the node's place.
Restructuring: TypeAlias = Callable[[Translation], Sequence[Lowered] | None]


def onnx_structure(
    name: str, operands: str, note: str = ""
) -> Callable[[Restructuring], Restructuring]:
    """Enter an operator on graphs, sequences or optionals."""

    def register(translate: Restructuring) -> Restructuring:
        def checked(scope: Scope, node: Node) -> Sequence[Lowered] | None:
            translation = Translation(scope, node)
            count = len(node.inputs) - (translation.integer("captured") if node.subgraphs() else 0)
            roles_of(replace(node, inputs=node.inputs[:count]), operands.split())
            return translate(translation)

        ONNX_OPS[name] = OnnxOp(tuple(operands.split()), translate, OLDEST_OPSET, note)
        structural(PREFIX + name)(checked)
        return translate

    return register


def _translate(scope: Scope, node: Node) -> list[Lowered]:
    op, translation = ONNX_OPS[node.op.removeprefix(PREFIX)], Translation(scope, node)
    if translation.opset < op.since:
        raise UnsupportedError(f"of opset {translation.opset}, which is older than {op.since}")
    operands = [None if x is ABSENT else scope.tensor(x) for _, x in roles_of(node, op.operands)]
    returned = op.translate(translation, *operands)
    results = [returned] if isinstance(returned, Value | Sized) else list(returned)
    results += [None] * (len(node.outputs) - len(results))
    for position, result in enumerate(results):
        if result is None and translation.wants(position):
            raise GraphError(f"it has no result number {position + 1}")
    return [result or ABSENT for result in results[: len(node.outputs)]]
