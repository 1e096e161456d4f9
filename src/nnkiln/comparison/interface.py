"""Pairs the inputs and the outputs of two models, or says why they do not fit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nnkiln.comparison.pairs import Pair, distance, possible_pairs
from nnkiln.comparison.running import Runner
from nnkiln.errors import InputError
from nnkiln.inputs import TensorInfo
from nnkiln.ir.graph import Value
from nnkiln.ir.types import Array, Quantization, TensorType

# A later candidate, or another layout, must be this much nearer to be preferred.
_CLEARLY = 0.5


@dataclass(frozen=True, slots=True)
class Link:
    """The positions of a pair among the inputs, or the outputs, of A and of B."""

    a: int
    b: int
    pair: Pair


def link_inputs(a: Runner, b: Runner) -> list[Link]:
    return _links("input", a, b, a.inputs, b.inputs, lambda _: 0.0)


def link_outputs(a: Runner, b: Runner, xs: Sequence[Array], ys: Sequence[Array]) -> list[Link]:
    """Converters rename and reorder outputs, so the results of one sample help to pair them."""
    first, second = (
        [
            replace(info, shape=y.shape, dtype=y.dtype)
            for info, y in zip(side.model.outputs, results, strict=True)
        ]
        for side, results in ((a, xs), (b, ys))
    )
    return _links("output", a, b, first, second, lambda x: distance(x.pair, xs[x.a], ys[x.b]))


def _links(
    noun: str,
    a: Runner,
    b: Runner,
    xs: Sequence[TensorInfo],
    ys: Sequence[TensorInfo],
    gap: Callable[[Link], float],
) -> list[Link]:
    def refusal(reason: str) -> InputError:
        lists = (
            f"\n  {side.model.name}: " + ", ".join(f"{x.name!r} {_value(x).type}" for x in infos)
            for side, infos in ((a, xs), (b, ys))
        )
        return InputError(f"the models' {noun}s do not match: {reason}{''.join(lists)}")

    if len(xs) != len(ys):
        is_explicit = a.has_state != b.has_state
        hint = "; only one of them keeps its state inside" if is_explicit else ""
        raise refusal(f"one has {len(xs)} and the other {len(ys)}{hint}")
    if any(x.dtype.kind in "OSU" for x in (*xs, *ys)):
        raise refusal("only numbers can be compared")
    positions = {x.name: i for i, x in enumerate(xs)}
    by_name = positions.keys() == {y.name for y in ys}
    # Elsewhere, an output that has the right shape but is transposed is a fault.
    may_turn = (a.model.format == "onnx") != (b.model.format == "onnx")
    links, free = [], list(range(len(xs)))
    for j, y in enumerate(ys):
        likely = sorted(free, key=lambda i: (xs[i].shape != y.shape, i != j))
        candidates = [positions[y.name]] if by_name else likely
        options = [
            Link(i, j, pair)
            for i in candidates
            for pair in possible_pairs(_value(xs[i]), _value(y), xs[i].shape, y.shape)
            if may_turn or not pair.order or xs[i].shape != y.shape
        ]
        if not options:
            is_sized = any(_value(xs[i]).type.size == _value(y).type.size for i in candidates)
            raise refusal(
                f"for {y.name!r}, one side has integers without a scale, and the other real values"
                if is_sized
                else f"{y.name!r} has no counterpart of its size"
            )
        gaps = list(map(gap, options))
        links.append(
            next(x for x, g in zip(options, gaps, strict=True) if _CLEARLY * g <= min(gaps))
        )
        free.remove(links[-1].a)
    return links


def _value(info: TensorInfo) -> Value:
    scales = None if info.scale is None else Quantization((info.scale,), (info.zero_point or 0,))
    return Value(TensorType(info.dtype, info.shape, scales), info.name)
