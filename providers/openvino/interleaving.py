"""Gives OpenVINO its own DepthToSpace for signals, which ONNX can write only as three copies."""

from __future__ import annotations

import importlib
from functools import cache

from trivium.graph.model import Model, Operation
from trivium.graph.passes.shortcuts.sketch import Sketch
from trivium.providers.openvino import engine

_OPERATOR = "TriviumInterleave"


def with_native_interleaving(model: Model) -> Model:
    """Replaces (batch, phases × channels, length) to (batch, channels, length × phases)."""
    if not any(_phases(model, operation) for operation in model.operations):
        return model
    _register()
    sketch = Sketch(model)

    def replacement(operation: Operation) -> str | None:
        found = _phases(model, operation)
        return found and sketch.add(_OPERATOR, found[0], block_size=found[1])

    return sketch.rewrite(replacement)


def _phases(model: Model, last: Operation) -> tuple[str, int] | None:
    """The value that this operation finishes interleaving, and its number of phases."""
    reshape = model.producers.get(last.inputs[0]) if _swaps_axes(last) else None
    if reshape is None or (reshape.domain, reshape.op_type) != ("", "Reshape") or len(reshape.inputs) < 2:
        return None
    first, sizes = model.producers.get(reshape.inputs[0]), model.constants.get(reshape.inputs[1])
    if first is None or sizes is None or not _swaps_axes(first) or sizes.tolist()[:2] != [0, -1]:
        return None
    shape, channels = model.types[first.inputs[0]].shape, int(sizes[-1])
    if not shape or not isinstance(shape[1], int) or not 0 < channels <= shape[1] or shape[1] % channels:
        return None
    return first.inputs[0], shape[1] // channels


def _swaps_axes(operation: Operation) -> bool:
    is_transpose = (operation.domain, operation.op_type) == ("", "Transpose")
    return is_transpose and operation.attributes.get("perm") == [0, 2, 1]


@cache
def _register() -> None:
    core = engine.core()
    extension = importlib.import_module("openvino.frontend.onnx").OpExtension
    core.add_extension(extension("opset3::DepthToSpace", _OPERATOR, {}, {"mode": "blocks_first"}))
