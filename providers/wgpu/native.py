"""What wgpu's native library offers and wgpu-py does not wrap. Its private names are used here alone."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from wgpu.backends.wgpu_native import _api

_ffi: Any = _api.ffi
_library: Any = _api.lib
_checked_library: Any = _api.libf
"""The same functions, which raise wgpu's errors."""

_NO_RUNTIME_CHECKS = 0


def device_of(resource: Any) -> Any:
    """The `GPUDevice` that made a buffer or an encoder."""
    return resource._device


def trusted_shader_module(gpu_device: Any, text: str) -> Any:
    """A module with no bounds checks and no loop guards. The guards keep drivers from unrolling any loop."""
    source: Any = _api.new_struct_p("WGPUShaderSourceWGSL *", code=_api.to_c_string_view(text))
    source.chain.sType = _library.WGPUSType_ShaderSourceWGSL
    descriptor = _api.new_struct_p(
        "WGPUShaderModuleDescriptor *",
        nextInChain=_ffi.cast("WGPUChainedStruct *", source),
        label=_api.to_c_string_view(""),
    )
    create = _checked_library.wgpuDeviceCreateShaderModuleTrusted
    return _api.GPUShaderModule("", create(gpu_device._internal, descriptor, _NO_RUNTIME_CHECKS), gpu_device)


def add_dispatches(compute_pass: Any, dispatches: Iterable[tuple[Any, Any, tuple[int, int, int]]]) -> None:
    """wgpu-py's own methods take longer than a small kernel runs. Errors are raised by `finish`."""
    handle = compute_pass._internal
    for pipeline, group, workgroups in dispatches:
        _library.wgpuComputePassEncoderSetPipeline(handle, pipeline._internal)
        _library.wgpuComputePassEncoderSetBindGroup(handle, 0, group._internal, 0, _ffi.NULL)
        _library.wgpuComputePassEncoderDispatchWorkgroups(handle, *workgroups)
