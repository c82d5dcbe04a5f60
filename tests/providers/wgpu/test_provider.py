"""Devices, the memory space, the caller's own buffers and shaders, and what a run may cost."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx.helper
import pytest
import wgpu

from tests.providers.wgpu import graphs
from tests.providers.wgpu.running import PROVIDER, build, execute, node, prepare, run
from trivium.graph.custom import CustomOperator
from trivium.graph.errors import DataError, DeviceError, UnsupportedError
from trivium.graph.model import ValueType
from trivium.graph.onnx.load import load
from trivium.graph.passes.fold import fold
from trivium.providers.interface import Device, Effort, Missing, Settings

X = np.arange(-3, 3, dtype=np.float32)
TYPE = ValueType.of(X)
Usage = wgpu.BufferUsage
EVERY_USE = Usage.STORAGE | Usage.COPY_SRC | Usage.COPY_DST


def relu(device):
    model = prepare(build([node("Relu", "x", "y")], {"x": X}), {"x": X})
    return PROVIDER.compile(device, model, Settings(), Effort())


def new_gpu_device():
    return wgpu.gpu.request_adapter_sync().request_device_sync()


def test_each_adapter_is_listed_once_and_stand_ins_only_on_request(gpu):
    devices = PROVIDER.devices(emulate=True)
    assert [device.id for device in devices] == [f"wgpu:{n}" for n in range(len(devices))]
    assert len({device.driver.split()[0] for device in devices}) == 1
    assert all(device.emulated == (device.hardware == "cpu") for device in devices)
    real = [device for device in devices if not device.emulated]
    if real:
        assert PROVIDER.devices(emulate=False) == real
    else:
        (missing,) = PROVIDER.devices(emulate=False)
        assert isinstance(missing, Missing) and "driver" in missing.fix


@pytest.mark.skipif(sys.platform != "linux", reason="only Vulkan's driver can be taken away")
def test_no_driver_is_a_line_and_no_noise():
    code = "from trivium.providers.wgpu import WgpuProvider as P; print(P().devices(True))"
    environment = {**os.environ, "VK_DRIVER_FILES": os.devnull, "VK_ICD_FILENAMES": os.devnull}
    environment.pop("XDG_RUNTIME_DIR", None)
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.stderr == "" and "Missing" in done.stdout and "mesa-vulkan-drivers" in done.stdout


def test_adopting(gpu):
    own = new_gpu_device()
    device = PROVIDER.adopt(own)
    assert device is PROVIDER.adopt(own) and device.space != gpu.space
    assert PROVIDER.memory(device).gpu_device is own
    assert PROVIDER.adopt(PROVIDER.memory(gpu).gpu_device) == gpu
    assert PROVIDER.adopt_adapter(PROVIDER.memory(gpu).gpu_device.adapter).name == gpu.name
    with pytest.raises(DataError, match="GPUDevice"):
        PROVIDER.adopt(own.adapter)
    with pytest.raises(DeviceError, match="not on this machine"):
        PROVIDER.memory(Device("wgpu:99", "gpu", "wgpu", space="wgpu:99"))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bool", "int8", "int64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 5)])
def test_arrays_come_back_as_they_went(gpu, dtype, shape):
    memory = PROVIDER.memory(gpu)
    array = np.asarray(np.random.default_rng(0).integers(0, 3, shape[::-1])).astype(dtype).T
    first, second = memory.allocate(ValueType.of(array)), memory.allocate(ValueType.of(array))
    assert not memory.download(first).any()
    memory.upload(array, first)
    memory.copy(first, second)
    back = memory.download(second)
    assert back.flags.c_contiguous and back.flags.writeable
    np.testing.assert_array_equal(back, array, strict=True)


def test_a_graph_runs_between_the_callers_commands_in_one_submit(gpu):
    memory = PROVIDER.memory(gpu)
    device = memory.gpu_device
    frame = device.create_buffer_with_data(data=X, usage=Usage.COPY_SRC)
    source, result = (device.create_buffer(size=64, usage=EVERY_USE) for _ in range(2))
    target = memory.allocate(TYPE)
    encoder = device.create_command_encoder()
    encoder.copy_buffer_to_buffer(frame, 0, source, 0, X.nbytes)
    relu(gpu).bind([memory.wrap(source, TYPE)], [target]).record(encoder)
    encoder.copy_buffer_to_buffer(target.gpu_buffer, 0, result, 0, X.nbytes)
    device.queue.submit([encoder.finish()])
    assert np.array_equal(memory.download(memory.wrap(result, TYPE)), np.maximum(X, 0))


def test_unfit_buffers_are_refused(gpu, minimum_gpu):
    memory, other = PROVIDER.memory(gpu), PROVIDER.memory(minimum_gpu)
    create = memory.gpu_device.create_buffer
    destroyed = create(size=24, usage=EVERY_USE)
    destroyed.destroy()
    for buffer, reason in (
        (other.gpu_device.create_buffer(size=24, usage=EVERY_USE), "another device"),
        (destroyed, "destroyed"),
        (create(size=24, usage=EVERY_USE, mapped_at_creation=True), "mapped"),
        (create(size=24, usage=Usage.COPY_DST), "STORAGE"),
        (create(size=20, usage=EVERY_USE), "needs 24"),
        (X, "not a GPU buffer"),
    ):
        with pytest.raises(DataError, match=reason):
            memory.wrap(buffer, TYPE)
    executable, good = relu(gpu), memory.allocate(TYPE)
    for call, reason in (
        (lambda: memory.download(memory.wrap(create(size=24, usage=Usage.STORAGE), TYPE)), "COPY_SRC"),
        (lambda: memory.upload(X[1:], good), "does not fit"),
        (lambda: executable.bind([other.allocate(TYPE)], [good]), "same context"),
        (lambda: executable.bind([memory.allocate(ValueType.of(X[1:]))], [good]), "expects"),
        (lambda: executable.bind([memory.wrap(good.gpu_buffer, TYPE)], [good]), "its own"),
        (lambda: executable.scratch_launch().record(other.gpu_device.create_command_encoder()), "another"),
    ):
        with pytest.raises(DataError, match=reason):
            call()


def test_a_buffer_destroyed_after_binding_never_reaches_the_queue(gpu):
    memory = PROVIDER.memory(gpu)
    source, target = memory.allocate(TYPE), memory.allocate(TYPE)
    launch = relu(gpu).bind([source], [target])
    source.gpu_buffer.destroy()
    for call in (
        launch,
        lambda: memory.download(source),
        lambda: memory.upload(X, source),
        lambda: memory.copy(source, target),
    ):
        with pytest.raises(DataError, match="destroyed"):
            call()


def test_a_lost_device_and_lack_of_memory_are_device_errors(gpu):
    own = new_gpu_device()
    device = PROVIDER.adopt(own)
    memory, launch = PROVIDER.memory(device), relu(device).scratch_launch()
    with pytest.raises(DeviceError, match="cannot hold"):
        memory.allocate(ValueType(X.dtype, (1 << 50,)))
    own.destroy()
    for call in (launch, memory.synchronize, lambda: memory.allocate(TYPE), lambda: relu(device)):
        with pytest.raises(DeviceError, match="lost"):
            call()


def test_a_run_creates_nothing_and_submits_once(gpu, monkeypatch):
    nodes, feeds, weights = graphs.dense(np.random.default_rng(0), 5, 6, 7)
    model = prepare(build([*nodes, node("Softmax", "y", "z")], feeds, weights, "z"), feeds)
    executable, memory = PROVIDER.compile(gpu, model, Settings(), Effort()), PROVIDER.memory(gpu)
    kept = weakref.ref(model.constants["w"])
    inputs, output = (
        [memory.allocate(model.types[name]) for name in model.inputs],
        memory.allocate(model.types["z"]),
    )
    launch, queue = executable.bind(inputs, [output]), memory.gpu_device.queue
    del model
    gc.collect()
    assert kept() is None
    for name in ("_create_buffer", "create_bind_group", "create_compute_pipeline", "create_shader_module"):
        monkeypatch.setattr(memory.gpu_device, name, lambda *_, **__: pytest.fail("a run created an object"))
    submits, submit = [], queue.submit
    monkeypatch.setattr(queue, "submit", lambda buffers: submits.append(submit(buffers)))
    memory.upload(feeds["x"], inputs[0])
    launch()
    assert len(submits) == 1 < len(executable.operations)
    np.testing.assert_allclose(memory.download(output).sum(-1), 1, rtol=1e-5)


def test_a_launch_encoded_ahead_never_reaches_a_destroyed_device(gpu):
    own = new_gpu_device()
    launch = relu(PROVIDER.adopt(own)).scratch_launch()
    launch()
    own.destroy()
    with pytest.raises(DeviceError, match="lost"):
        launch()


@pytest.mark.parametrize(("staging", "waits"), [(64 << 20, 1), (16, 4)])
def test_several_buffers_come_back_in_one_wait(gpu, monkeypatch, staging, waits):
    monkeypatch.setattr("trivium.providers.wgpu.memory._LARGEST_STAGING", staging)
    memory, arrays = PROVIDER.memory(gpu), [np.int8([1, 2, 3]), X[:0], X, np.int64([5, -(2**40)])]
    buffers = [memory.allocate(ValueType.of(array)) for array in arrays]
    for array, buffer in zip(arrays, buffers, strict=True):
        memory.upload(array, buffer)
    submits, submit = [], memory.gpu_device.queue.submit
    monkeypatch.setattr(memory.gpu_device.queue, "submit", lambda commands: submits.append(submit(commands)))
    for found, array in zip(memory.download_all(buffers), arrays, strict=True):
        np.testing.assert_array_equal(found, array, strict=True)
    assert len(submits) == waits


def test_a_bad_index_is_raised_by_whatever_was_computed_from_it(gpu):
    memory, feeds = PROVIDER.memory(gpu), {"i": np.arange(6)}
    model = prepare(build([node("Gather", "table i", "y")], feeds, {"table": X}), feeds)
    indices, middle, result = (memory.allocate(type) for type in (model.types["i"], TYPE, TYPE))
    first = PROVIDER.compile(gpu, model, Settings(), Effort()).bind([indices], [middle])
    second = relu(gpu).bind([middle], [result])

    def look_up(values):
        memory.upload(values, indices)
        first()
        second()
        return memory.download(result)

    with pytest.raises(DataError, match=r"y \(Gather\).*size 6"):
        look_up(feeds["i"] + 1)
    assert np.array_equal(look_up(feeds["i"]), np.maximum(X, 0))


def test_threads_compile_and_share_an_executable(gpu):
    nodes, feeds, weights = graphs.dense(np.random.default_rng(0), 5, 6, 7)
    model = prepare(build([*nodes, node("Softmax", "y", "z")], feeds, weights, "z"), feeds)
    shared = PROVIDER.compile(gpu, model, Settings(), Effort())

    def agrees(number):
        own = {name: x * number for name, x in feeds.items()}
        return np.array_equal(execute(shared, model, own, gpu)[0], run(model, own, gpu)[0])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(16)))


@pytest.mark.parametrize("which", ["gpu", "minimum_gpu"])
def test_operations_are_timed_with_and_without_timestamps(request, which):
    nodes, feeds, weights = graphs.dense(np.random.default_rng(0), 5, 6, 7)
    model = prepare(build([*nodes, node("Softmax", "y", "z")], feeds, weights, "z"), feeds)
    inputs = [feeds[name] for name in model.inputs]
    seconds = PROVIDER.time_operations(request.getfixturevalue(which), model, Settings(), inputs)
    assert seconds.keys() == {"p", "z"} and all(each > 0 for each in seconds.values())


SHADER = """
@group(0) @binding(0) var<storage, read> a: array<f32>;
@binding(1) @group(0) var<storage> b: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;
@compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3<u32>) {
  if (id.x < arrayLength(&y)) { y[id.x] = a[id.x] * 10.0 + b[id.x]; }
}"""
BLEND = CustomOperator("Blend", wgsl=SHADER)


def blend(operator):
    nodes = [node("Relu", "x", "a"), node("Blend", "a x", "b", domain=operator.domain), node("Neg", "b", "y")]
    proto = build(nodes[:1], {"x": X}, outputs="y")
    proto.graph.node.extend(nodes[1:])
    proto.opset_import.append(onnx.helper.make_opsetid(operator.domain, 1))
    return fold(load(proto, [operator]))


@pytest.mark.parametrize(
    "text",
    [SHADER, SHADER.replace("var<storage>", "var<storage, read_write>"), lambda *_: SHADER],
    ids=["plain", "writable", "function"],
)
def test_a_custom_shader_runs_between_fused_kernels(gpu, text):
    model = blend(replace(BLEND, wgsl=text))
    assert PROVIDER.support(gpu, model) == {}
    assert np.array_equal(run(model, {"x": X}, gpu)[0], -(np.maximum(X, 0) * 10 + X))


@pytest.mark.parametrize(
    ("old", "new"),
    [("10.0", "ten"), ("fn main", "fn start"), ("binding(2)", "binding(5)"), ("(64)", "(99999)")],
)
def test_a_bad_shader_is_unsupported(gpu, old, new):
    with pytest.raises(UnsupportedError, match="Blend"):
        run(blend(replace(BLEND, wgsl=SHADER.replace(old, new))), {"x": X}, gpu)


def test_a_custom_operator_that_cannot_be_dispatched_is_refused(gpu):
    assert "no WGSL" in PROVIDER.support(gpu, blend(CustomOperator("Blend", function=np.add)))["b"]
    assert "dispatch size" in PROVIDER.support(gpu, blend(replace(BLEND, workgroups=lambda *_: [70000])))["b"]
