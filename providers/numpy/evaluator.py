"""Prepares one operation for onnx's reference evaluator."""

from __future__ import annotations

import dataclasses
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from trivium.graph.custom import CustomOperator
from trivium.graph.model import Model, Operation, ValueType
from trivium.graph.onnx.export import to_proto
from trivium.graph.passes.exact import quantize_limit
from trivium.providers.numpy.custom import call_function
from trivium.providers.probing import isolate


def prepare(model: Model, operation: Operation) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A function from `operation.reads` to `operation.writes`. Raises the evaluator's exceptions."""
    alone = dataclasses.replace(isolate(model, [operation]), inputs=operation.reads, constants={})
    custom = [_as_class(operator) for operator in model.custom_operators.values() if operator.function]
    corrected = [Optional, GroupNormalization, *(_OLD_SOFTMAXES if model.opsets.get("", 13) < 13 else ())]
    evaluator = ReferenceEvaluator(to_proto(alone), new_ops=[*custom, *corrected])
    # Some of the evaluator's operators keep state on themselves during a run.
    lock = threading.Lock()

    def evaluate(values: Sequence[Any]) -> Sequence[Any]:
        feed = dict(zip(operation.reads, values, strict=True))
        if not operation.domain:
            _hold_in_range(model, operation, feed)
        with lock:
            results: Any = evaluator.run(None, feed)
        return results

    return evaluate


def _hold_in_range(model: Model, operation: Operation, feed: dict[str, Any]) -> None:
    """Clamps the inputs that the evaluator should clamp itself."""
    names = operation.inputs
    if operation.op_type == "QuantizeLinear" and feed[names[0]].dtype == np.float32:
        # It casts to int32 before it saturates.
        if getattr(model.types[operation.outputs[0]].dtype, "kind", "") in ("i", "u"):
            limit = np.float32(quantize_limit(feed[names[1]]))
            feed[names[0]] = np.asarray(feed[names[0]].clip(-limit, limit))
    elif operation.op_type == "Clip" and model.opsets[""] >= 11 and feed[names[0]].dtype.kind == "f":
        # An absent bound is the type's largest finite number, and not infinity.
        largest, (low, high) = np.finfo(feed[names[0]].dtype).max, (*names[1:], "", "")[:2]
        feed[names[0]] = np.asarray(
            feed[names[0]].clip(-np.inf if low else -largest, np.inf if high else largest)
        )
    elif operation.op_type == "Slice" and len(names) == 5 and names.count(names[1]) == 1:
        # Going backwards, numpy takes nothing from before the start, and ONNX the first element.
        axes = feed[names[3]] if names[3] else np.arange(len(feed[names[1]]))
        feed[names[1]] = np.maximum(feed[names[1]], -np.take(feed[names[0]].shape, axes))


class Optional(OpRun):
    """The evaluator's own wraps the value in a list, which nothing else expects."""

    def _run(self, value: Any = None, **attributes: Any) -> tuple[Any]:
        return (value,)

    def _check_and_fix_outputs(self, res: tuple[Any, ...]) -> tuple[Any, ...]:
        return res


class GroupNormalization(OpRun):
    """The evaluator's own takes the variance as a difference of squares, which a large mean swamps."""

    def _run(self, x: Any, scale: Any, bias: Any, **attributes: Any) -> tuple[np.ndarray]:
        if not x.size:
            return (x,)
        groups = x.reshape(len(x), attributes["num_groups"], -1).astype(np.float64)
        spread = np.sqrt(groups.var(-1, keepdims=True) + attributes["epsilon"])
        # There is a scale for each group before opset 21, and one for each channel since.
        rows = ((groups - groups.mean(-1, keepdims=True)) / spread).reshape(len(x), len(scale), -1)
        return ((rows * scale[:, None] + bias[:, None]).reshape(x.shape).astype(x.dtype),)


def _on_rows(op_type: str, function: Callable[[np.ndarray], np.ndarray]) -> type[OpRun]:
    """Before opset 13 these flatten their input to a matrix. The evaluator knows only the later meaning."""

    def run(self: OpRun, x: np.ndarray, **attributes: Any) -> tuple[np.ndarray]:
        if not x.size:
            return (x,)
        axis = next((each.i for each in self.onnx_node.attribute if each.name == "axis"), 1)
        rows = x.reshape(math.prod(x.shape[:axis]), -1)
        return (function(rows - rows.max(1, keepdims=True)).astype(x.dtype).reshape(x.shape),)

    return type(op_type, (OpRun,), {"_run": run})


_OLD_SOFTMAXES = (
    _on_rows("Softmax", lambda rows: np.exp(rows) / np.exp(rows).sum(1, keepdims=True)),
    _on_rows("LogSoftmax", lambda rows: rows - np.log(np.exp(rows).sum(1, keepdims=True))),
    _on_rows("Hardmax", lambda rows: np.arange(rows.shape[1]) == rows.argmax(1, keepdims=True)),
)


def _as_class(operator: CustomOperator) -> type[OpRun]:
    """A custom operator in the form that the evaluator needs for the bodies of control flow."""

    def run(self: OpRun, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        return tuple(call_function(operator, inputs, attributes, [ValueType()] * len(self.onnx_node.output)))

    return type(operator.op_type, (OpRun,), {"op_domain": operator.domain, "op_schema": None, "_run": run})
