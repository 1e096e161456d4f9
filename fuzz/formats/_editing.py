"""Makes one mutation from a table of edits."""

import random


def weighted_edit(edits, attempt):
    """A mutation. `attempt(data, edit, rng)` gives None if the edit does not apply to the file."""

    def mutation(data, rng):
        rng = random.Random(int(rng.integers(2**62)))
        for edit in rng.choices(list(edits), list(edits.values()), k=20):
            if (edited := attempt(data, edit, rng)) not in (None, data):
                return edited
        return data[:-1]

    return mutation
