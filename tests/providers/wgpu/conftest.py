"""Fixtures for the wgpu provider's tests."""

import pytest

from tests.providers.wgpu.running import PROVIDER

MINIMUM_LIMITS = {
    "max-bind-groups": 4,
    "max-buffer-size": 256 << 20,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-size-y": 256,
    "max-compute-workgroup-size-z": 64,
    "max-compute-workgroup-storage-size": 16384,
    "max-compute-workgroups-per-dimension": 65535,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "min-storage-buffer-offset-alignment": 256,
}


@pytest.fixture(scope="session")
def minimum_gpu(gpu):
    """A device held to WebGPU's minimum limits, with no optional feature."""
    import wgpu

    return PROVIDER.adopt(wgpu.gpu.request_adapter_sync().request_device_sync(required_limits=MINIMUM_LIMITS))
