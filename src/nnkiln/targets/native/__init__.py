"""Machine code for a processor, through LLVM."""

from typing import TYPE_CHECKING, Any

__all__ = ["build_image", "compile_graph"]

if TYPE_CHECKING:
    from nnkiln.targets.native.compiling import build_image, compile_graph
else:

    def __getattr__(name: str) -> Any:
        """The compiler is imported on first use: code from the cache needs only `runtime`."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from nnkiln.targets.native import compiling

        return getattr(compiling, name)
