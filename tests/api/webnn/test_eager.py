"""Operation-by-operation use."""

import inspect

import numpy as np
import pytest

import trivium
from trivium.webnn.builder import GraphBuilder

X = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def builds(monkeypatch):
    """The number of operations in each graph that gets built."""
    sizes, build = [], GraphBuilder.build

    def counted(builder, outputs):
        graph = build(builder, outputs, budget=0)
        sizes.append(len(graph.device_for_operations))
        return graph

    monkeypatch.setattr(GraphBuilder, "build", counted)
    return sizes


def filled(context, array=X):
    tensor = context.create_tensor(array.shape, array.dtype)
    context.write_tensor(tensor, array)
    return tensor


def test_three_convolutions_and_a_read_are_one_download(on_gpu, transfers, builds):
    random = np.random.default_rng(0)
    image, filter = (
        random.standard_normal((1, 2, 5, 5), np.float32),
        random.standard_normal((2, 2, 1, 1), np.float32),
    )
    x, weights = filled(on_gpu, image), on_gpu.create_constant_tensor(filter)
    expected = np.einsum("oi,nihw->nohw", np.linalg.matrix_power(filter[:, :, 0, 0], 3), image)
    for _ in range(2):  # The first round also verifies the graph, which copies samples.
        transfers.clear()
        first = on_gpu.eager.conv2d(x, weights)
        third = on_gpu.eager.conv2d(on_gpu.eager.conv2d(first, weights), weights)
        assert (third.shape, transfers) == ((1, 2, 5, 5), {})
        np.testing.assert_allclose(on_gpu.read_tensor(third), expected, atol=1e-5)
    assert (transfers, builds) == ({"down": 1}, [3])


def test_graphs_are_cached_by_structure_and_not_by_values(context, builds):
    x, kept = filled(context), []
    for step in range(4):
        context.write_tensor(x, X + step)
        kept.append(context.eager.relu(x * step) + X)
        np.testing.assert_allclose(kept[-1], np.maximum((X + step) * step, 0) + X, atol=1e-6)
    np.testing.assert_allclose(kept[0], X)
    assert builds == [3]


def test_calls_that_differ_only_a_little_are_told_apart(on_cpu):
    eager, a, b = on_cpu.eager, filled(on_cpu), filled(on_cpu, X + 5)
    first, second = on_cpu.create_constant_tensor(X), on_cpu.create_constant_tensor(-X)
    for left, right, expected in [(a, a, 0), (a, b, -5), (b, a, 5), (a, first, 0), (a, second, 2 * X)]:
        np.testing.assert_allclose(eager.sub(left, right), np.broadcast_to(expected, X.shape), atol=1e-6)
    assert [np.signbit(eager.pad(a, [1, 0], [0, 0], value=zero))[0, 0] for zero in (0.0, -0.0)] == [
        False,
        True,
    ]
    eager.softmax(a, 1)
    with pytest.raises(TypeError, match=r"\[head\] softmax: axis is 1.0"):
        eager.softmax(a, 1.0, label="head")


def test_operations_see_the_values_from_when_they_were_called(context):
    x = filled(context)
    before = x * 2
    context.write_tensor(x, X + 1)
    after = x * 2
    x.destroy()
    np.testing.assert_allclose(after, 2 * X + 2)
    np.testing.assert_allclose(before, 2 * X)


def test_a_shared_tensor_stays_shared_when_written_behind_an_operation(on_cpu):
    x = filled(on_cpu)
    view, before = np.from_dlpack(x), -x
    on_cpu.write_tensor(x, X + 1)
    np.testing.assert_array_equal(view, X + 1)
    np.testing.assert_array_equal(before, -X)


def test_a_read_runs_only_what_it_needs(on_cpu, builds):
    x = filled(on_cpu)
    shared = -x
    unread, read = on_cpu.eager.exp(shared), on_cpu.eager.abs(shared)
    np.testing.assert_array_equal(read, np.abs(X))
    np.testing.assert_allclose(unread, np.exp(-X), rtol=1e-6)
    assert builds == [2, 2]


def test_a_loop_that_carries_state_does_not_grow(context, builds):
    state = filled(context)
    for step in range(12):
        state = state + 1
        np.testing.assert_allclose(-state, -X - step - 1, atol=1e-6)
    assert builds == [2, 3, 2]


def test_state_may_be_an_unread_result_or_be_known_only_to_a_later_operation(on_cpu, builds):
    state = filled(on_cpu)
    for step in range(12):
        shown, later = on_cpu.eager.split(on_cpu.eager.concat([state, state], 0), 2)
        state = later + 1
        del later
        np.testing.assert_allclose(shown, X + step, atol=1e-6)
    assert builds == [2, 3]


def test_holding_an_intermediate_does_not_make_it_an_output(on_gpu, monkeypatch):
    outputs, build = [], GraphBuilder.build
    monkeypatch.setattr(GraphBuilder, "build", lambda builder, y: outputs.append(len(y)) or build(builder, y))
    held = [filled(on_gpu)]
    for _ in range(3):
        held.append(-held[-1])
    np.testing.assert_array_equal(held[3], -X)
    np.testing.assert_array_equal(held[2], X)
    assert outputs == [1, 2]


def test_an_unread_chain_runs_in_pieces(on_cpu, builds, monkeypatch):
    monkeypatch.setattr("trivium.webnn.eager._DEEPEST", 10)
    x = filled(on_cpu)
    for _ in range(53):
        x = -x
    np.testing.assert_array_equal(x, -X)
    assert builds == [10, 3]


def test_lists_keywords_and_arrays_work_as_in_the_builder(context):
    eager, x = context.eager, filled(context)
    left, right = eager.split(x, [1, 2], axis=1)
    joined = eager.concat([right, X[:, :1], left], axis=1)
    np.testing.assert_array_equal(joined, X[:, [1, 2, 0, 0]])
    np.testing.assert_allclose(
        eager.gemm(b=x, a=X, c=np.float32(1), b_transpose=True), X @ X.T + 1, atol=1e-6
    )
    np.testing.assert_allclose(X @ eager.transpose(x), X @ X.T, atol=1e-6)
    assert inspect.signature(eager.conv2d) == inspect.signature(GraphBuilder().conv2d)


def test_eager_results_and_dispatch_mix(context):
    builder = context.create_graph_builder()
    graph = builder.build({"y": -builder.input("x", X.shape)}, budget=0)
    x, y = filled(context), filled(context)
    earlier = y + 1
    context.dispatch(graph, {"x": x * 2}, {"y": y})
    np.testing.assert_allclose(y + earlier, 1 - X, atol=1e-6)


def test_foreign_and_destroyed_tensors_are_refused_at_the_call(on_cpu):
    x, foreign = filled(on_cpu), filled(trivium.create_context())
    on_cpu.eager.add(x, x)
    with pytest.raises(trivium.DataError, match="another context"):
        on_cpu.eager.add(x, foreign)
    with pytest.raises(TypeError, match="neither a tensor nor an array"):
        on_cpu.eager.add(x, GraphBuilder().input("x", [1]))
    x.destroy()
    with pytest.raises(trivium.DataError, match="destroyed"):
        on_cpu.eager.add(x, x)
