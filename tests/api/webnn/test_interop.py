"""Sharing devices, buffers and command encoders with the caller's own wgpu code."""

import gc

import numpy as np
import pytest
import wgpu

import trivium
from trivium import DataError, DeviceError, UnsupportedError

USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
X = np.arange(8, dtype=np.float32).reshape(2, 4)
W = np.linspace(-1, 1, 16, dtype=np.float32).reshape(4, 4)
ADD_TEN = """
@group(0) @binding(0) var<storage, read_write> data: array<f32>;
@compute @workgroup_size(8) fn main(@builtin(global_invocation_id) id: vec3u) { data[id.x] += 10.0; }
"""


@pytest.fixture
def context(own_device):
    with trivium.create_context(gpu_device=own_device, devices=["onnxruntime", "wgpu", "numpy"]) as context:
        yield context


def upload(device, array, usage=USAGE):
    return device.create_buffer_with_data(data=array, usage=usage)


def download(device, buffer):
    return np.frombuffer(device.queue.read_buffer(buffer), np.float32).reshape(X.shape)


def add_ten(device, encoder, buffer):
    module = device.create_shader_module(code=ADD_TEN)
    pipeline = device.create_compute_pipeline(
        layout="auto", compute={"module": module, "entry_point": "main"}
    )
    entries = [{"binding": 0, "resource": {"buffer": buffer}}]
    compute = encoder.begin_compute_pass()
    compute.set_pipeline(pipeline)
    compute.set_bind_group(
        0, device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
    )
    compute.dispatch_workgroups(1)
    compute.end()


def product(context, weights=W, **options):
    builder = context.create_graph_builder()
    y = builder.relu(builder.matmul(builder.input("x", X.shape), builder.constant(weights), label="product"))
    return builder.build({"y": y}, budget=0, **options)


def test_shader_graph_and_shader_run_in_one_submit(context, own_device, transfers, monkeypatch):
    graph, source = product(context), upload(own_device, X)
    x, y = context.wrap_buffer(source, X.shape), context.create_tensor(X.shape)
    assert context.gpu_device is own_device
    submits, submit = [], own_device.queue.submit
    monkeypatch.setattr(own_device.queue, "submit", lambda buffers: submits.append(submit(buffers)))
    transfers.clear()
    encoder = own_device.create_command_encoder()
    add_ten(own_device, encoder, source)
    context.dispatch(graph, {"x": x}, {"y": y}, encoder=encoder)
    add_ten(own_device, encoder, y.gpu_buffer)
    own_device.queue.submit([encoder.finish()])
    assert (len(submits), transfers) == (1, {})
    np.testing.assert_allclose(y, np.maximum((X + 10) @ W, 0) + 10, rtol=1e-5)


@pytest.mark.parametrize("pin", [{}, {"product": "cpu"}], ids=["on the GPU", "split"])
def test_a_dispatch_is_in_order_with_the_callers_submits(context, own_device, pin):
    graph = product(context, pin=pin)
    source, target = (
        upload(own_device, X, wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC) for _ in range(2)
    )
    x, y = context.wrap_buffer(source, X.shape), context.wrap_buffer(target, X.shape)
    for step in range(3):
        context.dispatch(graph, {"x": x}, {"y": y})
        encoder = own_device.create_command_encoder()
        add_ten(own_device, encoder, source)
        add_ten(own_device, encoder, target)
        own_device.queue.submit([encoder.finish()])
        np.testing.assert_allclose(
            download(own_device, target), np.maximum((X + 10 * step) @ W, 0) + 10, rtol=1e-5
        )


def test_a_constant_on_the_gpu_is_never_copied(context, own_device, transfers):
    # Without COPY_SRC, not even the build could read it.
    with context.wrap_buffer(
        upload(own_device, W, wgpu.BufferUsage.STORAGE), W.shape, constant=True
    ) as weights:
        graph = product(context, weights)
    assert list(graph.inputs) == ["x"]
    assert [transfer.tensor for transfer in graph.plan.transfers] == ["x", "y"]
    x, y = context.wrap_buffer(upload(own_device, X), X.shape), context.create_tensor(X.shape)
    transfers.clear()
    context.dispatch(graph, {"x": x}, {"y": y})
    assert transfers == {}
    np.testing.assert_allclose(y, np.maximum(X @ W, 0), atol=1e-5)
    np.testing.assert_allclose(graph.run({"x": -X})["y"], np.maximum(-X @ W, 0), atol=1e-5)
    (mapped,) = graph.map([{"x": X}])
    np.testing.assert_allclose(mapped["y"], np.maximum(X @ W, 0), atol=1e-5)


def test_a_constant_that_the_cpu_needs_is_fetched_once(context, own_device, transfers):
    weights = context.wrap_buffer(upload(own_device, W), W.shape, constant=True)
    graph = product(context, weights, pin={"*": "cpu"})
    transfers.clear()
    np.testing.assert_allclose(graph.run({"x": X})["y"], np.maximum(X @ W, 0), atol=1e-5)
    assert transfers == {}


def test_faulty_buffers_and_encoders_never_reach_a_submit(context, own_device):
    other = own_device.adapter.request_device_sync()
    for buffer, message in [
        (upload(other, X), "another device"),
        (upload(own_device, X[0]), "needs 32"),
        (upload(own_device, X, wgpu.BufferUsage.UNIFORM), "STORAGE"),
        (X, "not a GPU buffer"),
    ]:
        with pytest.raises(DataError, match=message):
            context.wrap_buffer(buffer, X.shape)
    graph, buffer = product(context), upload(own_device, X)
    x, twin, y = (
        context.wrap_buffer(buffer, X.shape),
        context.wrap_buffer(buffer, X.shape),
        context.create_tensor(X.shape),
    )
    with pytest.raises(DataError, match="share their memory"):
        context.dispatch(graph, {"x": x}, {"y": twin})
    for encoder in (other.create_command_encoder(), "encoder"):
        with pytest.raises(DataError, match="encoder"):
            context.dispatch(graph, {"x": x}, {"y": y}, encoder=encoder)
    context.dispatch(graph, {"x": x}, {"y": y})
    buffer.destroy()
    for use in (
        lambda: context.dispatch(graph, {"x": x}, {"y": y}),
        lambda: context.dispatch(graph, {"x": y}, {"y": x}, encoder=own_device.create_command_encoder()),
        lambda: context.read_tensor(x),
        lambda: context.write_tensor(x, X),
        lambda: context.read_tensor(x + 1),
    ):
        with pytest.raises(DataError, match="destroyed"):
            use()
    np.testing.assert_allclose(y, np.maximum(X @ W, 0), atol=1e-5)


def test_only_a_graph_that_is_wholly_on_the_gpu_records(context, own_device):
    graph, x, y = (
        product(context, pin={"product": "cpu"}),
        context.create_tensor(X.shape),
        context.create_tensor(X.shape),
    )
    with pytest.raises(UnsupportedError, match="wholly on one GPU"):
        context.dispatch(graph, {"x": x}, {"y": y}, encoder=own_device.create_command_encoder())


def test_contexts_on_one_adapter_share_one_device(on_gpu, own_device):
    chosen = [trivium.create_context(adapter=own_device.adapter) for _ in range(2)]
    assert chosen[0].gpu_device is chosen[1].gpu_device is on_gpu.gpu_device
    assert product(chosen[0]).devices == ["gpu"]
    with pytest.raises(DataError, match="Drop one"):
        trivium.create_context(adapter=own_device.adapter, gpu_device=own_device)


def test_a_context_without_a_gpu_has_no_buffers(on_cpu):
    with pytest.raises(UnsupportedError, match="gpu_device="):
        _ = on_cpu.create_tensor([1]).gpu_buffer


def test_losing_the_device_of_its_tensors_loses_the_context(own_device, monkeypatch):
    context = trivium.create_context(gpu_device=own_device, devices=["wgpu"])
    graph, x, y = product(context), context.create_tensor(X.shape), context.create_tensor(X.shape)

    def lost():
        raise wgpu.GPUValidationError("Parent device is lost")

    monkeypatch.setattr(own_device, "create_command_encoder", lost)
    context.dispatch(graph, {"x": x}, {"y": y})
    assert "lost" in context.lost.result(30)
    with pytest.raises((DataError, DeviceError), match="lost"):
        context.read_tensor(y)


def test_recorded_work_outlives_its_graph_and_tensors(context, own_device):
    graph, x, y = product(context), context.create_tensor(X.shape), context.create_tensor(X.shape)
    context.write_tensor(x, X)
    encoder, result = own_device.create_command_encoder(), y.gpu_buffer
    context.dispatch(graph, {"x": x}, {"y": y}, encoder=encoder)
    context.destroy()
    gc.collect()
    own_device.queue.submit([encoder.finish()])
    np.testing.assert_allclose(download(own_device, result), np.maximum(X @ W, 0), atol=1e-5)


def test_a_dispatch_fails_over_like_a_run(context, monkeypatch):
    graph, x, y = product(context), context.create_tensor(X.shape), context.create_tensor(X.shape)
    context.write_tensor(x, X)

    def fail(launch):
        raise DeviceError("it ran out of memory")

    monkeypatch.setattr("trivium.providers.wgpu.executable.WgpuLaunch.__call__", fail)
    with pytest.warns(RuntimeWarning, match="left wgpu"):
        for _ in range(2):
            context.dispatch(graph, {"x": x}, {"y": y})
            np.testing.assert_allclose(y, np.maximum(X @ W, 0), atol=1e-5)
    assert (graph.devices, x.space, bool(context.lost)) == (["cpu"], "host", False)
