"""What a lowering is told about its operation, and how it reads its arguments."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx.helper

from trivium.graph.model import Model, Operation
from trivium.providers.wgpu import storage
from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.ir.indices import Index, as_index, index
from trivium.providers.wgpu.ir.node import FLOAT32, INT32, Refusal, Value, apply, where
from trivium.providers.wgpu.ir.sizes import is_open, whole
from trivium.providers.wgpu.ir.tensor import Constant, Measured, Tensor, assemble, cast, elementwise, reshape

Lowering = Callable[..., Tensor | Sequence[Tensor | None]]
"""Takes a `Call`, the inputs by position and the attributes as keywords, and returns the outputs.

Its signature says what it understands: an operation with any other input or attribute is refused.
"""

Known = Tensor | Sequence[int] | Sequence[float] | int | float
"""An argument that is an attribute in old opsets and a constant input in new ones."""


NEEDS_FIXED_SIZES = "its kernel needs fixed sizes, and some of these are open"

_signature = functools.cache(inspect.signature)


@dataclass(frozen=True)
class Target:
    """The device that a model is lowered for, and the checks that its operations ask for on the way."""

    capabilities: Capabilities
    checks: dict[Hashable, tuple[Tensor, str]] = field(default_factory=dict)
    """Each is a tensor of flags, and the error for a run in which any of them is set."""


@dataclass(frozen=True)
class Call:
    """One operation, as it is being lowered."""

    operation: Operation
    model: Model
    target: Target
    captured: Mapping[str, Tensor]
    """The values of the enclosing graph that its bodies read."""
    lower: Callable[..., Sequence[Tensor | None]]
    """`operators.lower`, for the operations in its bodies."""

    @property
    def op_type(self) -> str:
        return self.operation.op_type

    @property
    def opset(self) -> int:
        return self.model.opsets.get(self.operation.domain, 1)

    def wants(self, output: int) -> bool:
        return any(self.operation.outputs[output : output + 1])

    def reject(self, wrong: Tensor, rule: str, key: Hashable) -> None:
        """Make a run raise `DataError` if any flag is set. Checks with the same key are made once."""
        message = f"{self.operation.name} ({self.op_type}) was given a value out of range: {rule}."
        if wrong.size:
            self.target.checks.setdefault(key, (wrong, f"{message} Check the inputs."))

    def invoke(
        self, lowering: Lowering, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]
    ) -> Any:
        """Call a lowering if its signature fits. An omitted input takes its parameter's default."""
        signature, given = _signature(lowering), list(inputs)
        while given and given[-1] is None:
            given.pop()
        try:
            bound = signature.bind(self, *given, **attributes)
        except TypeError as error:
            raise Refusal(f"this form of {self.op_type} is not implemented: {error}") from error
        for name in [name for name, value in bound.arguments.items() if value is None]:
            parameter = signature.parameters[name]
            if parameter.default is not parameter.empty:
                bound.arguments[name] = parameter.default
            elif "None" not in str(parameter.annotation):
                raise Refusal(f"without its input {name!r}, it is not implemented")
        return lowering(*bound.args, **bound.kwargs)


def known(argument: Known, name: str) -> np.ndarray:
    """The value of an argument that the kernel is specialised on."""
    if isinstance(argument, Constant | Measured):
        return np.asarray(argument.array)
    if not isinstance(argument, Tensor):
        return np.asarray(argument)
    if argument.size:
        raise Refusal(f"its input {name!r} is only known at run time, and kernels are compiled for its value")
    return np.empty(argument.shape, argument.dtype)


def integers(argument: Known, name: str) -> list[int]:
    return [whole(each) for each in known(argument, name).ravel()]


def integer(argument: Known, name: str) -> int:
    values = integers(argument, name)
    if len(values) != 1:
        raise Refusal(f"its {name} has {len(values)} values, not one")
    return values[0]


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Refusal(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Known, rank: int) -> list[int]:
    return [axis_of(axis, rank) for axis in integers(axes, "axes")]


def choose(options: dict[Any, Any], key: Any, name: str) -> Any:
    if key not in options:
        raise Refusal(f"{name}={key!r} is not implemented")
    return options[key]


def dtype_of(code: int) -> np.dtype[Any]:
    """The dtype for an attribute that holds a `TensorProto.DataType`."""
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    storage.family(dtype)
    return dtype


def is_float(item: Tensor | Value) -> bool:
    return storage.family(item.dtype) == "float"


def widen(tensor: Tensor) -> Tensor:
    """Narrow floats are computed in float32, and rounded once at the end of an operation."""
    return cast(tensor, FLOAT32) if is_float(tensor) else tensor


def real(tensor: Tensor) -> Tensor:
    """As `widen`, for an operation that integers cannot do exactly."""
    if not is_float(tensor):
        raise Refusal(f"for {tensor.dtype.name} it would have to round through float32")
    return widen(tensor)


def pointwise(function: Callable[..., Value], *tensors: Tensor) -> Tensor:
    """`function` of the widened elements, in the first tensor's dtype."""
    return cast(elementwise(function, *map(widen, tensors)), tensors[0].dtype)


def stored(tensor: Tensor) -> Tensor:
    """The same values, computed once into a buffer and never inside a reader's kernel."""
    return assemble(tensor.shape, tensor.dtype, (tensor.shape, lambda i: (i, tensor[i])))


def along(tensor: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, or one value, shaped to broadcast along one axis."""
    return reshape(tensor, (tensor.size, *[1] * (rank - axis - 1)) if tensor.size != 1 else ())


def replace(items: Sequence[Any], axis: int, *new: Any) -> tuple[Any, ...]:
    """Indices or sizes, with the one at `axis` replaced by none, one or several."""
    return (*items[:axis], *new, *items[axis + 1 :])


def as_int32(number: Value) -> Value:
    """The nearest int32, so that a huge index stays out of range."""
    return number if number.dtype == INT32 else apply("nearest_int32", number, dtype=INT32)


def position(number: Value, extent: int) -> Index:
    """An ONNX index, which counts from the end if negative. It is clamped: see `check_range`."""
    if number.operator == "constant":
        given = min(max(int(number.number), -extent), extent - 1)
        return index(max(given + extent if given < 0 else given, 0))
    number = as_int32(number)
    return as_index(where(number < 0, number + extent, number), extent)


def check_range(call: Call, indices: Tensor, extents: int | Sequence[int]) -> None:
    """Reject indices out of range, now if they are known. Several extents go along their last axis."""
    limits = tuple(extents) if isinstance(extents, Sequence) else (extents,)
    size = "its axis" if any(map(is_open, limits)) else f"size {extents}"
    if isinstance(indices, Constant):
        columns = indices.array.reshape(-1, len(limits)).T if indices.size else ()
        if any(
            int(each.min()) < -n or int(each.max()) >= n for each, n in zip(columns, limits, strict=False)
        ):
            raise Refusal(f"a constant index is out of range for {size}")
        return

    def outside(number: Value, extent: Value) -> Value:
        return (as_int32(number) < -extent) | (as_int32(number) >= extent)

    if indices.size:
        wrong = elementwise(outside, indices, Measured.of(limits, INT32))
        call.reject(wrong, f"an index must lie within {size}", (indices, limits))


def extreme(dtype: np.dtype[Any], highest: bool) -> Any:
    """The identity of `min` if `highest`, else of `max`."""
    match storage.family(dtype):
        case "float":
            return np.inf if highest else -np.inf
        case "bool":
            return highest
        case kind:
            bits = storage.integer_bits(dtype)
            low = -(2 ** (bits - 1)) if kind in ("int", "long") else 0
            return low + 2**bits - 1 if highest else low
