"""Opens an onnxruntime session on a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np

from trivium.graph.errors import UnsupportedError
from trivium.graph.model import Model
from trivium.graph.passes import shortcuts
from trivium.graph.weights import release_pages
from trivium.providers import handover
from trivium.providers.interface import Device, Settings
from trivium.providers.native_output import captured_stderr
from trivium.providers.onnxruntime import engine

_FATAL = 4
_OLDEST_ENGINE_OPSETS = {"": 28, "ai.onnx.ml": 5}
_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_FUSIONS = {"skip_norm": "SkipLayerNormFusion", "gemm": "MatMulAddFusion"}

PROBE = Settings(threads=1, options=(("optimization", "none"),))
"""The cheapest way to learn whether a model loads."""


def opset_limits(model: Model) -> Mapping[str, int]:
    """The newest opsets to declare. Asks the engine only about a model that may be too new for it."""
    if all(model.opsets.get(domain, 0) <= limit for domain, limit in _OLDEST_ENGINE_OPSETS.items()):
        return _OLDEST_ENGINE_OPSETS
    return _engine_opsets()


@cache
def _engine_opsets() -> Mapping[str, int]:
    schemas = engine.load().capi._pybind_state.get_all_operator_schema()
    return {
        domain: max(schema.since_version for schema in schemas if schema.domain == domain)
        for domain in _OLDEST_ENGINE_OPSETS
    }


def session_options(device: Device, settings: Settings) -> Any:
    onnxruntime = engine.load()
    choices = dict(settings.options)
    level = _LEVELS.get(choices.pop("optimization", "all"))
    spinning = choices.pop("spinning", "off")
    fusions = [choices.pop(name, "on") for name in _FUSIONS]
    if (
        level is None
        or not {spinning, *fusions} <= {"on", "off"}
        or choices
        or settings.precision not in (None, *device.precisions)
    ):
        raise UnsupportedError(
            f"{device.id} does not take {settings}. It computes in {device.precisions[0]}; its options are "
            f"optimization ({', '.join(_LEVELS)}) and, each on or off, spinning, {', '.join(_FUSIONS)} "
            f"and on the CPU {', '.join(shortcuts.NAMES)}."
        )
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    if settings.threads is not None:
        options.intra_op_num_threads = settings.threads
    elif settings.concurrency > 1:
        import psutil

        # Each caller's thread computes too, and the pool is shared between them.
        cores = psutil.cpu_count(logical=False) or 1
        options.intra_op_num_threads = max(1, cores - settings.concurrency + 1)
    if spinning == "off":
        # Threads that spin after a run starve whichever subgraph comes next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def unwanted_fusions(settings: Settings) -> list[str]:
    return [_FUSIONS[name] for name, value in settings.options if name in _FUSIONS and value == "off"]


def open_session(
    device: Device, model: Model, options: Any, unwanted: Sequence[str] = (), *, cpu_fallback: bool = False
) -> Any:
    """A session that has its own copy of the weights. Raises the engine's exceptions."""
    files: dict[str, np.ndarray] = {}

    def locate(data: np.ndarray) -> tuple[str, int]:
        name = f"weight{len(files)}"
        files[name] = data
        return name, 0

    serialized = handover.serialize(model, locate, opset_limits(model))
    if files:
        buffers = list(files.values())
        options.add_external_initializers_from_files_in_memory(
            list(files), buffers, [buffer.nbytes for buffer in buffers]
        )
    providers: list[Any] | None = ["CPUExecutionProvider"]
    if device.id != engine.CPU:
        from trivium.providers.onnxruntime.accelerators import attach

        providers = attach(device, options)
        if not cpu_fallback:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    # It drops an Expand that shrinks an axis from 1 to 0, as if that changed nothing.
    has_empty = any(0 in (type.shape or ()) for type in model.types.values())
    disabled = [*unwanted, *["ExpandElimination"] * has_empty]
    # Users replace `onnxruntime.InferenceSession` with Trivium's.
    create = engine.load().capi.onnxruntime_inference_collection.InferenceSession
    # Dawn prints warnings about a software adapter's limits.
    with captured_stderr() if device.emulated else nullcontext():
        session = create(serialized, options, providers, enable_fallback=False, disabled_optimizers=disabled)
    wanted = dict(device.capabilities).get("execution_provider")
    if wanted is not None and wanted not in session.get_providers():
        raise RuntimeError(f"{wanted} did not start; its libraries or its driver may be missing")
    # The wrapper keeps the protobuf for a fallback that is switched off.
    session._model_bytes = None
    release_pages(model)
    return session
