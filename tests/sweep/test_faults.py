"""Each fault that the sweep has found, with its right answer. A device gives that answer, or refuses."""

import numpy as np
import pytest
from scipy.special import erf

from tests.providers.running import REFERENCE, normal, parse, prepare, refusals
from tests.sweep.cases import families
from trivium.graph.errors import UnsupportedError
from trivium.graph.onnx.load import load
from trivium.providers.onnxruntime.accelerators.webgpu_faults import webgpu_faults
from trivium.providers.onnxruntime.exactness import with_exact_forms
from trivium.providers.refusal import RefusedValuesError

OPENVINO = "openvino:cpu"
TAIL = np.float32([-80, -30, -17.5, -3, 0, 20])
SMALL = np.float32([-1e-30, -3e-8, -1e-4, -2, 0, 5])
MULTIPLES = np.arange(1, 7, dtype=np.float32) * 41
CONSTANTS = {
    "d": np.float32(41),
    "offset": np.float32(1e4),
    "k": np.float32(0.3),
    "wide": np.full((1, 1, 1), 1.702, np.float32),
    "first": np.array([0]),
    "image": np.array([1, 1, 6, 1]),
    "unit": np.ones((1, 1, 1, 1), np.float32),
    "one": np.ones(1, np.float32),
    "ten": np.float32([10]),
    "flat": np.array([-1]),
    "near": np.float32(0.7069),
    "half": np.float32(0.5),
    "two": np.float32(2),
    "ones": np.ones(6, np.float32),
    "three": np.float32(3),
    "six": np.float32(6),
    "nearly_a_sixth": np.float32(0.1666),
    "minus_half": np.float32(-0.5),
}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


EXACT_ON_BOTH = {
    "softplus": ("y = Softplus(x)", TAIL, lambda x: np.logaddexp(0, x)),
    "log of softplus": ("s = Softplus(x) y = Log(s)", TAIL, lambda x: np.log(np.logaddexp(0, x))),
    "sigmoid": ("y = Sigmoid(x)", TAIL, sigmoid),
    "sign of a tail": ("s = Sigmoid(x) a = Atan(s) y = Sign(a)", TAIL, np.ones_like),
    "elu": ("y = Elu(x)", SMALL, lambda x: np.where(x < 0, np.expm1(x), x)),
    "erf": ("y = Erf(x)", SMALL, erf),
    "softplus written out": (
        "e = Exp(x) s = Add(e, one) y = Log(s)",
        TAIL[[0, 1, 3, 4]],
        lambda x: np.log(np.float32(1 + np.exp(x))),
    ),
    "nearly gelu": (
        "h = Mul(x, half) m = Mul(x, near) e = Erf(m) a = Add(e, one) y = Mul(h, a)",
        np.float32([-1, -0.5, 1]),
        lambda x: x / 2 * (1 + erf(0.7069 * x)),
    ),
    "nearly hard sigmoid": (
        "a = Add(x, three) r = Relu(a) m = Min(r, six) y = Mul(m, nearly_a_sixth)",
        np.float32([-4, 0, 4]),
        lambda x: np.clip(x + 3, 0, 6) * 0.1666,
    ),
    "gelu of huge values": ("y = Gelu(x)", np.float32([0, 1e30, np.inf]), lambda x: x),
    "shrink of infinities": ("y = Shrink(x)", np.float32([-np.inf, 0, np.inf]), lambda x: x),
    "inverse root of zero": (
        "y = Pow(x, minus_half)",
        np.float32([-0.0, 0, 4]),
        lambda x: [np.inf, np.inf, 0.5],
    ),
    "short vector": ("y = LpNormalization(x)", MULTIPLES * 1e-9, lambda x: x / np.linalg.norm(x)),
    "zero vector": ("y = LpNormalization<p = 1>(x)", 0 * TAIL, lambda x: x),
    "floor of a quotient": ("q = Div(x, d) y = Floor(q)", MULTIPLES, lambda x: x / 41),
    "floor behind a convolution": (
        "i = Reshape(x, image) c = Conv(i, unit) q = Div(c, d) f = Floor(q) y = Reshape(f, flat)",
        MULTIPLES,
        lambda x: x / 41,
    ),
    "constant over a convolution": (
        "i = Reshape(x, image) c = Conv(i, unit) q = Div(d, c) y = Reshape(q, flat)",
        MULTIPLES,
        lambda x: 41 / x,
    ),
    "threshold of minus infinity": ("y = ThresholdedRelu(x)", TAIL - np.inf, np.zeros_like),
    "large offset": ("c = Sub(x, offset) y = Mul(c, k)", TAIL + 1e4, lambda x: (x - 1e4) * 0.3),
    "maximum of no rows": ("y = ReduceMax(x, first)", TAIL[:0], lambda x: [-np.inf]),
    "maximum of masked rows": ("y = ReduceMax(x, first)", TAIL - np.inf, lambda x: [-np.inf]),
    "constant with more axes": (
        "m = Mul(x, wide) s = Sigmoid(m) y = Mul(x, s)",
        MULTIPLES / 100,
        lambda x: [[x * sigmoid(1.702 * x)]],
    ),
    "group with a large mean": (
        "i = Reshape(x, image) n = GroupNormalization<num_groups = 1>(i, one, ten) y = Reshape(n, flat)",
        np.float32([0, 0, 0, 2, 2, 2]) + 1003,
        lambda x: (x - x.mean()) / np.sqrt(1 + 1e-5) + 10,
    ),
    "mean minus the input": (
        "m = ReduceMean(x, flat) c = Sub(m, x) p = Pow(c, two) v = ReduceMean(p, flat) e = Add(v, k) "
        "s = Sqrt(e) n = Div(c, s) g = Mul(n, ones) y = Add(g, ones)",
        np.float32([0, 0, 0, 0, 0, 6]),
        lambda x: (1 - x) / np.sqrt(5.3) + 1,
    ),
    "spread over the input": (
        "m = ReduceMean(x, flat) c = Sub(x, m) p = Pow(c, two) v = ReduceMean(p, flat) e = Add(v, k) "
        "s = Sqrt(e) n = Div(s, c) g = Mul(n, ones) y = Add(g, ones)",
        np.float32([0, 0, 0, 0, 0, 6]),
        lambda x: np.sqrt(5.3) / (x - 1) + 1,
    ),
    "third moment": (
        "m = ReduceMean(x, flat) c = Sub(x, m) p = Pow(c, three) v = ReduceMean(p, flat) e = Add(v, k) "
        "s = Sqrt(e) n = Div(c, s) g = Mul(n, one) y = Add(g, one)",
        np.float32([0, 0, 0, 0, 0, 6]),
        lambda x: (x - 1) / np.sqrt(20.3) + 1,
    ),
}


@pytest.mark.parametrize("device", [REFERENCE, OPENVINO])
@pytest.mark.parametrize("name", EXACT_ON_BOTH)
def test_an_exact_form_gives_each_element(name, device):
    text, x, right = EXACT_ON_BOTH[name]
    (y,) = prepare(device, parse(f"(float[n] x) => (y) {{ {text} }}", 21, **CONSTANTS))(x)
    np.testing.assert_allclose(y, np.float32(right(x.astype(float))), 2e-5, 1e-36, strict=True)


@pytest.mark.parametrize("device", [OPENVINO, "openvino:npu"])
def test_an_output_that_is_the_input_is_written(device):
    x = np.rint(normal(40_000))
    np.testing.assert_array_equal(prepare(device, parse("(float[40000] x) => (y) { y = Max(x) }"))(x)[0], x)


@pytest.mark.parametrize(
    ("device", "text", "refused"),
    [
        (OPENVINO, "(float[4] x) => (y) { y = Hardmax(x) }", "Hardmax"),
        (OPENVINO, "(float[4] x) => (y) { y = Mod<fmod = 1>(x, d) }", "Mod"),
        (OPENVINO, "(float[4] x, float v) => (y) { y = Pad(x, pads, v) }", "Pad"),
        (OPENVINO, "(float[4] x, int64[1] a) => (y) { y = Slice(x, first, flat, a) }", "Slice"),
        (OPENVINO, "(float a, float b) => (y) { y = Range(a, b, k) }", "Range"),
        (OPENVINO, "(float[4] x) => (y) { y = QuantizeLinear(x, k) }", "QuantizeLinear"),
        (OPENVINO, '(float[1, 1, 9] x) => (y) { y = Resize(x, "", scales) }', "Resize"),
        (
            OPENVINO,
            "(float[1, 1, n] x) => (y) { y = MaxPool<kernel_shape = [1], strides = [3], ceil_mode = 1>(x) }",
            "MaxPool",
        ),
        (
            "numpy:cpu",
            "(float[2, 1, 1] x) => (y) { y = RNN<hidden_size = 1, clip = 0.5>(x, wide, wide) }",
            "RNN",
        ),
        (
            OPENVINO,
            '(float[1, 1, n] x) => (y, i) { y, i = MaxPool<kernel_shape = [3], auto_pad = "SAME_UPPER">(x) }',
            "MaxPool",
        ),
        ("numpy:cpu", "(float[1, 1, 6] x) => (y, i) { y, i = MaxPool<kernel_shape = [3]>(x) }", "MaxPool"),
        (OPENVINO, "(uint8[1, 1, 6] x) => (y, i) { y, i = MaxPool<kernel_shape = [3]>(x) }", "MaxPool"),
        (
            "numpy:cpu",
            "(float[1, 1, 7] x) => (y) { y = AveragePool<kernel_shape = [3], strides = [2], pads = [0, 1], "
            "ceil_mode = 1, count_include_pad = 1>(x) }",
            "AveragePool",
        ),
        ("openvino:npu", "(int32[4] x) => (y) { y = Equal(x, odd) }", "Equal"),
    ],
)
def test_what_has_no_exact_form_is_refused_alone(device, text, refused):
    more = {
        "pads": [1, 1],
        "scales": np.float32([1, 1, 1.2]),
        "odd": np.int32(2049),
    }
    assert list(refusals(device, parse(text, **CONSTANTS, **more))) == [refused]


@pytest.mark.parametrize(
    ("text", "accepted", "rejected"),
    [
        ("y = Equal(x, zero)", [2047, 0], [2049, 0]),
        ("f = Cast<to = 1>(x) y = Greater(f, k)", [2047, 0], [2049, 0]),
        ("y = Cast<to = 1>(x)", [2048, 30_000], [90_000, 0]),
    ],
)
def test_a_float16_device_takes_only_the_integers_that_it_holds(text, accepted, rejected):
    model = parse(f"(int32[2] x) => (y) {{ {text} }}", zero=np.int32(0), k=np.float32(2046))
    run = prepare("openvino:npu", model)
    np.testing.assert_array_equal(run(np.int32(accepted)), prepare(REFERENCE, model)(np.int32(accepted)))
    with pytest.raises(RefusedValuesError, match="exact up to"):
        run(np.int32(rejected))
    assert prepare(OPENVINO, model)(np.int32(rejected))


def test_the_greatest_of_no_integers_is_left_to_the_reference():
    run = prepare(OPENVINO, parse("(int64[n] x) => (y) { y = ReduceMax(x) }"))
    assert run(np.array([4, 7]))[0] == 7
    with pytest.raises(UnsupportedError, match="no integers"):
        run(np.zeros(0, np.int64))


@pytest.mark.parametrize("device", [REFERENCE, "numpy:cpu"])
def test_huge_values_saturate_when_quantised_in_blocks(device):
    text = "(float[1, 4] x) => (y) { y = QuantizeLinear<block_size = 2>(x, scale, zero) }"
    model = parse(text, 21, scale=np.float32([[1, 2]]), zero=np.uint8([[0, 0]]))
    assert prepare(device, model)(np.float32([[np.inf, -1e30, 1e12, 8]]))[0].tolist() == [[255, 0, 255, 4]]


@pytest.mark.parametrize(
    ("family", "seed"),
    [
        ("random/group_query_attention", 1),  # A softcap.
        ("random/spread", 5),  # A group with a large mean.
        ("random/resize", 9),  # A tie between symmetric positions.
        ("random/power", 103),  # Integers.
        ("random/gemm", 114),  # A scalar bias.
        ("random/matmul", 114),  # An empty inner axis.
        ("random/softmax", 144),  # Empty rows.
        ("random/pad", 108),  # Wrapping with negative pads.
        ("random/reduce", 136),  # ReduceLogSumExp.
        ("random/counted_range", 111),  # A step that is rounded.
    ],
)
def test_webgpu_is_refused_what_it_gets_wrong(family, seed):
    assert len(webgpu_faults(load(families()[family](seed).proto))) == 1


@pytest.mark.parametrize("node", ["DFT<onesided = 1>(x)", "STFT(x, size, window)"])
def test_a_long_transform_of_any_length_is_accurate(node):
    x, constants = normal(1, 3000, 1), {"size": np.array(3000), "window": np.ones(3000, np.float32)}
    (y,) = prepare(REFERENCE, parse(f"(float[1, 3000, 1] x) => (y) {{ y = {node} }}", **constants))(x)
    right = np.fft.rfft(x.ravel().astype(float))
    np.testing.assert_allclose(y.ravel().view(np.complex64), right, atol=1e-6 * np.abs(right).max())


@pytest.mark.parametrize("outputs", ["y, mean, scale", 'y, "", scale'])
def test_webgpu_centres_a_normalisation_that_returns_its_statistics(outputs):
    returned = outputs.replace('"", ', "")
    text = f"(float[3, 4] x) => ({returned}) {{ {outputs} = LayerNormalization(x, w) }}"
    model, x = parse(text, w=np.ones(4, np.float32)), normal(3, 4) + 10
    centred = with_exact_forms(model, on_webgpu=True)
    assert "Sub" in {operation.op_type for operation in centred.operations}
    for found, right in zip(prepare(REFERENCE, centred)(x), prepare(REFERENCE, model)(x), strict=True):
        np.testing.assert_allclose(found, right, 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize("device", [OPENVINO, "wgpu:0", "numpy:cpu"])
@pytest.mark.parametrize(("size", "is_refused"), [(8, True), ("n", True), (9, False)])
def test_a_window_that_the_reference_may_start_inside_the_input_is_refused(device, size, is_refused, gpu):
    text = f'(float[1, 1, {size}] x) => (y) {{ y = Conv<strides = [4], auto_pad = "SAME_UPPER">(x, wide) }}'
    assert ("Conv" in refusals(device, parse(text, wide=CONSTANTS["wide"]))) == is_refused


@pytest.mark.parametrize("device", [REFERENCE, OPENVINO, "wgpu:0", "numpy:cpu"])
def test_an_absent_bound_clips_infinity(device, gpu):
    x, largest = np.float32([-np.inf, 0, np.inf]), np.finfo(np.float32).max
    for bounds, right in (("k", [0.3, 0.3, largest]), ('"", k', [-largest, 0, 0.3])):
        model = parse(f"(float[3] x) => (y) {{ y = Clip(x, {bounds}) }}", k=CONSTANTS["k"])
        np.testing.assert_array_equal(prepare(device, model)(x)[0], np.float32(right))


@pytest.mark.parametrize("operands", ["x, z", "z, x"])
@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_a_division_with_a_constant_zero_keeps_its_infinities_and_nans(zero, operands, gpu):
    x = np.float32([-2, 0, 3, np.inf, np.nan])
    model = parse(f"(float[5] x) => (y) {{ y = Div({operands}) }}", z=np.float32(zero))
    np.testing.assert_array_equal(prepare("wgpu:0", model)(x)[0], prepare(REFERENCE, model)(x)[0])


@pytest.mark.parametrize(("op_type", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize(("sizes", "is_refused"), [("5, 2", False), ("t, 2", True), ("5, n", True)])
def test_sequence_lengths_are_honoured_or_refused(op_type, gates, sizes, is_refused):
    node = f'y = {op_type}<hidden_size = 3>(x, w, r, "", lengths)'
    weights = {"w": normal(1, 3 * gates, 4), "r": normal(1, 3 * gates, 3)}
    model = parse(f"(float[{sizes}, 4] x, int32[2] lengths) => (y) {{ {node} }}", **weights)
    assert (op_type in refusals(OPENVINO, model)) == is_refused
    if not is_refused:
        inputs = normal(5, 2, 4), np.int32([2, 5])
        found, right = (prepare(device, model)(*inputs)[0] for device in (OPENVINO, REFERENCE))
        np.testing.assert_allclose(found, right, atol=1e-5)


def test_a_zero_point_that_would_round_a_near_tie_into_a_tie_is_refused():
    text = "(float[2] x) => (y) { y = QuantizeLinear(x, two, zero) }"
    assert "QuantizeLinear" in refusals(OPENVINO, parse(text, two=np.float32(2), zero=np.uint8(128)))


def test_the_last_resort_normalises_a_group_with_a_large_mean():
    text, x, right = EXACT_ON_BOTH["group with a large mean"]
    (y,) = prepare("numpy:cpu", parse(f"(float[n] x) => (y) {{ {text} }}", 21, **CONSTANTS))(10 * x)
    np.testing.assert_allclose(y, right(x.astype(float)), 1e-5)


@pytest.mark.parametrize(
    ("sizes", "is_refused"), [("n, 1, h, w", True), ("4, 1, 3, 3", False), ("n, c, h, w", False)]
)
def test_a_tile_of_one_channel_is_right_or_refused(sizes, is_refused):
    x, repeats = normal(4, 1, 3, 3), np.array([3, 2, 1, 2])
    model = parse(f"(float[{sizes}] x) => (y) {{ y = Tile(x, repeats) }}", repeats=repeats)
    assert ("Tile" in refusals(OPENVINO, model)) == is_refused
    if not is_refused:
        np.testing.assert_array_equal(prepare(OPENVINO, model)(x)[0], np.tile(x, repeats))


@pytest.mark.parametrize(
    ("family", "seed"),
    [
        ("random/max_pool", 494),  # Uneven pads, with strides of 1.
        ("random/other_pools", 491),  # LpPool with ceil_mode.
        ("random/other_pools", 690),  # A last window that is cut short.
        ("random/resize", 615),  # A symmetric position just under zero.
    ],
)
def test_the_last_resort_is_refused_what_it_gets_wrong(family, seed):
    assert len(refusals("numpy:cpu", load(families()[family](seed).proto))) == 1


def test_an_integer_products_bias_is_not_scaled_by_row():
    text = """(float[3, 2] x) => (y) {
        q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, z, none) f = Cast<to = 1>(i)
        k = Mul(s, rows) m = Mul(f, k) y = Add(m, bias)
    }"""
    floats = {"rows": np.float32([[1], [2], [3]]), "bias": np.ones(3, np.float32)}
    model = parse(text, w=np.ones((2, 3), np.int8), none=np.int8(0), **floats)
    (y,) = prepare(REFERENCE, model)(np.ones((3, 2), np.float32))
    np.testing.assert_allclose(y, [[3] * 3, [5] * 3, [7] * 3], 1e-6)
