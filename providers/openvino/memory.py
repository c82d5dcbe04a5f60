"""The memory space of a GPU or NPU, and subgraphs bound to buffers in it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trivium.graph.errors import DeviceError
from trivium.graph.model import ValueType
from trivium.providers.forks import in_engine
from trivium.providers.interface import Device, DeviceExecutable, Launch, Memory, Store
from trivium.providers.openvino import engine
from trivium.providers.openvino.compiler import Compiled, round_to_float16


@dataclass(frozen=True, eq=False)
class TensorBuffer:
    type: ValueType
    tensor: Any
    array: np.ndarray
    """A view of the tensor."""


class DeviceMemory(Memory):
    """Tensors that the driver allocates, so that the device reads them without a staging copy."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def allocate(self, type: ValueType) -> TensorBuffer:
        assert type.dtype is not None
        openvino = engine.load()
        element_type, shape = openvino.Type(type.dtype), openvino.Shape(type.sizes)
        try:
            if self._device.emulated or not type.nbytes:
                tensor = openvino.Tensor(element_type, shape)
            else:
                context = engine.core().get_default_context(engine.target(self._device))
                tensor = context.create_host_tensor(element_type, shape)
        except (RuntimeError, MemoryError) as error:
            raise DeviceError(
                f"{self._device.label} cannot allocate {type}: {engine.complaint(error)}. Use another device."
            ) from error
        array = tensor.data
        array[...] = 0
        return TensorBuffer(type, tensor, array)

    def upload(self, array: np.ndarray, buffer: TensorBuffer) -> None:
        buffer.array[...] = array

    def download(self, buffer: TensorBuffer) -> np.ndarray:
        return buffer.array.copy()


class BoundExecutable(DeviceExecutable):
    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled

    def remember(self, store: Store, key: str) -> None:
        self._compiled.remember(store, key)

    def bind(self, inputs: Sequence[TensorBuffer], outputs: Sequence[TensorBuffer]) -> Launch:
        try:
            return _Launch(self._compiled, inputs, outputs)
        except (RuntimeError, MemoryError) as error:
            raise engine.translate(error, self._compiled.device, running=False) from error


class _Launch(Launch):
    def __init__(
        self, compiled: Compiled, inputs: Sequence[TensorBuffer], outputs: Sequence[TensorBuffer]
    ) -> None:
        self._compiled = compiled
        self._inputs = [buffer.array for buffer in inputs]
        self._request = request = compiled.model.create_infer_request()
        # The stand-in rounds where an NPU would: from the caller's buffers, and in its own results.
        rounds = compiled.device.emulated
        self._rounded_outputs = [x.array for x in outputs if rounds and x.type.dtype == np.float32]
        self._rounded_inputs: list[tuple[np.ndarray, np.ndarray]] = []
        self._buffers = (*inputs, *outputs)
        for index, buffer in enumerate(inputs):
            if rounds and buffer.type.dtype == np.float32:
                self._rounded_inputs.append((buffer.array, request.get_input_tensor(index).data))
            else:
                request.set_input_tensor(index, buffer.tensor)
        for index, buffer in enumerate(outputs):
            request.set_output_tensor(index, buffer.tensor)

    def __call__(self) -> None:
        request, guard = self._request, self._compiled.guard
        seen = guard.before(self._inputs) if guard.checks_inputs else {}
        for source, rounded in self._rounded_inputs:
            rounded[...] = round_to_float16(source)
        try:
            with in_engine:
                request.start_async()
                request.wait()
        except (RuntimeError, MemoryError) as error:
            raise engine.translate(error, self._compiled.device, running=True) from error
        if guard.checks_outputs:
            guard.after(seen, [tensor.data for tensor in request.output_tensors])
        for array in self._rounded_outputs:
            array[...] = round_to_float16(array)
