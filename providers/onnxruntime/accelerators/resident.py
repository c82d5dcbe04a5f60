"""Keeps tensors on a CUDA or WebGPU device between subgraphs and between steps, at any shape."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from trivium.graph.errors import DataError, DeviceError
from trivium.graph.model import Model, ValueType
from trivium.providers.interface import Device, DeviceExecutable, Launch, Memory, Store
from trivium.providers.onnxruntime import engine
from trivium.providers.onnxruntime.accelerators.vendors import WEBGPU, name_of, vendor_of
from trivium.providers.onnxruntime.accelerators.webgpu_faults import EmptySumGuard
from trivium.providers.onnxruntime.execution import lacks_bridge, to_array, to_value
from trivium.providers.onnxruntime.turns import Turn, turn_for


class ValueBuffer:
    """Holds the latest value that was put in it. A value never changes: each launch allocates its outputs.

    An upload waits on the host for the launch that reads it, which may want it there: onnxruntime does
    shape arithmetic on the CPU.
    """

    def __init__(self, type: ValueType, turn: Turn) -> None:
        self.type, self._turn = type, turn
        self._holder: list[Any] = [None]

    @property
    def value(self) -> Any:
        """An array, or an `OrtValue` that is on the device unless numpy lacks its type."""
        if self._holder[0] is None:
            sizes = [size if isinstance(size, int) else 0 for size in self.type.shape or ()]
            self._holder[0] = np.zeros(sizes, self.type.dtype)
        return self._holder[0]

    @property
    def shape(self) -> tuple[int, ...]:
        value = self.value
        return value.shape if isinstance(value, np.ndarray) else tuple(value.shape())

    def replace(self, value: Any) -> None:
        previous, self._holder = self._holder, [value]
        self._turn.discard(previous)

    def __del__(self) -> None:
        self._turn.discard(self._holder)


class ValueMemory(Memory):
    def __init__(self, device: Device) -> None:
        self._device, self._turn = device, turn_for(device)

    def allocate(self, type: ValueType) -> ValueBuffer:
        if type.container or type.dtype == object:
            raise DataError(f"{self._device.id} cannot hold a {type}. Give it a numeric tensor.")
        return ValueBuffer(type, self._turn)

    def upload(self, array: np.ndarray, buffer: ValueBuffer) -> None:
        if buffer.type.is_static and ValueType.of(array) != buffer.type:
            raise DataError(f"a {ValueType.of(array)} array does not fit a {buffer.type} tensor.")
        buffer.replace(np.array(array, order="C"))

    def download(self, buffer: ValueBuffer) -> np.ndarray:
        with self._turn, self._translating():
            return _to_host(buffer.value, buffer.type)

    def shapes(self, buffers: Sequence[ValueBuffer]) -> list[tuple[int, ...]]:
        return [buffer.shape for buffer in buffers]

    def synchronize(self) -> None:
        """A CUDA run returns when it is done. WebGPU's work is only queued, and a read waits behind it."""
        if name_of(self._device) == WEBGPU:
            with self._turn, self._translating():
                engine.load().OrtValue.ortvalue_from_shape_and_type([1], np.float32, "webgpu").numpy()

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise DeviceError(
                f"{self._device.id} failed while copying: {engine.complaint(error)}. Use another device."
            ) from error


def _to_host(value: Any, type: ValueType) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value.copy()
    return to_array(value) if lacks_bridge(type) else value.numpy()


class ResidentExecutable(DeviceExecutable):
    def __init__(
        self,
        device: Device,
        model: Model,
        session: Any,
        turn: Turn,
        remember: Callable[[Store, str], None],
        guard: EmptySumGuard | None,
    ) -> None:
        self._device, self._holder, self._turn, self._remember = device.id, [session], turn, remember
        self._guard = guard
        home = vendor_of(name_of(device)).memory, int(dict(device.capabilities).get("device_id", 0))
        self._inputs = [(name, lacks_bridge(model.types[name])) for name in model.inputs]
        self._outputs = [
            (name, ("cpu", 0) if lacks_bridge(model.types[name]) else home) for name in model.outputs
        ]

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Launch:
        if not all(isinstance(buffer, ValueBuffer) for buffer in (*inputs, *outputs)):
            raise DataError(f"a tensor is not on {self._device}. Create it in the same context.")
        return _Launch(self, inputs, outputs)

    def run(self, inputs: Sequence[ValueBuffer], outputs: Sequence[ValueBuffer]) -> None:
        with self._turn:
            if self._guard:
                self._guard.check([buffer.shape for buffer in inputs])
            try:
                self._run(inputs, outputs)
            except Exception as error:
                # The traceback holds the binding, which may be freed only during a turn.
                raise engine.translate(error, self._device, running=True) from error.with_traceback(None)

    def _run(self, inputs: Sequence[ValueBuffer], outputs: Sequence[ValueBuffer]) -> None:
        session = self._holder[0]
        binding = session.io_binding()
        for (name, is_raw), buffer in zip(self._inputs, inputs, strict=True):
            if not isinstance(value := buffer.value, np.ndarray):
                binding.bind_ortvalue_input(name, value)
            elif is_raw:
                binding.bind_ortvalue_input(name, to_value(value))
            else:
                binding.bind_cpu_input(name, value)
        for name, home in self._outputs:
            binding.bind_output(name, *home)
        session.run_with_iobinding(binding, engine.RUN_OPTIONS.get())
        for buffer, value in zip(outputs, binding.get_outputs(), strict=True):
            buffer.replace(value)

    def remember(self, store: Store, key: str) -> None:
        with self._turn:
            self._remember(store, key)

    def __del__(self) -> None:
        self._turn.discard(self._holder)


class _Launch(Launch):
    def __init__(self, executable: ResidentExecutable, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._executable, self._inputs, self._outputs = executable, tuple(inputs), tuple(outputs)

    def __call__(self) -> None:
        self._executable.run(self._inputs, self._outputs)
