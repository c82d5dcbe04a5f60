"""Prepares one operation for onnx's reference evaluator."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from trivium.graph.custom import CustomOperator
from trivium.graph.export import to_proto
from trivium.graph.model import Model, Operation, ValueType
from trivium.providers.numpy.custom import call_function
from trivium.providers.probing import isolate


def prepare(model: Model, operation: Operation) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A function from `operation.reads` to `operation.writes`. Raises the evaluator's exceptions."""
    alone = dataclasses.replace(isolate(model, [operation]), inputs=operation.reads, constants={})
    custom = [_as_class(operator) for operator in model.custom_operators.values() if operator.function]
    evaluator = ReferenceEvaluator(to_proto(alone), new_ops=custom)
    # Some of the evaluator's operators keep state on themselves during a run.
    lock = threading.Lock()

    def evaluate(values: Sequence[Any]) -> Sequence[Any]:
        with lock:
            results: Any = evaluator.run(None, dict(zip(operation.reads, values, strict=True)))
        return results

    return evaluate


def _as_class(operator: CustomOperator) -> type[OpRun]:
    """A custom operator in the form that the evaluator needs for the bodies of control flow."""

    def run(self: OpRun, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        return tuple(call_function(operator, inputs, attributes, [ValueType()] * len(self.onnx_node.output)))

    return type(operator.op_type, (OpRun,), {"op_domain": operator.domain, "op_schema": None, "_run": run})
