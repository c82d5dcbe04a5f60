"""Drops what exporters write around attention for the sake of a mask, where nothing is masked."""

from __future__ import annotations

import numpy as np

from trivium.graph.model import Model, Operation
from trivium.graph.passes.shortcuts.sketch import Sketch, sizes_of


def rewrite(model: Model) -> Model:
    def replacement(operation: Operation) -> str | None:
        if operation.op_type == "Add":
            return _without_empty_mask(model, operation)
        return _without_nan_check(model, operation) if operation.op_type == "Where" else None

    return Sketch(model).rewrite(replacement)


def _without_empty_mask(model: Model, add: Operation) -> str | None:
    result = add.outputs[0]
    if not any(reader.op_type == "Softmax" for reader in model.readers.get(result, ())):
        return None
    for scores, mask in (add.inputs, add.inputs[::-1]):
        if (
            mask in model.constants
            and _is_shaped_like(model, scores, result)
            and not model.constants[mask].any()
        ):
            return scores
    return None


def _without_nan_check(model: Model, where: Operation) -> str | None:
    """`Where(IsNaN(weights), 0, weights)` is there for rows that are masked whole, which give NaN."""
    condition, _, weights = where.inputs
    check, softmax = _producer(model, condition, "IsNaN"), _producer(model, weights, "Softmax")
    if check is None or softmax is None or check.inputs[0] != weights:
        return None
    if not _is_shaped_like(model, weights, where.outputs[0]):
        return None
    return weights if _is_finite_product(model, softmax.inputs[0]) else None


def _is_finite_product(model: Model, name: str) -> bool:
    """Whether this is a matrix product, perhaps scaled or shifted by finite constants."""
    while (operation := _producer(model, name, "Add", "Mul")) is not None:
        variables = [each for each in operation.inputs if each not in model.constants]
        constants = [model.constants[each] for each in operation.inputs if each in model.constants]
        if len(variables) != 1 or not np.isfinite(constants[0]).all():
            return False
        name = variables[0]
    return _producer(model, name, "MatMul") is not None


def _producer(model: Model, name: str, *op_types: str) -> Operation | None:
    operation = model.producers.get(name)
    return operation if operation and not operation.domain and operation.op_type in op_types else None


def _is_shaped_like(model: Model, name: str, other: str) -> bool:
    return sizes_of(model, name) is not None and model.types[name] == model.types[other]
