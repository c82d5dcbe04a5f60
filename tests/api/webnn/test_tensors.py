"""Tensors and dispatch: order, lifetimes, checks, and where data stays."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import trivium
from trivium import DataError
from trivium.webnn.descriptors import DATA_TYPES

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def doubling(context):
    builder = context.create_graph_builder()
    return builder.build({"y": builder.input("x", X.shape) * 2 + 1}, budget=0)


def applying(context, function):
    builder = context.create_graph_builder()
    operator = trivium.CustomOperator("Apply", function=function)
    return builder.build({"y": builder.custom(operator, builder.input("x", X.shape))}, budget=0)


def filled(context, array=X, **options):
    tensor = context.create_tensor(array.shape, array.dtype, **options)
    context.write_tensor(tensor, array)
    return tensor


def model(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]>' + text)


@pytest.mark.parametrize("data_type", [*DATA_TYPES, "bool"])
def test_a_tensor_starts_as_zeros_and_gives_back_what_was_written(context, data_type):
    tensor = context.create_tensor([3, 1], data_type)
    assert (tensor.shape, tensor.data_type, tensor.constant) == ((3, 1), data_type, False)
    np.testing.assert_array_equal(context.read_tensor(tensor), np.zeros((3, 1), data_type), strict=True)
    data = np.arange(6).astype(data_type)[::2, None]
    context.write_tensor(tensor, data)
    context.read_tensor(tensor)[:] = 0
    np.testing.assert_array_equal(context.read_tensor(tensor), data, strict=True)


def test_contents_may_be_lists_or_bytes_and_be_read_into_the_callers_memory(context):
    tensor, out, raw = context.create_tensor([2, 3]), np.empty((3, 2), np.float32).T, bytearray(24)
    context.write_tensor(tensor, X.tolist())
    assert context.read_tensor(tensor, out) is out
    np.testing.assert_array_equal(out, X)
    context.write_tensor(tensor, (X + 1).tobytes())
    context.read_tensor(tensor, raw)
    assert raw == (X + 1).tobytes()


def test_chained_dispatches_copy_nothing(on_gpu, transfers):
    first, second = doubling(on_gpu), doubling(on_gpu)
    a, b = filled(on_gpu), on_gpu.create_tensor(X.shape)
    transfers.clear()
    for _ in range(2):
        on_gpu.dispatch(first, {"x": a}, {"y": b})
        on_gpu.dispatch(second, {"x": b}, {"y": a})
    assert a.space != "host"
    assert transfers == {}
    assert first.plan.transfers == ()
    np.testing.assert_array_equal(on_gpu.read_tensor(a), 16 * X + 15)
    assert transfers == {"down": 1}


def test_tensors_follow_the_plan_to_its_device(gpu, transfers):
    context = trivium.create_context(devices=["onnxruntime:cpu", "wgpu"], emulate=True)
    builder = context.create_graph_builder()
    graph = builder.build({"y": -builder.input("x", X.shape)}, pin={"neg": "gpu"}, budget=0)
    a, b = filled(context), context.create_tensor(X.shape)
    assert a.space == "host"
    transfers.clear()
    for source, target in [(a, b), (b, a), (a, b)]:
        context.dispatch(graph, {"x": source}, {"y": target})
    np.testing.assert_array_equal(context.read_tensor(b), -X)
    assert transfers == {"up": 1, "down": 1}
    context.dispatch(doubling(context), {"x": b}, {"y": a})
    np.testing.assert_array_equal(context.read_tensor(a), 1 - 2 * X)


def test_where_tensors_are_fixed_counts_in_the_plan(gpu, transfers):
    """On the made-up workstation, this is too little work to pay for copies in either direction."""
    context, size = trivium.create_context(devices=["onnxruntime:cpu", "wgpu"], emulate=True), 1 << 20
    profile = Path(__file__).parents[2] / "profiles" / "fixtures" / "made-up-workstation.json"
    graph = context.compile(
        model(f"g (float[{size}] x) => (float[{size}] y) {{ y = Neg(x) }}"), profile=profile
    )
    assert graph.devices == ["cpu"]
    data = np.arange(size, dtype=np.float32)
    tensors = {"x": filled(context, data, device="gpu")}, {"y": context.create_tensor([size], device="gpu")}
    plan = context.prepare(graph, *tensors)
    assert (plan.kinds, plan.transfers) == (("gpu",), ())
    transfers.clear()
    context.dispatch(graph, *tensors)
    np.testing.assert_array_equal(context.read_tensor(tensors[1]["y"]), -data)
    assert (transfers, graph.devices) == ({"down": 1}, ["gpu"])
    graph.run({"x": data})
    assert graph.devices == ["cpu"]


def test_the_first_dispatch_compiles_nothing(context, monkeypatch):
    graph = doubling(context)
    monkeypatch.delattr("trivium.runtime.compiler.Compiler.executable")
    monkeypatch.delattr("trivium.runtime.compiler.Compiler.link")
    y = context.create_tensor(X.shape)
    context.dispatch(graph, {"x": filled(context)}, {"y": y})
    np.testing.assert_array_equal(y, 2 * X + 1)


def test_dispatch_returns_at_once_and_later_calls_keep_their_order(on_cpu):
    gate = threading.Event()
    gate.set()
    graph = applying(on_cpu, lambda x: x + gate.wait(30))
    gate.clear()
    x, first, second = filled(on_cpu), on_cpu.create_tensor(X.shape), on_cpu.create_tensor(X.shape)
    on_cpu.dispatch(graph, {"x": x}, {"y": first})
    data = X * 10
    on_cpu.write_tensor(x, data)
    data[:] = 0
    on_cpu.dispatch(graph, {"x": x}, {"y": second})
    x.destroy()
    graph.destroy()
    gate.set()
    np.testing.assert_array_equal(second, X * 10 + 1)
    np.testing.assert_array_equal(first, X + 1)


def test_dispatched_work_runs_without_a_read(on_cpu):
    ran = threading.Event()
    graph = applying(on_cpu, lambda x: (ran.set(), x)[1])
    ran.clear()
    on_cpu.dispatch(graph, {"x": filled(on_cpu)}, {"y": on_cpu.create_tensor(X.shape)})
    assert ran.wait(30)


def test_a_failed_dispatch_raises_where_its_results_are_read(on_cpu):
    graph = on_cpu.compile(model("g (float[2, 3] x, int64 i) => (float[3] y) { y = Gather(x, i) }"))
    negate = on_cpu.compile(model("g (float[3] x) => (float[3] y) { y = Neg(x) }"))
    x, index, y, z = (
        filled(on_cpu),
        filled(on_cpu, np.array(7)),
        on_cpu.create_tensor([3]),
        on_cpu.create_tensor([3]),
    )

    def run():
        on_cpu.dispatch(graph, {"x": x, "i": index}, {"y": y})
        on_cpu.dispatch(negate, {"x": y}, {"y": z})
        return on_cpu.read_tensor(z)

    with pytest.raises(DataError, match="7"):
        run()
    on_cpu.write_tensor(index, 1)
    np.testing.assert_array_equal(run(), -X[1])
    assert not on_cpu.lost


def test_onnx_models_with_open_shapes_dispatch(context):
    graph = context.compile(
        model("g (float[n, 3] x) => (float[n, 3] y, float[n, 3] x) { y = Relu(x) }"), budget=0
    )
    for data in (X - 2, np.tile(X, (2, 1)), X):
        y, same = context.create_tensor(data.shape), context.create_tensor(data.shape)
        context.dispatch(graph, {"x": filled(context, data)}, {"y": y, "x": same})
        np.testing.assert_array_equal(y, np.maximum(data, 0))
        np.testing.assert_array_equal(same, data)
    with pytest.raises(DataError, match=r"output 'y' is a float32\[5, 3\]"):
        context.dispatch(graph, {"x": filled(context)}, {"y": context.create_tensor([5, 3]), "x": same})


def test_an_input_may_decide_a_shape(context):
    graph = context.compile(
        model("g (float[2, 3] x, int64[2] s) => (float[?, ?] y) { y = Reshape(x, s) }"), budget=0
    )
    y = context.create_tensor([3, 2])
    context.dispatch(graph, {"x": filled(context), "s": filled(context, np.array([3, 2]))}, {"y": y})
    np.testing.assert_array_equal(y, X.reshape(3, 2))
    context.dispatch(graph, {"x": filled(context), "s": filled(context, np.array([6, 1]))}, {"y": y})
    with pytest.raises(DataError, match=r"float32\[6, 1\]"):
        context.read_tensor(y)


def test_one_tensor_may_feed_two_inputs_and_an_output_may_share_an_inputs_name(context):
    builder = context.create_graph_builder()
    graph = builder.build({"a": builder.input("a", X.shape) * builder.input("b", X.shape)}, budget=0)
    x, y = filled(context), context.create_tensor(X.shape)
    context.dispatch(graph, {"a": x, "b": x}, {"a": y})
    np.testing.assert_array_equal(y, X * X)
    np.testing.assert_array_equal(graph.run({"a": X, "b": x})["a"], X * X)


def test_threads_share_a_context(context):
    graph = doubling(context)

    def work(offset):
        x, y = context.create_tensor(X.shape), context.create_tensor(X.shape)
        for step in range(20):
            context.write_tensor(x, X + offset + step)
            context.dispatch(graph, {"x": x}, {"y": y})
            np.testing.assert_array_equal(y, 2 * (X + offset + step) + 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(0, 400, 100)))


def test_misuse_is_refused_before_any_work(context):
    other = trivium.create_context(devices=["onnxruntime"])
    graph, x, y = doubling(context), filled(context), filled(context)
    with filled(context) as destroyed, doubling(context) as closed:
        pass
    attempts = {
        "graph belongs to another context": (doubling(other), {"x": x}, {"y": y}),
        "input 'x' belongs to another context": (graph, {"x": filled(other)}, {"y": y}),
        "output 'y' was destroyed": (graph, {"x": x}, {"y": destroyed}),
        "closed or destroyed": (closed, {"x": x}, {"y": y}),
        r"float32\[3, 2\] tensor; the graph has float32\[2, 3\]": (
            graph,
            {"x": filled(context, X.T)},
            {"y": y},
        ),
        r"int32\[2, 3\]": (graph, {"x": x}, {"y": context.create_tensor(X.shape, "int32")}),
        "a tensor for each": (graph, {"x": x, "z": x}, {"y": y}),
        "the outputs are": (graph, {"x": x}, {}),
        "share their memory": (graph, {"x": y}, {"y": y}),
        "ndarray, not a tensor": (graph, {"x": X}, {"y": y}),
        "constant": (graph, {"x": context.create_constant_tensor(X)}, {"y": y}),
        "graph is a str": ("model.onnx", {"x": x}, {"y": y}),
    }
    for message, arguments in attempts.items():
        with pytest.raises(DataError, match=message):
            context.dispatch(*arguments)
    for data in (X.T, X.astype(np.float64), b"123", "text", None, [[1], [2, 3]]):
        with pytest.raises(DataError):
            context.write_tensor(y, data)
    np.testing.assert_array_equal(y, X)
    for tensor in (destroyed, filled(other), context.create_tensor(X.shape, readable=False, writable=False)):
        with pytest.raises(DataError):
            context.read_tensor(tensor)
        with pytest.raises(DataError):
            context.write_tensor(tensor, X)


def test_a_constant_tensor_serves_many_graphs_and_may_be_destroyed_after_the_build(context):
    with context.create_constant_tensor(X) as weights:
        graphs = []
        for operator in ("add", "mul"):
            builder = context.create_graph_builder()
            y = getattr(builder, operator)(builder.input("x", X.shape), builder.constant(weights))
            graphs.append(builder.build({"y": y}, budget=0))
        with pytest.raises(DataError, match="another context"):
            trivium.create_context().create_graph_builder().constant(weights)
    np.testing.assert_array_equal([graph.run({"x": X})["y"] for graph in graphs], [X + X, X * X])
    with pytest.raises(DataError, match="destroyed"):
        context.create_graph_builder().constant(weights)
    with pytest.raises(TypeError, match="create_constant_tensor"):
        context.create_graph_builder().constant(filled(context))


def test_destroying_frees_a_tensors_buffer(on_gpu):
    graph, x, y = doubling(on_gpu), filled(on_gpu), filled(on_gpu)
    buffer = weakref.ref(y.gpu_buffer)
    on_gpu.dispatch(graph, {"x": x}, {"y": y})
    y.destroy()
    on_gpu.read_tensor(x)
    gc.collect()
    assert buffer() is None


def test_destroying_a_context_takes_everything_with_it(context):
    graph, x, builder = doubling(context), filled(context), context.create_graph_builder()
    pending = x + 1
    assert not context.lost
    context.destroy()
    context.destroy()

    async def cause():
        return await context.lost

    assert context.lost and "destroyed" in context.lost.result() == asyncio.run(cause())
    for use in (
        lambda: graph.run({"x": X}),
        lambda: context.read_tensor(x),
        lambda: context.read_tensor(pending),
        lambda: context.create_tensor([1]),
        lambda: builder.input("x", [1]),
        lambda: context.compile(b""),
        context.create_graph_builder,
    ):
        with pytest.raises(DataError, match="destroyed"):
            use()


def test_host_tensors_share_their_memory_through_dlpack(on_cpu):
    graph, x, y = doubling(on_cpu), filled(on_cpu), on_cpu.create_tensor(X.shape)
    snapshot, source, target = np.asarray(y), np.from_dlpack(x), np.from_dlpack(y)
    source += 1
    on_cpu.dispatch(graph, {"x": x}, {"y": y})
    assert np.shares_memory(np.asarray(y, copy=False), target)
    np.testing.assert_array_equal(target, 2 * X + 3)
    assert not snapshot.any()


def test_device_tensors_reach_numpy_only_as_copies(on_gpu):
    x = filled(on_gpu)
    np.testing.assert_array_equal(np.from_dlpack(x), X)
    assert x.space != "host"
    with pytest.raises(BufferError):
        np.from_dlpack(x, copy=False)
    with pytest.raises(ValueError, match="Allow a copy"):
        np.asarray(x, copy=False)
