"""Operations that onnxruntime loads, and then fails on or computes wrongly."""

from __future__ import annotations

from trivium.graph.model import Model, Operation


def known_fault(model: Model, operation: Operation) -> str | None:
    return None
