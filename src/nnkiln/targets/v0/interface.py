"""A module as a model: each export is a signature, and the first is the main one."""

from __future__ import annotations

from collections.abc import Sequence

from nnkiln.ir.graph import Graph, Value
from nnkiln.ir.module import Module, Signature
from nnkiln.targets.machine import Contents, Options, refuse_errors
from nnkiln.targets.v0 import container, notes
from nnkiln.targets.v0.verifier import table_findings

_OBSTACLE = "V0 code is not lifted to a graph, so it runs only on the target 'v0'"


def read(data: bytes, _: Options) -> Contents:
    module = container.read(data)
    refuse_errors(table_findings(module))
    names, signatures = module.names(), {}
    for index in dict.fromkeys(module.exports):
        inputs, outputs = notes.interface(module.functions[index])
        graph = Graph(inputs, (), outputs, names[index])
        signatures[graph.name] = Signature(
            graph, _positions(inputs, "input"), _positions(outputs, "output")
        )
    code_size = sum(len(function.code or b"") for function in module.functions)
    details = {"functions": f"{len(names):,}", "code": f"{code_size:,} bytes"}
    if module.imports:
        details["imports"] = ", ".join(module.functions[index].name for index in module.imports)
    main = signatures[names[module.exports[0]]].graph
    return Contents(Module(main, signatures, description=module.name), _OBSTACLE, details)


def _positions(values: Sequence[Value], role: str) -> dict[str, int]:
    positions: dict[str, int] = {}
    for position, value in enumerate(values):
        name = value.name or f"{role}_{position}"
        while name in positions:
            name += f"_{position}"
        positions[name] = position
    return positions
