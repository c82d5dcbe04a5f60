"""An executable with buffers of its own, which runs on host arrays whatever its memory space."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trivium.graph.model import Model
from trivium.providers.interface import Device, Executable, HostExecutable, Provider


class Bound:
    def __init__(self, provider: Provider, device: Device, model: Model, executable: Executable) -> None:
        self._executable = executable
        self._arrays: Sequence[Any] = ()
        if not isinstance(executable, HostExecutable):
            self._memory = provider.memory(device)
            self._inputs = [self._memory.allocate(model.types[name]) for name in model.inputs]
            self._outputs = [self._memory.allocate(model.types[name]) for name in model.outputs]
            self._launch = executable.bind(self._inputs, self._outputs)

    def run(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """One whole request, copies included."""
        self._arrays = arrays
        if isinstance(self._executable, HostExecutable):
            return self._executable.run(arrays)
        for array, buffer in zip(arrays, self._inputs, strict=True):
            self._memory.upload(array, buffer)
        self._launch()
        return self._memory.download_all(self._outputs)

    def repeat(self, times: int = 1) -> None:
        """Compute the last request again and wait for it, with no copies."""
        if isinstance(self._executable, HostExecutable):
            for _ in range(times):
                self._executable.run(self._arrays)
            return
        for _ in range(times):
            self._launch()
        self._memory.synchronize()
