"""Runs a compiled onnxruntime session on numpy arrays."""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx.helper
import onnx.numpy_helper

from trivium.graph.model import Model, Operation, ValueType
from trivium.graph.state.caches import GROUP_QUERY, Cache
from trivium.providers.forks import in_engine
from trivium.providers.handover import stored_bytes
from trivium.providers.interface import Device, HostExecutable, Settings
from trivium.providers.onnxruntime import engine
from trivium.providers.onnxruntime.exactness import with_exact_forms
from trivium.providers.onnxruntime.options import INEXACT, as_requested, session_options, unwanted_rewrites
from trivium.providers.onnxruntime.session import open_session


def compile_model(device: Device, model: Model, settings: Settings) -> HostExecutable:
    settings = as_requested(settings, model.session_options)
    options = session_options(device, settings)
    if INEXACT not in settings.options:
        model = with_exact_forms(model)
    bridged = with_bridged_outputs(model)
    try:
        session = open_session(bridged, options, unwanted_rewrites(settings))
    except Exception as error:
        raise engine.translate(error, device.id, running=False) from error
    return host_executable(device, model, bridged, session)


def host_executable(device: Device, model: Model, bridged: Model, session: Any) -> HostExecutable:
    """`session` was opened on `bridged`, which is `with_bridged_outputs(model)`."""
    executable = wrap_session(device, bridged, session)
    return executable if bridged is model else _Narrowing(executable, model)


def with_bridged_outputs(model: Model) -> Model:
    """Strings and containers cannot pass as bytes, so beside them raw outputs leave as float32, exactly."""
    raw = [name for name in model.outputs if lacks_bridge(model.types[name])]
    dtypes = (model.types[name].dtype for name in (*model.inputs, *model.outputs))
    if not raw or all(dtype is not None and dtype.kind != "O" for dtype in dtypes):
        return model
    wide = {name: f"{name}/trivium.float32" for name in raw}
    casts = (Operation.make(wide[x], "Cast", [x], [wide[x]], to=onnx.TensorProto.FLOAT) for x in raw)
    types = {wide[name]: ValueType(np.dtype(np.float32), model.types[name].shape) for name in raw}
    return dataclasses.replace(
        model,
        operations=(*model.operations, *casts),
        outputs=tuple(wide.get(name, name) for name in model.outputs),
        types={**model.types, **types},
    )


def wrap_session(device: Device, model: Model, session: Any) -> HostExecutable:
    if any(lacks_bridge(model.types[name]) for name in (*model.inputs, *model.outputs)):
        return _RawExecutable(device, model, session)
    return _Executable(device, model, session)


def lacks_bridge(value: ValueType) -> bool:
    """Whether the dtype is one of ml_dtypes', which onnxruntime does not convert from or to numpy."""
    return value.dtype is not None and value.dtype.type.__module__ != "numpy"


class _Executable(HostExecutable):
    def __init__(self, device: Device, model: Model, session: Any) -> None:
        self._device = device.id
        self._session = session
        # The Python wrapper only repeats checks that the engine makes, at several microseconds a call.
        self._run = getattr(session, "_sess", session).run
        self._inputs = model.inputs
        self._outputs = list(model.outputs)
        self._model = model if any(each.op_type == GROUP_QUERY[1] for each in model.operations) else None

    def appending(self, caches: Sequence[Cache]) -> HostExecutable | None:
        from trivium.providers.onnxruntime.appending import appending

        if self._model is None or self._device != engine.CPU:
            return None
        return appending(self._device, self._model, self._session, caches)

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        try:
            feed = dict(zip(self._inputs, inputs))  # noqa: B905 - hot path
            with in_engine:
                return self._run(self._outputs, feed, engine.RUN_OPTIONS.get())
        except Exception as error:
            raise engine.translate(error, self._device, running=True) from error


class _RawExecutable(_Executable):
    """Passes tensors as bytes, for bfloat16, float8 and the packed types."""

    def __init__(self, device: Device, model: Model, session: Any) -> None:
        super().__init__(device, model, session)
        self._raw_outputs = [name for name in model.outputs if lacks_bridge(model.types[name])]

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        try:
            pairs = zip(self._inputs, inputs, strict=True)
            if not self._raw_outputs:
                return self._run(
                    self._outputs, {name: _feed(x) for name, x in pairs}, engine.RUN_OPTIONS.get()
                )
            values = self._session.run_with_ort_values(
                self._outputs, {name: to_value(x) for name, x in pairs}
            )
            return [
                to_array(value) if name in self._raw_outputs else value.numpy().copy()
                for name, value in zip(self._outputs, values, strict=True)
            ]
        except Exception as error:
            raise engine.translate(error, self._device, running=True) from error


class _Narrowing(HostExecutable):
    """Undoes `with_bridged_outputs`."""

    def __init__(self, executable: HostExecutable, model: Model) -> None:
        self._executable = executable
        self._types = [model.types[name] for name in model.outputs]

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        pairs = zip(self._executable.run(inputs), self._types, strict=True)
        return [output.astype(value.dtype) if lacks_bridge(value) else output for output, value in pairs]


def _feed(value: Any) -> Any:
    return to_value(value) if isinstance(value, np.ndarray) and lacks_bridge(ValueType.of(value)) else value


def to_value(array: np.ndarray) -> Any:
    element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    value = engine.load().OrtValue.ortvalue_from_shape_and_type(list(array.shape), element_type)
    if array.size:
        data = stored_bytes(array)
        ctypes.memmove(value.data_ptr(), data.ctypes.data, min(data.nbytes, value.tensor_size_in_bytes()))
    return value


def to_array(value: Any) -> np.ndarray:
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    tensor = onnx.TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=data)
    return onnx.numpy_helper.to_array(tensor).copy()
