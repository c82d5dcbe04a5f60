"""Run one neural network across CPU, GPU and NPU. The names in `__all__` are the public interface."""

import importlib
import logging
import os
from typing import TYPE_CHECKING, Any

from trivium.graph.errors import DataError, DeviceError, ModelError, TriviumError, UnsupportedError

if TYPE_CHECKING:
    from trivium.cluster.distributed import DistributedGraph, distribute
    from trivium.compiled import Graph
    from trivium.context import Context, compile, create_context, devices
    from trivium.graph.custom import CustomOperator
    from trivium.onnxruntime.session import InferenceSession
    from trivium.onnxruntime.swap import replace_onnxruntime
    from trivium.streams import Stream
    from trivium.webnn.builder import GraphBuilder, Operand
    from trivium.webnn.tensor import Tensor

__all__ = [
    "Context",
    "CustomOperator",
    "DataError",
    "DeviceError",
    "DistributedGraph",
    "Graph",
    "GraphBuilder",
    "InferenceSession",
    "ModelError",
    "Operand",
    "Stream",
    "Tensor",
    "TriviumError",
    "UnsupportedError",
    "compile",
    "create_context",
    "devices",
    "distribute",
    "replace_onnxruntime",
]

# Loaded on first use, so that importing the package costs nothing.
_HOMES = {
    "Context": "trivium.context",
    "CustomOperator": "trivium.graph.custom",
    "DistributedGraph": "trivium.cluster.distributed",
    "Graph": "trivium.compiled",
    "InferenceSession": "trivium.onnxruntime.session",
    "GraphBuilder": "trivium.webnn.builder",
    "Operand": "trivium.webnn.operand",
    "Stream": "trivium.streams",
    "Tensor": "trivium.webnn.tensor",
    "compile": "trivium.context",
    "create_context": "trivium.context",
    "devices": "trivium.context",
    "distribute": "trivium.cluster.distributed",
    "replace_onnxruntime": "trivium.onnxruntime.swap",
}


def __getattr__(name: str) -> Any:
    if name == "backend":
        return importlib.import_module("trivium.backend")
    if name not in _HOMES:
        raise AttributeError(f"module 'trivium' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _start_log(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s"))
    logger = logging.getLogger(__name__)
    logger.addHandler(handler)
    logger.setLevel(logging.getLevelNamesMapping().get(level.upper(), logging.INFO))


if os.environ.get("TRIVIUM_LOG", "0") not in ("", "0"):
    _start_log(os.environ["TRIVIUM_LOG"])
