"""The provider interface over the adapters, the compiler and the runtime, each imported on first use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from trivium.providers.interface import Device, Effort, Missing, Provider, Settings
from trivium.providers.wgpu import adapters
from trivium.providers.wgpu.capabilities import Capabilities

if TYPE_CHECKING:
    from trivium.graph.model import Model
    from trivium.providers.wgpu.executable import WgpuExecutable
    from trivium.providers.wgpu.memory import WgpuMemory


class WgpuProvider(Provider):
    """All instances share the process's devices."""

    name = "wgpu"

    def devices(self, emulate: bool) -> Sequence[Device | Missing]:
        return adapters.list_devices(emulate)

    @staticmethod
    def adopt(gpu_device: Any) -> Device:
        """The device that runs on the caller's `wgpu.GPUDevice`, with a memory space of its own."""
        return adapters.adopt(gpu_device)

    @staticmethod
    def adopt_adapter(adapter: Any) -> Device:
        """The device of a `wgpu.GPUAdapter`: the listed one, unless identical cards make that ambiguous."""
        return adapters.adopt_adapter(adapter)

    def support(self, device: Device, model: Model) -> Mapping[str, str]:
        from trivium.providers.wgpu.lowering import refusals

        return refusals(model, Capabilities.of(device))

    def compile(self, device: Device, model: Model, settings: Settings, effort: Effort) -> WgpuExecutable:
        from trivium.providers.wgpu.compiler import compile_model

        return compile_model(adapters.open_gpu(device), model, settings, effort)

    def memory(self, device: Device) -> WgpuMemory:
        from trivium.providers.wgpu.memory import memory_of

        return memory_of(adapters.open_gpu(device))

    def time_operations(
        self, device: Device, model: Model, settings: Settings, inputs: Sequence[Any]
    ) -> Mapping[str, float]:
        from trivium.graph.passes.fold import fold
        from trivium.providers.wgpu.executable import StaticExecutable
        from trivium.providers.wgpu.timing import time_dispatches

        if not all(model.types[name].is_static for name in model.inputs):
            model = fold(model, shapes={name: x.shape for name, x in zip(model.inputs, inputs, strict=True)})
        gpu, executable = adapters.open_gpu(device), self.compile(device, model, settings, Effort())
        assert isinstance(executable, StaticExecutable)
        memory = self.memory(device)
        sources, targets = (
            [memory.allocate(model.types[name]) for name in names] for names in (model.inputs, model.outputs)
        )
        for array, buffer in zip(inputs, sources, strict=True):
            memory.upload(array, buffer)
        times = time_dispatches(gpu, executable.bind(sources, targets).dispatches)
        seconds: dict[str, float] = {}
        for operation, each in zip(executable.operations, times, strict=True):
            if operation:
                seconds[operation] = seconds.get(operation, 0.0) + each
        return seconds
