"""Operators against numpy, in the data types and options that the public cases do not reach."""

import inspect
import itertools

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.api.webnn.cases import on_onnxruntime
from trivium.webnn.builder import GraphBuilder
from trivium.webnn.descriptors import DATA_TYPES
from trivium.webnn.limits import LIMITS


def compute(operator, *arguments, **options):
    """Calls the operator with each array as an input, and runs the result on plain onnxruntime."""
    builder, inputs = GraphBuilder(), {}

    def feed(value):
        if isinstance(value, list):
            return [feed(item) for item in value]
        if not isinstance(value, np.ndarray):
            return value
        inputs[name := f"x{len(inputs)}"] = value
        return builder.input(name, value.shape, value.dtype)

    made = getattr(builder, operator)(
        *map(feed, arguments), **{key: feed(value) for key, value in options.items()}
    )
    outputs = {f"y{index}": each for index, each in enumerate(made if isinstance(made, list) else [made])}
    model = builder.to_onnx(outputs)
    onnx.checker.check_model(model, full_check=True)
    used = {value.name: inputs[value.name] for value in model.graph.input}
    results = list(on_onnxruntime(builder, outputs, used).values())
    assert [(each.shape, each.dtype) for each in results] == [
        (each.shape, each.data_type) for each in outputs.values()
    ]
    return results if isinstance(made, list) else results[0]


def values(data_type, shape=(2, 3, 4), seed=0, shrink=1):
    """Integers fill the type's range over `shrink`, so that a detour through floats would show."""
    random = np.random.default_rng(seed)
    if data_type.startswith("float"):
        return random.uniform(-4, 4, shape).astype(data_type)
    bounds = np.iinfo(data_type)
    return np.asarray(random.integers(bounds.min // shrink, bounds.max // shrink, shape, data_type))


def assert_same(actual, expected):
    if actual.dtype.kind == "f":
        tolerance = 4e-3 if actual.dtype == np.float16 else 1e-5
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(actual, np.asarray(expected).astype(actual.dtype), strict=True)


def test_the_builder_has_the_95_operators_with_signatures_and_docstrings():
    assert len(LIMITS) == 95
    for operator, limits in LIMITS.items():
        method = getattr(GraphBuilder, operator)
        parameters = inspect.signature(method).parameters
        assert method.__doc__
        assert {"label", *(name for name in limits if not name.startswith("output"))} <= set(parameters)


def _truncated_quotient(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _truncated_quotient,
    "max": np.maximum,
    "min": np.minimum,
    "equal": np.equal,
    "not_equal": np.not_equal,
    "greater": np.greater,
    "greater_or_equal": np.greater_equal,
    "lesser": np.less,
    "lesser_or_equal": np.less_equal,
    "prelu": lambda x, slope: np.where(x < 0, x * slope, x),
}
_UNARY = {
    "abs": ((), {}, np.abs),
    "neg": ((), {}, np.negative),
    "sign": ((), {}, np.sign),
    "identity": ((), {}, np.copy),
    "relu": ((), {}, lambda x: np.maximum(x, 0)),
    "clamp": ((), {"min_value": 2}, lambda x: np.maximum(x, 2)),
    "arg_max": ((1,), {}, lambda x: x.argmax(1)),
    "arg_min": ((2,), {"keep_dimensions": True}, lambda x: x.argmin(2, keepdims=True)),
    "reduce_max": ((), {"axes": [2, 0]}, lambda x: x.max((0, 2))),
    "reduce_min": ((), {}, np.min),
    "cumulative_sum": ((1,), {"reversed": True}, lambda x: x[:, ::-1].cumsum(1, x.dtype)[:, ::-1]),
    "expand": (([2, 2, 3, 4],), {}, lambda x: np.stack([x, x])),
    "pad": (
        ([0, 1, 2], [1, 0, 0]),
        {"value": 7},
        lambda x: np.pad(x, [(0, 1), (1, 0), (2, 0)], constant_values=7),
    ),
    "reshape": (([24],), {}, np.ravel),
    "reverse": ((), {"axes": [0, 2]}, lambda x: x[::-1, :, ::-1]),
    "slice": (([0, 1, 0], [2, 2, 4]), {"strides": [1, 1, 3]}, lambda x: x[:, 1:, ::3]),
    "tile": (([1, 2, 3],), {}, lambda x: np.tile(x, [1, 2, 3])),
    "transpose": ((), {}, np.transpose),
    "triangular": ((), {"upper": False, "diagonal": 1}, lambda x: np.tril(x, 1)),
}


def typed(operators):
    return [
        (name, data_type) for name in operators for data_type in next(iter(LIMITS[name].values())).data_types
    ]


@pytest.mark.parametrize(("operator", "data_type"), typed(_BINARY))
def test_binary_operators_are_exact_in_every_type(operator, data_type):
    a, b = values(data_type, (3, 1, 4)), values(data_type, (2, 4), seed=1, shrink=8)
    b[b == 0] = 1
    a[0, 0, 0] = b[0, 0]
    assert_same(compute(operator, a, b), _BINARY[operator](a, b))


@pytest.mark.parametrize(("operator", "data_type"), typed(_UNARY))
def test_operators_of_one_operand_are_exact_in_every_type(operator, data_type):
    arguments, options, reference = _UNARY[operator]
    x = values(data_type)
    assert_same(compute(operator, x, *arguments, **options), reference(x))


@pytest.mark.parametrize(("operator", "data_type"), typed(["reduce_max", "reduce_min", "arg_max", "arg_min"]))
def test_extremes_tell_neighbouring_large_values_apart(operator, data_type):
    top = 1000 if data_type.startswith("float") else np.iinfo(data_type).max
    x = np.array([top - 2, top - 3, top - 1, top - 2] * 4, data_type)
    actual = compute(operator, x, 0) if operator.startswith("arg") else compute(operator, x)
    assert_same(actual, getattr(np, operator.removeprefix("reduce").replace("_", ""))(x))


@pytest.mark.parametrize("data_type", ["int32", "uint32", "int64", "uint64"])
def test_integer_reductions_keep_every_bit(data_type):
    x = values(data_type, shrink=8)
    assert_same(compute("reduce_sum", x, axes=[0, 2]), x.sum((0, 2)))
    assert_same(compute("reduce_l1", x, axes=[1], keep_dimensions=True), np.abs(x).sum(1, keepdims=True))
    bits = 8 * x.itemsize
    x = values(data_type, shrink=2 ** (bits // 2 + 1))
    assert_same(compute("reduce_sum_square", x, axes=[1]), (x * x).sum(1))
    assert_same(compute("reduce_sum_square", x, axes=[]), x * x)
    x = values(data_type, shrink=2 ** (bits - bits // 3))
    assert_same(compute("reduce_product", x, axes=[1]), x.prod(1))


@pytest.mark.parametrize("data_type", DATA_TYPES[2:])
def test_integer_powers_are_exact(data_type):
    top = np.iinfo(data_type).max
    most = max(power for power in range(64) if 3**power <= top)
    base, exponent = (
        np.array([3, 3, top, 0, 1, 5], data_type),
        np.array([most, most - 1, 1, 0, 99, 2], data_type),
    )
    assert_same(compute("pow", base, exponent), base**exponent)
    if np.iinfo(data_type).min:
        assert compute(
            "pow", np.array([-3, -1, 2], data_type), np.array([3, -3, -1], data_type)
        ).tolist() == [-27, -1, 0]


@pytest.mark.parametrize("data_type", DATA_TYPES)
def test_selection_joins_and_casts_take_every_type(data_type):
    x, other = values(data_type), values(data_type, seed=1)
    condition = np.array([0, 2, 255, 0], np.uint8)
    assert_same(compute("where", condition, x, other), np.where(condition, x, other))
    assert_same(compute("concat", [x, other, x], 1), np.concatenate([x, other, x], 1))
    assert_same(compute("split", x, [1, 3], axis=2)[1], x[..., 1:])
    x = np.abs(x) if x.dtype.kind == "f" else x
    for target in DATA_TYPES:
        with np.errstate(over="ignore"):
            assert_same(compute("cast", x, target), x.astype(target))


@pytest.mark.parametrize("index_type", ["int32", "uint32", "int64"])
@pytest.mark.parametrize("data_type", DATA_TYPES)
def test_indices_count_from_the_end_and_are_clamped(data_type, index_type):
    bounds = np.iinfo(index_type)
    given_indices = np.array([bounds.max, bounds.min, 1 if index_type == "uint32" else -2], index_type)
    meant = np.array([2, 0, 1])
    x, updates = values(data_type, (3, 3)), values(data_type, (3,), seed=1)
    written = x.copy()
    written[np.arange(3), meant] = updates
    coordinates = np.stack([np.arange(3, dtype=index_type), given_indices], axis=1)
    assert_same(compute("gather", x, given_indices, axis=1), x[:, meant])
    assert_same(compute("gather_elements", x, given_indices[:, None], axis=1)[:, 0], x[np.arange(3), meant])
    assert_same(compute("gather_nd", x, coordinates), x[np.arange(3), meant])
    assert_same(compute("scatter_elements", x, given_indices[:, None], updates[:, None], axis=1), written)
    assert_same(compute("scatter_nd", x, coordinates, updates), written)


@pytest.mark.parametrize("data_type", ["float32", "float16"])
def test_rounding_and_tests_for_special_values(data_type):
    x = np.array([0.5, 1.5, 2.5, -0.5, -3.5, 0.6, np.inf, -np.inf, np.nan], data_type)
    np.testing.assert_array_equal(compute("round_even", x), np.rint(x))
    np.testing.assert_array_equal(compute("clamp", x), x)
    np.testing.assert_array_equal(compute("clamp", x, min_value=np.nan, max_value=1), np.minimum(x, 1))
    assert_same(compute("is_nan", x), np.isnan(x))
    assert_same(compute("is_infinite", x), np.isinf(x))
    assert_same(compute("not_equal", x, x), np.isnan(x))


def test_numbers_saturate_to_the_operands_type():
    x = np.array([0, 2**64 - 1], np.uint64)
    assert compute("clamp", x, min_value=-5, max_value=2**64 - 2).tolist() == [0, 2**64 - 2]
    assert compute("pad", np.zeros(1, np.int8), [1], [0], value=300).tolist() == [127, 0]
    assert compute("pad", np.zeros(1, np.int64), [1], [0], value=2**62 + 1).tolist() == [2**62 + 1, 0]


@pytest.mark.parametrize(
    ("operator", "arguments"),
    [
        ("pad", ([], [])),
        ("slice", ([], [])),
        ("tile", ([],)),
        ("reverse", ()),
        ("expand", ([],)),
        ("reduce_mean", ()),
    ],
)
def test_scalars_pass_through(operator, arguments):
    assert compute(operator, np.array(1.5, np.float32), *arguments) == 1.5


def _pooled(x, operator, window, padding, strides, dilations, sizes):
    result = np.zeros((*x.shape[:2], *sizes), x.dtype)
    for position in np.ndindex(*sizes):
        taps = [
            position[a] * strides[a] - padding[2 * a] + dilations[a] * np.arange(window[a]) for a in (0, 1)
        ]
        rows, columns = (tap[(tap >= 0) & (tap < size)] for tap, size in zip(taps, x.shape[2:], strict=True))
        patch = x[:, :, rows][:, :, :, columns].reshape(*x.shape[:2], -1)
        if patch.size:
            combine = {"max_pool2d": np.max, "average_pool2d": np.mean, "l2_pool2d": np.linalg.norm}[operator]
            result[:, :, position[0], position[1]] = combine(patch, axis=2)
    return result


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=200)
@given(
    st.sampled_from(typed(["average_pool2d", "l2_pool2d", "max_pool2d"])),
    pairs(1, 3),
    pairs(0, 3),
    pairs(0, 3),
    pairs(1, 4),
    pairs(1, 2),
    st.sampled_from(["floor", "ceil"]),
    st.booleans(),
)
def test_pooling_with_any_window(
    kind, window, vertical, horizontal, strides, dilations, rounding, channels_last
):
    operator, data_type = kind
    x, padding = values(data_type, (1, 2, 5, 6)), (*vertical, *horizontal)
    actual = compute(
        operator,
        x.transpose(0, 2, 3, 1).copy() if channels_last else x,
        window_dimensions=window,
        padding=padding,
        strides=strides,
        dilations=dilations,
        output_shape_rounding=rounding,
        layout="nhwc" if channels_last else "nchw",
    )
    actual = actual.transpose(0, 3, 1, 2) if channels_last else actual
    spans = [
        x.shape[2 + a] + sum(padding[2 * a : 2 * a + 2]) - (window[a] - 1) * dilations[a] - 1 for a in (0, 1)
    ]
    sizes = [
        int(getattr(np, rounding)(span / stride)) + 1 for span, stride in zip(spans, strides, strict=True)
    ]
    assert_same(actual, _pooled(x, operator, window, padding, strides, dilations, sizes))


@settings(max_examples=120)
@given(st.sampled_from(typed(["resample2d"])), st.permutations(range(4)), pairs(1, 12), st.booleans())
def test_resampling_any_two_axes(kind, order, sizes, linear):
    x = values(kind[1], (2, 3, 4, 6))
    expected = x.astype(np.float64)
    for axis, size in zip(order, sizes, strict=False):
        old = x.shape[axis]
        at = np.clip((np.arange(size) + 0.5) * old / size - 0.5, 0, old - 1)
        at = at if linear else np.ceil(at - 0.5)
        expected = np.apply_along_axis(
            lambda line, at=at: np.interp(at, range(len(line)), line), axis, expected
        )
    actual = compute(
        "resample2d", x, sizes=sizes, axes=order[:2], mode="linear" if linear else "nearest-neighbor"
    )
    np.testing.assert_allclose(actual, expected, atol={"float32": 1e-5, "float16": 4e-3}.get(kind[1], 0.501))


@pytest.mark.parametrize(
    "blocks", [(1, 1, 1), (1, 4, 1), (2, 2, 6), (1, 2, 1), (2, 4, 6), (1, 2, 3), (2, 1, 6)]
)
@pytest.mark.parametrize(
    ("real", "whole"), list(itertools.product(DATA_TYPES[:2], ["int8", "uint8", "int32", "uint32"]))
)
def test_quantisation_in_any_blocks(real, whole, blocks):
    shape = (2, 4, 6)
    scale, zero = (
        (2.0 ** -np.random.default_rng(0).integers(2, 7, blocks)).astype(real),
        values(whole, blocks),
    )
    spread = np.ones(np.array(shape) // blocks)
    full_scale, full_zero = np.kron(scale, spread), np.kron(zero, spread)
    x, bounds = values(real, shape), np.iinfo(whole)
    quantised = np.clip(np.rint(x / full_scale) + full_zero, bounds.min, bounds.max).astype(whole)
    assert_same(compute("quantize_linear", x, scale, zero), quantised)
    assert_same(compute("dequantize_linear", quantised, scale, zero), (quantised - full_zero) * full_scale)


@pytest.mark.parametrize("axes", [[], [0], [2, 0], [2, 1], [0, 1, 2]])
def test_layer_normalisation_over_any_axes(axes):
    x = values("float32")
    scale, bias = (values("float32", [x.shape[axis] for axis in axes], seed) for seed in (1, 2))
    others = [axis for axis in range(3) if axis not in axes]

    def spread(array):
        return np.expand_dims(array.transpose(np.argsort(axes)), others)

    normal = (x - x.mean(tuple(axes), keepdims=True)) / np.sqrt(x.var(tuple(axes), keepdims=True) + 1e-5)
    actual = compute("layer_normalization", x, scale=scale, bias=bias, axes=axes)
    assert_same(actual, normal * spread(scale) + spread(bias))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("data_type", ["float32", "float16"])
@pytest.mark.parametrize("layout", ["iofg", "ifgo"])
@pytest.mark.parametrize("peeping", [False, True])
def test_lstm_in_both_directions(data_type, layout, peeping):
    shapes = [(3, 2, 5), (2, 16, 5), (2, 16, 4), (2, 16), (2, 12), (2, 2, 4)]
    x, weight, recurrent, bias, peepholes, start = (
        values(data_type, shape, seed) / 4 for seed, shape in enumerate(shapes)
    )
    options = {"peephole_weight": peepholes} if peeping else {}
    actual = compute(
        "lstm",
        x,
        weight,
        recurrent,
        3,
        4,
        recurrent_bias=bias,
        initial_cell_state=start,
        direction="both",
        layout=layout,
        return_sequence=True,
        **options,
    )
    for way, steps in enumerate([range(3), range(2, -1, -1)]):
        hidden, cell = np.zeros((2, 4)), start[way].astype(float)
        peep = dict(zip("iof", peepholes[way].reshape(3, 4) * peeping, strict=True))
        for step in steps:
            sums = x[step].astype(float) @ weight[way].T + hidden @ recurrent[way].T + bias[way]
            sums = dict(zip(layout, np.split(sums, 4, axis=1), strict=True))
            gate = {name: sigmoid(sums[name] + peep[name] * cell) for name in "iof"}
            cell = gate["f"] * cell + gate["i"] * np.tanh(sums["g"])
            hidden = gate["o"] * np.tanh(cell)
            assert_same(actual[2][step, way], hidden)
        assert_same(actual[0][way], hidden)
        assert_same(actual[1][way], cell)


@pytest.mark.parametrize("layout", ["zrn", "rzn"])
@pytest.mark.parametrize("reset_after", [False, True])
def test_gru_cell(layout, reset_after):
    shapes = [(2, 5), (12, 5), (12, 4), (2, 4), (12,), (12,)]
    x, weight, recurrent, hidden, bias, other = (
        values("float32", shape, seed) / 4 for seed, shape in enumerate(shapes)
    )
    w, r, b, c = (
        dict(zip(layout, np.split(each, 3), strict=True)) for each in (weight, recurrent, bias, other)
    )
    update, reset = (sigmoid(x @ w[gate].T + hidden @ r[gate].T + b[gate] + c[gate]) for gate in "zr")
    echo = reset * (hidden @ r["n"].T + c["n"]) if reset_after else (reset * hidden) @ r["n"].T + c["n"]
    expected = update * hidden + (1 - update) * np.tanh(x @ w["n"].T + b["n"] + echo)
    options = {"bias": bias, "recurrent_bias": other, "layout": layout, "reset_after": reset_after}
    assert_same(compute("gru_cell", x, weight, recurrent, hidden, 4, **options), expected)
