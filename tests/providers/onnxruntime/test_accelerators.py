"""Other execution providers, shown with the WebGPU plug-in on a software adapter."""

import importlib.util
import os

import pytest

from tests.providers.running import parse, run_python
from trivium.graph.errors import UnsupportedError
from trivium.providers import registry
from trivium.providers.interface import Device, Effort, Missing, Settings
from trivium.providers.onnxruntime import accelerators, engine

CUDA = Device("onnxruntime:absent", "gpu", "onnxruntime", capabilities=(("execution_provider", "Absent"),))


@pytest.fixture
def vulkan_driver():
    driver = os.environ.get("TRIVIUM_TEST_VULKAN_DRIVER")
    if not driver or importlib.util.find_spec("onnxruntime_ep_webgpu") is None:
        reason = "needs onnxruntime-ep-webgpu, and a recent lavapipe named in TRIVIUM_TEST_VULKAN_DRIVER"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return driver


def test_webgpu_runs_what_it_claims_and_never_falls_back(vulkan_driver):
    code = """
import pytest
from tests.providers.running import *
from trivium.providers.isolation import trial_compile
assert not any(x.emulated for x in registry.discover(False, ["onnxruntime"]).devices)
device, provider = find("onnxruntime:webgpu")
assert (device.kind, device.space) == ("gpu", HOST) and ("software" in device.name) == device.emulated

model = parse("(float[4, 32] x) => (y) { m = MatMul(x, w) y = Softmax(m) }", w=normal(32, 32))
actual, expected = (prepare(x, model)(normal(4, 32))[0] for x in (device.id, REFERENCE))
assert error(actual, expected) < 1e-4
assert trial_compile(device, model, Settings(), Effort(), 60) is None

mixed = parse("(float[3, 3] x) => (y) { r = Relu(x) y = Det(r) }")
print(refusals(device.id, mixed))
with pytest.raises(UnsupportedError, match="fallback"):
    provider.compile(device, mixed, Settings(), Effort())
"""
    assert (
        run_python(code, VK_DRIVER_FILES=vulkan_driver)
        == "{'Det': 'onnxruntime:webgpu leaves this Det to the CPU'}"
    )


def test_with_this_machines_driver_webgpu_works_or_is_missing_with_a_fix():
    pytest.importorskip("onnxruntime_ep_webgpu")
    (found,) = (x for x in accelerators.find_accelerators(True) if "webgpu" in str(x))
    assert found.fix if isinstance(found, Missing) else accelerators.is_here(found)


def test_a_provider_that_is_built_in_but_does_not_start_is_missing(monkeypatch):
    names = ["MadeUpExecutionProvider", "AzureExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(engine.load(), "get_available_providers", lambda: names)
    missing = {x.what: x.cause for x in accelerators.find_accelerators(False) if isinstance(x, Missing)}
    assert "does not start" in missing["onnxruntime:madeup"] and "onnxruntime:azure" not in missing


def test_another_machines_provider_is_judged_but_not_compiled_for():
    model, provider = (
        parse("(float[2] x) => (y) { r = Relu(x) y = NonZero(r) }"),
        registry.provider("onnxruntime"),
    )
    assert list(provider.support(CUDA, model)) == [model.operations[1].name]
    with pytest.raises(UnsupportedError, match="not on this machine"):
        provider.compile(CUDA, model, Settings(), Effort())
