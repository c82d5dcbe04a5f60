"""Opens an onnxruntime session on a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from trivium.graph.model import Model
from trivium.graph.weights import releasing_pages
from trivium.providers import handover
from trivium.providers.onnxruntime import engine
from trivium.providers.onnxruntime.exactness import misfiring_rewrites
from trivium.providers.onnxruntime.options import AS_WRITTEN

_CPU = ("CPUExecutionProvider",)
_OLDEST_ENGINE_OPSETS = {"": 25, "ai.onnx.ml": 5}

PROBE = dataclasses.replace(AS_WRITTEN, threads=1)
"""The cheapest way to learn whether a model loads."""


def opset_limits(model: Model) -> Mapping[str, int]:
    """The newest opsets to declare. Asks the engine only about a model that may be too new for it."""
    if all(model.opsets.get(domain, 0) <= limit for domain, limit in _OLDEST_ENGINE_OPSETS.items()):
        return _OLDEST_ENGINE_OPSETS
    return _engine_opsets()


@cache
def _engine_opsets() -> Mapping[str, int]:
    schemas = engine.load().capi.onnxruntime_pybind11_state.get_all_operator_schema()
    return {
        domain: max(schema.since_version for schema in schemas if schema.domain == domain)
        for domain in _OLDEST_ENGINE_OPSETS
    }


def open_session(
    model: Model, options: Any, unwanted: Sequence[str] = (), providers: Sequence[Any] | None = _CPU
) -> Any:
    """A session that has its own copy of the weights. Raises the engine's exceptions."""
    files: dict[str, np.ndarray] = {}

    def locate(data: np.ndarray) -> tuple[str, int]:
        name = f"weight{len(files)}"
        files[name] = data
        return name, 0

    serialized = handover.serialize(_without_shared_names(model), locate, opset_limits(model))
    if files:
        buffers = list(files.values())
        options.add_external_initializers_from_files_in_memory(
            list(files), buffers, [buffer.nbytes for buffer in buffers]
        )
    disabled = [*unwanted, *misfiring_rewrites(model)]
    create = engine.session_class()
    with releasing_pages(model):
        session = create(serialized, options, providers, enable_fallback=False, disabled_optimizers=disabled)
    # The wrapper keeps the protobuf for a fallback that is switched off.
    session._model_bytes = None
    return session


def _without_shared_names(model: Model) -> Model:
    """onnxruntime takes two dimensions of one name to be equal, and plans its buffers and rewrites by that.

    Exporters reuse names freely. So each input's dimensions get names of their own, and the rest get none.
    """
    types = dict(model.types)
    positions = {name: position for position, name in enumerate(model.inputs)}
    for name, type in model.types.items():
        if type.shape and not type.is_static:
            own = f"input{positions[name]}_" if name in positions else None
            sizes = (x if isinstance(x, int) else own and f"{own}{axis}" for axis, x in enumerate(type.shape))
            types[name] = dataclasses.replace(type, shape=tuple(sizes))
    return dataclasses.replace(model, types=types)
