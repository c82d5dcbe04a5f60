"""Every scalar function and cast, for every dtype, run as real WGSL with no optional feature."""

import ml_dtypes
import numpy as np
import pytest
from scipy import special

from trivium.graph.errors import UnsupportedError
from trivium.providers.wgpu import scalars, storage

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
NARROW_FLOATS = [np.dtype(np.float16)] + [
    np.dtype(getattr(ml_dtypes, name))
    for name in (
        "bfloat16",
        "float8_e4m3fn",
        "float8_e4m3fnuz",
        "float8_e5m2",
        "float8_e5m2fnuz",
        "float4_e2m1fn",
    )
]
FLOAT = np.dtype(np.float32)


@pytest.fixture(scope="module")
def evaluate(gpu):
    """Runs `build(loaded values) -> expression` over arrays of one length."""
    import wgpu

    device = wgpu.gpu.request_adapter_sync().request_device_sync()
    usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC

    def run(build, arrays, dtype):
        count, dtype = len(arrays[0]), np.dtype(dtype)
        value = build([storage.load(array.dtype, f"in{at}", "id.x") for at, array in enumerate(arrays)])
        text = "".join(
            f"@group(0) @binding({at}) var<storage> in{at}: {storage.array_type(array.dtype)};\n"
            for at, array in enumerate(arrays)
        )
        text += f"""@group(0) @binding({len(arrays)})
            var<storage, read_write> out: {storage.array_type(dtype, writable=True)};
            @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3<u32>) {{
              if id.x < {count}u {{ {storage.store(dtype, "out", "id.x", value)} }}
            }}"""
        module = device.create_shader_module(code=scalars.prelude(text) + text)
        pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module})
        contents = [array.tobytes() for array in arrays] + [b"\xa5" * count * dtype.itemsize]
        buffers = [
            device.create_buffer_with_data(data=data + bytes(-len(data) % 4), usage=usage)
            for data in contents
        ]
        entries = [{"binding": at, "resource": {"buffer": buffer}} for at, buffer in enumerate(buffers)]
        encoder = device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(
            0, device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
        )
        compute.dispatch_workgroups(-(-count // 64))
        compute.end()
        device.queue.submit([encoder.finish()])
        return np.frombuffer(device.queue.read_buffer(buffers[-1]), dtype, count)

    return run


def call(evaluate, function, *arrays):
    dtypes = [array.dtype for array in arrays]
    return evaluate(
        lambda x: scalars.apply(function, dtypes, x), arrays, scalars.result_type(function, dtypes)
    )


def floats(count=3000):
    random = np.random.default_rng(0)
    edges = [
        0,
        0.5,
        1,
        1.5,
        2,
        2.5,
        3,
        7,
        33,
        88.5,
        100,
        65504,
        65520,
        2**31,
        2**63,
        1e-30,
        3e38,
        np.inf,
        np.nan,
    ]
    sizes = np.concatenate([edges, random.uniform(0, 6, count), 10 ** random.uniform(-12, 12, count)])
    return np.concatenate([sizes, -sizes]).astype(np.float32)


def integers(dtype, count=20):
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    edges = [
        limits.min,
        limits.max,
        limits.max - 1,
        -1,
        -2,
        -7,
        0,
        1,
        2,
        3,
        8,
        31,
        32,
        33,
        63,
        64,
        2**32,
        2**40 + 2**16 + 1,
    ]
    wide = random.integers(limits.min, limits.max, count, dtype) >> random.integers(
        0, limits.bits, count, dtype
    )
    return np.concatenate([np.array([x for x in edges if limits.min <= x <= limits.max], dtype), wide])


def pairs(values):
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def assert_close(actual, expected, rtol, atol=2e-38):
    np.testing.assert_allclose(actual, expected.astype(np.float32), rtol, atol)


UNARY = {
    **{
        name: getattr(np, name)
        for name in ["sqrt", "expm1", "log", "log1p", "tanh", "sin", "cos", "tan", "asin", "acos", "atan"]
    },
    **{
        name: getattr(np, name)
        for name in [
            "exp",
            "sinh",
            "cosh",
            "asinh",
            "acosh",
            "atanh",
            "floor",
            "ceil",
            "round",
            "sign",
            "abs",
        ]
    },
    "erf": special.erf,
    "sigmoid": special.expit,
    "softplus": lambda x: np.logaddexp(x, 0),
    "relu": lambda x: np.maximum(x, 0),
    "is_nan": np.isnan,
    "is_inf": np.isinf,
}


@pytest.mark.parametrize("function", UNARY)
def test_float_functions_are_accurate_over_the_whole_range(evaluate, function):
    x = floats()
    # The error of a GPU's exponential grows with its argument.
    rtol = 1e-5 if function in ("exp", "expm1", "sinh", "cosh", "sigmoid", "softplus") else 1e-6
    assert_close(call(evaluate, function, x), UNARY[function](x.astype(np.float64)), rtol)


def test_gelu_does_not_overflow(evaluate):
    x = floats()
    x = x[np.isfinite(x)]
    wide = x.astype(np.float64)
    assert_close(call(evaluate, "gelu", x), wide * special.ndtr(wide), 1e-6, 2e-6)
    approximate = wide / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (wide + 0.044715 * wide**3)))
    assert_close(call(evaluate, "gelu_tanh", x), approximate, 1e-6, 2e-6)


COMPARISONS = {
    name: getattr(np, name)
    for name in ["equal", "not_equal", "less", "greater", "less_equal", "greater_equal"]
}
BINARY = {"max": np.maximum, "min": np.minimum, "fmod": np.fmod, "mod": np.mod, **COMPARISONS}


@pytest.mark.parametrize(("function", "reference"), [*BINARY.items(), ("div_exact", np.divide)])
def test_exact_float_functions(evaluate, function, reference):
    a, b = pairs(floats(30))
    assert_close(call(evaluate, function, a, b), reference(a, b), 0)


def test_pow_follows_c(evaluate):
    a, b = pairs(floats(40))
    assert_close(call(evaluate, "pow", a, b), np.power(a.astype(np.float64), b), 1e-5)


def truncating_division(a, b):
    return (a - np.fmod(a, b)) // b


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_functions_are_exact_and_wrap(evaluate, dtype):
    a, b = pairs(integers(dtype))
    references = BINARY | {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": truncating_division}
    references |= {"xor": np.bitwise_xor, "shift_left": np.left_shift, "shift_right": np.right_shift}
    for function, reference in references.items():
        np.testing.assert_array_equal(call(evaluate, function, a, b), reference(a, b), function)
    for function, reference in {"abs": np.abs, "sign": np.sign, "not": np.invert}.items():
        np.testing.assert_array_equal(call(evaluate, function, a), reference(a), function)
    np.testing.assert_array_equal(call(evaluate, "pow", a, b & 63), a ** (b & 63))
    nearest = [min(max(int(x), -(2**31)), 2**31 - 1) for x in a]
    np.testing.assert_array_equal(call(evaluate, "nearest_int32", a), nearest)


def convert(evaluate, x, target):
    return evaluate(lambda values: scalars.cast(values[0], x.dtype, target), [x], target)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_casts(evaluate, dtype):
    x = integers(dtype, 500)
    for target in (np.int8, np.uint16, np.int32, np.uint32, np.int64, np.float32, bool):
        np.testing.assert_array_equal(convert(evaluate, x, target), x.astype(target), str(target))
    x = floats()
    x = x[(x > np.iinfo(dtype).min - 1) & (x < np.iinfo(dtype).max)]
    np.testing.assert_array_equal(convert(evaluate, x, dtype), x.astype(dtype))


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_narrow_floats_decode_exactly_and_round_to_nearest_even(evaluate, dtype):
    every = np.arange(2 ** ml_dtypes.finfo(dtype).bits).astype(f"u{dtype.itemsize}").view(dtype)
    values = every.astype(np.float32)
    np.testing.assert_array_equal(convert(evaluate, every, FLOAT), values)
    x = np.concatenate([floats(), values[1:] / 2 + values[:-1] / 2])
    np.testing.assert_array_equal(convert(evaluate, x, dtype).astype(FLOAT), x.astype(dtype).astype(FLOAT))


def test_four_lanes_agree_with_one(evaluate):
    x = floats(20)
    for function in ("gelu", "relu", "tanh", "neg"):
        lanes = evaluate(
            lambda v, f=function: scalars.apply(f, [FLOAT], [f"vec4({v[0]})"], 4) + ".z", [x], FLOAT
        )
        np.testing.assert_array_equal(lanes, call(evaluate, function, x))


@pytest.mark.parametrize(
    "values",
    [
        np.float32([-0.0, -1.1, 1e30, 1e-45, np.finfo(np.float32).min, -np.inf]),
        np.int32([-(2**31), 2**31 - 1]),
        np.int64([-(2**63), -1, 2**40]),
        np.float64([np.pi]),
    ],
    ids=lambda values: str(values.dtype),
)
def test_literals_keep_every_bit(evaluate, values):
    for value in values:

        def build(loaded, value=value):
            return f"select({loaded[0]}, {storage.literal(values.dtype, value)}, id.x == 0u)"

        assert evaluate(build, [values], values.dtype)[0].tobytes() == value.tobytes()


def test_what_cannot_be_exact_is_refused():
    with pytest.raises(UnsupportedError, match="float64"):
        scalars.apply("add", [np.float64] * 2, ["a", "b"])
    with pytest.raises(UnsupportedError, match="sqrt of int64"):
        scalars.apply("sqrt", [np.int64], ["a"])
    with pytest.raises(UnsupportedError, match="string"):
        storage.register(object)
