"""What `run` takes, and what it says about the rest."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import trivium
from tests.graphs import normal, parse, perceptron

X = normal(2, 3)


class Exported:
    """Speaks DLPack and nothing else."""

    def __dlpack__(self, **options):
        return X.__dlpack__(**options)

    def __dlpack_device__(self):
        return X.__dlpack_device__()


@pytest.fixture(scope="module", params=["onnxruntime:cpu", "openvino:cpu"])
def graph(request):
    model = parse("g (float[n, 3] x, uint8 k) => (float[n, 3] y) { f = Cast<to = 1>(k)  y = Mul(x, f) }")
    return trivium.compile(model, devices=[request.param])


@pytest.mark.parametrize(
    "x",
    [
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        np.frombuffer(X.tobytes(), np.float32).reshape(2, 3),
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(2, 3),
        X.astype(">f4"),
        X.tolist(),
        Exported(),
    ],
    ids=["fortran", "strided", "read-only", "unaligned", "big-endian", "list", "dlpack"],
)
@pytest.mark.parametrize("k", [2, np.uint8(2), np.array(2, np.uint8)])
def test_any_layout_is_taken(graph, x, k):
    np.testing.assert_array_equal(graph.run({"x": x, "k": k})["y"], 2 * X)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X}, r"'k' is missing. Got \['x'\]; the model expects 'x' \(float32\[n, 3\]\)"),
        ({"x": X, "k": 1, "z": 0}, "'z' is not an input"),
        ({"X": X, "k": 1}, "'x' is missing; 'X' is not an input"),
        ({"x": X.astype(np.float64), "k": 1}, "'x' has type float64; the model expects float32"),
        ({"x": X[0], "k": 1}, r"'x' has shape \(3,\); the model expects \(n, 3\). Add a batch axis"),
        ({"x": X.T, "k": 1}, r"shape \(3, 2\)"),
        ({"x": X, "k": 300}, "'k' holds int64 values that do not fit the model's uint8"),
        ({"x": X, "k": 1.5}, "do not fit"),
        ({"x": [[1e300, 0, 0]], "k": 1}, "do not fit"),
        ({"x": [[1, 2, 3], [4]], "k": 1}, "cannot be read as an array"),
        ({"x": None, "k": 1}, "'x' is None"),
        ({"x": "cat.png", "k": 1}, "'x' has type <U7"),
        ({"x": np.ma.array(X), "k": 1}, "masked"),
        ([X, 1], "are a list; expected a dict"),
    ],
)
def test_a_bad_input_is_named_with_what_came_and_what_was_expected(graph, inputs, message):
    with pytest.raises(trivium.DataError, match=message):
        graph.run(inputs)


def test_an_initialiser_that_is_also_an_input_may_be_fed():
    model = parse(
        "g (float[2] x, float[2] w) => (float[2] y) { d = Add(w, w)  y = Mul(x, d) }", w=np.ones(2, "f")
    )
    graph = trivium.compile(model)
    assert list(graph.inputs) == ["x"]
    assert graph.run({"x": [1, 2], "w": [3, 4]})["y"].tolist() == [6, 16]
    assert graph.run({"x": [1, 2]})["y"].tolist() == [2, 4]
    assert graph.device_for_operations == {"y_op": "cpu"}


def test_sequences_optionals_and_strings():
    graph = trivium.compile(
        parse(
            """g (seq(float[n]) s, optional(float[2]) o, string[2] t) => (int64 n, bool has, string[2] u) {
                n = SequenceLength(s)  has = OptionalHasElement(o)  u = StringConcat(t, t) }"""
        )
    )
    outputs = graph.run({"s": [[1.0], normal(3)], "t": ["a", "é"]})
    assert (outputs["n"], outputs["has"], outputs["u"].tolist()) == (2, False, ["aa", "éé"])
    assert graph.run({"s": [[1.0]], "o": [1, 2], "t": np.array(["a", "b"])})["has"]


def test_strings_and_large_integers_arrive_unchanged():
    graph = trivium.compile(
        parse("g (string[n] s, uint64[2] i) => (t, j) { t = StringConcat(s, s)  j = Identity(i) }")
    )
    for text in (["é\0"], ["é\0".encode()], np.array(["é\0".encode()], object), np.array(["é\0"], "T")):
        outputs = graph.run({"s": text, "i": [2**63 + 1, 1.0]})
        assert (outputs["t"].tolist(), outputs["j"].tolist()) == (["é\0é\0"], [2**63 + 1, 1])
    for s, i, message in [
        (np.array([b"\xff"]), [1, 2], "not UTF-8"),
        (np.array([None]), [1, 2], "not strings"),
        ([1], [1, 2], "not strings"),
        (["a"], [2**70, 1], "do not fit"),
        (["a"], [float("nan"), 1], "do not fit"),
    ]:
        with pytest.raises(trivium.DataError, match=message):
            graph.run({"s": s, "i": i})


def test_options_may_be_numpy_numbers_and_samples_may_override_an_initialiser(cache_dir):
    numbers = {"threads": np.int64(1), "tolerance": np.float32(1e-4), "budget": np.float32(0.1)}
    assert trivium.compile(perceptron(1), devices="onnxruntime", **numbers).devices == ["cpu"]
    model = parse("g (float[1] x, float[1] w) => (y) { y = Add(x, w) }", w=normal(1))
    feed = {"x": [1], "w": [2]}
    assert trivium.compile(model, samples=feed).run(feed)["y"] == 3
    for option in ({"threads": 10**12}, {"custom_operators": [3]}, {"samples": "inputs.npz"}):
        with pytest.raises(trivium.DataError, match=next(iter(option))):
            trivium.compile(model, **option)


def test_a_graph_closes_and_does_not_pickle():
    with trivium.compile(parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")) as graph:
        assert graph.run({"x": [1]})["y"] == -1
        with pytest.raises(TypeError, match="Send the model"):
            pickle.dumps(graph)
    with pytest.raises(trivium.DataError, match="closed"):
        graph.run({"x": [1]})


def test_a_tiny_graph_loads_only_the_reference():
    model = parse("g (float[1] x) => (float[1] y) { y = Neg(x) }").SerializeToString()
    script = f"import sys, trivium; trivium.compile({model!r}).run({{'x': [1]}}); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert {"onnxruntime", "openvino", "wgpu"} & set(modules.split()) == {"onnxruntime"}
