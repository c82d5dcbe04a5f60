"""A subgraph with open dimensions takes new shapes with no compile, and its memory stays bounded."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import trivium
from tests.graphs import parse
from tests.providers.wgpu.running import PROVIDER, execute
from trivium.graph.builder import ModelBuilder
from trivium.graph.errors import DataError
from trivium.graph.onnx.export import to_proto
from trivium.graph.onnx.load import load
from trivium.graph.passes.fold import fold
from trivium.providers.bound import Bound
from trivium.providers.interface import Effort, Settings
from trivium.providers.refusal import RefusedValuesError

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


@pytest.fixture(scope="module")
def layer():
    """Attention with two heads, reshaped and scaled by shape arithmetic as exporters write it."""
    builder = ModelBuilder()
    add, x = builder.add, builder.input("x", ["batch", "length", 16])
    lead = add("Shape", x, end=2)
    heads = add("Reshape", add("MatMul", x, normal(16, 16)), add("Concat", lead, [2, 8], axis=0))
    query, key = (add("Transpose", heads, perm=order) for order in ([0, 2, 1, 3], [0, 2, 3, 1]))
    scale = add("Sqrt", add("Cast", add("Shape", x, start=1, end=2), to=1))
    mixed = add("MatMul", add("Softmax", add("Div", add("MatMul", query, key), scale)), query)
    joined = add("Reshape", add("Transpose", mixed, perm=[0, 2, 1, 3]), add("Concat", lead, [16], axis=0))
    return fold(builder.build(add("LayerNormalization", joined, normal(16)), add("ReduceMean", joined, [1])))


@pytest.fixture(scope="module")
def check(layer):
    session = onnxruntime.InferenceSession(to_proto(layer).SerializeToString())

    def check(run, batch, length):
        x = normal(batch, length, 16)
        for found, wanted in zip(run([x]), session.run(None, {"x": x}), strict=True):
            np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4, strict=True)

    return check


def bound(device, model, family="software"):
    executable = PROVIDER.compile(device, model, Settings(options=(("family", family),)), Effort())
    return Bound(PROVIDER, device, model, executable)


@pytest.mark.parametrize("family", ["hardware", "software"])
def test_a_new_shape_compiles_and_allocates_nothing(minimum_gpu, layer, check, monkeypatch, family):
    assert PROVIDER.support(minimum_gpu, layer) == {}
    run = bound(minimum_gpu, layer, family).run
    check(run, 3, 70)
    gpu_device = PROVIDER.memory(minimum_gpu).gpu_device
    for name in ("_create_buffer", "create_bind_group", "create_compute_pipeline"):
        monkeypatch.setattr(gpu_device, name, lambda *_, **__: pytest.fail("a new shape created an object"))
    for batch, length in ((3, 69), (1, 65), (2, 33), (3, 64), (3, 64), (3, 64), (3, 18)):
        check(run, batch, length)


def test_sizes_far_apart_share_the_weights_and_the_intermediates(gpu, layer, check, monkeypatch):
    memory, executable = PROVIDER.memory(gpu), PROVIDER.compile(gpu, layer, Settings(), Effort())
    runs = [Bound(PROVIDER, gpu, layer, executable).run for _ in range(2)]
    check(runs[0], 2, 5)
    check(runs[0], 2, 5)
    written, write = [], memory.write
    monkeypatch.setattr(
        memory, "write", lambda array, *rest: (written.append(array.ndim), write(array, *rest))
    )
    check(runs[1], 4, 150)
    # The first launch had encoded its next call, for intermediates that have moved since.
    check(runs[0], 2, 5)
    assert written == [3, 1, 3]  # Each request's input, and the sizes of the new one.


def test_threads_share_an_executable_at_different_shapes(gpu, layer, check):
    executable = PROVIDER.compile(gpu, layer, Settings(), Effort())

    def work(length):
        check(lambda arrays: execute(executable, layer, {"x": arrays[0]}, gpu), 2, length)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [*range(5, 19)] * 2))


def test_unusual_and_invalid_requests(gpu):
    model = fold(load(parse("g (float[n, 2] a, float[m, 2] b) => (float[?, 2] y) { y = Add(a, b) }")))
    run, a = bound(gpu, model).run, normal(3, 2)
    for b in (normal(3, 2), normal(1, 2)):
        np.testing.assert_array_equal(run([a, b])[0], a + b, strict=True)
    assert run([a[:0], a[:0]])[0].shape == (0, 2)
    with pytest.raises(DataError, match="Add"):
        run([a, normal(2, 2)])
    with pytest.raises(DataError, match="does not fit"):
        run([a, normal(3, 3)])


OUTER = """g (float[n, 1] x) => (float y) {
    t = Transpose(x)
    outer = MatMul(x, t)
    weights = Softmax(outer)
    y = ReduceMax<keepdims = 0>(weights)
}"""


def test_a_request_beyond_the_binding_size_is_refused_alone(minimum_gpu):
    run = bound(minimum_gpu, fold(load(parse(OUTER)))).run
    with pytest.raises(RefusedValuesError, match="binding size"):
        run([np.zeros((6000, 1), np.float32)])
    assert run([np.zeros((4, 1), np.float32)])[0] == 0.25


def test_every_shape_runs_on_a_preferred_gpu_as_one_subgraph(gpu, layer, check, monkeypatch):
    monkeypatch.setenv("TRIVIUM_DISABLE", "isolation")
    with trivium.compile(to_proto(layer), emulate=True, prefer=gpu.id, budget=0, background=False) as graph:
        for length in (9, 12, 7, 30):
            check(lambda arrays: graph.run({"x": arrays[0]}).values(), 2, length)
            assert [subgraph.device.id for subgraph in graph.plan.subgraphs] == [gpu.id]


def convolution(groups, stride):
    builder = ModelBuilder()
    x, weights = builder.input("x", ["batch", 8, "height", "width"]), normal(8, 8 // groups, 3, 3)
    y = builder.add("Conv", x, weights, normal(8), group=groups, pads=[1] * 4, strides=[stride] * 2)
    return fold(builder.build(y))


@pytest.mark.parametrize(("groups", "stride"), [(1, 1), (1, 2), (8, 1), (8, 2)])
def test_a_convolution_divides_by_open_sizes_once_for_a_whole_tile(gpu, groups, stride):
    model = convolution(groups, stride)
    session = onnxruntime.InferenceSession(to_proto(model).SerializeToString())
    executable = PROVIDER.compile(gpu, model, Settings(options=(("family", "software"),)), Effort())
    run = Bound(PROVIDER, gpu, model, executable).run
    shapes = [(2, 8, 96, 96), (3, 8, 61, 67), (2, 8, 2500, 2), (1, 8, 3, 2001)]
    for x in (normal(*shape) for shape in shapes):
        np.testing.assert_allclose(run([x])[0], session.run(None, {"x": x})[0], atol=1e-4, strict=True)
    (kernel,) = executable.sized((shapes[0],)).loaded.kernels
    assert "registers" in kernel.name and "registers 1x" not in kernel.name
    # A quotient and a remainder each: for the workgroup's tile, the segment's line, and the line's image.
    assert len(re.findall(r"[/%] size", kernel.text)) <= 6


def test_layers_that_differ_only_in_scalar_weights_share_a_pipeline(gpu):
    builder, scales = ModelBuilder(), np.float32([[0.37], [-1.21], [0.37]])
    y, weights = builder.add("Relu", builder.input("x", ["rows", 8])), normal(8, 8)
    for scale, shift in zip(scales, np.float32([[0.1], [0.7], [1e-3]]), strict=True):
        y = builder.add("Add", builder.add("Mul", builder.add("MatMul", y, weights), scale), shift)
    model, x = fold(builder.build(y)), normal(5, 8)
    executable = PROVIDER.compile(gpu, model, Settings(), Effort())
    (wanted,) = onnxruntime.InferenceSession(to_proto(model).SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(execute(executable, model, {"x": x}, gpu)[0], wanted, atol=1e-5)
    _, *layers = executable.sized((x.shape,)).loaded.kernels
    assert len(layers) == 3 and len({kernel.text for kernel in layers}) == 1


def test_a_kernels_text_does_not_depend_on_how_its_sizes_came_about(gpu):
    """So a region that is verified alone finds its pipelines compiled."""
    texts = set()
    for stride in (1, 2):
        builder = ModelBuilder()
        x = builder.input("x", ["batch", 8, "height", "width"])
        pooled = builder.add("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[stride] * 2)
        model = fold(builder.build(builder.add("Conv", pooled, normal(8, 8, 3, 3), pads=[1] * 4)))
        executable = PROVIDER.compile(gpu, model, Settings(options=(("family", "software"),)), Effort())
        texts.add(executable.sized(((2, 8, 48 * stride, 48 * stride),)).loaded.kernels[-1].text)
    assert len(texts) == 1
