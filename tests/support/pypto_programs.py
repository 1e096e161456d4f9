"""Small files in the style of PyPTO's program.json."""

import numpy as np

UB, L1, L0A, L0B, L0C, GM = 0, 1, 2, 3, 4, 15
V, M, MTE1, MTE2, MTE3, FIX = 1, 2, 3, 4, 5, 10
F16, F32 = 6, 7
INPUT, OUTPUT = 1, 2
FROM_A_CALL, TO_A_CALL = 1 << 28, 2 << 28


def value(number, memory, shape, address=0, dtype=F32, room=None, role=0, name=""):
    room = room or shape
    size = int(np.prod(room)) * (4 if dtype == F32 else 2)
    tensor = {"magic": number, "rawtensor": number, "shape": room, "validshape": shape}
    tensor |= {"offset": [0] * len(shape), "nodetype": role, "mem_type": {"tobe": memory}}
    tensor["mem_range"] = [0, 0] if memory == GM else [address, address + size]
    return tensor, {"rawmagic": number, "rawshape": room, "datatype": dtype, "symbol": name}


def operation(opcode, outputs=(), inputs=(), **fields):
    return {"opcode": opcode, "ooperands": list(outputs), "ioperands": list(inputs), **fields}


def flag(source, target):
    queue = {"pipe_id": source, "trig_pipe": target, "event_id": 0}
    return [operation(opcode, sync_queue=queue) for opcode in ("SYNC_SRC", "SYNC_DST")]


def function(number, graphtype, values, operations):
    tensors, raws = map(list, zip(*values, strict=True))
    record = {"func_magicname": f"f{number}", "funcmagic": number, "hash": str(number)}
    record |= {"graphtype": graphtype, "tensors": tensors, "rawtensors": raws}
    return record | {"operations": operations}


def call(number, leaf, outputs, inputs, *boxes):
    attr = [leaf, len(boxes)]
    for offset, shape, room in boxes:
        numbers = [0, *offset, *shape, *room, *shape]
        attr += [len(numbers), *([1, n] if isinstance(n, str) else [0, n] for n in numbers)]
    return operation("CALL", outputs, inputs, calleehash=str(leaf), opmagic=number, attr=attr)


def vector_leaf(number, middle, source, target):
    tiles = [value(i, UB, [2, 5], 64 * (i - 3), room=[2, 8]) for i in (3, 4)]
    operations = [
        operation("PHASE1"),
        operation("COPY_IN", [3], [1], in_param_loc=[source]),
        *flag(MTE2, V),
        *middle,
        *flag(V, MTE3),
        operation("COPY_OUT", [2], [4], out_param_loc=[target]),
    ]
    return function(number, 3, [value(1, GM, [4, 5]), value(2, GM, [4, 5]), *tiles], operations)


def two_stages(row=2):
    """y = exp(abs(3 - x)), on two halves. The calls that come later are listed first."""
    notes = {"SCALAR": {"data_type": F32, "value": 3.0}, "op_attr_reverseOperand": True}
    subtract = operation("SUBS", [4], [3], op_attr=notes)
    absolute = [operation("ABS", [3], [3]), operation("BAR.V"), operation("EXP", [4], [3])]
    top, bottom = (((start, 0), (2, 5), (4, 5)) for start in (0, row))
    values = [value(1, GM, [4, 5], role=INPUT, name="x"), value(2, GM, [4, 5])]
    values.append(value(3, GM, [4, 5], role=OUTPUT, name="y"))
    calls = [call(10, 9, [3], [2], top, top), call(11, 9, [3], [2], bottom, bottom)]
    calls += [call(12, 8, [2], [1], top, top), call(13, 8, [2], [1], bottom, bottom)]
    leaves = vector_leaf(8, [subtract], 0, TO_A_CALL), vector_leaf(9, absolute, FROM_A_CALL, 0)
    return {"functions": [*leaves, function(7, 2, values, calls)]}


def product():
    """y = a[:, 16:] @ transpose(b)."""
    shapes = [16, 32], [16, 16], [16, 16]
    outer = [value(1, GM, shapes[0], dtype=F16, role=INPUT, name="a")]
    outer += [value(2, GM, shapes[1], dtype=F16, role=INPUT, name="b")]
    outer += [value(3, GM, shapes[2], role=OUTPUT, name="y")]
    inner = [value(4, L1, [16, 32], dtype=F16), value(5, L1, [16, 16], 1024, F16)]
    inner += [value(6, L0A, [16, 16], dtype=F16), value(7, L0B, [16, 16], dtype=F16)]
    operations = [
        operation("COPY_IN", [4], [1], in_param_loc=[0]),
        operation("COPY_IN", [5], [2], in_param_loc=[1]),
        *flag(MTE2, MTE1),
        operation("L1_TO_L0A", [6], [4], attr=[0, L0A, 2, 1, [0, 0], 1, [0, 16]]),
        operation("L1_TO_L0Bt", [7], [5], attr=[0, L0B, 2, 1, [0, 0], 1, [0, 0]]),
        *flag(MTE1, M),
        operation("A_MUL_B", [8], [6, 7]),
        *flag(M, FIX),
        operation("COPY_OUT", [3], [8], out_param_loc=[2]),
    ]
    leaf = function(8, 3, [*outer, *inner, value(8, L0C, [16, 16])], operations)
    only = call(10, 8, [3], [1, 2], *(((0, 0), shape, shape) for shape in shapes))
    return {"functions": [leaf, function(7, 2, outer, [only])]}
