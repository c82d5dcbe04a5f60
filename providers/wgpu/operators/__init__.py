"""Lowers ONNX operations to the intermediate form. `table.py` lists the operators."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping, Sequence

from trivium.graph.errors import UnsupportedError
from trivium.graph.model import Model, Operation, ValueType
from trivium.graph.operators import find_schema
from trivium.providers.wgpu import storage
from trivium.providers.wgpu.ir.node import Refusal
from trivium.providers.wgpu.ir.sizes import is_open
from trivium.providers.wgpu.ir.tensor import Constant, Measured, Tensor
from trivium.providers.wgpu.operators import dequantized
from trivium.providers.wgpu.operators.call import NEEDS_FIXED_SIZES, Call, Target
from trivium.providers.wgpu.operators.table import MOVING, NEWEST_OPSET, OPERATORS

logger = logging.getLogger(__name__)


def lower(
    target: Target,
    operation: Operation,
    model: Model,
    inputs: Sequence[Tensor | None],
    captured: Mapping[str, Tensor] | None = None,
) -> Sequence[Tensor | None]:
    """The operation's outputs by position, with the model's types. Raises `Refusal` with the reason."""
    if captured is None:
        captured = {
            name: Constant(model.constants[name]) for name in operation.captures if name in model.constants
        }
    call = Call(operation, model, target, captured, functools.partial(lower, target))
    key = f"{operation.domain}.{operation.op_type}".removeprefix(".")
    if key not in OPERATORS:
        raise Refusal(f"there is no WGSL kernel for {key}")
    schema = find_schema(operation.op_type, operation.domain, call.opset)
    if schema and schema.since_version > NEWEST_OPSET:
        raise Refusal(f"{key} has changed since opset {NEWEST_OPSET}, the newest that the kernels follow")
    try:
        if "double" in [storage.family(each.dtype) for each in inputs if each] and key not in MOVING:
            raise Refusal("WGSL has no float64 arithmetic")
        result = dequantized.product(call, inputs) or call.invoke(
            OPERATORS[key], inputs, operation.attributes
        )
    except UnsupportedError as error:
        raise Refusal(str(error)) from error
    except (IndexError, ValueError, ZeroDivisionError) as error:
        # Type inference lets some invalid operations through. The reference engine then says what is wrong.
        logger.debug("lowering %s failed", operation.name, exc_info=True)
        raise Refusal(f"its shapes and attributes do not fit together ({error})") from error
    except TypeError as error:
        if not any(is_open(each.size) or isinstance(each, Measured) for each in inputs if each):
            raise
        raise Refusal(NEEDS_FIXED_SIZES) from error  # numpy takes no open size.
    made = iter([result] if isinstance(result, Tensor) else result)
    return [_checked(name, next(made, None), model) for name in operation.outputs]


def _checked(name: str, tensor: Tensor | None, model: Model) -> Tensor | None:
    if not name:
        return None
    if tensor is None:
        raise Refusal(f"its output {name!r} is not implemented")
    declared, actual = model.types.get(name), ValueType(tensor.dtype, tensor.shape)
    if declared and declared.is_static and declared != actual:
        raise Refusal(f"its output {name!r} would be {actual}, where the model has {declared}")
    return tensor
