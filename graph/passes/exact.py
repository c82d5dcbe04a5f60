"""Forms that keep the accuracy that an engine's own kernel, or one of its fusions, would lose.

A provider chooses among them for its engine, and applies them with `rewrite.with_rules`.
"""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from trivium.graph.model import Model, Operation
from trivium.graph.onnx.types import element_type
from trivium.graph.passes.forms import Draft, require

_BROADCASTING = frozenset({"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min"})
_FLOAT, _DOUBLE = element_type(np.dtype(np.float32)), element_type(np.dtype(np.float64))
_SELU = {"alpha": 1.67326319217681884765625, "gamma": 1.05070102214813232421875}
# The slope at zero, and the coefficients of 1, x², x⁴ and so on that multiply it.
_ODD_SERIES = {
    "Erf": (2 / np.sqrt(np.pi), (1, -1 / 3, 1 / 10, -1 / 42)),
    "Tanh": (1, (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835)),
}


def sigmoid(draft: Draft) -> str:
    """Accurate in its lower tail, where a fitted curve gives zero."""
    add = draft.add
    return add("Reciprocal", add("Add", add("Exp", add("Neg", draft.inputs[0])), draft.number(1)))


def series_near_zero(draft: Draft) -> str:
    """Erf or Tanh, accurate near zero, where it is the start of its series."""
    add, number, x, op_type = draft.add, draft.number, draft.inputs[0], draft.operation.op_type
    slope, (*lower, highest) = _ODD_SERIES[op_type]
    square, series = add("Mul", x, x), number(highest)
    for coefficient in reversed(lower):
        series = add("Add", add("Mul", square, series), number(coefficient))
    near = add("Mul", add("Mul", x, number(slope)), series)
    return add("Where", add("Less", square, number(1 / 16)), near, add(op_type, x))


def inverse_power(draft: Draft) -> str:
    """Pow to a constant, negative exponent, infinite where the base is zero."""
    x, exponent = draft.inputs[0], draft.model.constants[draft.inputs[1]]
    power = draft.add("Pow", x, np.asarray(-exponent))
    # An engine takes a square root for the power of one half, and the root of -0 is -0.
    return draft.add("Reciprocal", draft.add("Abs", power) if np.all(exponent % 1) else power)


def levelled_gate(draft: Draft) -> str:
    """An activation such as Gelu, which equals a large input, even where its own formula overflows."""
    x, own = draft.inputs[0], draft.add_like(draft.operation, draft.inputs)
    return draft.add("Where", draft.add("Greater", x, draft.number(1e4)), x, own)


def exponential_unit(draft: Draft) -> str:
    """Elu, Celu or Selu, accurate just below zero: exp(x) - 1 is tanh(x / 2) * (exp(x) + 1)."""
    add, number, x, op_type = draft.add, draft.number, draft.inputs[0], draft.operation.op_type
    settings = {**(_SELU if op_type == "Selu" else {"alpha": 1.0, "gamma": 1.0}), **draft.attributes}
    require(settings["alpha"] > 0)
    below = add("Neg", add("Relu", add("Neg", x)))
    if op_type == "Celu":
        below = add("Div", below, number(settings["alpha"]))
    curve = add("Mul", add("Tanh", add("Mul", below, number(0.5))), add("Add", add("Exp", below), number(1)))
    result = add("Add", add("Relu", x), add("Mul", curve, number(settings["alpha"])))
    return add("Mul", result, number(settings["gamma"])) if op_type == "Selu" else result


def lp_normalization(draft: Draft) -> str:
    """With no epsilon, as ONNX has it. A vector of zeros stays zero."""
    add, x, axis = draft.add, draft.inputs[0], draft.attributes.get("axis", -1)
    size = add("Abs", x)
    # Scaled to its largest element first, a vector's squares neither overflow nor vanish.
    least = draft.number(float(np.finfo(draft.type.dtype or np.float32).tiny))
    scaled = add("Div", x, add("Max", draft.reduce("ReduceMax", size, [axis]), least))
    norm = draft.reduce("ReduceL1" if draft.attributes.get("p", 2) == 1 else "ReduceL2", scaled, [axis])
    return add("Div", scaled, add("Max", norm, least))


def extreme(draft: Draft) -> str:
    """ReduceMax or ReduceMin, infinite where all elements are, or where there are none."""
    add, x, operation = draft.add, draft.inputs[0], draft.operation
    is_max = operation.op_type == "ReduceMax"
    bound = draft.number(-np.inf if is_max else np.inf)
    to = element_type(draft.type.dtype or np.dtype(np.float32))
    others = add("Cast", add("Greater" if is_max else "Less", x, bound), to=to)
    any_other = add("ReduceMax", others, *draft.inputs[1:], **draft.attributes)
    return add(
        "Where", add("Greater", any_other, draft.number(0)), draft.add_like(operation, draft.inputs), bound
    )


def local_response(draft: Draft) -> str:
    """LRN with each window summed afresh. A running sum keeps the rounding of every large element."""
    add, number, x, get = draft.add, draft.number, draft.inputs[0], draft.attributes.get
    size, rank = draft.attributes["size"], draft.rank
    pads = [0] * 2 * rank
    pads[1], pads[rank + 1] = (size - 1) // 2, size // 2
    squares = add("Mul", x, x)
    padded = add("Pad", squares, pads=pads) if draft.opset < 11 else add("Pad", squares, pads)
    shifted = (draft.slice(padded, 1, start, start + 1 - size or 2**31 - 1) for start in range(size))
    total = functools.reduce(lambda first, second: add("Add", first, second), shifted)
    base = add("Add", add("Mul", total, number(get("alpha", 1e-4) / size)), number(get("bias", 1.0)))
    return add("Mul", x, add("Pow", base, number(-get("beta", 0.75))))


def group_normalization(draft: Draft) -> str:
    """As an InstanceNormalization. ONNX's own body takes the variance as a difference of squares."""
    add, (x, scale, bias), groups = draft.add, draft.inputs, draft.attributes["num_groups"]
    ones = np.ones(groups, draft.type.dtype)
    grouped = add("Reshape", x, [0, groups, -1])
    epsilon = draft.attributes.get("epsilon", 1e-5)
    standard = add("InstanceNormalization", grouped, ones, 0 * ones, epsilon=epsilon)
    # Before opset 21 there is one scale for each group, and since then one for each channel.
    if draft.opset >= 21:
        standard = add("Reshape", standard, add("Shape", x))
    column = [-1, *[1] * (draft.rank - 2 if draft.opset >= 21 else 1)]
    result = add("Add", add("Mul", standard, add("Reshape", scale, column)), add("Reshape", bias, column))
    return add("Reshape", result, add("Shape", x))


def centred(draft: Draft) -> list[str]:
    """A layer or instance normalisation of an input that has lost its mean, for a one-pass variance."""
    operation, x = draft.operation, draft.inputs[0]
    first = 2 if operation.op_type == "InstanceNormalization" else draft.attributes.get("axis", -1)
    mean = draft.reduce("ReduceMean", x, range(first % max(draft.rank, 1), draft.rank))
    inputs = (draft.add("Sub", x, mean), *draft.inputs[1:])
    results = [name and draft.fresh("centred") for name in operation.outputs]
    draft.append(replace(operation, name=results[0], inputs=inputs, outputs=tuple(results)))
    if any(results[1:2]):
        stashed = draft.add("Cast", mean, to=draft.attributes.get("stash_type", _FLOAT))
        results[1] = draft.add("Add", results[1], stashed)
    return results


def in_float64(draft: Draft) -> str:
    """The operation on float64 copies of its float32 inputs."""
    inputs = [
        draft.add("Cast", name, to=_DOUBLE) if name and draft.model.types[name].dtype == np.float32 else name
        for name in draft.inputs
    ]
    return draft.add("Cast", draft.add_like(draft.operation, inputs), to=_FLOAT)


def log_sum_exp(draft: Draft) -> str:
    """With the greatest element taken out first. ONNX's own body overflows."""
    add, x, axes, attributes = draft.add, draft.inputs[0], draft.inputs[1:], draft.attributes
    require(draft.opset >= 18)
    greatest = add("ReduceMax", x, *axes, **{**attributes, "keepdims": 1})
    shift = add("Where", add("Less", add("Abs", greatest), draft.number(np.inf)), greatest, draft.number(0))
    total = add("ReduceSum", add("Exp", add("Sub", x, shift)), *axes, **attributes)
    return add("Add", add("Log", total), add("ReduceSum", shift, *axes, **attributes))


def has_rounded_step(model: Model, operation: Operation) -> bool:
    """Whether this is a Range of floats whose multiples of its step may not be exact."""
    if operation.op_type != "Range" or getattr(model.types[operation.inputs[2]].dtype, "kind", "") != "f":
        return False
    step = model.constants.get(operation.inputs[2])
    return step is None or bool(np.any(step.astype(np.float64) * 256 % 1))


def counted_range(draft: Draft) -> str:
    """Range as start + i * step. Adding the step again and again gathers its rounding."""
    add, (start, _, step) = draft.add, draft.inputs
    count = add("Size", draft.add_like(draft.operation, draft.inputs))
    steps = add("Range", np.array(0, np.int64), count, np.array(1, np.int64))
    to = element_type(draft.type.dtype or np.dtype(np.float32))
    return add("Add", add("Mul", add("Cast", steps, to=to), step), start)


def saturated_quantize(draft: Draft) -> str:
    """QuantizeLinear of an input that is first held to where its quotient fits 32 bits."""
    scales = draft.model.constants.get(draft.inputs[1])
    require(scales is not None and scales.size and draft.opset >= 11)
    limit = quantize_limit(np.asarray(scales))
    held = draft.add("Clip", draft.inputs[0], draft.number(-limit), draft.number(limit))
    return draft.add_like(draft.operation, (held, *draft.inputs[1:]))


def quantize_limit(scales: np.ndarray) -> float:
    """A magnitude beyond which an input saturates 16 bits at any of these scales."""
    return min(2.0**17 * float(np.abs(scales.astype(np.float64)).max(initial=0)), 3e38)


def true_quotient(draft: Draft) -> str:
    """Div by a constant, written so that no engine knows it for one and multiplies by its reciprocal."""
    x, divisor = draft.inputs
    return draft.add("Div", x, draft.add("Max", draft.add("Min", x, divisor), divisor))


def hidden_dividend(draft: Draft) -> str:
    """Div of a constant, written so that no engine knows it for one."""
    dividend, x = draft.inputs
    return draft.add("Div", draft.add("Max", draft.add("Min", x, dividend), dividend), x)


def shielded(draft: Draft) -> str:
    """The operation, then one that changes nothing and that no engine moves a constant across."""
    return draft.add("PRelu", draft.add_like(draft.operation, draft.inputs), draft.number(1))


def shielded_both_ways(draft: Draft) -> str:
    """As `shielded`, with the computed operands too, so that it cannot end a fused pattern either."""
    add, one, constants = draft.add, draft.number(1), draft.model.constants
    inputs = [name if name in constants else add("PRelu", name, one) for name in draft.inputs]
    return add("PRelu", draft.add_like(draft.operation, inputs), one)


def raises_rank(model: Model, operation: Operation) -> bool:
    """Whether a constant of one element gives the result more axes than the other operand has.

    Fusions take such a constant for a scalar, and lose the axes.
    """
    if operation.op_type not in _BROADCASTING or len(operation.inputs) != 2:
        return False
    for constant, other in (operation.inputs, operation.inputs[::-1]):
        array, shape = model.constants.get(constant), model.types[other].shape
        if array is not None and array.size == 1 and shape is not None and array.ndim > len(shape):
            return other not in model.constants
    return False


def equal_ranks(draft: Draft) -> str:
    """For an operation that `raises_rank`: its operand gets the new axes first."""
    ranks = [len(draft.model.types[name].shape or ()) for name in draft.inputs]
    at, axes = ranks.index(min(ranks)), list(range(max(ranks) - min(ranks)))
    inputs = list(draft.inputs)
    if draft.opset < 13:
        inputs[at] = draft.add("Unsqueeze", inputs[at], axes=axes)
    else:
        inputs[at] = draft.add("Unsqueeze", inputs[at], axes)
    return draft.add_like(draft.operation, inputs)
