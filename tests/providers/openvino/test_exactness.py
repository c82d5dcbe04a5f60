"""OpenVINO refuses what it would get wrong, up front or by request, and no more than that."""

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.providers.running import REFERENCE, error, find, normal, parse, prepare, refusals
from trivium.graph.errors import UnsupportedError
from trivium.providers.interface import Effort, Settings
from trivium.providers.refusal import RefusedValuesError

CPU = "openvino:cpu"
CONSTANTS = {
    "zero": np.array(0),
    "one": np.array(1),
    "first": np.array([0]),
    "last": np.array([2**63 - 1]),
    "huge": np.array(5_000_000_000),
    "table": normal(10, 4),
}


def model(text):
    return parse(text, **CONSTANTS)


@pytest.mark.parametrize(
    ("text", "refused"),
    [
        ("(int64[2] a, int64[2] b) => (y) { y = Add(a, b) }", "Add"),
        ("(int64[2] a) => (y) { m = Mul(a, a) y = Transpose(m) }", "Mul"),
        ("(int32[2] a, int32[2] b) => (y) { y = Div(a, b) }", "Div"),
        ("(int64[2] a) => (y) { y = Less(a, huge) }", "Less"),
        ("(uint8[2] a) => (y) { y = Add(a, a) }", "Add"),
        ("(double[2] x) => (y) { y = Sqrt(x) }", "Sqrt"),
        ("(float[2] x) => (y) { y = RandomUniformLike<seed = 1.0>(x) }", "RandomUniformLike"),
        ("(float[2] x) => (y) { r = Relu(x) n = Neg(r) y = IsNaN(n) }", "Relu"),
        ("(float[2] x) => (y) { h = Cast<to = 10>(x) y = Cast<to = 1>(h) }", "Cast"),
        ("(float[2] x, int64[2] p) => (y) { y = Pad(x, p) }", "Pad"),
        (
            "(float[2] x) => (y) { r = Relu(x) p = Constant<value_ints = [1, 1]>() "
            'w = Pad<mode = "wrap">(r, p) y = Neg(w) }',
            "Pad",
        ),
        (
            "(float[1, 1, 4] x, float[1, 1, 3] w) => (y) "
            "{ y = ConvTranspose<strides = [2], output_shape = [8]>(x, w) }",
            "ConvTranspose",
        ),
    ],
)
def test_known_faults_cost_only_their_own_operation(text, refused):
    assert list(refusals(CPU, model(text))) == [refused]


@pytest.mark.parametrize(
    ("text", "accepted", "rejected"),
    [
        ("(int64[n] a) => (y) { y = Transpose(a) }", [2**31 - 1, -7], [5_000_000_000]),
        ("(int64[n] a) => (y) { y = Equal(a, one) }", [1, 250_000], [2**32 + 1]),
        ("(int64[n] a) => (y) { m = Sub(one, a) y = Cast<to = 1>(m) }", [0, 1], [-(2**63)]),
        ("(int32[n] a) => (y) { y = ReduceMax(a) }", [2**24 - 1], [2**24 + 3]),
        (
            "(int64[n] a) => (y) { s = CumSum(a, zero) p = Sub(s, one) y = Gather(table, p) }",
            [1] * 10,
            [1] * 11,
        ),
        ("(float[n] x) => (y) { y = Cast<to = 7>(x) }", [-3.5, 1e9], [1e10]),
        (
            "(float[n] x) => (y) { s = Shape(x) n = Gather(s, zero) "
            "r = Range(zero, n, one) y = Gather(table, r) }",
            [0] * 10,
            [0] * 11,
        ),
        ("(float[n] x) => (y) { y = Gather(x, one) }", [1, 2], [1]),
    ],
)
def test_values_decide_where_exactness_depends_on_them(text, accepted, rejected):
    graph = model(text)
    dtype = graph.types[graph.inputs[0]].dtype
    run = prepare(CPU, graph)
    with pytest.raises(RefusedValuesError):
        run(np.array(rejected, dtype))
    (actual,), (expected,) = (
        run(np.array(accepted, dtype)),
        prepare(REFERENCE, graph)(np.array(accepted, dtype)),
    )
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_shape_arithmetic_open_slices_and_a_softmax_safeguard_stay():
    graph = model("""(float[b, n, 4] x) => (y) {
        s = Shape(x) rows = Gather(s, zero) columns = Gather(s, one) count = Mul(rows, columns)
        c = Unsqueeze(count, first) rest = Constant<value_ints = [-1]>() target = Concat<axis = 0>(c, rest)
        flat = Reshape(x, target) end = Identity(last) all = Slice(flat, first, end)
        e = Exp(all) p = Softmax(e) bad = IsNaN(p) y = Where(bad, e, p) }""")
    assert (
        error(prepare(CPU, graph)(normal(2, 3, 4))[0], prepare(REFERENCE, graph)(normal(2, 3, 4))[0]) < 1e-5
    )


def test_an_operation_that_would_end_the_process_is_not_compiled_even_on_request():
    device, provider = find(CPU)
    graph = parse("(float[0, 1, 3] x) => (y) { y = Expand(x, s) }", s=[0, 2, 3])
    with pytest.raises(UnsupportedError, match="empty"):
        provider.compile(device, graph, Settings(), Effort())


def test_unseeded_noise_does_not_repeat():
    text = "(float[2000] x) => (y) { a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b) }"
    runs = [prepare(CPU, model(text)) for _ in range(2)]
    draws = [run(normal(2000))[0] for run in (*runs, *runs)]
    assert all(1.2 < draw.std() < 1.6 for draw in draws)
    assert len({draw.tobytes() for draw in draws}) == 4


@pytest.mark.parametrize(
    "node",
    [
        "BiasGelu(x, b)",
        "FastGelu(x, b)",
        "FusedMatMul<alpha = 0.5, transB = 1>(x, w)",
        "Gelu(x)",
        "QuickGelu(x)",
        "SkipLayerNormalization(x, x, b, b)",
        "MatMulNBits<K = 32, N = 128, bits = 4, block_size = 32>(x, q, s)",
    ],
)
def test_trusted_microsoft_operators_match_the_reference(node):
    packed = np.random.default_rng(0).integers(0, 256, (128, 1, 16), np.uint8)
    text = f"(float[2, 3, 32] x) => (y) {{ y = com.microsoft.{node} }}"
    graph = parse(text, b=normal(32), w=normal(32, 32), q=packed, s=normal(128))
    actual, expected = (prepare(device, graph)(normal(2, 3, 32))[0] for device in (CPU, REFERENCE))
    assert error(actual, expected) < 1e-4


magnitudes = st.integers(0, 34).flatmap(lambda bits: st.integers(-(2**bits), 2**bits))


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(["Add", "Sub", "Mul", "Max", "Min"]), min_size=1, max_size=3),
    st.lists(st.lists(magnitudes, min_size=2, max_size=2), min_size=4, max_size=4),
)
def test_integer_chains_are_exact_or_refused(chain, requests):
    """Compiled without asking `support`, as a piece cut from a larger graph is."""
    nodes = " ".join(f"v{index + 1} = {op_type}(v{index}, b)" for index, op_type in enumerate(chain))
    graph = parse(f"(int64[1] v0, int64[1] b) => (v{len(chain)}) {{ {nodes} }}")
    device, provider = find(CPU)
    executable, reference = provider.compile(device, graph, Settings(), Effort()), prepare(REFERENCE, graph)
    for request in requests:
        inputs = [np.array([value]) for value in request]
        try:
            assert executable.run(inputs)[0] == reference(*inputs)[0]
        except RefusedValuesError:
            assert max(map(abs, request)) > 32


def test_the_kernels_kept_for_changing_shapes_are_bounded():
    graph = parse("(float[1, 3, h, w] x) => (y) { y = Conv(x, k) }", k=normal(32, 3, 3, 3))
    run, process, sizes = prepare(CPU, graph), psutil.Process(), []
    for height in range(8, 48):
        for width in range(8, 38):
            run(np.ones((1, 3, height, width), np.float32))
        sizes.append(process.memory_info().rss)
    # Unbounded, each of the last 750 shapes would add about 100 kB.
    assert sizes[-1] - sizes[14] < 30e6
