"""Turn the nodes of an ONNX graph into named, checked and sorted operations."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx
import onnx.numpy_helper
from onnx import AttributeProto

from trivium.graph import limits
from trivium.graph.errors import ModelError
from trivium.graph.model import Operation
from trivium.graph.names import Names, defined_names
from trivium.graph.onnx.functions import check_nesting
from trivium.graph.onnx.tensors import TensorReader
from trivium.graph.operators import bodies

_HOISTED_BYTES = 4 * limits.KIB
_AGAIN = "Export the model again."
_LISTS = {AttributeProto.INTS: "ints", AttributeProto.FLOATS: "floats", AttributeProto.STRINGS: "strings"}
_LONGEST_SHARED_LIST = 1024
"""A longer one, such as a forest's table of nodes, is copied without the cost of looking for its twin."""
_NESTED = frozenset({AttributeProto.GRAPH, AttributeProto.GRAPHS})


class NodeReader:
    """Reads a graph's nodes and, recursively, their bodies.

    Bodies come out sorted and without `Constant` nodes. Their values get names that are unique in the whole
    model, and their large weights move to `hoisted`, from where they are captured like any other constant.
    """

    def __init__(self, tensors: TensorReader, outer_names: Iterable[str]) -> None:
        self.hoisted: dict[str, np.ndarray] = {}
        self._tensors = tensors
        self._outer_names = outer_names
        self._attributes: dict[bytes, AttributeProto] = {}
        self._count = 0

    @cached_property
    def _names(self) -> Names:
        return Names(self._outer_names)

    def initializers(self, graph: onnx.GraphProto) -> dict[str, np.ndarray]:
        constants = {tensor.name: self._tensors.dense(tensor, tensor.name) for tensor in graph.initializer}
        for tensor in graph.sparse_initializer:
            constants[tensor.values.name] = self._tensors.sparse(tensor, tensor.values.name)
        constants.pop("", None)
        return constants

    def operations(
        self,
        nodes: Sequence[onnx.NodeProto],
        constants: dict[str, np.ndarray],
        scope: Mapping[str, str] | None = None,
        depth: int = 0,
    ) -> list[Operation]:
        """The operations in the file's order, with values renamed by `scope`. Constants go to `constants`."""
        self._count += len(nodes)
        if self._count > limits.NODES:
            raise ModelError(f"the model has more than {limits.NODES:,} nodes, which is the limit. Split it.")
        operations = []
        for name, node in zip(_operation_names(nodes), nodes, strict=True):
            op_type, domain = node.op_type, node.domain
            domain = "" if domain == "ai.onnx" else domain
            inputs, outputs = tuple(node.input[:]), tuple(node.output[:])
            require_text(op_type, domain, *inputs, *outputs)
            if scope:
                inputs = tuple(scope.get(value, value) for value in inputs)
                outputs = tuple(scope.get(value, value) for value in outputs)
            if op_type == "Constant" and not domain:
                if inputs or len(outputs) != 1 or not outputs[0]:
                    raise ModelError(f"Constant node {name!r} must have one output and no input. {_AGAIN}")
                if outputs[0] in constants:
                    raise _written_twice(outputs[0], name)
                constants[outputs[0]] = self._tensors.constant(node, outputs[0])
                continue
            captures: dict[str, None] = {}
            attributes = tuple(
                [self._attribute(attribute, name, captures, scope, depth) for attribute in node.attribute[:]]
            )
            operations.append(Operation(name, op_type, inputs, outputs, attributes, domain, tuple(captures)))
        return operations

    def _attribute(
        self,
        attribute: AttributeProto,
        owner: str,
        captures: dict[str, None],
        scope: Mapping[str, str] | None,
        depth: int,
    ) -> AttributeProto:
        """A copy that stands alone: a part of a parsed message would keep the whole message in memory."""
        kind = attribute.type
        if kind in _NESTED:
            require_text(attribute.name)
            graphs = [self._body(body, captures, scope or {}, depth + 1) for body in bodies([attribute])]
            if kind == AttributeProto.GRAPH:
                return AttributeProto(name=attribute.name, type=kind, g=graphs[0])
            return AttributeProto(name=attribute.name, type=kind, graphs=graphs)
        if kind in _LISTS and len(getattr(attribute, _LISTS[kind])) > _LONGEST_SHARED_LIST:
            require_text(attribute.name)
            return deepcopy(attribute)
        key = attribute.SerializeToString()
        copy = self._attributes.get(key)
        if copy is None:
            require_text(attribute.name)
            if kind == AttributeProto.UNDEFINED or attribute.ref_attr_name:
                raise ModelError(f"attribute {attribute.name!r} of node {owner!r} has no value. {_AGAIN}")
            copy = self._attributes[key] = AttributeProto.FromString(key)
            for tensor in [copy.t] if kind == AttributeProto.TENSOR else copy.tensors:
                array = self._tensors.dense(tensor, f"{owner}.{attribute.name}")
                tensor.CopyFrom(onnx.numpy_helper.from_array(array))
        return copy

    def _body(
        self, graph: onnx.GraphProto, captures: dict[str, None], outer: Mapping[str, str], depth: int
    ) -> onnx.GraphProto:
        check_nesting(depth)
        defined = defined_names(graph)
        require_text(*defined, *(value.name for value in graph.output))
        own = {name: self._names.fresh(name) for name in defined}
        scope = {**outer, **own}
        constants = {own[name]: array for name, array in self.initializers(graph).items()}
        inputs = [value for value in graph.input if own.get(value.name) not in constants]
        operations = self.operations(graph.node, constants, scope, depth)
        body = onnx.GraphProto(name=text(graph.name) or "body", input=inputs, output=graph.output)
        body.value_info.extend(value for value in graph.value_info if value.name in own)
        for value in (*body.input, *body.output, *body.value_info):
            value.name = scope.get(value.name, value.name)
        local = set(own.values())
        # Engines insist that a body's outputs come from its own nodes or inputs.
        for value in body.output:
            if value.name not in local or value.name in constants:
                alias = self._names.fresh(value.name)
                operations.append(Operation(f"{alias}/identity", "Identity", (value.name,), (alias,)))
                local.add(alias)
                value.name = alias
        free = dict.fromkeys(name for each in operations for name in each.reads if name not in local)
        given = [*(value.name for value in body.input), *constants, *free]
        body.node.extend(operation.to_proto() for operation in sort_operations(operations, given))
        captures.update(free)
        read = {name for operation in operations for name in operation.reads}
        for name, array in constants.items():
            if name in read and array.nbytes >= _HOISTED_BYTES:
                self.hoisted[name] = array
                captures[name] = None
            elif name in read:
                body.initializer.append(onnx.numpy_helper.from_array(array, name))
        return body


def read_body(
    graph: onnx.GraphProto, prefix: str, names: Names
) -> tuple[list[Operation], dict[str, np.ndarray]]:
    """The operations and constants of a body that `NodeReader` wrote, with operation names under `prefix`."""
    constants = NodeReader(TensorReader(), ()).initializers(graph)
    operations = []
    for node in graph.node:
        operation = Operation(
            names.fresh(f"{prefix}/{node.name}"),
            node.op_type,
            tuple(node.input),
            tuple(node.output),
            tuple(node.attribute),
            node.domain,
        )
        operations.append(
            replace(operation, captures=_captures(node)) if bodies(node.attribute) else operation
        )
    return operations, constants


def sort_operations(operations: Sequence[Operation], given: Collection[str]) -> Sequence[Operation]:
    """The operations in an order in which they can run, as close to the given order as possible."""
    written: set[str] = set()
    for name in given:
        if name in written:
            raise ModelError(f"the value {name!r} is defined twice among inputs and constants. {_AGAIN}")
        written.add(name)
    in_order = True
    for operation in operations:
        in_order = in_order and written.issuperset(operation.reads)
        for name in operation.writes:
            if name in written:
                raise _written_twice(name, operation.name)
            written.add(name)
    if in_order:
        return operations

    writers = {name: index for index, operation in enumerate(operations) for name in operation.writes}
    waiting = [0] * len(operations)
    followers: list[list[int]] = [[] for _ in operations]
    for index, operation in enumerate(operations):
        for name in operation.reads:
            if name not in written:
                raise ModelError(
                    f"node {operation.name!r} reads {name!r}, which is undefined: no input, initialiser or "
                    f"node provides it. {_AGAIN}"
                )
            if name in writers:
                waiting[index] += 1
                followers[writers[name]].append(index)
    ready = [index for index, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(operations[index])
        for follower in followers[index]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    if len(ordered) < len(operations):
        raise _cycle(operations, writers, waiting)
    return ordered


def require_text(*names: str | bytes) -> None:
    """Protobuf hands back bytes for a name that is not UTF-8, and no engine could be given it."""
    for name in names:
        if isinstance(name, bytes):
            raise ModelError(f"the name {name!r} is not UTF-8 text, so the model is damaged. {_AGAIN}")


def text(value: str | bytes) -> str:
    """Text that only describes, where a bad byte is no reason to refuse the model."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _operation_names(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    names = [text(node.name) for node in nodes]
    taken = Names(names)
    seen = {""}
    for index, name in enumerate(names):
        if name in seen:
            names[index] = taken.fresh(f"{text(nodes[index].op_type).lower()}_{index}")
        seen.add(name)
    return names


def _captures(node: onnx.NodeProto) -> tuple[str, ...]:
    free: dict[str, None] = {}
    for body in bodies(node.attribute):
        local = {"", *defined_names(body)}
        for inner in body.node:
            free.update((name, None) for name in (*inner.input, *_captures(inner)) if name not in local)
    return tuple(free)


def _written_twice(value: str, node: str) -> ModelError:
    return ModelError(f"the value {value!r} is written twice, once by node {node!r}. {_AGAIN}")


def _cycle(operations: Sequence[Operation], writers: Mapping[str, int], waiting: Sequence[int]) -> ModelError:
    # Each operation that still waits does so for another, so walking backwards must come round.
    index = next(index for index, count in enumerate(waiting) if count)
    path: dict[int, None] = {}
    while index not in path:
        path[index] = None
        index = next(
            writers[name] for name in operations[index].reads if name in writers and waiting[writers[name]]
        )
    walked = list(path)
    names = [repr(operations[step].name) for step in reversed(walked[walked.index(index) :])]
    shown = names if len(names) <= 8 else [*names[:8], "..."]
    return ModelError(f"the graph has a cycle: {' -> '.join([*shown, names[0]])}. Use a Loop for feedback.")
