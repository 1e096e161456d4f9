"""The rules of single instructions, which the verifier and the interpreter both apply."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from nnkiln.errors import ExecutionError
from nnkiln.ir.types import TensorType
from nnkiln.targets.stackvm.addresses import AddressMap
from nnkiln.targets.stackvm.arithmetic import signed
from nnkiln.targets.stackvm.container import DATATYPES, Function, KModel
from nnkiln.targets.stackvm.rows import Number, StackInstruction
from nnkiln.targets.stackvm.scalar_instructions import GENERAL_REGISTERS
from nnkiln.targets.stackvm.tensors import Setting, Window, call_windows


def general_address(operands: Mapping[str, Any]) -> int:
    if operands["gpid"] >= GENERAL_REGISTERS:
        raise ExecutionError(f"there are only {GENERAL_REGISTERS} general registers")
    return int(operands["offset"])


def argument_index(instruction: StackInstruction, count: int) -> int:
    """Of an instruction of the family "ldarg", where there are `count` arguments."""
    operands = instruction.operands
    index = int(operands["index"] if operands else instruction.opcode.name[-1])
    if index >= count:
        raise ExecutionError(f"there is no argument {index}, only {count} of them")
    return index


def locate_element(
    addresses: AddressMap, instruction: StackInstruction, address: int, index: int = 0
) -> tuple[int, int]:
    """The region and offset that a load or store touches."""
    size = DATATYPES[instruction.opcode.element].itemsize
    writes = instruction.opcode.family == "store"
    return addresses.locate(signed(address + index * size), size, writes)


def locate_window(addresses: AddressMap, window: Window, writes: bool) -> tuple[int, int]:
    """The region that holds all of the window, and the offset of the window's address in it."""
    region, start = addresses.locate(window.address + window.low, window.high - window.low, writes)
    return region, start - window.low


def grouped_paddings(values: Sequence[int], rank: int) -> tuple[tuple[int, ...], ...]:
    """nncase keeps the low 32 bits of each."""
    each = len(values) // max(rank, 1)
    narrow = [signed(value, 32) for value in values]
    return tuple(tuple(narrow[axis * each : (axis + 1) * each]) for axis in range(rank))


def plain(values: Sequence[Number]) -> list[int | float]:
    return [value if isinstance(value, int) else float(value) for value in values]


def callee_of(model: KModel, operands: Mapping[str, Any]) -> tuple[tuple[int, int], Function]:
    """Of the tensor `call`: the numbers of the module and the function, and that function."""
    module, index = operands["module_id"], operands.get("function_id", 0)
    if module >= len(model.modules) or index >= len(model.modules[module].functions):
        raise ExecutionError(f"there is no function {module}.{index}")
    callee = model.modules[module].functions[index]
    has, given = (
        (len(callee.inputs), len(callee.outputs)),
        (operands["num_src"], operands["num_dst"]),
    )
    if has != given:
        raise ExecutionError(
            f"function {module}.{index} has {has[0]} inputs and {has[1]} outputs, "
            f"not {given[0]} and {given[1]}"
        )
    return (module, index), callee


def bound_windows(
    callee: Function, operands: Mapping[str, Any], popped: Sequence[Number], setting: Setting
) -> list[tuple[Window, bool]]:
    """What the tensor `call` binds to each of the callee's ports, and whether that is an output."""
    inputs, outputs = call_windows(operands, plain(popped), setting)
    sides = ("input", inputs, callee.inputs), ("output", outputs, callee.outputs)
    for role, windows, ports in sides:
        for index, (window, port) in enumerate(zip(windows, ports, strict=True)):
            given, declared = (TensorType(each.dtype, each.shape) for each in (window, port))
            if given != declared:
                raise ExecutionError(f"the callee's {role} {index} is {declared}, not {given}")
    return [(window, role == "output") for role, windows, _ in sides for window in windows]
