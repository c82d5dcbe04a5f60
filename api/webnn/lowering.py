"""Turns the operations behind a builder's outputs into a model of ONNX operators."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from trivium.graph.builder import ModelBuilder
from trivium.graph.custom import CustomOperator
from trivium.graph.model import Model, Operation, ValueType
from trivium.graph.names import Names
from trivium.webnn.emitter import OPSET, Emitter, Node, Value, inverse
from trivium.webnn.operand import Operand, Step

if TYPE_CHECKING:
    from trivium.webnn.storage import Storage

_GLUE = {"Cast", "Reshape", "Transpose"}
"""Nodes that only adapt an operation's operands or result."""


@dataclass(frozen=True)
class Origin:
    """One WebNN operation, and the ONNX nodes that it became."""

    operator: str
    nodes: tuple[str, ...]
    """The node that does the real work comes first. A rearrangement that cancels out has none."""
    neighbours: tuple[str, ...]
    """The operations that read its results, and then those that it reads."""
    constant: bool
    """Whether it depends on no input."""


@dataclass(frozen=True)
class Lowered:
    model: Model
    origins: Mapping[str, Origin]
    """By operation name, in the order of the calls."""
    outputs: Mapping[str, str]
    """The model's name for each output. It differs where WebNN lets an output share an input's name."""
    resident: Mapping[str, Storage]
    """Constants that are in a device's memory already. To the model they are inputs."""


def lower(
    outputs: Mapping[str, Operand], declared: Sequence[str], fetch: Callable[[Storage], np.ndarray | None]
) -> Lowered:
    """`declared` orders the inputs. `fetch` gives a constant tensor's data, or `None` to leave it be."""
    steps = _steps_behind(outputs.values())
    emit = Emitter()
    results: dict[Step, Sequence[Value]] = {}
    leaves: dict[Operand, Value] = {}
    owners: dict[Node, Step] = {}

    def value_of(operand: Operand) -> Value:
        source = operand._source
        if isinstance(source, Step):
            return results[source][operand._position]
        if operand not in leaves:
            array = (
                None
                if isinstance(source, str)
                else source
                if isinstance(source, np.ndarray)
                else fetch(source)
            )
            leaves[operand] = Value(operand.shape, np.dtype(operand.data_type), array)
        return leaves[operand]

    for step in steps:
        first = len(emit.nodes)
        results[step] = _lower_step(emit, step, [operand and value_of(operand) for operand in step.operands])
        owners.update(dict.fromkeys(emit.nodes[first:], step))

    fed = {operand._source: value for operand, value in leaves.items() if isinstance(operand._source, str)}
    names = {fed[name]: name for name in declared if name in fed}
    inputs = list(names.values())
    value_names = Names([*inputs, *outputs], first_number=2)
    output_names = {name: value_names.fresh(name) if name in fed else name for name in outputs}
    for name, operand in outputs.items():
        value = value_of(operand)
        if value.node is None or value in names:  # An ONNX value has one name.
            value = emit.node("Identity", value)
            owners[emit.nodes[-1]] = operand._source  # pyright: ignore[reportArgumentType]
        names[value] = output_names[name]

    nodes = _needed(emit.nodes, names)
    resident: dict[str, Storage] = {}
    for operand, value in leaves.items():
        if value.array is None and value not in names:
            names[value] = value_names.fresh("constant")
            resident[names[value]] = operand._source  # pyright: ignore[reportArgumentType]
    node_names, origins = _name_operations(steps, nodes, owners)
    operations = [_operation(node, node_names[node], names, value_names) for node in nodes]
    builder = ModelBuilder(opset=OPSET)
    for value, name in names.items():
        if value.array is not None:
            builder.constant(value.array, name)
        elif value.node is None:
            builder.input(name, value.shape, value.dtype)
    for node, operation in zip(nodes, operations, strict=True):
        builder.append(operation, [ValueType(value.dtype, value.shape) for value in node.outputs])
    model = builder.build(*output_names.values(), infer=False)
    model = replace(model, custom_operators=_custom_operators(nodes))
    return Lowered(model, origins, output_names, resident)


def _steps_behind(operands: Iterable[Operand]) -> list[Step]:
    found: set[Step] = set()
    waiting: list[Operand | None] = list(operands)
    while waiting:
        operand = waiting.pop()
        if operand and isinstance(step := operand._source, Step) and step not in found:
            found.add(step)
            waiting += step.operands
    return sorted(found, key=lambda step: step.number)


def _lower_step(emit: Emitter, step: Step, values: list[Value | None]) -> Sequence[Value]:
    recipe = step.recipe
    order = _shared_order(values, len(recipe.outputs[0].shape)) if recipe.elementwise else None
    if order:
        values = [value and _before_transpose(emit, value, order) for value in values]
    made = recipe.lower(emit, *values, **recipe.options)
    made = [made] if isinstance(made, Value) else made[: len(recipe.outputs)]
    return [emit.transpose(value, order) for value in made] if order else made


def _shared_order(values: Sequence[Value | None], rank: int) -> tuple[int, ...] | None:
    """The transpose that made every operand that is neither constant nor a scalar, if there is one.

    An elementwise operation moves ahead of it, where it can fuse with the convolution that it follows and
    lets the transpose cancel against the next convolution's.
    """
    sources = [value.transposed_from() for value in values if value and value.array is None and value.rank]
    orders = {source and source[1] for source in sources}
    order = orders.pop() if len(orders) == 1 else None
    return order if order and len(order) == rank else None


def _before_transpose(emit: Emitter, value: Value, order: Sequence[int]) -> Value:
    if not value.rank:
        return value
    if value.array is None:
        return emit.transpose(value, inverse(order))
    padded = value.array.reshape((1,) * (len(order) - value.rank) + value.shape)
    return emit.constant(np.ascontiguousarray(padded.transpose(inverse(order))))


def _custom_operators(nodes: Sequence[Node]) -> dict[tuple[str, str], CustomOperator]:
    found: dict[tuple[str, str], CustomOperator] = {}
    for operator in (node.custom for node in nodes if node.custom):
        if found.setdefault((operator.domain, operator.op_type), operator) != operator:
            raise TypeError(f"two different custom operators are named {operator.op_type!r}. Rename one.")
    return found


def _needed(nodes: Sequence[Node], wanted: Iterable[Value]) -> list[Node]:
    live = {value.node for value in wanted}
    for node in reversed(nodes):
        if node in live:
            live.update(value.node for value in node.inputs if value)
    return [node for node in nodes if node in live]


def _name_operations(
    steps: Sequence[Step], nodes: Sequence[Node], owners: Mapping[Node, Step]
) -> tuple[dict[Node, str], dict[str, Origin]]:
    # The first use of each label keeps it as it is; repeats and made-up names give way.
    first_uses = {step.recipe.label: step for step in reversed(steps) if step.recipe.label}
    names = Names(first_uses, first_number=2)
    step_names = {step: label for label, step in first_uses.items()}
    parts: dict[Step, list[Node]] = {step: [] for step in steps}
    readers: dict[Step, list[str]] = {step: [] for step in steps}
    writers: dict[Step, list[str]] = {step: [] for step in steps}
    variable: set[Step] = set()
    for step in steps:
        if step not in step_names:
            step_names[step] = names.fresh(step.recipe.label or f"{step.recipe.operator}_{step.number}")
        for source in (operand._source for operand in step.operands if operand):
            if isinstance(source, Step):
                readers[source].append(step_names[step])
                writers[step].append(step_names[source])
            if isinstance(source, str) or (isinstance(source, Step) and source in variable):
                variable.add(step)
    for node in nodes:
        parts[owners[node]].append(node)
    node_names: dict[Node, str] = {}
    origins: dict[str, Origin] = {}
    for step, own in parts.items():
        name = step_names[step]
        for number, node in enumerate(own, 1):
            node_names[node] = name if len(own) == 1 else names.fresh(f"{name}/{number}")
        by_weight = sorted(own, key=lambda node: node.op_type not in _GLUE)[::-1]
        own_names = tuple(node_names[node] for node in by_weight)
        origins[name] = Origin(
            step.recipe.operator, own_names, (*readers[step], *writers[step]), step not in variable
        )
    return node_names, origins


def _operation(node: Node, name: str, names: dict[Value, str], free: Names) -> Operation:
    for position, value in enumerate(node.inputs):
        if value and value not in names:
            names[value] = free.fresh(f"{name}:input{position}")
    for position, value in enumerate(node.outputs):
        if value not in names:
            names[value] = free.fresh(f"{name}:{position}")
    inputs = [names[value] if value else "" for value in node.inputs]
    operation = Operation.make(
        name, node.op_type, inputs, [names[value] for value in node.outputs], **node.attributes
    )
    return replace(operation, domain=node.custom.domain) if node.custom else operation
