"""The GPU provider: a kernel compiler from ONNX to WGSL, run through wgpu."""

from trivium.providers.wgpu.provider import WgpuProvider

__all__ = ["WgpuProvider"]
