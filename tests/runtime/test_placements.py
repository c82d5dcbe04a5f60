"""Plans over the real engines and stand-ins give the reference's answers with just the planned copies."""

import random
from collections import Counter

import numpy as np
import pytest

import trivium
from tests.graphs import assert_right, normal, parse, random_graph
from tests.inspecting import table
from trivium.mobilenet import mobilenet_v2


@pytest.fixture(autouse=True)
def _in_process(monkeypatch, gpu):
    monkeypatch.setenv("TRIVIUM_DISABLE", "isolation")


def count_copies(monkeypatch, graph):
    """From now on, count each real upload and download by direction and size."""
    copies = Counter()

    def watch(memory, space):
        upload, download = memory.upload, memory.download_all

        def counted_upload(array, buffer):
            copies["host", space, array.nbytes] += 1
            upload(array, buffer)

        def counted_download(buffers):
            arrays = download(buffers)
            copies.update((space, "host", array.nbytes) for array in arrays)
            return arrays

        monkeypatch.setattr(memory, "upload", counted_upload)
        monkeypatch.setattr(memory, "download_all", counted_download)

    for space, memory in table(graph).latest.active.program.memories.items():
        watch(memory, space)
    return copies


def planned_copies(graph):
    return Counter((each.source, each.target, each.nbytes) for each in graph.plan.transfers)


def test_mobilenet_runs_split_over_all_three_kinds_with_the_planned_copies(monkeypatch):
    model, inputs = mobilenet_v2(size=32, width=0.25), {"pixel_values": normal(1, 3, 32, 32)}
    pin = {"stem.*": "gpu", "block?.*": "gpu", "block1?.*": "npu", "head.*": "cpu"}
    graph = trivium.compile(model, emulate=True, pin=pin, budget=0)
    assert graph.devices == ["cpu", "gpu", "npu"]
    copies = count_copies(monkeypatch, graph)
    assert_right(graph, model, inputs, 1e-2)
    assert copies == planned_copies(graph)
    assert len(graph.plan.transfers) == 4


def test_a_tensor_with_several_readers_is_copied_once_and_weights_never(monkeypatch):
    model = parse(
        """g (float[8, 8] x) => (float[8, 8] y) {
            a = Relu(x)  b = MatMul(a, w)  c = Sigmoid(a)  d = Add(b, c)  e = Tanh(d)  y = Mul(e, a) }""",
        w=normal(8, 8),
    )
    graph = trivium.compile(model, emulate=True, pin={"*": "gpu", "a_op": "cpu", "e_op": "cpu"})
    copies = count_copies(monkeypatch, graph)
    assert_right(graph, model, {"x": normal(8, 8)})
    assert [each.tensor for each in graph.plan.transfers] == ["a", "d", "e", "y"]
    assert copies == planned_copies(graph)


def test_an_edge_around_another_device_makes_no_cycle():
    model = parse("g (float[4] x) => (float[4] c) { a = Relu(x)  b = Exp(a)  c = Add(a, b) }")
    graph = trivium.compile(model, emulate=True, pin={"*": "gpu", "b_op": "cpu"})
    assert [each.operations for each in graph.plan.subgraphs] == [("a_op",), ("b_op",), ("c_op",)]
    assert graph.device_for_operations == {"a_op": "gpu", "b_op": "cpu", "c_op": "gpu"}
    assert_right(graph, model, {"x": normal(4)})


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_under_random_placements_match_the_reference(seed, monkeypatch):
    chance = random.Random(seed)
    model = random_graph(chance, 12)
    choices = ["onnxruntime:cpu", "openvino:cpu", "numpy", "wgpu", "wgpu", *["npu"] * (seed % 2)]
    pin = {node.name: chance.choice(choices) for node in model.graph.node}
    graph = trivium.compile(model, emulate=True, pin=pin, budget=0)
    for name, device in graph.plan.placement.items():
        assert pin[name] in (device.id, device.provider, device.kind)
    copies = count_copies(monkeypatch, graph)
    assert_right(
        graph, model, {"x": normal(4, 4, seed=1), "z": normal(4, 4, seed=2)}, 1e-2 if seed % 2 else 1e-4
    )
    assert copies == planned_copies(graph)


@pytest.mark.parametrize("device", ["onnxruntime:cpu", "openvino:cpu", "numpy", "wgpu", "npu"])
def test_results_are_the_callers_and_inputs_stay_unchanged(device):
    model = parse(
        """g (float[4] x) => (float[4] y, float[4] same, float[4] x, float[4] w) {
            y = Add(x, w)  same = Identity(x) }""",
        w=normal(4),
    )
    graph = trivium.compile(model, emulate=True, devices=[device])
    x = normal(4, seed=1)
    first = graph.run({"x": x})
    kept = {name: array.copy() for name, array in first.items()}
    for array in graph.run({"x": x + 1}).values():
        assert type(array) is np.ndarray and array.flags.c_contiguous
        array[:] = 0
    for name, array in first.items():
        np.testing.assert_array_equal(array, kept[name])
        np.testing.assert_array_equal(graph.run({"x": x})[name], kept[name])
        array[:] = 0
    np.testing.assert_array_equal(x, normal(4, seed=1))
