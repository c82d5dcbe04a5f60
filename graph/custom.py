"""Operators that the caller implements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from trivium.graph.errors import DataError


@dataclass(frozen=True)
class CustomOperator:
    """An operator given as a Python function, as WGSL, or both. It is placed like any other."""

    op_type: str
    _: KW_ONLY
    domain: str = "trivium.custom"
    function: Callable[..., Any] | None = None
    """Takes the input arrays, and the attributes as keywords; returns an array or a tuple of arrays."""
    wgsl: str | Callable[..., str] | None = None
    """A shader with entry point `main`, whose group 0 binds the inputs and then the outputs as storage
    buffers in C order; or a function that takes what `infer` takes and returns such a shader."""
    infer: Callable[..., Sequence[tuple[Sequence[int], Any]]] | None = None
    """Takes a `(shape, dtype)` for each input, and the attributes as keywords; returns a `(shape, dtype)`
    for each output. By default every output is like the first input."""
    workgroups: Callable[..., Sequence[int]] | None = None
    """Takes what `infer` takes and returns the dispatch size. By default there is one workgroup for each
    64 elements of the first output."""

    def __post_init__(self) -> None:
        if self.function is None and self.wgsl is None:
            raise DataError(
                f"custom operator {self.op_type!r} has no code. Give it function=, wgsl= or both."
            )
        if self.domain in ("", "ai.onnx"):
            raise DataError(f"custom operator {self.op_type!r} is in ONNX's own domain. Choose another.")
