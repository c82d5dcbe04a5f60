"""From a model to an executable: lower, fuse, choose variants, write WGSL, and load it on the device."""

from __future__ import annotations

import os

from trivium.graph.errors import UnsupportedError
from trivium.graph.model import Model
from trivium.providers.interface import Effort, Settings
from trivium.providers.wgpu.executable import WgpuExecutable
from trivium.providers.wgpu.fusion import fuse
from trivium.providers.wgpu.gpu import Gpu
from trivium.providers.wgpu.ir.node import Refusal
from trivium.providers.wgpu.kernels import check_kernel, plain_kernels
from trivium.providers.wgpu.lowering import building, lower


def compile_model(gpu: Gpu, model: Model, settings: Settings, effort: Effort) -> WgpuExecutable:
    disabled = os.environ.get("TRIVIUM_DISABLE", "").split(",")
    with building:
        network = lower(model, gpu.capabilities)
        steps = fuse(
            network.outputs, gpu.capabilities.bindings, enabled="fusion" not in disabled, attention=False
        )
        try:
            kernels = [kernel for step in steps for kernel in plain_kernels(step)]
            for kernel in kernels:
                check_kernel(kernel, gpu.capabilities)
        except Refusal as refusal:
            raise UnsupportedError(str(refusal)) from None
    types = ([model.types[name] for name in names] for names in (model.inputs, model.outputs))
    executable = WgpuExecutable(gpu, kernels, (*network.inputs, *network.outputs), *types)
    executable.warm()
    return executable
