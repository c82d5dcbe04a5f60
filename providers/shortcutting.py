"""Lets a CPU engine take the graph's shortcuts as options, such as `winograd=on`."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from trivium.graph.errors import UnsupportedError
from trivium.graph.model import Model
from trivium.graph.passes import shortcuts
from trivium.graph.weights import check_unchanged
from trivium.providers.interface import Effort, HostExecutable, Settings, Store

Options = tuple[tuple[str, str], ...]
Compile = Callable[[Model, Settings, Effort], HostExecutable]


def applicable(model: Model, names: Collection[str]) -> Options:
    """The options for those of these shortcuts that would change the model."""
    return tuple((name, "on") for name in shortcuts.apply(model, names)[1])


def compile_with(compile: Compile, model: Model, settings: Settings, effort: Effort) -> HostExecutable:
    """`compile` gets the rewritten model, and the options that are not shortcuts."""
    asked = {name: value for name, value in settings.options if name in shortcuts.NAMES}
    for name, value in asked.items():
        if value not in ("on", "off"):
            raise UnsupportedError(f"the option {name} is {value!r}; expected 'on' or 'off'.")
    own = dataclasses.replace(settings, options=tuple(x for x in settings.options if x[0] not in asked))
    rewritten, taken = shortcuts.apply(model, [name for name, value in asked.items() if value == "on"])
    if not taken:
        return compile(model, own, effort)
    suffix = f" {shortcuts.VERSION} {' '.join(taken)}"
    fast = compile(rewritten, own, dataclasses.replace(effort, key=effort.key and effort.key + suffix))

    def compile_plain() -> HostExecutable:
        check_unchanged(model)
        return compile(model, own, Effort())

    return _Guarded(fast, suffix, None if shortcuts.ALWAYS_EQUAL.issuperset(taken) else compile_plain)


class _Guarded(HostExecutable):
    """Answers a request that has or gives a NaN or an infinity on the model as it came."""

    def __init__(
        self, fast: HostExecutable, suffix: str, compile_plain: Callable[[], HostExecutable] | None
    ) -> None:
        self._fast, self._suffix, self._compile_plain = fast, suffix, compile_plain
        self._plain: HostExecutable | None = None
        self._lock = threading.Lock()

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if self._compile_plain is None:
            return self._fast.run(inputs)
        # The inputs count too, since an activation may turn a NaN that has spread too far into a number.
        if all(map(_is_ordinary, inputs)) and all(map(_is_ordinary, outputs := self._fast.run(inputs))):
            return outputs
        with self._lock:
            plain = self._plain = self._plain or self._compile_plain()
        return plain.run(inputs)

    def remember(self, store: Store, key: str) -> None:
        self._fast.remember(store, key + self._suffix)


def _is_ordinary(value: Any) -> bool:
    """False for an empty float tensor too, whose sizes a Reshape could not infer."""
    if isinstance(value, list):
        return all(map(_is_ordinary, value))
    # The kind of bfloat16 and of most 8-bit floats is V.
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fV":
        return True
    return bool(value.size and np.isfinite(value).all())
