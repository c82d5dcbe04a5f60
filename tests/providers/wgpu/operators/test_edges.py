"""What random cases do not reach: long inputs, indices out of range, and the reasons for refusing."""

import numpy as np
import pytest

from tests.providers.wgpu.operators.drawing import Case, Draw, fixed
from tests.providers.wgpu.running import build, node, prepare, run
from trivium.graph.errors import DataError, UnsupportedError

FLOATS = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("Add", np.ones(2), np.ones(2)), "no float64 arithmetic"),
        (Case("Cast", np.ones(2), to=1), "no float64 arithmetic"),
        (Case("ReduceL2", np.int64([2**40, 1])), "round through float32"),
        (Case("Pow", np.int64([2**40]), np.float32([0.5])), "round through float32"),
        (Case("Gather", FLOATS, fixed([2])), "constant index is out of range"),
        (Case("CumSum", FLOATS, np.array(1)), "'axis' is only known at run time"),
        (Case("Dropout", FLOATS, fixed(0.5, np.float32), fixed(True, bool)), "random numbers"),
        (Case("Det", np.eye(2, dtype=np.float32)), "no WGSL kernel for Det"),
        (Case("com.microsoft.QuickGelu", FLOATS, novelty=1), "novelty"),
    ],
    ids=lambda value: getattr(value, "text", "").split(" ")[0],
)
def test_refusals_give_their_reason(gpu, case, reason):
    with pytest.raises(UnsupportedError, match=reason):
        case.run(gpu)


@pytest.mark.parametrize("index", [-(2**63), -(2**32), -4, 3, 2**32, 2**63 - 1])
def test_an_index_out_of_range_is_a_data_error(minimum_gpu, index):
    with pytest.raises(DataError, match=r"Gather.*size 3"):
        Case("Gather", np.float32([10, 11, 12]), np.int64([-3, index, 2])).run(minimum_gpu)


@pytest.mark.parametrize("operator", ["GatherElements", "GatherND", "ScatterElements", "ScatterND"])
def test_each_indexing_operator_checks_its_own_axis(minimum_gpu, operator):
    x, updates = np.zeros((2, 5), np.float32), np.ones((1,) if "ND" in operator else (1, 2), np.float32)
    rest = [updates] if "Scatter" in operator else []
    Case(operator, x, np.int64([[1, 4 if "ND" in operator else -2]]), *rest).check(minimum_gpu)
    with pytest.raises(DataError, match=operator):
        Case(operator, x, np.int64([[2, 0]]), *rest).run(minimum_gpu)


def test_64_bit_integers_keep_every_bit(minimum_gpu):
    x = np.int64([[2**62 + 1, 2**62, -(2**62) - 3], [5_000_000_001, 3_000_000_001, 2]])
    Case("ReduceSum", x, fixed([1]), keepdims=0).check(minimum_gpu, [x.sum(1)])
    Case("ArgMax", x[:, ::-1].copy(), axis=1, keepdims=0).check(minimum_gpu, [np.int64([2, 2])])
    Case("MatMul", x, np.int64([1, -1, 1])).check(minimum_gpu, [x @ np.int64([1, -1, 1])])


def test_a_looping_function_inside_a_long_sum(minimum_gpu):
    feeds = {"x": Draw(0).random.integers(2**50, 2**60, (2, 16000))}
    nodes = [node("Mod", "x m", "rest"), node("ReduceSum", "rest axes", "y", keepdims=0)]
    model = prepare(build(nodes, feeds, {"m": np.int64(2**33 + 1), "axes": np.int64([1])}), feeds)
    np.testing.assert_array_equal(run(model, feeds, minimum_gpu)[0], (feeds["x"] % (2**33 + 1)).sum(1))


def test_a_quotient_that_is_rounded_is_exact(minimum_gpu):
    divisors = np.arange(1, 4000, dtype=np.float32)
    feeds = {"a": 7 * divisors, "b": divisors}
    model = prepare(build([node("Div", "a b", "q"), node("Floor", "q", "y")], feeds), feeds)
    assert (run(model, feeds, minimum_gpu)[0] == 7).all()


def test_a_running_sum_of_any_length(minimum_gpu):
    Case("CumSum", Draw(0).array([300_001], np.int32), fixed(0), exclusive=1).check(minimum_gpu)


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_a_sequence_too_long_for_one_kernel(minimum_gpu, name):
    draw, width = Draw(0), 11 * (3 if name == "GRU" else 4)
    inputs = [draw.array([2600, 2, 3]), draw.array([2, width, 3]), draw.array([2, width, 11]) / 9]
    case = Case(
        name, *inputs, None, np.int32([2600, 2550]), outputs=2, direction="bidirectional", hidden_size=11
    )
    case.check(minimum_gpu)


def test_an_lstm_with_every_input_fits_eight_bindings(minimum_gpu):
    draw = Draw(0)
    inputs = [draw.array(shape) for shape in ([3, 2, 4], [1, 20, 4], [1, 20, 5], [1, 40])]
    states = [draw.array(shape) for shape in ([1, 2, 5], [1, 2, 5], [1, 15])]
    Case("LSTM", *inputs, np.int32([3, 0]), *states, outputs=3, hidden_size=5).check(minimum_gpu)


@pytest.mark.parametrize("keepdims", [0, 1])
def test_the_logarithm_of_a_sum_of_exponentials_keeps_small_results(minimum_gpu, keepdims):
    feeds = {"x": np.float32([[0, -20, -19], [-30, -31, -40], [0, 0, 5], [-np.inf] * 3])}
    nodes = [
        node("Exp", "x", "e"),
        node("ReduceSum", "e axes", "s", keepdims=keepdims),
        node("Log", "s", "y"),
    ]
    (result,) = run(prepare(build(nodes, feeds, {"axes": np.int64([1])}), feeds), feeds, minimum_gpu)
    np.testing.assert_allclose(result.ravel(), np.logaddexp.reduce(feeds["x"].astype(np.float64), 1), 1e-5)


def test_the_best_few_hundred_of_thousands(minimum_gpu):
    Case("TopK", Draw(0).array([1, 5000]), fixed([300]), outputs=2).check(minimum_gpu)
