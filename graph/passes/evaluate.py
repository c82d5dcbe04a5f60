"""Compute operations on constants, in the cases where every engine would give the same answer."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trivium.graph.model import Operation, ValueType

logger = logging.getLogger(__name__)

VIEWS = frozenset({"Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"})
"""Operators whose results share the memory of a contiguous operand."""
# Operators that onnx's evaluator is trusted with. Those in neither this nor the table stay unfolded.
_BY_REFERENCE = frozenset(
    {
        "ArgMax",
        "ArgMin",
        "CumSum",
        "EyeLike",
        "GatherElements",
        "GatherND",
        "ScatterElements",
        "ScatterND",
    }
)


class _Declined(Exception):
    """The result is undefined, or engines differ on it, so it is left to run time."""


@dataclass(frozen=True)
class _Call:
    inputs: Sequence[np.ndarray | None]
    attributes: Mapping[str, Any]
    results: Sequence[ValueType]

    def __getitem__(self, position: int) -> np.ndarray:
        array = self.inputs[position]
        if array is None:
            raise _Declined
        return array

    @property
    def arrays(self) -> list[np.ndarray]:
        return [self[position] for position in range(len(self.inputs))]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.results[0].sizes

    def parameter(self, position: int, attribute: str) -> Any:
        """Numbers that newer opsets give as an input, and older ones as an attribute."""
        if position < len(self.inputs) and self.inputs[position] is not None:
            return self[position].reshape(-1).tolist()
        return self.attributes.get(attribute)


def can_evaluate(operation: Operation) -> bool:
    return not operation.domain and (operation.op_type in _TABLE or operation.op_type in _BY_REFERENCE)


def evaluate(
    operation: Operation, inputs: Sequence[np.ndarray | None], results: Sequence[ValueType], opset: int
) -> list[np.ndarray] | None:
    """The outputs, which must have the inferred types `results`; or `None` to leave it unfolded."""
    try:
        with np.errstate(all="ignore"):
            if rule := _TABLE.get(operation.op_type):
                computed = rule(_Call(inputs, operation.attributes, results))
            else:
                computed = _by_reference(operation, inputs, opset)
    except (_Declined, ValueError, IndexError, TypeError, OverflowError) as error:
        logger.debug("%s is left to run time: %r", operation.name, error)
        return None
    arrays = [np.asarray(each) for each in (computed if isinstance(computed, list) else [computed])]
    if len(arrays) != len(results):
        return None
    for array, type in zip(arrays, results, strict=True):
        if type.is_static and array.shape != type.shape:
            logger.debug("%s is left to run time: it gives %s, not %s", operation.name, array.shape, type)
            return None
    return arrays


def _by_reference(operation: Operation, inputs: Sequence[np.ndarray | None], opset: int) -> list[Any]:
    from onnx.reference import ReferenceEvaluator

    if "reduction" in operation.attributes:
        raise _Declined
    if any(array is not None and array.dtype.kind not in "biuf" for array in inputs):
        raise _Declined
    if operation.op_type in ("ArgMax", "ArgMin") and np.isnan(inputs[0]).any():  # pyright: ignore
        raise _Declined
    feeds = {name: array for name, array in zip(operation.inputs, inputs, strict=True) if name}
    try:
        return list(ReferenceEvaluator(operation.to_proto(), opsets={"": opset}).run(None, feeds))
    except Exception as error:  # The evaluator raises many kinds, and an engine will report a real fault.
        raise _Declined(error) from error


def _numbers(call: _Call) -> list[np.ndarray]:
    """The operands, if numpy's arithmetic on them is that of the engines."""
    arrays = call.arrays
    # Engines keep float16 intermediates in float32, and opsets before 7 broadcast along an `axis`.
    if "axis" in call.attributes or any(a.dtype.kind not in "biuf" or a.dtype == np.float16 for a in arrays):
        raise _Declined
    return arrays


def _elementwise(function: Callable[..., Any]) -> Callable[[_Call], Any]:
    return lambda call: function(*_numbers(call))


def _without_nan(call: _Call) -> list[np.ndarray]:
    arrays = _numbers(call)
    if any(np.isnan(array).any() for array in arrays):
        raise _Declined
    return arrays


def _divide(call: _Call) -> np.ndarray:
    dividend, divisor = _numbers(call)
    if dividend.dtype.kind == "f":
        return dividend / divisor
    if not divisor.all():
        raise _Declined
    return (dividend - np.fmod(dividend, divisor)) // divisor


def _modulo(call: _Call) -> np.ndarray:
    dividend, divisor = _numbers(call)
    if not divisor.all() or (dividend.dtype.kind == "f" and not call.attributes.get("fmod")):
        raise _Declined
    return np.fmod(dividend, divisor) if call.attributes.get("fmod") else np.mod(dividend, divisor)


def _power(call: _Call) -> np.ndarray:
    base, exponent = _numbers(call)
    result = np.power(base.astype(np.float64), exponent.astype(np.float64))
    if base.dtype.kind != "f" and not ((np.abs(result) < 2**31) & (result == np.trunc(result))).all():
        raise _Declined
    return result.astype(base.dtype)


def _cast(call: _Call) -> np.ndarray:
    array, dtype = call[0], call.results[0].dtype
    assert dtype is not None
    if array.dtype == dtype:
        return array
    # An unpickled dtype is a copy that does not call itself built in, so its scalar type is asked.
    if not all(each.kind in "biuf" and np.dtype(each.type).isbuiltin == 1 for each in (array.dtype, dtype)):
        raise _Declined
    if array.dtype.kind == "f" and dtype.kind in "iu" and array.size:
        bounds = np.iinfo(dtype)
        if not bounds.min <= float(array.min()) <= float(array.max()) <= bounds.max:
            raise _Declined
    return array.astype(dtype)


def _slice(call: _Call) -> np.ndarray:
    array = call[0]
    starts, ends = call.parameter(1, "starts") or [], call.parameter(2, "ends") or []
    axes = call.parameter(3, "axes") or range(len(starts))
    steps = call.parameter(4, "steps") or [1] * len(starts)
    index = [slice(None)] * array.ndim
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        # Going backwards from before the first element, ONNX starts at that element and Python takes none.
        index[axis] = slice(max(start, -array.shape[axis]), end, step)
    return array[(*index, ...)]


def _split(call: _Call) -> list[np.ndarray]:
    axis = call.attributes.get("axis", 0)
    return np.split(call[0], np.cumsum([type.sizes[axis] for type in call.results])[:-1], axis)


def _gather(call: _Call) -> np.ndarray:
    # `np.take` would first copy all of an unaligned weight. A flat index keeps the result an array.
    leading = [slice(None)] * (call.attributes.get("axis", 0) % max(call[0].ndim, 1))
    return np.ascontiguousarray(call[0][(*leading, call[1].reshape(-1))]).reshape(call.shape)


def _range(call: _Call) -> np.ndarray:
    start, _, step = (array.item() for array in _numbers(call))
    dtype, (count,) = call[0].dtype, call.shape
    # Engines add up the steps, so only floats that do so without rounding have one right answer.
    if dtype.kind == "f" and (start % 1 or step % 1 or abs(start) + abs(step) * count > 2**24):
        raise _Declined
    return (int(start) + int(step) * np.arange(count, dtype=np.int64)).astype(dtype)


def _reduction(function: Callable[..., Any]) -> Callable[[_Call], Any]:
    def rule(call: _Call) -> np.ndarray:
        array, axes = _without_nan(call)[0], call.parameter(1, "axes")
        if not axes and call.attributes.get("noop_with_empty_axes"):
            raise _Declined
        wide = array.astype(np.float64) if array.dtype.kind == "f" else array
        result = function(wide, axis=tuple(axes) if axes else None)
        return np.asarray(result).astype(array.dtype).reshape(call.shape)

    return rule


def _clip(call: _Call) -> np.ndarray:
    if call.attributes:
        raise _Declined
    array = _without_nan(_Call([each for each in call.inputs if each is not None], {}, ()))[0]
    # An absent bound is the type's largest finite number.
    if np.isinf(array).any() and sum(each is not None for each in call.inputs) < 3:
        raise _Declined
    for bound, function in zip(call.inputs[1:], (np.maximum, np.minimum), strict=False):
        array = array if bound is None else function(array, bound)
    return array


def _triangle(call: _Call) -> np.ndarray:
    if not call[0].size:  # numpy would still build a mask of its last two sizes, which may be huge.
        return call[0]
    (diagonal,) = call.parameter(1, "k") or [0]
    return (np.triu if call.attributes.get("upper", 1) else np.tril)(_numbers(call)[0], diagonal)


def _pad(call: _Call) -> np.ndarray:
    array, pads = call[0], call.parameter(1, "pads") or [-1]
    if (
        call.attributes.get("mode", "constant") != "constant"
        or min(pads) < 0
        or array.dtype.kind not in "biuf"
    ):
        raise _Declined
    fill = call.parameter(2, "value") or 0
    padded, index = np.full(call.shape, np.ravel(fill)[0], array.dtype), [slice(None)] * array.ndim
    for axis, before in zip(call.parameter(3, "axes") or range(array.ndim), pads, strict=False):
        index[axis] = slice(before, before + array.shape[axis])
    padded[tuple(index)] = array
    return padded


def _reshape(call: _Call) -> np.ndarray:
    return call[0].reshape(call.shape)


def _fill(call: _Call) -> np.ndarray:
    value = call.attributes.get("value", np.zeros(1, np.float32))
    return np.full(call.shape, value.reshape(()), value.dtype)


_UFUNCS = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Equal": np.equal,
    "Exp": np.exp,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "IsNaN": np.isnan,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tanh": np.tanh,
    "Xor": np.logical_xor,
}
_TABLE: dict[str, Callable[[_Call], Any]] = {
    **{op_type: _elementwise(function) for op_type, function in _UFUNCS.items()},
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    "Concat": lambda call: np.concatenate(call.arrays, call.attributes.get("axis", 1)),
    "ConstantOfShape": _fill,
    "Div": _divide,
    "Expand": lambda call: np.broadcast_to(call[0], call.shape).copy(),
    "Gather": _gather,
    "Identity": lambda call: call[0],
    "Max": lambda call: functools.reduce(np.maximum, _without_nan(call)),
    "Min": lambda call: functools.reduce(np.minimum, _without_nan(call)),
    "Mod": _modulo,
    "NonZero": lambda call: np.array(np.nonzero(_numbers(call)[0]), np.int64),
    "Pad": _pad,
    "Pow": _power,
    "Range": _range,
    "ReduceL2": _reduction(lambda array, axis: np.sqrt(np.sum(array * array, axis))),
    "ReduceMax": _reduction(np.max),
    "ReduceMin": _reduction(np.min),
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "Relu": lambda call: np.maximum(_without_nan(call)[0], 0),
    "Sign": lambda call: np.sign(_without_nan(call)[0]),
    "Slice": _slice,
    "Split": _split,
    "Tile": lambda call: np.tile(call[0], call[1]),
    "Transpose": lambda call: call[0].transpose(call.attributes.get("perm")),
    "Trilu": _triangle,
    "Where": lambda call: np.where(*call.arrays),
}
