"""How much a request computes, as a function of its sizes."""

from __future__ import annotations

from trivium.graph.symbolic.expressions import Size, product
from trivium.graph.symbolic.node import Node
from trivium.graph.symbolic.sizes import Sizes

_PRODUCTS_AN_ELEMENT = 16
"""About how many multiply-adds take as long as writing one element."""


def work(sizes: Sizes) -> Size:
    """The multiply-adds, and an allowance for each element written. It only ranks requests."""
    model, total = sizes.model, 0
    for name in model.inputs:
        total += _PRODUCTS_AN_ELEMENT * product(sizes.shapes.get(name, ()))
    for operation in model.operations:
        if all(name in sizes.shapes and name not in sizes.values for name in operation.writes[:1]):
            depth = _depth(Node(model, operation, sizes.shapes, sizes.values))
            total += sum(product(sizes.shapes[name]) for name in operation.writes[:1]) * (
                _PRODUCTS_AN_ELEMENT + depth
            )
    return total


def _depth(node: Node) -> Size:
    """Multiply-adds for each element of the result."""
    if not all(name in node.shapes for name in node.operation.reads):
        return 0
    if "MatMul" in node.kind or node.kind == "Gemm":
        return node.shape(0)[0 if node.attribute("transA") else -1]
    if node.kind in ("Conv", "ConvInteger", "ms.FusedConv"):
        return product(node.shape(1)[1:])
    return product(node.shape(3)[1:]) if node.kind == "QLinearConv" else 0
