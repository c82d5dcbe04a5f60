"""Times each operation with onnxruntime's profiler."""

from __future__ import annotations

import json
import logging
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from trivium.graph.errors import TriviumError
from trivium.graph.model import Model
from trivium.providers.attribution import EngineNode, attribute, tagged
from trivium.providers.interface import Device, Settings
from trivium.providers.onnxruntime import engine
from trivium.providers.onnxruntime.execution import with_bridged_outputs, wrap_session
from trivium.providers.onnxruntime.options import session_options, unwanted_rewrites
from trivium.providers.onnxruntime.session import open_session

logger = logging.getLogger(__name__)

_RUNS = 4
_SUFFIX = "_kernel_time"


def time_operations(
    device: Device, model: Model, settings: Settings, inputs: Sequence[Any]
) -> dict[str, float] | None:
    try:
        with tempfile.TemporaryDirectory(prefix="trivium-") as folder:
            graph, events = _profile(
                device, with_bridged_outputs(tagged(model)), settings, inputs, Path(folder)
            )
    except (OSError, json.JSONDecodeError) as error:
        logger.debug("onnxruntime's profile could not be written: %s", error)
        return None
    samples: dict[str, list[float]] = {}
    for event in events:
        if event.get("cat") == "Node" and event["name"].endswith(_SUFFIX):
            samples.setdefault(event["name"].removesuffix(_SUFFIX), []).append(event["dur"] * 1e-6)
    writers = {name: position for position, node in enumerate(graph.node) for name in node.output if name}
    nodes = [
        EngineNode(
            # The first run allocates. Nodes inside a body are counted in their owner's time.
            statistics.median(samples.get(node.name, ())[1:] or (0.0,)),
            "" if node.op_type.startswith("Reorder") else " ".join((node.name, *node.output)),
            tuple(writers[name] for name in node.input if name in writers),
        )
        for node in graph.node
    ]
    return attribute(model, nodes)


def _profile(
    device: Device, model: Model, settings: Settings, inputs: Sequence[Any], folder: Path
) -> tuple[onnx.GraphProto, list[dict[str, Any]]]:
    """The optimised graph, whose tensor names tell what was fused, and the profiler's events."""
    options = session_options(device, settings)
    options.enable_profiling = True
    options.profile_file_prefix = str(folder / "profile")
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    try:
        session = open_session(model, options, unwanted_rewrites(settings))
    except TriviumError:
        raise
    except Exception as error:
        raise engine.translate(error, device.id, running=False) from error
    try:
        executable = wrap_session(device, model, session)
        for _ in range(_RUNS):
            executable.run(inputs)
    finally:
        profile = Path(session.end_profiling())
    graph = onnx.load(folder / "optimized.onnx", load_external_data=False).graph
    return graph, json.loads(profile.read_text(encoding="utf-8", errors="replace"), strict=False)
