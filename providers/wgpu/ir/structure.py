"""Describes expressions by their structure alone, so that the layers of a network can share their kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trivium.providers.wgpu.ir.node import Node, walk
from trivium.providers.wgpu.ir.tensor import Constant, Source, Tensor


def describe(nodes: Sequence[Node]) -> tuple[str, tuple[Tensor, ...]]:
    """Text that is equal for nodes that differ only in which tensors they load, and those tensors."""
    numbers: dict[Any, int] = {}
    tensors: dict[Tensor, int] = {}
    parts = []
    for node in walk(*nodes):
        detail = node.detail
        if node.operator == "load":
            kind = "constant" if isinstance(detail, Constant) else isinstance(detail, Source)
            detail = (tensors.setdefault(detail, len(tensors)), kind, detail.shape)
        elif node.operator == "reduce":
            detail = (detail[0], [(numbers.get(axis), axis.extent) for axis in detail[1]])
        numbers[node] = len(numbers)
        kind = node.high if hasattr(node, "high") else node.dtype.name
        parts.append((node.operator, [numbers[each] for each in node.arguments], detail, kind))
    return repr((parts, [numbers[node] for node in nodes])), tuple(tensors)
