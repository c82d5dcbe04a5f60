"""Random cases where an index, a count or an integer is at a boundary. Each public function draws one."""

import numpy as np

from tests.providers.wgpu.operators.drawing import Case, fixed
from tests.sweep.values import hard_integers


def nearest_resize(draw):
    height, width = draw.integers(1, 50, 2)
    x = np.arange(height * width, dtype=np.float32).reshape(1, 1, height, width)
    attributes = {
        "coordinate_transformation_mode": draw.pick(
            "asymmetric", "asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"
        ),
        "nearest_mode": draw.pick("floor", "floor", "round_prefer_floor", "round_prefer_ceil", "ceil"),
    }
    if draw.flag():
        return Case("Resize", x, None, None, fixed([1, 1, *draw.integers(1, 90, 2)]), **attributes)
    scales = [draw.pick(2, 3, 7, 1.1, 1.2, 1.5, 2.2, 4 / 3) for _ in "hw"]
    return Case("Resize", x, None, fixed([1, 1, *scales], np.float32), **attributes)


def nearest_sample(draw):
    size = draw.integer(2, 9)
    grid = np.float32(draw.random.integers(-2 * size, 2 * size + 1, (1, 5, 5, 2))) / np.float32(8)
    x = np.arange(64, dtype=np.float32).reshape(1, 1, 8, 8)
    return Case("GridSample", x, grid, mode="nearest", padding_mode=draw.pick("zeros", "border"))


def automatic_padding(draw):
    """With strides that may be longer than the window, the padding may be negative."""
    kernel, strides = draw.integers(1, 3, 2), draw.integers(1, 4, 2)
    x, weights = draw.array([1, 2, *draw.integers(5, 9, 2)]), draw.weight(draw.array([2, 2, *kernel]))
    window = {"auto_pad": draw.pick("SAME_UPPER", "SAME_LOWER"), "strides": strides}
    return draw.pick(
        lambda: Case(draw.pick("Conv", "ConvTranspose"), x, weights, **window),
        lambda: Case(draw.pick("AveragePool", "LpPool"), x, kernel_shape=kernel, **window),
        lambda: Case("MaxPool", x, kernel_shape=kernel, outputs=draw.integer(1, 2), **window),
    )()


def counted_range(draw):
    step = draw.pick(0.1, 0.25, 1 / 3, -0.7, 3)
    ends = np.float32([start := draw.integer(-9, 9), start + step * draw.integer(0, 40), step])
    return Case("Range", np.asarray(ends[0]), np.asarray(ends[1]), draw.weight(np.asarray(ends[2])))


def small_power(draw):
    exponent = draw.pick(-2, -1, -0.5, 0, 0.5, 1, 2, 3, [-1, 2, 0, 0.5])
    return Case("Pow", draw.array([6, 4]), fixed(exponent, np.float32))


def by_constant(draw):
    """A driver sees such an operand, and may simplify what it does."""
    x, constant = draw.array([9], extreme=True), fixed(draw.pick(0.0, -0.0, 1, -1, np.inf), np.float32)
    return Case(draw.pick("Add", "Sub", "Div", "Div", "Max", "Min"), *draw.pick((x, constant), (constant, x)))


def remainder(draw):
    divisor = np.float32([draw.pick(41, 0.1, 360, 2 * np.pi, -7)])
    return Case("Mod", draw.array([40]), draw.weight(divisor), fmod=1)


def integers(draw):
    x = hard_integers(draw.random, [3, 5], draw.dtype("int32 int64"))
    divisor = fixed(draw.pick(3, 7, -41, 2049), x.dtype)
    return draw.pick(
        lambda: Case(draw.pick("Equal", "Less", "Max"), x, draw.weight(x[::-1] + 1)),
        lambda: Case(draw.pick("Div", "Mod", "Add", "Mul"), x, divisor),
        lambda: Case(draw.pick("ArgMax", "ArgMin", "ReduceMax", "Neg", "Abs", "Transpose"), x),
        lambda: Case("Cast", x, to=draw.pick(1, 9)),
        lambda: Case("Where", x % 2 == 0, x, x[::-1].copy()),
    )()


def long_reduction(draw):
    x = draw.array([2, draw.pick(1000, 4099)])
    name = draw.pick(
        "ReduceSum", "ReduceMean", "ReduceL2", "ReduceLogSumExp", "ArgMax", "Softmax", "LogSoftmax"
    )
    return Case(name, x, fixed([1])) if "Reduce" in name else Case(name, x, axis=1)


def empty_axis(draw):
    x = draw.array([0, 4], draw.dtype("float32 float32 int32 int64"))
    return draw.pick(
        lambda: Case(draw.pick("ReduceMax", "ReduceMin", "ReduceSum", "ReduceProd"), x, fixed([0])),
        lambda: Case("Concat", x, draw.array([2, 4], x.dtype), axis=0),
        lambda: Case("Pad", x, fixed([1, 0, 1, 0]), fixed(3, x.dtype)),
        lambda: Case("Gemm", draw.array([0, 4]), draw.array([0, 4]), draw.array([4]), transA=1),
    )()


def infinite_rows(draw):
    x = draw.array([3, 9])
    x[0], x[1, :-1] = draw.pick(-np.inf, np.inf), -np.inf
    name = draw.pick("ReduceMax", "ReduceMin", "ReduceSum", "ArgMax", "ArgMin", "Hardmax")
    return Case(name, x, fixed([1])) if "Reduce" in name else Case(name, x, axis=1)


def spread(draw):
    """The normalisations, on rows as long as real ones."""
    x, ones = draw.array([1, 4, 256]), fixed(np.ones(256), np.float32)
    scale = fixed(np.ones(4), np.float32)
    return draw.pick(
        lambda: Case("LayerNormalization", x, ones, ones),
        lambda: Case("InstanceNormalization", x, scale, scale),
        lambda: Case("GroupNormalization", x, scale, scale, num_groups=2),
        lambda: Case("com.microsoft.SkipLayerNormalization", x, draw.array(x.shape), ones, ones),
    )()


def onnxruntimes_own(draw):
    x, scale, zero = draw.array([3, 16]), fixed(0.25, np.float32), fixed(100, np.uint8)
    return draw.pick(
        lambda: Case("com.microsoft.QuantizeLinear", x, scale, zero),
        lambda: Case("com.microsoft.DequantizeLinear", draw.array([9], np.uint8, True), scale, zero),
        lambda: Case("SimplifiedLayerNormalization", x, draw.array([16]), axis=-1),
    )()
