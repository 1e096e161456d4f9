"""Compiling a model and calling it. The compiler is imported only if the cache cannot answer."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nnkiln.cache import folder
from nnkiln.compiled import Ready, Request, Shapes
from nnkiln.errors import Error, GraphError, InputError, named, naming
from nnkiln.float_mode import default_float_mode
from nnkiln.inputs import conform
from nnkiln.ir.types import Array, Shape
from nnkiln.limits import Limits, applied, chosen, timed
from nnkiln.locks import delaying_forks
from nnkiln.sources import Source
from nnkiln.state import State

if TYPE_CHECKING:
    from nnkiln.cache.compilation import CachedCompilation
    from nnkiln.compilation import Compilation
    from nnkiln.model import Model


class _Recipe(NamedTuple):
    """With the model, all that it takes to make an executable again."""

    request: Request
    state: State


class Executable:
    """A compiled model. Several threads may call it at once; if it has state, they take turns."""

    def __init__(
        self,
        compilation: Compilation | CachedCompilation,
        recipe: _Recipe | None = None,
        is_deferred: bool = False,
    ) -> None:
        """Unless the shapes are settled, nothing is compiled before the first call."""
        self._recipe = recipe
        self._compilation, self._name = compilation, compilation.name
        self._inputs, self._output_names, is_settled = compilation.interface
        self._latest = Ready(lambda *_: NotImplemented, None, (None,) * len(self._output_names))
        self._latest_call = self._latest.call
        if is_settled and not is_deferred:
            self._specialise(tuple(info.shape for info in self._inputs))

    def __call__(self, *inputs: Any) -> Any:
        """Run on inputs in the file's order. Returns one fresh array, or a tuple for several."""
        try:
            result = self._latest_call(*inputs)
        except (Error, MemoryError) as error:
            raise named(error, self._name) from None
        return self._convert_and_call(inputs) if result is NotImplemented else result

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Run on inputs by name. Returns the outputs by name."""
        names = [info.name for info in self._inputs]
        if not isinstance(inputs, Mapping) or set(inputs) != set(names):
            given = list(inputs) if isinstance(inputs, Mapping) else f"a {type(inputs).__name__}"
            raise InputError(
                f"{self._name}: run() takes a dict with the keys {names}, but got {given}"
            )
        results = self(*(inputs[name] for name in names))
        results = results if isinstance(results, tuple) else (results,)
        return dict(zip(self._output_names, results, strict=True))

    @delaying_forks()
    def for_signature(self, key: str | None, shapes: Shapes | None = None) -> Executable:
        """Compile another signature of the same model. The two share their variables."""
        with naming(self._name), applied(self._compilation.limits):
            return Executable(self._compilation.for_signature(key, shapes), self._recipe)

    def reset(self) -> None:
        """Put every variable back to what it held before the first call."""
        self._compilation.reset()

    @property
    def model(self) -> Model:
        """After a start from the cache, it is parsed when it is first asked for."""
        with naming(self._name):
            return self._compilation.model

    @property
    def arena_bytes(self) -> int | None:
        """The working memory for the latest shapes, on a target that plans it ahead."""
        return self._latest.arena_bytes

    @property
    def output_shapes(self) -> tuple[Shape | None, ...]:
        """For the latest input shapes; None for one that is not known before the model runs."""
        return self._latest.output_shapes

    def __reduce__(self) -> tuple[Any, ...]:
        """The model, the options and the variables travel. The code is made again on arrival."""
        assert self._recipe, "only `compile` makes executables that users hold"
        request, state = self._recipe
        model, is_settled = self.model, self._compilation.interface.is_settled
        shapes = {
            info.name: info.shape
            for info, stored in zip(self._inputs, model.inputs, strict=True)
            if info.shape != stored.shape or (is_settled and stored.is_open)
        }
        return _arrived, (model, replace(request, shapes=shapes, signature=None), state)

    @default_float_mode()
    def _convert_and_call(self, inputs: Sequence[object]) -> Any:
        with naming(self._name):
            names = [info.name for info in self._inputs]
            if len(inputs) == 1 and isinstance(inputs[0], Mapping):
                raise InputError("to pass inputs by name, use run()")
            if len(inputs) != len(names):
                raise InputError(
                    f"the model takes one argument for each of its inputs {names}, "
                    f"but got {len(inputs)}"
                )
            arrays = list(map(conform, inputs, self._inputs))
            try:
                call = self._specialise(tuple(array.shape for array in arrays))
            except GraphError as error:
                given = ", ".join(
                    f"{n!r} {list(a.shape)}" for n, a in zip(names, arrays, strict=True)
                )
                raise InputError(f"the model cannot take the shapes {given}: {error}") from None
            result = call(*arrays)
        assert result is not NotImplemented, "a program refused inputs that conform"
        return result

    def _specialise(self, shapes: tuple[Shape, ...]) -> Callable[..., Any]:
        """The function for these shapes, which becomes the one that calls try first."""
        ready = self._compilation.for_shapes(shapes)
        call = timed(ready.call, self._compilation.limits.seconds)
        self._latest, self._latest_call = ready, call
        return call


@delaying_forks()
@default_float_mode()
def compile(
    model: Model | Source,
    *,
    target: str = "native",
    threads: int | None = None,
    cpu: str | None = None,
    rounding: str = "litert",
    shapes: Shapes | None = None,
    signature: str | None = None,
    chip: str | None = None,
    strict: bool = False,
    imports: Mapping[str, Callable[..., Any]] | None = None,
    limits: Limits | None = None,
    timeout: float | None = None,
) -> Executable:
    """Compile a model for its stored shapes, or for `shapes`, which maps input names to shapes.

    A call with other sizes on the free axes compiles again. An ONNX file suggests no size for
    them, so without `shapes` the first call compiles.

    `rounding` names the engine whose integers are reproduced. `cpu` defaults to NNKILN_CPU, and
    then to this processor. `threads` is an upper bound for native code, and changes no result.
    With `strict`, native code keeps subnormal numbers, and lets an infinity or a NaN reach only
    the results that depend on it.
    `limits` default to those that the model was loaded with. `timeout` sets their `seconds`.
    `imports` has the functions that bytecode calls, by name.
    `chip` is the one that the target "ascend" simulates.

    Native code for a path or for bytes is kept in the cache, which NNKILN_CACHE moves.
    """
    request = Request(
        target=target,
        threads=threads,
        cpu=cpu,
        default_cpu=_default_cpu(),
        rounding=rounding,
        shapes=shapes,
        signature=signature,
        chip=chip,
        strict=bool(strict),
        imports=imports,
        limits=chosen(limits, getattr(model, "limits", None), timeout),
    )
    place = folder.location() if isinstance(target, str) and target == "native" else None
    with applied(request.limits):
        if place and isinstance(model, str | os.PathLike | bytes | bytearray | memoryview):
            return _through_cache(place, model, request)
        return _afresh(model, request)


def _default_cpu() -> str | None:
    return os.environ.get("NNKILN_CPU") or None


def _through_cache(place: Path, source: Source, request: Request) -> Executable:
    from nnkiln.cache.compilation import CachedCompilation
    from nnkiln.cache.model_file import ModelFile

    file, state = ModelFile(source), State()
    with naming(file.name):
        return Executable(CachedCompilation(place, file, request, state), _Recipe(request, state))


def _afresh(source: Model | Source, request: Request) -> Executable:
    from nnkiln.compilation import Compilation
    from nnkiln.model import Model, load

    model = source if isinstance(source, Model) else load(source)
    state = State()
    with naming(model.name):
        return Executable(Compilation.of(model, request, state), _Recipe(request, state))


@delaying_forks()
@default_float_mode()
def _arrived(model: Model, request: Request, state: State) -> Executable:
    """What fails to compile here fails again when it is called.

    An error while unpickling would lose the task of a `multiprocessing.Pool`, which then hangs.
    """
    from nnkiln.compilation import Compilation

    request = replace(request, default_cpu=_default_cpu())
    with naming(model.name), applied(request.limits):
        compilation = Compilation.of(model, request, state)
        run = Executable(compilation, _Recipe(request, state), is_deferred=True)
        if compilation.interface.is_settled:
            with suppress(Error, MemoryError):
                run._specialise(tuple(info.shape for info in compilation.interface.inputs))
    return run
