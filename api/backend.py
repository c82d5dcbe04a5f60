"""The `onnx.backend` interface. Keywords are those of `trivium.compile`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.backend.base
import onnx.defs
import onnx.helper

from trivium import context
from trivium.compiled import Graph, scheduler_of
from trivium.graph.errors import DataError, DeviceError, ModelError
from trivium.graph.model import ValueType
from trivium.graph.onnx.load import load
from trivium.graph.onnx.types import type_proto

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(onnx.backend.base.BackendRep):
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._outputs = onnx.backend.base.namedtupledict("Outputs", list(scheduler_of(graph).model.outputs))

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, a list in the model's order, or one array; gives the outputs by position or name."""
        if not isinstance(inputs, Mapping):
            values = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
            names = list(self.graph.inputs)
            if len(values) != len(names):
                raise DataError(f"got {len(values)} inputs; the model expects {len(names)}: {names}.")
            inputs = dict(zip(names, values, strict=True))
        outputs = self.graph.run(inputs)
        return self._outputs(*(outputs[name] for name in scheduler_of(self.graph).model.outputs))


def supports_device(device: str) -> bool:
    """`"CPU"` stands for the host: the plan may use any device of this machine."""
    return device.partition(":")[0] == "CPU"


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether the model loads. `prepare` gives the cause if it does not."""
    try:
        load(model)
    except ModelError:
        return False
    return supports_device(device)


def prepare(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> _Prepared:
    if not supports_device(device):
        raise DeviceError(f"the backend takes the device 'CPU', not {device!r}. Choose with devices=['gpu'].")
    # onnx's test runner passes each test's tolerances on to the backend.
    options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
    return _Prepared(context.compile(model, **options))


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any] | Mapping[str, Any],
    device: str = "CPU",
    outputs_info: object = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Run one node, at `opset_version=` or else the newest. Its outputs' types are inferred."""
    names = [name for name in node.input if name]
    if not isinstance(inputs, Mapping):
        if len(inputs) != len(names):
            raise DataError(f"got {len(inputs)} inputs; the node expects {len(names)}: {names}.")
        inputs = dict(zip(names, inputs, strict=True))
    arrays = {name: np.asarray(value) for name, value in inputs.items()}
    graph = onnx.helper.make_graph(
        [node],
        node.op_type,
        [
            onnx.helper.make_value_info(name, type_proto(ValueType.of(array)))
            for name, array in arrays.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
    )
    opsets = {node.domain: 1, "": onnx.defs.onnx_opset_version()}
    opsets[node.domain] = kwargs.pop("opset_version", opsets[node.domain])
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    return run_model(onnx.helper.make_model(graph, opset_imports=imports), arrays, device, **kwargs)
