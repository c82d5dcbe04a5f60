"""Runs a model compiled for the CPU on numpy arrays, from any number of threads."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from trivium.graph.errors import TriviumError
from trivium.graph.model import ValueType
from trivium.providers.forks import in_engine
from trivium.providers.interface import HostExecutable, Store
from trivium.providers.openvino import engine
from trivium.providers.openvino.compiler import Compiled

# Below this, copying into or out of the request's own tensor is cheaper than giving it another.
_WORTH_SHARING = 64 * 1024


class CpuExecutable(HostExecutable):
    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled
        self._idle: deque[Request] = deque()
        try:
            self._idle.append(Request(compiled))
        except Exception as error:
            raise engine.translate(error, compiled.device, running=False) from error

    def remember(self, store: Store, key: str) -> None:
        self._compiled.remember(store, key)

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        compiled = self._compiled
        guard = compiled.guard
        seen = guard.before(inputs) if guard.checks_inputs else {}
        try:
            with in_engine:
                try:
                    request = self._idle.pop()
                except IndexError:
                    request = Request(compiled)
                outputs = request.run(inputs)
        except TriviumError:
            raise
        except Exception as error:
            raise engine.translate(error, compiled.device, running=True) from error
        # A request that failed or was interrupted is in an unknown state, and is not used again.
        self._idle.append(request)
        if guard.checks_outputs:
            guard.after(seen, outputs)
            del outputs[len(compiled.outputs) :]
        return outputs


class Request:
    """An infer request, for one thread at a time.

    Each tensor is either always copied or always replaced: copying into a tensor that was once shared
    would write to an earlier caller's array.
    """

    def __init__(self, compiled: Compiled) -> None:
        self.engine_request = request = compiled.model.create_infer_request()
        self._tensor = engine.load().Tensor
        self._streams = compiled.concurrency > 1
        self._own_inputs = [
            request.get_input_tensor(index).data if _is_small(value) else None
            for index, value in enumerate(compiled.inputs)
        ]
        self._shared_outputs = [
            (index, value.sizes, value.dtype)
            for index, (value, port) in enumerate(zip(compiled.outputs, compiled.model.outputs, strict=False))
            if value.is_static and not _is_small(value) and port.get_partial_shape().is_static
        ]
        self._count = len(compiled.model.outputs)
        # The Python wrapper's `infer` only sorts out the many forms of its arguments.
        self._infer = engine.load()._pyopenvino.InferRequest.infer

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        request, tensor = self.engine_request, self._tensor
        # A tensor does not keep alive the array that it shares.
        shared: list[np.ndarray] = []
        for index, own in enumerate(self._own_inputs):
            array = inputs[index]
            if own is not None and own.shape == array.shape:
                own[...] = array
            elif own is not None:
                raise ValueError(f"input {index} has shape {array.shape}, not {own.shape}")
            elif array.size and array.ndim:
                shared.append(array if array.flags.writeable and array.flags.aligned else array.copy())
                request.set_input_tensor(index, tensor(shared[-1], True))
            else:
                request.set_input_tensor(index, tensor(array.copy(), False))
        outputs: list[Any] = [None] * self._count
        for index, shape, dtype in self._shared_outputs:
            outputs[index] = np.empty(shape, dtype)
            request.set_output_tensor(index, tensor(outputs[index], True))
        if self._streams:
            # Only the asynchronous path hands the request to an idle stream.
            request.start_async()
            request.wait()
        else:
            self._infer(request, {}, True, False)
        for index, output in enumerate(outputs):
            if output is None:
                outputs[index] = request.get_output_tensor(index).data.copy()
        return outputs


def _is_small(value: ValueType) -> bool:
    return value.is_static and value.nbytes < _WORTH_SHARING
