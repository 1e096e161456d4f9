from fuzz.doors import exercise
from fuzz.formats._layer_mutations import mutations
from fuzz.formats._layer_seeds import layer_seeds

__all__ = ["exercise", "mutations", "seeds"]

CASES, QUICK_CASES = 8_000, 60


def seeds():
    return layer_seeds(circle=True)
