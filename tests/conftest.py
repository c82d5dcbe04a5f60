"""Settings and fixtures for every test."""

import os
import platform
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
for _name in ("EMULATE", "DEVICES", "PREFER", "BUDGET", "TOLERANCE"):
    os.environ.pop(f"TRIVIUM_{_name}", None)
_cache = tempfile.TemporaryDirectory(prefix="trivium-tests-")
os.environ["TRIVIUM_CACHE_DIR"] = _cache.name

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_unconfigure():
    _cache.cleanup()


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """An empty cache for this test alone. Other tests share one."""
    path = tmp_path / "cache"
    monkeypatch.setenv("TRIVIUM_CACHE_DIR", str(path))
    return path


@pytest.fixture(scope="session")
def gpu():
    """A wgpu device, real or emulated. Without one the test skips, or fails under CI."""
    from trivium.providers.interface import Device
    from trivium.providers.wgpu import WgpuProvider

    found = WgpuProvider().devices(emulate=True)
    for device in found:
        if isinstance(device, Device):
            return device
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no GPU and no stand-in: {found}")


@pytest.fixture(scope="session")
def qnn():
    """Needs Qualcomm's simulator. Where that has a wheel, its absence fails under CI."""
    from trivium.providers import registry

    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("Qualcomm's simulator is for x86-64 Linux")
    if not any(each.id == "onnxruntime:qnn" for each in registry.discover(True, ["onnxruntime"]).on_request):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs onnxruntime-qnn")


@pytest.fixture(scope="session")
def public_data():
    """Finds a folder of public test data in `../shared`, and skips the test where it is absent."""

    def find(name):
        folder = Path(__file__).resolve().parents[2] / "shared" / name
        if not folder.is_dir():
            pytest.skip(f"the public test data ../shared/{name} is absent")
        return folder

    return find


@pytest.fixture
def made_up(cache_dir, monkeypatch):
    """Adds made-up accelerators for this test: `made_up(name, kind, **device_fields)` gives the provider."""
    from tests.doubles import MadeUp
    from trivium.profiles import estimate, measure
    from trivium.providers.registry import registered

    # Timing made-up devices on micro-benchmarks would be slow, and would teach nothing.
    monkeypatch.setattr(measure, "measure_device", estimate.default_profile)
    with ExitStack() as stack:
        yield lambda *args, **fields: stack.enter_context(registered(MadeUp(*args, **fields)))
