"""Small V0 modules, written as text and run through the machine."""

import json

import numpy as np

from nnkiln.limits import Limits
from nnkiln.targets.machine import Options
from nnkiln.targets.v0 import MACHINE
from support.outside import shared


def assemble(text):
    return MACHINE.assemble(text, Options())


def listing(data):
    return "\n".join(MACHINE.disassemble(data, Options()))


def type_of(array):
    letter = "f" if array.dtype.kind == "f" else "i"
    return f"{letter}{8 * array.itemsize}[{','.join(map(str, array.shape))}]"


def stored(array):
    """The same bits in one of the machine's types."""
    array = np.asarray(array)
    return array if array.dtype.kind == "f" else array.view(f"i{array.itemsize}")


def function(code, inputs=(), results=(), name="main"):
    """`code` has its instructions on lines, or with | between them."""
    taken, given = (", ".join(map(type_of, arrays)) for arrays in (inputs, results))
    return f".function {name} ({taken}) -> ({given})\n" + code.replace("|", "\n") + "\n"


def run(text, *inputs, imports=None, **limits):
    options = Options(imports=imports or {}, limits=Limits(**limits))
    return MACHINE.program(assemble(text), options)([stored(x) for x in inputs])


def recorded():
    """Each sample module with what IREE's interpreter returned for it."""
    lines = shared("samples/v0/recorded.jsonl").read_text().splitlines()
    return [(bytes.fromhex(each["emod_hex"]), each["results"]) for each in map(json.loads, lines)]
