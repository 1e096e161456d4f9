"""Mutations that know nothing of the format."""

EDGES = [0, 1, 2, 3, 4, 7, 8, 16, 31, 32, 63, 64, 127, 128, 255, 256, 32767, 32768, 65535, 65536]
EDGES += [-1, -2, -128, -129, -32768, 2**24, 2**30, 2**31 - 1, -(2**31), 2**32, 2**63 - 1, -(2**63)]


def pick(rng, choices):
    """Unlike `rng.choice`, it leaves the choice as it is."""
    return choices[rng.integers(len(choices))]


def wild_integer(rng, old=0):
    """One that is near the old one, or at the edge of some type."""
    if rng.random() < 0.5:
        return pick(rng, [old + 1, old - 1, old * 2, old // 2, -old, int(rng.integers(-2, 9))])
    return pick(rng, EDGES)


def overwritten(data, at, new):
    return data[:at] + new + data[at + len(new) :]


def flip_bit(data, rng):
    at = rng.integers(len(data))
    return overwritten(data, at, bytes([data[at] ^ 1 << int(rng.integers(8))]))


def set_bytes(data, rng):
    return overwritten(data, rng.integers(len(data)), rng.bytes(pick(rng, [1, 1, 2, 4, 16])))


def set_integer(data, rng):
    width = pick(rng, [1, 2, 4, 4, 4, 8])
    at = rng.integers(len(data)) // width * width
    new = wild_integer(rng, int.from_bytes(data[at : at + width], "little", signed=True))
    return overwritten(data, at, (new % 256**width).to_bytes(width, "little"))


def copy_piece(data, rng):
    source, target = rng.integers(len(data), size=2) // 4 * 4
    return overwritten(data, target, data[source : source + pick(rng, [4, 8, 32])])


def change_length(data, rng):
    at, count = rng.integers(1, len(data) + 1), pick(rng, [1, 4, 16])
    return data[:at] + pick(rng, [b"", data[at + count :], rng.bytes(count) + data[at:]])


MUTATIONS = [flip_bit, set_bytes, set_integer, set_integer, copy_piece, change_length]
