"""Counts the nodes that a model's functions expand to, before any is expanded."""

from __future__ import annotations

from collections.abc import Mapping

from nnkiln import limits
from nnkiln.formats.onnx import schema
from nnkiln.formats.onnx.protobuf import Message

WHAT = "the nodes, with functions and subgraphs expanded"
NESTED = "the nesting of subgraphs and functions"


def domain_of(message: Message) -> str:
    return "" if message.string("domain") == "ai.onnx" else message.string("domain")


def function_key(message: Message, name: str) -> tuple[str, ...]:
    return domain_of(message), message.string(name), message.string("overload")


def check_expansion(graph: Message, functions: Mapping[tuple[str, ...], Message]) -> None:
    """A few nested calls can stand for any number of nodes, and reading them takes long."""
    sizes: dict[tuple[str, ...], int] = {}

    def size_of(body: Message, depth: int) -> int:
        limits.check("nesting", depth, NESTED)
        total = len(body.chunks("node"))
        limits.check("nodes", total, WHAT)
        for node in body.messages("node", schema.NODE) if functions else ():
            if (key := function_key(node, "op_type")) in functions:
                if key not in sizes:
                    sizes[key] = size_of(functions[key], depth + 1)
                total += sizes[key]
            for attribute in node.messages("attribute", schema.ATTRIBUTE):
                if attribute.has("g"):
                    total += size_of(attribute.message("g", schema.GRAPH), depth + 1)
        return total

    limits.check("nodes", size_of(graph, 0), WHAT)
