"""Replace calls of ONNX functions with their bodies."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

import onnx

from trivium.graph import limits
from trivium.graph.errors import ModelError
from trivium.graph.names import Names, rename_values
from trivium.graph.operators import STANDARD_DOMAINS, bodies, find_schema, nested_graphs
from trivium.graph.opsets import read_opsets

_Key = tuple[str, str, str]


def instantiate(
    function: onnx.FunctionProto, call: onnx.NodeProto, prefix: str, names: Names
) -> list[onnx.NodeProto]:
    """The function's nodes as this call runs them. Values of their own get fresh names under `prefix`."""
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise ModelError(
            f"node {prefix!r} has more inputs or outputs than its function {function.name!r}. "
            "Export the model again."
        )
    mapping = dict.fromkeys(function.input, "") | dict(zip(function.input, call.input, strict=False))
    aliases = []
    for formal, actual in zip(function.output, call.output, strict=False):
        if actual and formal in mapping:
            aliases.append(onnx.NodeProto(op_type="Identity", input=[mapping[formal]], output=[actual]))
        elif actual:
            mapping[formal] = actual

    def rename(name: str) -> str:
        if name not in mapping:
            mapping[name] = names.fresh(f"{prefix}/{name}")
        return mapping[name]

    arguments = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
    nodes = []
    for original in function.node:
        node = onnx.NodeProto()
        node.CopyFrom(original)
        rename_values(node, rename)
        _bind(node, arguments)
        nodes.append(node)
    return nodes + aliases


class Inliner:
    """Inlines the local functions of one model. It adds the domains that they import to `opsets`."""

    def __init__(
        self,
        functions: Iterable[onnx.FunctionProto],
        opsets: dict[str, int],
        keep: Collection[tuple[str, str]],
        names: Names,
    ) -> None:
        self._opsets = opsets
        self._names = names
        self._functions = {
            (function.domain, function.name, function.overload): function
            for function in functions
            if (function.domain, function.name) not in keep and not self._is_standard(function)
        }
        self._sizes: dict[_Key, tuple[int, int]] = {}
        self._nodes = self._bytes = 0

    def inline(self, nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
        """The nodes with every call replaced, also inside bodies. The given nodes are not changed."""
        # Measuring first refuses a few lines that expand exponentially before any of it is built.
        self._check_size(*self._measure(nodes, ()))
        return self._expand(nodes, 0)

    def _is_standard(self, function: onnx.FunctionProto) -> bool:
        version = self._opsets.get(function.domain, 0)
        return function.domain in STANDARD_DOMAINS and bool(
            find_schema(function.name, function.domain, version)
        )

    def _measure(self, nodes: Iterable[onnx.NodeProto], callers: tuple[_Key, ...]) -> tuple[int, int]:
        count = size = 0
        for outer in nodes:
            for node in (outer, *(inner for body in nested_graphs(outer.attribute) for inner in body.node)):
                key = (node.domain, node.op_type, node.overload)
                more, larger = self._measure_function(key, callers) if key in self._functions else (1, 0)
                count, size = count + more, size + larger
        return count, size

    def _measure_function(self, key: _Key, callers: tuple[_Key, ...]) -> tuple[int, int]:
        if key in callers:
            raise ModelError(f"function {key[1]!r} calls itself, which ONNX forbids. Use a Loop instead.")
        check_nesting(len(callers))
        if key not in self._sizes:
            function = self._functions[key]
            self._adopt_opsets(function)
            count, size = self._measure(function.node, (*callers, key))
            self._sizes[key] = (max(count, 1), size + function.ByteSize())
        return self._sizes[key]

    def _adopt_opsets(self, function: onnx.FunctionProto) -> None:
        for domain, theirs in read_opsets(function.opset_import).items():
            ours = self._opsets.setdefault(domain, theirs)
            for op_type in {node.op_type for node in function.node if node.domain == domain}:
                wanted, found = find_schema(op_type, domain, theirs), find_schema(op_type, domain, ours)
                if wanted and (not found or wanted.since_version != found.since_version):
                    raise ModelError(
                        f"function {function.name!r} uses {op_type} of opset {theirs}, which differs from "
                        f"that of the model's opset {ours}. Export both with one opset."
                    )

    def _expand(self, nodes: Iterable[onnx.NodeProto], depth: int) -> list[onnx.NodeProto]:
        check_nesting(depth)
        expanded = []
        for index, node in enumerate(nodes):
            function = self._functions.get((node.domain, node.op_type, node.overload))
            if function is not None:
                prefix = node.name or f"{node.op_type.lower()}_{index}"
                inner = instantiate(function, node, prefix, self._names)
                for position, part in enumerate(inner):
                    part.name = f"{prefix}/{part.name or f'{part.op_type.lower()}_{position}'}"
                # Attributes passed down to many nodes grow in ways that measuring the functions misses.
                self._nodes += sum(
                    (part.domain, part.op_type, part.overload) not in self._functions for part in inner
                )
                self._bytes += sum(part.ByteSize() for part in inner)
                self._check_size(self._nodes, self._bytes)
                expanded += self._expand(inner, depth + 1)
            elif bodies(node.attribute):
                copy = onnx.NodeProto()
                copy.CopyFrom(node)
                for body, original in zip(bodies(copy.attribute), bodies(node.attribute), strict=True):
                    del body.node[:]
                    body.node.extend(self._expand(original.node, depth + 1))
                expanded.append(copy)
            else:
                expanded.append(node)
        return expanded

    @staticmethod
    def _check_size(nodes: int, size: int) -> None:
        if nodes > limits.NODES or size > limits.INLINED_BYTES:
            raise ModelError(
                f"the model's functions expand to {nodes:,} nodes in {size:,} bytes, over the limit of "
                f"{limits.NODES:,} nodes or {limits.INLINED_BYTES // limits.GIB} GiB. Use a Loop instead."
            )


def check_nesting(depth: int) -> None:
    if depth > limits.NESTING:
        raise ModelError(
            f"the model nests bodies or function calls more than {limits.NESTING} deep, which is the limit. "
            "Flatten some of them."
        )


def _bind(node: onnx.NodeProto, arguments: Mapping[str, onnx.AttributeProto]) -> None:
    for position in reversed(range(len(node.attribute))):
        attribute = node.attribute[position]
        if not attribute.ref_attr_name:
            for body in bodies([attribute]):
                for inner in body.node:
                    _bind(inner, arguments)
        elif attribute.ref_attr_name in arguments:
            name = attribute.name
            attribute.CopyFrom(arguments[attribute.ref_attr_name])
            attribute.name = name
        else:
            del node.attribute[position]
