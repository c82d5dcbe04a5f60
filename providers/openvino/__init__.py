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
        from trivium.providers.shortcutting import compile_with

        if device.space != HOST:
            return BoundExecutable(compile_model(device, model, settings, effort))
        return compile_with(
            lambda *rest: CpuExecutable(compile_model(device, *rest)), model, settings, effort
        )

    def memory(self, device: Device) -> Memory:
        from trivium.providers.openvino.memory import DeviceMemory

        return super().memory(device) if device.space == HOST else DeviceMemory(device)

    def variants(self, device: Device, model: Model) -> Sequence[Settings]:
        from trivium.providers.shortcutting import applicable

        if device.kind != "cpu":
            return ()
        options = applicable(model, ("unmasked", "narrow", "pointwise", "winograd", "polyphase"))
        # These do strictly less work. The rest do other work, which some CPUs are slower at.
        sure = tuple(option for option in options if option[0] in ("unmasked", "narrow"))
        # Work stealing gains where cores differ in speed or are shared, and costs a little elsewhere.
        choices = dict.fromkeys(((*options, ("stealing", "on")), options, sure))
        # Snippets fuses attention and elementwise chains into generated code, which can lose to oneDNN's.
        if any(operation.op_type in ("Softmax", "Attention") for operation in model.operations):
            choices[(*sure, ("snippets", "off"))] = None
        variants = [Settings(options=each) for each in choices if each]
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
