"""WebNN's operators. Each module holds the signatures, checks and ONNX lowerings of one family."""

from __future__ import annotations

from typing import Any

import numpy as np

from trivium.graph.custom import CustomOperator
from trivium.webnn.call import Call, T
from trivium.webnn.descriptors import DATA_TYPES, Descriptor, describe
from trivium.webnn.emitter import Emitter, Value
from trivium.webnn.limits import Limit
from trivium.webnn.operators.activations import Activations
from trivium.webnn.operators.arithmetic import Arithmetic
from trivium.webnn.operators.convolution import Convolution
from trivium.webnn.operators.indexing import Indexing
from trivium.webnn.operators.logic import Logic
from trivium.webnn.operators.matrices import Matrices
from trivium.webnn.operators.movement import Movement
from trivium.webnn.operators.normalization import Normalization
from trivium.webnn.operators.pooling import Pooling
from trivium.webnn.operators.quantization import Quantization
from trivium.webnn.operators.recurrent import Recurrent
from trivium.webnn.operators.reductions import Reductions


class Operators(
    Activations[T],
    Arithmetic[T],
    Convolution[T],
    Indexing[T],
    Logic[T],
    Matrices[T],
    Movement[T],
    Normalization[T],
    Pooling[T],
    Quantization[T],
    Recurrent[T],
    Reductions[T],
):
    """Every operator. An invalid argument raises `TypeError`, with the call's `label` in square brackets."""

    def custom(self, operator: CustomOperator, /, *inputs: T, label: str = "", **attributes: Any) -> Any:
        """Apply a `CustomOperator`. Returns its result, or a list if its `infer` describes several.

        Attributes are numbers, strings, arrays, or lists of numbers or strings.
        """
        if not isinstance(operator, CustomOperator):
            Call(self, "custom", label).fail(f"operator is {operator!r}; it must be a CustomOperator")
        call = Call(self, operator.op_type, label)
        for index, operand in enumerate(inputs):
            call.operand(f"input {index}", operand, Limit(DATA_TYPES))
        described = [(operand.shape, np.dtype(operand.data_type)) for operand in inputs]
        results = operator.infer(*described, **attributes) if operator.infer else described[:1]
        if not results:
            call.fail("it has no result. Give it an input, or an infer function that describes one")
        outputs = [describe(f"{call}: a result", shape, dtype) for shape, dtype in results]
        attributes = {name: _attribute(call, name, value) for name, value in attributes.items()}
        made = call.results(outputs, _custom, operator=operator, outputs=outputs, attributes=attributes)
        return made[0] if len(made) == 1 else made


def _attribute(call: Call[Any], name: str, value: Any) -> Any:
    """A private copy, once ONNX is known to be able to hold it."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, list | tuple):
        items = [item.item() if isinstance(item, np.generic) else item for item in value]
        if items and any(all(isinstance(item, kind) for item in items) for kind in (int | float, str)):
            return items
    elif isinstance(value, np.generic):
        return value.item()
    elif isinstance(value, int | float | str):
        return value
    call.fail(f"attribute {name} is {value!r}; it must be a number, a string, an array or a non-empty list")


def _custom(
    emit: Emitter,
    *inputs: Value,
    operator: CustomOperator,
    outputs: list[Descriptor],
    attributes: dict[str, Any],
) -> list[Value]:
    return emit.several(operator.op_type, inputs, outputs, attributes, operator)
