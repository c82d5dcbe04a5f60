"""Recognises indices that only count along an axis, as PyTorch writes them to read a mask."""

from __future__ import annotations

from dataclasses import replace

from trivium.graph.symbolic.node import Node


def counted_axes(node: Node) -> list[int] | None:
    """For each coordinate of a `GatherND`, the axis of its indices along which that is 0, 1, 2, …"""
    joined = _producer(node, 1)
    if node.attribute("batch_dims") or joined is None or joined.kind != "Concat":
        return None
    if joined.axis() != len(node.shape(1)) - 1 or node.shape(1)[-1] != len(joined.given):
        return None
    axes = [_counted_axis(joined, position) for position in joined.given]
    found = [axis for axis in axes if axis is not None]
    return found if len(set(found)) == len(axes) else None


def _producer(node: Node, position: int) -> Node | None:
    operation = node.model.producers.get(node.operation.inputs[position])
    is_known = operation is not None and all(name in node.shapes for name in operation.reads)
    return replace(node, operation=operation) if is_known else None


def _counted_axis(reader: Node, position: int) -> int | None:
    node, result = _producer(reader, position), reader.shape(position)
    if node is None:
        return None
    if node.kind == "Range":
        return 0 if (node.parameter(0), node.parameter(2)) == ([0], [1]) else None
    dtype, source = node.model.types[node.operation.outputs[0]].dtype, node.shape(0)
    is_unchanged = (
        node.kind in ("Expand", "Identity")
        or (node.kind == "Cast" and dtype in ("int32", "int64"))
        or (node.kind == "Add" and (added := node.known(1)) is not None and (added == 0).all())
        or (
            node.kind == "Slice" and source == result and all(each[2] == 1 for each in node.slices().values())
        )
    )
    if not is_unchanged and node.kind not in ("Reshape", "Squeeze", "Unsqueeze"):
        return None
    axis = _counted_axis(node, 0)
    if axis is None:
        return None
    if is_unchanged:
        target = axis + len(result) - len(source)
        return target if result[target] == source[axis] else None
    before, after = ([each for each, size in enumerate(shape) if size != 1] for shape in (source, result))
    if axis not in before or [source[each] for each in before] != [result[each] for each in after]:
        return None
    return after[before.index(axis)]
