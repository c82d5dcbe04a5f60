"""Work at the edge of a device's limits runs, or is refused at the capability query."""

from dataclasses import replace

import numpy as np
import pytest

from tests.providers.wgpu.graphs import check, normal
from tests.providers.wgpu.running import PROVIDER, build, node, prepare, run
from trivium.graph.errors import UnsupportedError
from trivium.providers.interface import Device, Effort, Settings
from trivium.providers.wgpu import adapters


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.parametrize(("operator", "attributes"), [("Concat", {"axis": 1}), ("Sum", {})])
def test_more_inputs_than_bindings(minimum_gpu, random, operator, attributes):
    feeds = {f"x{n}": normal(random, 2, 3) for n in range(32)}
    check(([node(operator, " ".join(feeds), "y", **attributes)], feeds, {}), minimum_gpu)


def test_more_workgroups_than_one_dimension_holds(minimum_gpu, random):
    a = random.random((1, 64, 440, 440), np.float32)
    feeds = {"a": a, "b": a[:, ::-1]}
    (y,) = run(prepare(build([node("Add", "a b", "y")], feeds), feeds), feeds, minimum_gpu, family="hardware")
    assert np.array_equal(y, a + a[:, ::-1])


@pytest.mark.parametrize("family", ["hardware", "software"])
def test_sums_longer_than_lavapipe_loops(minimum_gpu, random, family):
    feeds = {"a": random.random((2, 100_003), np.float32), "b": random.random((100_003, 3), np.float32)}
    nodes = [node("MatMul", "a b", "p"), node("ReduceSum", "a", "s"), node("Softmax", "a", "y")]
    check((nodes, feeds, {}), minimum_gpu, outputs="p s y", family=family)


def test_a_tensor_beyond_the_binding_size_is_refused(minimum_gpu):
    feeds = {"x": np.zeros((1, 1), np.float32)}
    nodes = [node("Relu", "x", "a"), node("Expand", "a shape", "b"), node("Relu", "b", "y")]
    model = prepare(build(nodes, feeds, {"shape": [6000, 6000]}), feeds)
    reasons = PROVIDER.support(minimum_gpu, model)
    assert reasons.keys() == {"b", "y"} and "binding size" in reasons["y"]
    with pytest.raises(UnsupportedError, match="binding size"):
        PROVIDER.compile(minimum_gpu, model, Settings(), Effort())


def test_support_rests_on_the_description_alone():
    feeds = {"x": np.zeros((40, 40), np.float32)}
    model = prepare(build([node("Relu", "x", "y")], feeds), feeds)
    for size, refused in (("4096", {"y"}), ("8192", set())):
        elsewhere = Device("wgpu:7", "gpu", "wgpu", space="wgpu:7", capabilities=(("binding_bytes", size),))
        assert PROVIDER.support(elsewhere, model).keys() == refused


def test_a_reduction_that_gives_indices_keeps_its_own_kernel(minimum_gpu, random):
    nodes = [node("ArgMax", "x", "best", axis=1), node("ScatterElements", "x best marks", "y", axis=1)]
    check((nodes, {"x": normal(random, 3, 8400)}, {"marks": normal(random, 3, 1)}), minimum_gpu)


def test_a_fused_kernel_over_the_loop_limit_is_taken_apart(minimum_gpu, random):
    nodes = [node("Softmax", "x", "a"), node("ReduceMean", "x last", "b"), node("ReduceMax", "x last", "c")]
    nodes += [node("Add", "a b", "d"), node("Mul", "d c", "y")]
    check((nodes, {"x": normal(random, 2, 16000) + 1}, {"last": [-1]}), minimum_gpu, family="software")


@pytest.fixture
def small_bindings(minimum_gpu, monkeypatch):
    """The device, held to bindings of 16 KiB."""
    gpu = adapters.open_gpu(minimum_gpu)
    monkeypatch.setattr(gpu, "capabilities", replace(gpu.capabilities, binding_bytes=1 << 14))
    return replace(minimum_gpu, capabilities=gpu.capabilities.describe())


@pytest.mark.parametrize("family", ["hardware", "software"])
@pytest.mark.parametrize("tokens", [1, 6])
def test_weights_beyond_the_binding_size_are_split(small_bindings, random, family, tokens):
    nodes = [node("Gather", "table ids", "x"), node("Gemm", "x table bias", "y", transB=1)]
    weights = {"table": normal(random, 301, 33), "bias": normal(random, 301)}
    ids = np.int64([-1, 0, 124, 125, 248, 249])[:tokens]
    check((nodes, {"ids": ids}, weights), small_bindings, outputs="x y", family=family)


def test_plans_for_other_shapes_and_variants_share_the_weights(gpu, random, monkeypatch):
    weights, memory = {"w": normal(random, 70, 90)}, PROVIDER.memory(gpu)
    sizes, write = [], memory.write
    monkeypatch.setattr(
        memory, "write", lambda array, *place: (sizes.append(array.size), write(array, *place))
    )
    alive = [
        check(([node("MatMul", "x w", "y")], {"x": normal(random, rows, 70)}, weights), gpu, family=family)
        for rows, family in ((1, "hardware"), (40, "hardware"), (40, "software"))
    ]
    assert sum(size >= 70 * 90 for size in sizes) == 1 and len(alive) == 3
