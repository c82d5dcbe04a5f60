"""onnxruntime: the reference on the CPU, and whichever other execution providers the user's build has."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from trivium.providers.interface import Device, Effort, HostExecutable, Missing, Provider, Settings
from trivium.providers.onnxruntime import engine
from trivium.providers.processor import processor_name

if TYPE_CHECKING:
    from trivium.graph.model import Model


class OnnxruntimeProvider(Provider):
    name = "onnxruntime"

    def devices(self, emulate: bool) -> Sequence[Device | Missing]:
        from trivium.providers.onnxruntime.accelerators import find_accelerators

        cpu = Device(
            engine.CPU,
            "cpu",
            self.name,
            processor_name(),
            role="reference",
            engine_version=engine.load().__version__,
        )
        return (cpu, *find_accelerators(emulate))

    def support(self, device: Device, model: Model) -> Mapping[str, str]:
        from trivium.providers.onnxruntime.support import refusals

        return refusals(device, model)

    def compile(self, device: Device, model: Model, settings: Settings, effort: Effort) -> HostExecutable:
        from trivium.providers.onnxruntime.execution import compile_model

        return compile_model(device, model, settings)

    def variants(self, device: Device, model: Model) -> Sequence[Settings]:
        if device.id != engine.CPU:
            return ()
        variants = []
        if any(operation.op_type == "Conv" for operation in model.operations):
            # The top level adds the blocked layout, whose reorders can cost more than it gains.
            variants.append(Settings(options=(("optimization", "extended"),)))
        if (os.cpu_count() or 1) > 1:
            variants.append(Settings(threads=1))
        return variants

    def time_operations(
        self, device: Device, model: Model, settings: Settings, inputs: Sequence[Any]
    ) -> Mapping[str, float] | None:
        from trivium.providers.onnxruntime.timing import time_operations

        # On an accelerator the profiler times how long a node takes to queue, not to run.
        return time_operations(device, model, settings, inputs) if device.id == engine.CPU else None
