"""onnxruntime's `IOBinding` interface, for tensors in host memory."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trivium.compiled import Graph
from trivium.graph.errors import DataError, UnsupportedError
from trivium.graph.onnx.types import DTYPES, element_type
from trivium.onnxruntime.sharing import SharedCaches
from trivium.providers.onnxruntime import engine


class IOBinding:
    """Bound inputs are read at each run, and bound outputs are filled by a copy.

    A cache whose past and present are bound to one buffer is appended to in place.
    """

    def __init__(self) -> None:
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, np.ndarray | None] = {}
        self._results: list[Any] | None = None
        self._shared: tuple[object, SharedCaches] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self._inputs[name] = _view(name, device_type, element_type, shape, buffer_ptr)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """With no buffer, the output is left in host memory, whichever device is named."""
        self._targets[name] = (
            None if buffer_ptr is None else _view(name, device_type, element_type, shape, buffer_ptr)
        )

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        description = ortvalue.device_name(), ortvalue.element_type(), ortvalue.shape(), ortvalue.data_ptr()
        self._targets[name] = _view(name, *description, owner=ortvalue)

    def get_outputs(self) -> list[Any]:
        """The latest run's outputs as `OrtValue`s, in the order of binding."""
        return [ort_value(result) for result in self._latest()]

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return [result.copy() for result in self._latest()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results = None

    def synchronize_inputs(self) -> None:
        """Host memory is always up to date."""

    synchronize_outputs = synchronize_inputs

    def _sharing(self, graph: Graph) -> SharedCaches | None:
        """What runs the binding if any output is bound to an input's memory."""
        targets = {name: each for name, each in self._targets.items() if each is not None and each.size}
        inputs = {_place(value): name for name, value in self._inputs.items()} if targets else {}
        places = {name: place for name, each in targets.items() if (place := _place(each)) in inputs}
        if not places or not graph.outputs.keys() >= self._targets.keys():
            return None
        pairs = {name: inputs[place] for name, place in places.items()}
        if self._shared is None or self._shared[0] != (graph, pairs, places):
            self._shared = (graph, pairs, places), SharedCaches(graph, pairs, targets)
        return self._shared[1]

    def _run(self, run: Callable[[list[str], dict[str, Any]], list[Any]], graph: Graph | None) -> None:
        """With a `graph`, caches may be run on that, in place."""
        if not self._targets:
            raise DataError("no output is bound. Call bind_output(name) first.")
        if sharing := graph and self._sharing(graph):
            results = list(map(sharing.run(self._inputs).__getitem__, self._targets))
        else:
            results = run(list(self._targets), self._inputs)
        for index, (name, target) in enumerate(self._targets.items()):
            if target is not None:
                result = results[index]
                if (target.dtype, target.shape) != (result.dtype, result.shape):
                    raise DataError(
                        f"output {name!r} is {result.dtype}{list(result.shape)}, but the buffer bound to it "
                        f"is {target.dtype}{list(target.shape)}. Bind one that matches, or none."
                    )
                if _place(result) != _place(target):
                    target[...] = result
                results[index] = target
        self._results = results

    def _latest(self) -> list[Any]:
        if self._results is None:
            raise DataError("there are no outputs yet. Call session.run_with_iobinding(binding) first.")
        return self._results


def ort_value(output: Any) -> Any:
    """An `OrtValue` over the array's own memory."""
    if not isinstance(output, np.ndarray) or output.dtype == object:
        raise UnsupportedError("only tensors of numbers can be returned as OrtValues. Use session.run().")
    return engine.load().OrtValue.ortvalue_from_numpy_with_onnx_type(output, element_type(output.dtype))


def _place(value: Any) -> tuple[int, tuple[int, ...]] | None:
    """The address and shape of a tensor's memory."""
    if isinstance(value, np.ndarray):
        return (value.ctypes.data, value.shape) if value.flags.c_contiguous else None
    is_tensor = type(value).__name__ == "OrtValue" and value.is_tensor()
    return (value.data_ptr(), tuple(value.shape())) if is_tensor else None


def _view(
    name: str, device: str, type: Any, shape: Sequence[int] | None, address: int, owner: object = None
) -> np.ndarray:
    if device.lower() != "cpu":
        raise UnsupportedError(
            f"{name!r} is bound to {device} memory, but a session takes host memory only. Bind a numpy array."
        )
    if type is None or shape is None:
        raise DataError(f"{name!r} is bound to a buffer without its element_type and shape. Give both.")
    dtype = DTYPES[type] if isinstance(type, int) else np.dtype(type)
    memory: Any = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(address)
    memory.owner = owner
    return np.frombuffer(memory, dtype).reshape(shape)
