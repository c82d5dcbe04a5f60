"""Times each operation with OpenVINO's performance counters."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from trivium.graph.model import Model
from trivium.providers.attribution import EngineNode, attribute, tagged
from trivium.providers.interface import Device, Effort, Settings
from trivium.providers.openvino import engine
from trivium.providers.openvino.compiler import compile_model
from trivium.providers.openvino.execution import Request

_RUNS = 3


def time_operations(
    device: Device, model: Model, settings: Settings, inputs: Sequence[Any]
) -> dict[str, float]:
    single = dataclasses.replace(settings, concurrency=1)
    compiled = compile_model(device, tagged(model), single, Effort(), counters=True)
    try:
        request = Request(compiled)
        counts = []
        for _ in range(1 + _RUNS):
            request.run(inputs)
            counts.append(
                {x.node_name: x.real_time.total_seconds() for x in request.engine_request.profiling_info}
            )
        layers = compiled.model.get_runtime_model().get_ordered_ops()
    except Exception as error:
        raise engine.translate(error, device, running=True) from error
    positions = {layer.get_friendly_name(): position for position, layer in enumerate(layers)}
    nodes = []
    for layer in layers:
        name, information = layer.get_friendly_name(), layer.get_rt_info()
        # The counters are running means, and the first run, which prepares the kernels, is taken out.
        first, mean = counts[0].get(name, 0.0), counts[-1].get(name, 0.0)
        seconds = min(mean, max(((1 + _RUNS) * mean - first) / _RUNS, 0.0))
        is_work = information["layerType"].astype(str) not in (
            "Reorder",
            "Const",
            "Input",
            "Output",
            "reorder",
        )
        # A node that only prepares a MatMul's weights bears its name, and takes no time.
        labels = f"{information['originalLayersNames'].astype(str)} {name}" if is_work and mean else ""
        sources = tuple(positions[value.get_node().get_friendly_name()] for value in layer.input_values())
        nodes.append(EngineNode(seconds, labels, sources))
    return attribute(model, nodes)
