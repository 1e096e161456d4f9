"""A compiler and runtime for on-device neural networks."""

from typing import TYPE_CHECKING, Any

from nnkiln import started  # noqa: F401
from nnkiln.errors import (
    Error,
    ExecutionError,
    FormatError,
    GraphError,
    InputError,
    LimitError,
    OptionError,
    TimeLimitError,
    UnsupportedError,
)

__all__ = [
    "BuildReport",
    "Comparison",
    "CustomOp",
    "Error",
    "Executable",
    "ExecutionError",
    "FormatError",
    "GraphError",
    "InputError",
    "LimitError",
    "Limits",
    "Model",
    "OptionError",
    "TensorInfo",
    "TimeLimitError",
    "UnsupportedError",
    "build",
    "compare",
    "compile",
    "load",
    "load_samples",
    "quantize",
    "register_custom_op",
]

if TYPE_CHECKING:
    from nnkiln.api import (
        CustomOp,
        Executable,
        Limits,
        Model,
        TensorInfo,
        compile,
        load,
        register_custom_op,
    )
    from nnkiln.building import BuildReport, build
    from nnkiln.comparison import Comparison, compare
    from nnkiln.datasets import load_samples
    from nnkiln.quantization import quantize
else:

    def __getattr__(name: str) -> Any:
        """The API is imported on first use, so that `nnkiln --help` does not wait for NumPy."""
        if name not in __all__:
            raise AttributeError(f"module 'nnkiln' has no attribute {name!r}")
        from nnkiln.float_mode import default_float_mode
        from nnkiln.locks import delaying_forks

        with delaying_forks(), default_float_mode():  # Modules compute constants.
            globals()[name] = _imported(name)
        return globals()[name]

    def _imported(name: str) -> Any:
        if name == "Limits":
            from nnkiln.limits import Limits

            return Limits
        if name in ("compile", "Executable"):  # These may find all that they need in the cache.
            from nnkiln import executable

            return getattr(executable, name)
        if name in ("build", "BuildReport"):  # LLVM is slow to load.
            from nnkiln import building

            return getattr(building, name)
        if name in ("compare", "Comparison"):
            from nnkiln import comparison

            return getattr(comparison, name)
        if name == "load_samples":
            from nnkiln.datasets import load_samples

            return load_samples
        if name == "quantize":
            from nnkiln.quantization import quantize

            return quantize
        from nnkiln import api

        return getattr(api, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
