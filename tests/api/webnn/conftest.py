"""Contexts for the WebNN tests, and a count of what crosses between the host and the GPU."""

from collections import Counter

import pytest

import trivium


@pytest.fixture(autouse=True)
def _no_trial_compiles(monkeypatch):
    """Trying each small graph in a child process first would take most of these tests' time."""
    monkeypatch.setenv("TRIVIUM_DISABLE", "isolation")


@pytest.fixture
def on_cpu():
    with trivium.create_context(devices=["onnxruntime", "numpy"]) as context:
        yield context


@pytest.fixture
def on_gpu(gpu):
    with trivium.create_context(devices=["wgpu"], emulate=True) as context:
        yield context


@pytest.fixture(params=["on_cpu", "on_gpu"])
def context(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def own_device(gpu):
    """A device that the caller made."""
    import wgpu

    return wgpu.gpu.request_adapter_sync().request_device_sync()


@pytest.fixture
def transfers(gpu, monkeypatch):
    """Counts uploads and downloads at wgpu's own interface."""
    from wgpu.backends.wgpu_native import GPUBuffer, GPUQueue

    counts = Counter()

    def count(owner, method, direction):
        original = getattr(owner, method)

        def counted(*arguments, **options):
            counts[direction] += 1
            return original(*arguments, **options)

        monkeypatch.setattr(owner, method, counted)

    count(GPUQueue, "write_buffer", "up")
    count(GPUBuffer, "write_mapped", "up")
    count(GPUBuffer, "read_mapped", "down")
    return counts
