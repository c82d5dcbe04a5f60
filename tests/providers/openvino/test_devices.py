"""OpenVINO's devices: the NPU stand-in, blobs, faults, and hardware that is only described."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from tests.providers.running import REFERENCE, DictionaryStore, error, find, normal, parse, prepare, refusals
from trivium.graph.errors import DeviceError, UnsupportedError
from trivium.graph.onnx.load import load
from trivium.mobilenet import mobilenet_v2
from trivium.providers.interface import HOST, Device, Effort, Settings
from trivium.providers.openvino import blobs, compiler, devices, engine
from trivium.providers.refusal import RefusedValuesError

NPU = "openvino:npu"


def test_the_npu_runs_mobilenet_in_float16():
    model, x = load(mobilenet_v2(size=32, width=0.25)), normal(1, 3, 32, 32)
    (actual,), (expected,) = prepare(NPU, model)(x), prepare(REFERENCE, model)(x)
    assert 1e-5 < error(actual, expected) < 1e-2
    assert np.array_equal(actual, actual.astype(np.float16))
    assert find(NPU)[0].space != HOST and find(NPU)[0].precisions == ("f16",)


def test_the_npu_takes_static_shapes_and_fewer_operators():
    assert "static shapes" in refusals(NPU, parse("(float[n] x) => (y) { y = Relu(x) }"))["Relu"]
    assert list(refusals(NPU, parse("(float[2] x) => (y) { r = Relu(x) y = Atan(r) }"))) == ["Atan"]


def test_a_launch_leaves_repeated_inputs_alone_and_sees_new_uploads():
    model = parse("(float[4] a, float[4] b) => (y) { y = Add(a, b) }")
    device, provider = find(NPU)
    memory = provider.memory(device)
    source, result = memory.allocate(model.types["a"]), memory.allocate(model.types["y"])
    assert not memory.download(result).any()
    launch = provider.compile(device, model, Settings(), Effort()).bind([source, source], [result])
    for seed in range(2):
        x = normal(8, seed=seed)[::2]
        memory.upload(x, source)
        launch()
        assert np.array_equal(memory.download(source), x) and error(memory.download(result), 2 * x) < 1e-3


@pytest.mark.parametrize("device", [NPU, "openvino:cpu"])
@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("int32", np.int32)])
def test_outputs_that_are_inputs_in_disguise_are_written(monkeypatch, device, kind, dtype):
    monkeypatch.setattr(blobs, "_LEAST_SECONDS", 0)
    store, x = DictionaryStore(), (np.arange(40000) % 100).astype(dtype)
    for nodes in (
        "a = Identity(x) b = Identity(x)",
        "a = Reshape(x, s) b = Abs(x)",
        "a = Abs(x) b = Identity(a)",
    ):
        model = parse(f"({kind}[40000] x) => (a, b) {{ {nodes} }}", s=[40000])
        for _ in ("compiled", "imported"):
            run = prepare(device, model, effort=Effort(0, store, nodes))
            for values in (x, x + 1):
                assert all(np.array_equal(output, values) for output in run(values.copy()))
    assert store.hits == 3


def test_a_launch_is_guarded_too():
    run = prepare(NPU, parse("(int64[1] i) => (y) { j = Abs(i) y = Gather(w, j) }", w=np.eye(3, dtype="f")))
    assert run(np.array([-2]))[0].tolist() == [[0, 0, 1]]
    for index in (-3, 2**32):
        with pytest.raises(RefusedValuesError):
            run(np.array([index]))


def test_a_blob_replaces_the_compile_and_a_bad_one_is_replaced(monkeypatch):
    model, store = parse("(float[1, 32] x) => (y) { y = MatMul(x, w) }", w=normal(32, 32)), DictionaryStore()
    device, provider = find(NPU)
    provider.compile(device, model, Settings(), Effort()).remember(store, "key")
    (expected,) = prepare(NPU, model)(normal(1, 32))
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "convert", None)
        assert np.array_equal(prepare(NPU, model, effort=Effort(0, store, "key"))(normal(1, 32))[0], expected)
    store.entries = dict.fromkeys(store.entries, b"from another version")
    assert np.array_equal(prepare(NPU, model, effort=Effort(0, store, "key"))(normal(1, 32))[0], expected)
    assert b"from another version" not in store.entries.values()


@pytest.mark.parametrize(("least_seconds", "kept"), [(0, 2), (1e9, 0)])
def test_the_cpu_keeps_a_blob_for_each_setting_only_after_a_slow_compile(monkeypatch, least_seconds, kept):
    monkeypatch.setattr(blobs, "_LEAST_SECONDS", least_seconds)
    model, store = parse("(float[n] x) => (y) { y = Neg(x) }"), DictionaryStore()
    for threads in (1, None, 1):
        run = prepare("openvino:cpu", model, Settings(threads=threads), Effort(0, store, "key"))
        assert np.array_equal(run(normal(3))[0], -normal(3))
    assert (len(store.entries), store.hits) == (kept, kept // 2)


@pytest.mark.parametrize(
    "message",
    [
        "L0 zeFenceHostSynchronize result: ZE_RESULT_ERROR_DEVICE_LOST",
        "CL_OUT_OF_RESOURCES",
        "Failed to allocate 4096 bytes of memory",
    ],
)
def test_loss_or_lack_of_memory_during_a_launch_is_a_device_error(message):
    def fail():
        raise RuntimeError(message)

    model = parse("(float[4] x) => (y) { y = Neg(x) }")
    device, provider = find(NPU)
    buffers = [[provider.memory(device).allocate(model.types[name])] for name in "xy"]
    launch = provider.compile(device, model, Settings(), Effort()).bind(*buffers)
    launch._request = SimpleNamespace(start_async=fail)
    with pytest.raises(DeviceError, match=message):
        launch()


def test_a_precision_that_the_device_lacks_is_refused():
    with pytest.raises(UnsupportedError, match="computes in f16"):
        prepare(NPU, parse("(float[4] x) => (y) { y = Neg(x) }"), Settings(precision="f32"))


def test_another_machines_npu_is_judged_but_not_compiled_for():
    stand_in, provider = find(NPU)
    remote = dataclasses.replace(stand_in, emulated=False, capabilities=(("target", "NPU.9"),))
    model = parse("(float[4] x) => (y) { y = Neg(x) }")
    assert provider.support(remote, model) == {}
    with pytest.raises(DeviceError, match="not on this machine"):
        provider.compile(remote, model, Settings(), Effort())


def test_made_up_hardware_is_described(monkeypatch):
    gpu = {"OPTIMIZATION_CAPABILITIES": ["FP16", "FP32"], "GPU_DEVICE_TOTAL_MEM_SIZE": 2**33}
    properties = {
        "CPU": {"OPTIMIZATION_CAPABILITIES": ["BF16", "FP32"]},
        "GPU.0": gpu | {"FULL_DEVICE_NAME": "Intel(R) Graphics (iGPU)", "DEVICE_TYPE": "Type.INTEGRATED"},
        "GPU.1": gpu | {"FULL_DEVICE_NAME": "Intel(R) Arc (dGPU)", "DEVICE_TYPE": "Type.DISCRETE"},
        "GPU.2": gpu | {"FULL_DEVICE_NAME": "Another maker's card"},
        "NPU": {"NPU_DRIVER_VERSION": 7},
    }
    core = SimpleNamespace(
        available_devices=list(properties), get_property=lambda x, name: properties[x][name]
    )
    monkeypatch.setattr(engine, "core", lambda: core)
    monkeypatch.setattr(engine, "supported_properties", properties.get)
    found = [x for x in devices.find_devices(emulate=True) if isinstance(x, Device)]
    assert [(x.id, x.precisions, x.integrated, x.memory, x.driver, x.emulated) for x in found] == [
        ("openvino:cpu", ("f32", "bf16"), False, None, "", False),
        ("openvino:gpu", ("f32", "f16"), True, 2**33, "", False),
        ("openvino:gpu.1", ("f32", "f16"), False, 2**33, "", False),
        ("openvino:npu", ("f16",), True, None, "7", False),
    ]
    assert len({x.space for x in found}) == 4
