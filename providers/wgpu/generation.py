"""Writes the kernels of each step, once for all the steps that have the same structure."""

from __future__ import annotations

import copy
import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.custom import CustomProcedure
from trivium.providers.wgpu.fusion import Stage
from trivium.providers.wgpu.ir.node import Refusal, load
from trivium.providers.wgpu.ir.structure import describe
from trivium.providers.wgpu.ir.tensor import Procedure, Tensor
from trivium.providers.wgpu.kernels.variants import Variant, candidates
from trivium.providers.wgpu.packing import lay_out
from trivium.providers.wgpu.shader import Kernel, Shader


@dataclass(eq=False)
class Pattern:
    """The stages that differ only in their tensors, represented by the first."""

    key: str
    stage: Stage
    tensors: tuple[Tensor, ...]
    capabilities: Capabilities
    uses: int = 0
    choice: int = 0
    """A position in `variants`."""

    @cached_property
    def variants(self) -> list[Variant]:
        return candidates(self.stage, self.capabilities, self.uses)

    def build(self, choice: int) -> list[Kernel]:
        kernels = self.variants[choice].build(self.stage, self.capabilities)
        return _checked([replace(kernel, trusted=True) for kernel in kernels], self.capabilities)

    @cached_property
    def kernels(self) -> list[Kernel]:
        """Of the chosen variant or, if that exceeds a limit, of the first that does not."""
        refusals = []
        for choice in dict.fromkeys((self.choice, *range(len(self.variants)))):
            try:
                return self.build(choice)
            except Refusal as refusal:
                refusals.append(refusal)
        raise refusals[0]


class Generator:
    """Set the `choice` of any of `patterns`, then ask for `kernels`."""

    def __init__(self, steps: list[Stage | Procedure], capabilities: Capabilities) -> None:
        self._capabilities = capabilities
        self._steps: list[tuple[Stage, Pattern, tuple[Tensor, ...]] | Procedure] = []
        patterns: dict[str, Pattern] = {}
        laid_out = ([step] if isinstance(step, Procedure) else lay_out(step, capabilities) for step in steps)
        for step in itertools.chain(*laid_out):
            if isinstance(step, Procedure):
                self._steps.append(step)
                continue
            rows = [axis for axis in step.axes if axis in (step.rows or ())]
            key, tensors = describe([*step.axes, load(step.target, step.indices), step.value, *rows])
            key += " elements" if step.rows is None else " rows"
            pattern = patterns.setdefault(key, Pattern(key, step, tensors, capabilities))
            pattern.uses += 1
            self._steps.append((step, pattern, tensors))
        self.patterns = list(patterns.values())

    def kernels(self) -> list[Kernel]:
        return [
            kernel
            for step in self._steps
            for kernel in (self._procedure(step) if isinstance(step, Procedure) else self._instance(*step))
        ]

    def _procedure(self, procedure: Procedure) -> list[Kernel]:
        if not any(tensor.size for tensor in procedure.outputs):
            return []
        if isinstance(procedure, CustomProcedure):
            kernel = procedure.kernel()
        else:
            shader = Shader(procedure.name)
            procedure.body(shader, procedure.outputs)
            kernel = shader.finish()
        operation = max(tensor.operation for tensor in procedure.outputs)
        return _checked([replace(kernel, operation=operation)], self._capabilities)

    def _instance(self, stage: Stage, pattern: Pattern, tensors: tuple[Tensor, ...]) -> list[Kernel]:
        own: dict[Tensor, Any] = dict(zip(pattern.tensors, tensors, strict=True))

        def counterpart(tensor: Tensor) -> Tensor:
            if tensor not in own:  # The variant's scratch space.
                own[tensor] = copy.copy(tensor)
            return own[tensor]

        return [
            replace(kernel, tensors=tuple(map(counterpart, kernel.tensors)), operation=stage.operation)
            for kernel in pattern.kernels
        ]


def _checked(kernels: list[Kernel], capabilities: Capabilities) -> list[Kernel]:
    for kernel in kernels:
        if len(kernel.tensors) > capabilities.bindings:
            raise Refusal(f"it needs {len(kernel.tensors)} buffers; the device binds {capabilities.bindings}")
        if kernel.workgroup_bytes > capabilities.workgroup_bytes:
            raise Refusal(f"it needs {kernel.workgroup_bytes} bytes of workgroup memory")
        for tensor in kernel.tensors:
            if tensor.nbytes > capabilities.binding_bytes:
                raise Refusal(
                    f"it needs a buffer of {tensor.nbytes} bytes, which exceeds the device's binding size"
                )
    return kernels
