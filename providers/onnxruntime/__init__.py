"""onnxruntime: the reference on the CPU, and whichever other execution providers the user's build has."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from trivium.providers.interface import HOST, Device, Effort, Executable, Memory, Missing, Provider, Settings
from trivium.providers.onnxruntime import engine
from trivium.providers.processor import processor_name

if TYPE_CHECKING:
    from trivium.graph.model import Model


class OnnxruntimeProvider(Provider):
    name = "onnxruntime"

    def devices(self, emulate: bool) -> Sequence[Device | Missing]:
        from trivium.providers.onnxruntime import builds
        from trivium.providers.onnxruntime.accelerators.discovery import find_accelerators

        return (self.reference(), *find_accelerators(emulate), *builds.clashes())

    def reference(self) -> Device:
        version = engine.load().__version__
        return Device(
            engine.CPU, "cpu", self.name, processor_name(), role="reference", engine_version=version
        )

    def support(self, device: Device, model: Model) -> Mapping[str, str]:
        from trivium.providers.onnxruntime.support import refusals

        return refusals(device, model)

    def known_faults(self, device: Device, model: Model) -> Mapping[str, str]:
        from trivium.providers.onnxruntime.support import known_refusals

        return known_refusals(model) if device.id == engine.CPU else self.support(device, model)

    def compile(self, device: Device, model: Model, settings: Settings, effort: Effort) -> Executable:
        from trivium.providers.onnxruntime.execution import compile_model
        from trivium.providers.shortcutting import compile_with

        if device.id != engine.CPU:
            from trivium.providers.onnxruntime.accelerators.compiler import compile_accelerated

            return compile_accelerated(device, model, settings, effort)
        return compile_with(lambda part, own, _: compile_model(device, part, own), model, settings, effort)

    def memory(self, device: Device) -> Memory:
        from trivium.providers.onnxruntime.accelerators.resident import ValueMemory

        return super().memory(device) if device.space == HOST else ValueMemory(device)

    def variants(self, device: Device, model: Model) -> Sequence[Settings]:
        from trivium.providers.shortcutting import applicable

        if device.id != engine.CPU:
            return ()
        op_types = {operation.op_type for operation in model.operations}
        options = applicable(model, ("unmasked", "narrow", "tiles", "winograd"))
        choices = [options]
        if "MatMul" in op_types and op_types & {"LayerNormalization", "ReduceMean"}:
            # Static shapes bring on two fusions whose kernels can be slower than those that they replace.
            unfused = (*options, ("skip_norm", "off"))
            choices = [(*unfused, ("gemm", "off")), (*options, ("gemm", "off")), unfused]
        variants = [Settings(options=each) for each in choices if each]
        kernels = (model.types[each.inputs[1]] for each in model.operations if each.op_type == "Conv")
        if sum(len(kernel.shape or ()) == 4 for kernel in kernels) > 2:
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
