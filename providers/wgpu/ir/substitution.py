"""Replaces parts of an expression, and simplifies what results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from trivium.providers.wgpu.ir.indices import Index, IndexLike, as_index, combine, index
from trivium.providers.wgpu.ir.node import apply, load, reduction


def rebuild(node: Any, arguments: Sequence[Any]) -> Any:
    """The same operator on other arguments, simplified afresh."""
    match node.operator:
        case "sum":
            return combine([*zip(arguments, node.detail[0], strict=True), (node.offset, 1)])
        case "load":
            return load(node.detail, arguments)
        case "reduce":
            return reduction(*node.detail, *arguments)
        case "data":
            return as_index(arguments[0], node.extent)
        case "clamp":
            return arguments[0].clamp(0, node.detail)
        case "within":
            return arguments[0].within(node.detail)
        case "position":
            return arguments[0].value()
        case "divide":
            return arguments[0] // node.detail
        case "modulo":
            return arguments[0] % node.detail
    return apply(node.operator, *arguments, dtype=node.dtype)


def substitute(node: Any, replacements: Mapping[Any, Any]) -> Any:
    """The node with variables, or any other nodes, replaced."""
    done = dict(replacements)

    def visit(each: Any) -> Any:
        result = done.get(each)
        if result is None:
            arguments = tuple([visit(argument) for argument in each.arguments])
            result = done[each] = each if arguments == each.arguments else rebuild(each, arguments)
        return result

    return visit(node)


def assign(axes: Sequence[Index], indices: Sequence[IndexLike]) -> dict[Index, Index]:
    """Replacements that give each axis its index. Axes of one element are constants, and are left out."""
    return {axis: index(each) for axis, each in zip(axes, indices, strict=True) if axis.variables}
