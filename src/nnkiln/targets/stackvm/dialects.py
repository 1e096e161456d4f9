"""The releases of nncase 1.x, which number and lay out tensor instructions in twelve ways."""

from __future__ import annotations

from nnkiln.errors import OptionError

# From the oldest to the newest. 1.5 has the dialect 1.4, and 1.7.0 has 1.6.
DIALECTS = (
    *("seed", "jul2021", "1.0beta", "1.0", "1.1", "1.2"),
    *("1.3", "1.4", "1.6", "1.7.1", "1.8", "1.9"),
)
NEWEST = DIALECTS[-1]
_ALIASES = {"1.5": "1.4", "1.7": "1.6", "1.7.0": "1.6"}


def dialect_named(name: str) -> str:
    dialect = _ALIASES.get(name, name.lower())
    if dialect not in DIALECTS:
        raise OptionError(f"there is no dialect {name!r}; choose one of {', '.join(DIALECTS)}")
    return dialect


def since(dialect: str, first: str) -> bool:
    """Whether `dialect` is `first` or a later one."""
    return DIALECTS.index(dialect) >= DIALECTS.index(first)


def has_early_container(dialect: str) -> bool:
    return not since(dialect, "1.0beta")
