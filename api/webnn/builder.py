"""The graph builder: inputs, constants, and the way from operands to a graph or an ONNX model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from trivium.compiled import scheduler_of
from trivium.graph.errors import DataError
from trivium.graph.onnx.export import to_proto
from trivium.options import TuningKeywords, check_names, compile_options, samples_of, takes
from trivium.tuner.options import CompileOptions
from trivium.webnn.built import BuiltGraph
from trivium.webnn.call import Call, Recipe
from trivium.webnn.descriptors import DataType, Descriptor, as_data_type, describe, frozen_copy
from trivium.webnn.lowering import Lowered, lower
from trivium.webnn.operand import Operand, Step
from trivium.webnn.operators import Operators
from trivium.webnn.storage import Storage
from trivium.webnn.tensor import Tensor, storage_of

if TYPE_CHECKING:
    import onnx

    from trivium.webnn.context import WebnnContext

__all__ = ["GraphBuilder", "Operand"]


class GraphBuilder(Operators[Operand]):
    """Builds one graph. Get one from `context.create_graph_builder`; without a context it can only export."""

    def __init__(self, context: WebnnContext | None = None) -> None:
        self._context = context
        self._inputs: dict[str, None] = {}
        self._count = 0
        self._has_built = False
        self._check_open()

    def input(self, name: str, shape: Sequence[int], data_type: DataType = "float32") -> Operand:
        """A value that each run supplies under `name`."""
        self._check_open()
        if not isinstance(name, str) or not name:
            raise TypeError(f"an input's name must be a string that is not empty, and {name!r} is not.")
        if name in self._inputs:
            raise TypeError(
                f"there is already an input named {name!r}. Reuse its operand, or pick another name."
            )
        descriptor = describe(f"input {name!r}", shape, data_type)
        self._inputs[name] = None
        return Operand(self, descriptor, name)

    def constant(self, value: Any, data_type: DataType | None = None) -> Operand:
        """A copy of an array, list or number; or a constant tensor, which is not copied.

        Without `data_type`, an array keeps its type, and Python numbers become float32 or int32.
        """
        self._check_open()
        if not isinstance(value, Tensor):
            array = frozen_copy("the constant", value, data_type)
            return Operand(self, Descriptor(array.shape, as_data_type(array.dtype)), array)
        if self._context is None:
            raise DataError(
                "the tensor belongs to a context, and this builder has none. Use create_graph_builder."
            )
        storage = storage_of(self._context, value, "the constant's tensor")
        if not storage.constant:
            raise TypeError(
                f"{value!r} can change. Use create_constant_tensor, or wrap_buffer(…, constant=True)."
            )
        if as_data_type(data_type or value.data_type) != value.data_type:
            raise TypeError(f"{value!r} is not {data_type}. Leave data_type out, and cast the operand.")
        return Operand(self, storage.descriptor, storage)

    @takes(TuningKeywords)
    def build(self, outputs: Mapping[str, Operand], **keywords: Unpack[TuningKeywords]) -> BuiltGraph:
        """Plan, verify and prepare what these outputs need. The builder takes no more calls afterwards.

        The options are those of `Context.compile`; `pin` also takes operators' names, such as `"conv2d"`.
        """
        self._check_open()
        context = self._context
        if context is None:
            raise DataError("this builder has no context to build on. Use context.create_graph_builder().")
        check_names(keywords, TuningKeywords)
        options, feeds = compile_options(keywords), samples_of(keywords)

        def attempt(fetched: Collection[Storage]) -> tuple[BuiltGraph, set[Storage]]:
            """The graph, and the constants in device memory that it would copy out at every run."""
            lowered = self._lower(outputs, lambda storage: storage.home is None or storage in fetched)
            graph = BuiltGraph(context, lowered, _by_node(options, lowered), feeds)
            if not scheduler_of(graph).has_plan:
                return graph, set()
            plan = context._plan(graph, *graph._storages(fixed=False), reported=False)
            if lowered.resident:
                context._plan(graph, *graph._storages(fixed=True))
            return graph, {
                lowered.resident[each.tensor] for each in plan.transfers if each.tensor in lowered.resident
            }

        graph, strays = attempt(())
        if strays:
            graph, _ = attempt(strays)
        self._has_built = True
        return context._adopt(graph)

    def to_onnx(self, outputs: Mapping[str, Operand]) -> onnx.ModelProto:
        """The device-independent model for these outputs, weights included."""
        lowered = self._lower(outputs)
        for name, own in lowered.outputs.items():
            if name != own:
                raise TypeError(f"{name!r} names an input and an output, which ONNX forbids. Rename one.")
        return to_proto(lowered.model)

    def _lower(
        self, outputs: Mapping[str, Operand], wanted: Callable[[Storage], bool] = lambda _: True
    ) -> Lowered:
        """`wanted` picks the constant tensors whose values go into the model."""
        if not isinstance(outputs, Mapping) or not outputs:
            raise TypeError(
                f"outputs is {outputs!r}; expected a dict with at least one operand, such as {{'y': y}}."
            )
        for name, operand in outputs.items():
            if not isinstance(name, str) or not name:
                raise TypeError(f"an output's name must be a string that is not empty, and {name!r} is not.")
            if not isinstance(operand, Operand) or operand._builder is not self:
                raise TypeError(f"output {name!r} is {operand!r}; expected an operand of this builder.")
            if not isinstance(operand._source, Step):
                raise TypeError(
                    f"output {name!r} is an input or a constant. Pass it through builder.identity."
                )

        def fetch(storage: Storage) -> np.ndarray | None:
            if not wanted(storage):
                return None
            array = storage.view()
            array.flags.writeable = False
            return array

        return lower(outputs, list(self._inputs), fetch)

    def _check_open(self) -> None:
        if self._has_built:
            raise DataError("this builder has built its graph. Make another with create_graph_builder.")
        if self._context is not None:
            self._context._check_alive()

    def _admit(self, call: Call[Operand], name: str, operand: Any) -> None:
        if not isinstance(operand, Operand):
            call.fail(
                f"{name} is a {type(operand).__name__}, not an operand. Wrap data with builder.constant"
            )
        if operand._builder is not self:
            call.fail(f"{name} belongs to another builder")

    def _record(self, recipe: Recipe, operands: Sequence[Operand | None]) -> list[Operand]:
        self._check_open()
        self._count += 1
        step = Step(self._count, recipe, tuple(operands))
        return [
            Operand(self, descriptor, step, position) for position, descriptor in enumerate(recipe.outputs)
        ]


def _by_node(options: CompileOptions, lowered: Lowered) -> CompileOptions:
    """The options with each pin on a WebNN operator turned into pins on its operations' nodes."""
    operators = {origin.operator for origin in lowered.origins.values()} - lowered.origins.keys()
    pin = {pattern: device for pattern, device in options.pin.items() if pattern not in operators}
    specific = [pattern for pattern in pin if pattern.strip("*")]
    for name, origin in lowered.origins.items():
        if origin.operator in operators & options.pin.keys():
            for node in origin.nodes:
                if not any(pattern == name or fnmatchcase(node, pattern) for pattern in specific):
                    pin[node] = options.pin[origin.operator]
    return dataclasses.replace(options, pin=pin)
