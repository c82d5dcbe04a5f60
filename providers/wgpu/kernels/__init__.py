"""Kernel families: pure functions from a fused stage and a variant to WGSL."""

from __future__ import annotations

from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.custom import CustomProcedure
from trivium.providers.wgpu.fusion import Stage
from trivium.providers.wgpu.ir.node import Refusal, assign, substitute
from trivium.providers.wgpu.ir.tensor import Procedure
from trivium.providers.wgpu.shader import Kernel, Shader


def plain_kernels(step: Stage | Procedure) -> list[Kernel]:
    if isinstance(step, CustomProcedure):
        return [step.kernel()]
    if isinstance(step, Procedure):
        if not any(tensor.size for tensor in step.outputs):
            return []
        shader = Shader(step.name)
        step.body(shader, step.outputs)
        return [shader.finish()]
    shader = Shader("map")
    rows = [axis for axis in step.axes if step.rows is None or axis in step.rows]
    rest = [axis for axis in step.axes if axis not in rows]
    at = assign(rows, shader.threads([axis.extent for axis in rows]))
    shader.hoist(substitute(step.value, at))
    with shader.loops([axis.extent for axis in rest]) as inner:
        at |= assign(rest, inner)
        shader.store(step.target, [substitute(each, at) for each in step.indices], substitute(step.value, at))
    return [shader.finish()]


def check_kernel(kernel: Kernel, capabilities: Capabilities) -> None:
    if len(kernel.tensors) > capabilities.bindings:
        raise Refusal(f"it needs {len(kernel.tensors)} buffers, and the device binds {capabilities.bindings}")
    for tensor in kernel.tensors:
        if (nbytes := tensor.size * tensor.dtype.itemsize) > capabilities.binding_bytes:
            raise Refusal(f"it needs a buffer of {nbytes} bytes, over the device's binding size")
