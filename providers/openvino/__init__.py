"""OpenVINO on the CPU, Intel GPUs and Intel NPUs, and the NPU's stand-in."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from trivium.providers.interface import HOST, Device, Effort, Executable, Memory, Missing, Provider, Settings

if TYPE_CHECKING:
    from trivium.graph.model import Model


class OpenvinoProvider(Provider):
    name = "openvino"

    def devices(self, emulate: bool) -> Sequence[Device | Missing]:
        from trivium.providers.openvino.devices import find_devices

        return find_devices(emulate)

    def support(self, device: Device, model: Model) -> Mapping[str, str]:
        from trivium.providers.openvino.support import refusals

        return refusals(device, model)

    def compile(self, device: Device, model: Model, settings: Settings, effort: Effort) -> Executable:
        from trivium.providers.openvino.compiler import compile_model
        from trivium.providers.openvino.execution import CpuExecutable
        from trivium.providers.openvino.memory import BoundExecutable

        compiled = compile_model(device, model, settings, effort)
        return CpuExecutable(compiled) if device.space == HOST else BoundExecutable(compiled)

    def memory(self, device: Device) -> Memory:
        from trivium.providers.openvino.memory import DeviceMemory

        return super().memory(device) if device.space == HOST else DeviceMemory(device)

    def variants(self, device: Device, model: Model) -> Sequence[Settings]:
        if device.kind != "cpu":
            return ()
        # Snippets fuses attention and elementwise chains into generated code, which can lose to oneDNN's.
        attention = any(operation.op_type in ("Softmax", "Attention") for operation in model.operations)
        variants = [Settings(options=(("snippets", "off"),))] if attention else []
        if (os.cpu_count() or 1) > 1:
            variants.append(Settings(threads=1))
        return variants

    def time_operations(
        self, device: Device, model: Model, settings: Settings, inputs: Sequence[Any]
    ) -> Mapping[str, float] | None:
        from trivium.providers.openvino.timing import time_operations

        # The NPU runs a graph as one program, and has no runtime model to read the layers' origins from.
        real_npu = device.kind == "npu" and not device.emulated
        return None if real_npu else time_operations(device, model, settings, inputs)
