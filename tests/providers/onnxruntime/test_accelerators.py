"""Other execution providers, shown with the WebGPU plug-in on a software adapter."""

import importlib.util
import os

import pytest

from tests.providers.running import normal, parse, run_python
from trivium.graph.errors import DeviceError, UnsupportedError
from trivium.providers import registry
from trivium.providers.interface import Device, Effort, Missing, Settings
from trivium.providers.onnxruntime import engine
from trivium.providers.onnxruntime.accelerators import discovery, placement
from trivium.providers.refusal import RefusedValuesError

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
from trivium.providers.isolation.trials import trial_compile
assert not any(x.emulated for x in registry.discover(False, ["onnxruntime"]).devices)
device, provider = find("onnxruntime:webgpu")
assert (device.kind, device.space) == ("gpu", device.id) and ("software" in device.name) == device.emulated

from trivium.providers.onnxruntime.accelerators import placement
placement.open_job = None  # A question opens no session in this process.
model = parse("(float[4, 32] x) => (y) { m = MatMul(x, w) y = Softmax(m) }", w=normal(32, 32))
actual, expected = (prepare(x, model)(normal(4, 32))[0] for x in (device.id, REFERENCE))
assert error(actual, expected) < 1e-4
assert trial_compile(device, model, Settings(), Effort()) is None

mixed = parse("(float[3, 3] x) => (y) { r = Relu(x) y = Det(r) }")
print(refusals(device.id, mixed))
with pytest.raises(UnsupportedError, match="fallback"):
    provider.compile(device, mixed, Settings(), Effort())
"""
    assert (
        run_python(code, VK_DRIVER_FILES=vulkan_driver)
        == "{'Det': 'onnxruntime:webgpu leaves this Det to the CPU'}"
    )


def test_shape_arithmetic_stays_inside_and_tensors_stay_on_the_device(vulkan_driver):
    code = """
import dataclasses
from tests.providers.running import *
from trivium.graph.model import ValueType
device, provider = find("onnxruntime:webgpu")
model = parse('''(float[b, n, 8] x, int64[b, n] mask) => (y, size) {
    size = Shape(x)  lead = Slice(size, zero, two)  heads = Concat<axis = 0>(lead, split)
    r = Reshape(x, heads)  t = Tanh(r)  u = Reshape(t, size)
    wide = Unsqueeze(mask, two)  m = Cast<to = 1>(wide)  y = Mul(u, m)
}''', zero=[0], two=[2], split=[2, 4])
runs = prepare(device.id, model), compiled(dataclasses.replace(device, isolated=True), model)
for b, n in ((2, 3), (1, 700), (0, 4), (2, 3)):
    feed = normal(b, n, 8), np.arange(b * n).reshape(b, n) % 2
    for run in runs:
        y, size = run(*feed)
        np.testing.assert_allclose(y, np.tanh(feed[0]) * feed[1][..., None], atol=1e-5)
        assert size.tolist() == [b, n, 8]

memory = provider.memory(device)
grow = parse("(float[n] x) => (y) { y = Concat<axis = 0>(x, x) }")
halve = parse("(float[n] x) => (y) { y = Mul(x, half) }", half=np.float32(0.5))
state, between = (memory.allocate(grow.types["x"]) for _ in range(2))
steps = [
    provider.compile(device, each, Settings(), Effort()).bind([source], [target])
    for each, source, target in ((grow, state, between), (halve, between, state))
]
memory.upload(np.float32([8]), state)
for step in steps * 3:
    step()
memory.synchronize()
print(state.value.device_name(), between.value.device_name(), memory.download(state).tolist())
"""
    assert run_python(code, VK_DRIVER_FILES=vulkan_driver) == f"webgpu webgpu {[1.0] * 8}"


def test_webgpu_is_exact_near_zero_and_is_spared_sums_of_nothing(vulkan_driver):
    code = """
import pytest
from tests.providers.running import *
from trivium.providers.refusal import RefusedValuesError
def run(text, **constants):
    return prepare("onnxruntime:webgpu", parse(text, **constants))

x = np.float32([1e-9, -2e-4, 0.24, 0.26, 3])
np.testing.assert_allclose(run("(float[5] x) => (y) { y = Tanh(x) }")(x)[0], np.tanh(x), 2e-6)
root = run("(float[2] x) => (y) { y = Pow(x, e) }", e=np.float32(-0.5))
np.testing.assert_allclose(root(np.float32([0, 4]))[0], [np.inf, 0.5], 1e-6)
skip = "(float[1, 2, 64] x) => (y) { y = com.microsoft.SkipLayerNormalization(x, x, ones) }"
x = normal(1, 2, 64) + 1000
standard = (x - x.mean(-1, float, keepdims=True)) / x.std(-1, float, keepdims=True)
np.testing.assert_allclose(run(skip, ones=np.ones(64, np.float32))(x)[0], standard, atol=1e-3)

product = run("(float[2, n] a, float[n, 3] b) => (y) { y = MatMul(a, b) }")
rest = run("(float[2, n] x) => (y) { s = Slice(x, one, end, one) y = Softmax(s) }", one=[1], end=[2**62])
for call, inputs in ((product, (normal(2, 0), normal(0, 3))), (rest, (normal(2, 1),))):
    with pytest.raises(RefusedValuesError, match="empty axis"):
        call(*inputs)
cached = run("(float[n] past, float[m] new) => (y) { c = Concat<axis = 0>(past, new) y = Softmax(c) }")
print(cached(normal(0), normal(1))[0].tolist(), rest(normal(2, 2))[0].tolist())
"""
    assert run_python(code, VK_DRIVER_FILES=vulkan_driver) == "[1.0] [[1.0], [1.0]]"


def test_only_shapes_indices_and_masks_count_as_bookkeeping():
    model = parse(
        """(float[n, 4] x, int64[n] i, int32[4, 4] k) => (a, b, c, d, e) {
            s = Shape(x)  f = Cast<to = 1>(s)  a = Sqrt(f)  m = Cast<to = 1>(i)
            b = Exp(m)  c = Gather(table, i)  d = MatMul(k, k)  e = Det(x)
        }""",
        table=normal(100, 4),
    )
    assert {model.by_name[name].outputs[0] for name in placement.bookkeeping(model)} == {"s", "f", "a", "m"}
    on_cpu = {model.producers[name].name: model.producers[name].op_type for name in "ae"}
    strays = placement.strays(model, on_cpu | {"inserted": "Transpose", "fused": "FusedConv"})
    assert strays == [f"{model.producers['e'].name} (Det)", "fused (FusedConv)"]


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (
            "running Gather node. Status Message: CUDA error cudaErrorIllegalAddress:an illegal access",
            DeviceError,
        ),
        ("running Conv node. Status Message: " + "x" * 500 + " CUDNN failure 5000", DeviceError),
        ("Available memory of 1024 is smaller than requested bytes of 4096", DeviceError),
        ("TensorRT EP execution context enqueue failed.", DeviceError),
        ("Error executing model: Unable to compute the prediction", DeviceError),
        ("Exception(3) tid(1f4) 887A0005 The GPU device instance has been suspended", DeviceError),
        ("QNN graph execute error. Error code: 1007", DeviceError),
        ("something that no list foresaw", RefusedValuesError),
    ],
)
def test_an_accelerators_fault_is_never_blamed_on_the_inputs(text, kind):
    error = engine.translate(RuntimeError(text), "onnxruntime:cuda", running=True)
    assert type(error) is kind and "Check the inputs" not in str(error)


def test_with_this_machines_driver_webgpu_works_or_is_missing_with_a_fix():
    pytest.importorskip("onnxruntime_ep_webgpu")
    (found,) = (x for x in discovery.find_accelerators(True) if "webgpu" in str(x))
    assert found.fix if isinstance(found, Missing) else placement.is_here(found)


def test_a_provider_that_is_built_in_but_does_not_start_is_missing(monkeypatch):
    names = ["MadeUpExecutionProvider", "AzureExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(engine.load(), "get_available_providers", lambda: names)
    missing = {x.what: x.cause for x in discovery.find_accelerators(False) if isinstance(x, Missing)}
    assert "does not start" in missing["onnxruntime:madeup"] and "onnxruntime:azure" not in missing


def test_another_machines_provider_is_judged_but_not_compiled_for():
    model, provider = (
        parse("(float[2] x) => (y) { r = Relu(x) y = NonZero(r) }"),
        registry.provider("onnxruntime"),
    )
    assert list(provider.support(CUDA, model)) == [model.operations[1].name]
    with pytest.raises(UnsupportedError, match="not on this machine"):
        provider.compile(CUDA, model, Settings(), Effort())
