"""Hand out unique names, and rename the values that a node touches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import onnx

from trivium.graph.operators import bodies


class Names:
    """A set of names in use."""

    def __init__(self, taken: Iterable[str] = (), first_number: int = 1) -> None:
        self._first_number = first_number
        self._taken = set(taken)
        self._suffixes: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        """Take `wanted` if it is free, and otherwise `wanted` with a number."""
        name = wanted
        while name in self._taken:
            self._suffixes[wanted] = self._suffixes.get(wanted, self._first_number - 1) + 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._taken.add(name)
        return name

    def take(self, *names: str) -> None:
        self._taken.update(names)


def defined_names(graph: onnx.GraphProto) -> list[str]:
    """The values that a graph itself defines, once each and in the file's order."""
    names = [value.name for value in graph.input]
    names += [tensor.name for tensor in graph.initializer]
    names += [tensor.values.name for tensor in graph.sparse_initializer]
    names += [name for node in graph.node for name in node.output]
    return [name for name in dict.fromkeys(names) if name]


def rename_values(node: onnx.NodeProto, rename: Callable[[str], str]) -> None:
    """Rename, in place, every value of a node and of its bodies."""
    node.input[:] = [name and rename(name) for name in node.input]
    node.output[:] = [name and rename(name) for name in node.output]
    for body in bodies(node.attribute):
        _rename_graph(body, rename)


def with_renamed_values(graph: onnx.GraphProto, renamed: Mapping[str, str]) -> onnx.GraphProto:
    """A copy of a graph in which some values have other names."""
    copy = onnx.GraphProto()
    copy.CopyFrom(graph)
    _rename_graph(copy, lambda name: renamed.get(name, name))
    return copy


def _rename_graph(graph: onnx.GraphProto, rename: Callable[[str], str]) -> None:
    sparse = [tensor.values for tensor in graph.sparse_initializer]
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
        value.name = rename(value.name)
    for node in graph.node:
        rename_values(node, rename)
