"""Each module here is a format. It has:

- `seeds()`, a list of small valid files as bytes;
- `mutations`, functions `(data, rng) -> bytes` that know the format, and are given a seed or
  their own results, never a file that was damaged at random;
- `CASES` and `QUICK_CASES`, its shares of `make fuzz` and of `make test`, where 0 leaves it out;
- optionally `exercise(data, rng)`, in place of the one in `fuzz.exercising`.

`rng` is a NumPy generator. A module whose name begins with an underscore is a helper.
"""

import importlib
import pkgutil

NAMES = [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]


def named(name):
    return importlib.import_module(f"{__name__}.{name}")
