"""Runs a subgraph one operation at a time on numpy arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trivium.graph.errors import DataError, DeviceError, TriviumError, UnsupportedError
from trivium.graph.model import Model, Operation, ValueType
from trivium.providers.interface import HostExecutable
from trivium.providers.numpy.custom import call_function
from trivium.providers.numpy.faults import known_fault
from trivium.providers.probing import Prober

Step = Callable[[Sequence[Any]], Sequence[Any]]


def refusals(model: Model) -> dict[str, str]:
    def attempt(part: Model) -> str | None:
        try:
            for operation in part.operations:
                _prepare(model, operation)
        except UnsupportedError as error:
            return str(error)
        return None

    faults = {x.name: fault for x in model.operations if (fault := known_fault(model, x))}
    return Prober(attempt).refusals(model, model.operations) | faults


class Interpreter(HostExecutable):
    def __init__(self, model: Model) -> None:
        self._model = model
        last_reader = {name: operation for operation in model.operations for name in operation.reads}
        kept = set(model.outputs)
        self._steps = [
            (
                operation,
                _prepare(model, operation),
                [name for name in operation.reads if last_reader[name] is operation and name not in kept],
            )
            for operation in model.operations
        ]

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        model = self._model
        values = {**model.constants, **dict(zip(model.inputs, inputs, strict=True))}
        for operation, step, finished in self._steps:
            try:
                with np.errstate(all="ignore"):
                    results = step([_protected(values[name]) for name in operation.reads])
                    for name, result in zip(operation.writes, results, strict=True):
                        values[name] = _typed(result, model.types[name])
            except TriviumError:
                raise
            except Exception as error:
                raise _translate(error, operation) from error
            for name in finished:
                del values[name]
        return [_fresh(values[name]) for name in model.outputs]


def _prepare(model: Model, operation: Operation) -> Step:
    custom = model.custom_operators.get((operation.domain, operation.op_type))
    if custom is None:
        from trivium.providers.numpy.evaluator import prepare

        try:
            return prepare(model, operation)
        except Exception as error:
            cause = str(error).partition("\n")[0][:200]
            raise UnsupportedError(f"onnx's evaluator cannot run {operation.op_type}: {cause}") from error
    if custom.function is None:
        raise UnsupportedError(f"custom operator {operation.op_type!r} has no Python function")
    outputs = [model.types[name] if name else ValueType() for name in operation.outputs]

    def call(values: Sequence[Any]) -> Sequence[Any]:
        by_name = dict(zip(operation.reads, values, strict=True))
        results = call_function(
            custom, [by_name.get(x) for x in operation.inputs], operation.attributes, outputs
        )
        return [result for name, result in zip(operation.outputs, results, strict=True) if name]

    return call


def _translate(error: Exception, operation: Operation) -> TriviumError:
    subject = f"{operation.op_type} {operation.name!r}"
    cause: BaseException = error
    while cause.__cause__ is not None and not isinstance(cause, TriviumError):
        cause = cause.__cause__
    text = f"{type(cause).__name__}: {str(cause)[:300].rstrip('.')}"
    if isinstance(cause, MemoryError):
        return DeviceError(f"numpy:cpu ran out of memory in {subject}: {text}. Use smaller inputs.")
    if isinstance(cause, NotImplementedError | ImportError):
        return UnsupportedError(f"numpy:cpu cannot run {subject}: {text}.")
    return DataError(f"{subject} rejects the values it was given: {text}. Check the inputs.")


def _protected(value: Any) -> Any:
    """A view through which an operator cannot change what others still read."""
    if isinstance(value, list):
        return [_protected(item) for item in value]
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def _typed(value: Any, declared: ValueType) -> Any:
    if value is None or isinstance(value, dict):
        return value
    if isinstance(value, list | tuple) and declared.dtype is None:
        return [_typed(item, ValueType()) for item in value]
    array = np.asarray(value, declared.dtype)
    return array.astype(object) if array.dtype.kind == "U" else array


def _fresh(value: Any) -> Any:
    if isinstance(value, list):
        return [_fresh(item) for item in value]
    return np.array(value, order="C") if isinstance(value, np.ndarray) else value
