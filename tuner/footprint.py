"""Tells from shapes alone whether running a model could exhaust memory or never end."""

from __future__ import annotations

from trivium.graph import limits
from trivium.graph.errors import DeviceError, ModelError
from trivium.graph.model import Model, Operation
from trivium.graph.operators import nested_graphs
from trivium.profiles.machine import memory_capacity

_MOST_EDGE_BYTES, _MOST_INNER_BYTES = 128 * limits.MIB, 512 * limits.MIB
"""What a run on made-up inputs may hold beyond the weights' size: at its edges, and in one tensor."""
_MOST_TRIPS = 10_000


def largest_bytes(model: Model) -> int:
    """The size of the largest tensor that the model computes, counting open dimensions as 1."""
    return max((model.types[name].nbytes for name in model.producers), default=0)


def check_growth(model: Model) -> None:
    """Refuse a tensor out of all proportion to the model's weights and inputs."""
    given = model.weight_bytes + sum(model.types[name].nbytes for name in model.inputs)
    if largest_bytes(model) > limits.COMPUTED_CONSTANT_BYTES + limits.GROWTH * given:
        raise ModelError(
            f"{_describe_largest(model)} from {given:,} bytes of weights and inputs. "
            "A size in the file is probably damaged: export the model again."
        )


def check_capacity(model: Model) -> None:
    """Refuse a run that would get the process killed."""
    if (size := largest_bytes(model)) > _MOST_INNER_BYTES and size > (capacity := memory_capacity()):
        raise DeviceError(
            f"{_describe_largest(model)}, but this machine has {capacity / 1e9:,.1f} GB of memory. "
            "Use smaller inputs."
        )


def why_not_unasked(model: Model) -> str | None:
    """Why the model should not be run before the caller gives it inputs, if that is so."""
    edges = sum(model.types[name].nbytes for name in (*model.inputs, *model.outputs))
    if max(edges - _MOST_EDGE_BYTES, largest_bytes(model) - _MOST_INNER_BYTES) > model.weight_bytes:
        return "its tensors are large"
    if endless := next((each for each in model.operations if _may_not_end(each, model)), None):
        return f"{endless.name!r} might loop for ever on them"
    return None


def _may_not_end(operation: Operation, model: Model) -> bool:
    bodies = nested_graphs(operation.attribute_protos)
    if any(node.op_type == "Loop" for body in bodies for node in body.node):
        return True
    if operation.op_type != "Loop" or operation.domain or operation.inputs[0] in model.inputs:
        return False
    trips = model.constants.get(operation.inputs[0])
    return trips is None or bool((trips > _MOST_TRIPS).any())


def _describe_largest(model: Model) -> str:
    name = max(model.producers, key=lambda name: model.types[name].nbytes)
    type = model.types[name]
    gigabytes = type.nbytes // 10**9
    return f"{model.producers[name].name!r} would compute {name!r}, a {type} of {gigabytes:,} GB"
