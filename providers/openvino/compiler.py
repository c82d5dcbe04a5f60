"""Converts a model for OpenVINO and compiles it, or restores the blob of an earlier compile."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from trivium.graph.errors import DeviceError, TriviumError, UnsupportedError
from trivium.graph.model import Model, ValueType
from trivium.graph.passes import shortcuts
from trivium.graph.weights import release_pages
from trivium.providers import handover
from trivium.providers.forks import in_engine
from trivium.providers.interface import HOST, Device, Effort, Settings, Store
from trivium.providers.openvino import engine, operators
from trivium.providers.openvino.blobs import Blobs
from trivium.providers.openvino.exactness import mend_converted, with_exact_forms
from trivium.providers.openvino.guard import Guard
from trivium.providers.openvino.interleaving import with_native_interleaving

# The ONNX front end copies a tensor at this location from the address given as its offset.
_IN_MEMORY = "*/_ORT_MEM_ADDR_/*"
_FLOAT16_LIMIT = float(np.finfo(np.float16).max)
_READS_FLOATS_AS_SIZES = ("Resize", "Upsample", "Range")
_LAYERS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "MatMulNBits", "MatMulInteger", "LSTM", "GRU")
_SHAPES_KEPT, _FEWEST_KERNELS, _MOST_KERNELS = 32, 256, 5000


@dataclass(frozen=True)
class Compiled:
    device: Device
    model: Any
    """The engine's `CompiledModel`. Its outputs are `guard.outputs`."""
    guard: Guard
    inputs: tuple[ValueType, ...]
    outputs: tuple[ValueType, ...]
    concurrency: int
    blobs: Blobs
    blob: Any
    """What an imported model's weights point into."""

    def remember(self, store: Store, key: str) -> None:
        self.blobs.remember(self.model, store, key)


def convert(model: Model) -> Any:
    """The engine's `Model`, with its own copy of the weights. Raises the engine's exceptions."""
    alive: list[np.ndarray] = []

    def locate(data: np.ndarray) -> tuple[str, int]:
        alive.append(data)
        return _IN_MEMORY, data.ctypes.data

    serialized = handover.serialize(model, locate, {})
    with in_engine:
        converted = engine.core().read_model(serialized)
    release_pages(model)
    return converted


def compile_model(
    device: Device, model: Model, settings: Settings, effort: Effort, *, counters: bool = False
) -> Compiled:
    inputs = tuple(model.types[name] for name in model.inputs)
    outputs = tuple(model.types[name] for name in model.outputs)
    if device.space != HOST and not all(value.is_static for value in (*inputs, *outputs)):
        raise UnsupportedError(f"{device.label} takes static shapes only. Give samples= to fix them.")
    if device.space != HOST and engine.target(device) not in engine.core().available_devices:
        raise DeviceError(f"{device.label} is not on this machine. Run `trivium devices` to see why.")
    for operation in model.operations:
        if fault := operators.fatal_fault(model, operation):
            raise UnsupportedError(
                f"{device.label} cannot run {operation.name!r}: {fault}. Allow another device."
            )
    guard = Guard(model, device.label, settings.precision or device.precisions[0])
    try:
        properties = _properties(device, settings) | ({"PERF_COUNT": True} if counters else {})
        if device.space == HOST and not all(value.is_static for value in model.types.values()):
            properties["CPU_RUNTIME_CACHE_CAPACITY"] = str(_kernels_to_keep(model))
        blobs = Blobs(device, properties)
        compiled, blob = (
            blobs.restore(effort.store, effort.key)
            if effort.store is not None and effort.key
            else (None, None)
        )
        if compiled is None:
            started = time.perf_counter()
            source = with_exact_forms(_with_float16_weights(model) if device.emulated else model)
            source = guard.instrument(source)
            converted = convert(with_native_interleaving(source) if device.space == HOST else source)
            mend_converted(source, converted)
            _check_edges(source, converted)
            with in_engine:
                compiled = engine.core().compile_model(converted, engine.target(device), properties)
            blobs.weigh(time.perf_counter() - started, model.weight_bytes)
            if effort.store is not None and effort.key:
                blobs.remember(compiled, effort.store, effort.key)
    except TriviumError:
        raise
    except Exception as error:
        raise engine.translate(error, device, running=False) from error
    return Compiled(device, compiled, guard, inputs, outputs, settings.concurrency, blobs, blob)


def disagreement(declared: ValueType, port: Any) -> str | None:
    """How the engine's idea of a value differs from ONNX's, which is a sign of a wrong conversion."""
    shape = port.get_partial_shape()
    if shape.rank.is_dynamic:
        return "OpenVINO cannot tell the rank of its result"
    element_type = port.get_element_type()
    dtype = declared.dtype
    if dtype is not None and (element_type.is_dynamic() or element_type.to_dtype() != dtype):
        return f"OpenVINO makes its result {element_type.get_type_name()}, not {dtype}"
    if declared.shape is not None:
        expected = [size if isinstance(size, int) else -1 for size in declared.shape]
        if not shape.compatible(engine.load().PartialShape(expected)):
            return f"OpenVINO gives its result the shape {shape}, not that of {declared}"
    return None


def _check_edges(model: Model, converted: Any) -> None:
    if (len(converted.inputs), len(converted.outputs)) != (len(model.inputs), len(model.outputs)):
        raise UnsupportedError("OpenVINO drops an input or output of this subgraph. Allow another device.")
    for name, port in zip(model.outputs, converted.outputs, strict=True):
        if problem := disagreement(model.types[name], port):
            raise UnsupportedError(f"cannot compile {model.producers[name].name!r}: {problem}.")


def _properties(device: Device, settings: Settings) -> dict[str, Any]:
    precision = settings.precision or device.precisions[0]
    choices = dict(settings.options)
    snippets, stealing = choices.pop("snippets", "on"), choices.pop("stealing", "off")
    if precision not in device.precisions or not {snippets, stealing} <= {"on", "off"} or choices:
        raise UnsupportedError(
            f"{device.label} does not take {settings}. It computes in {', '.join(device.precisions)}. Its "
            f"options on the CPU, each on or off, are snippets, stealing, {', '.join(shortcuts.NAMES)}."
        )
    target = engine.target(device)
    if device.emulated:
        # Few CPUs compute in float16, and the stand-in should answer alike on all of them.
        precision = "f32"
    optional: dict[str, Any] = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0", "KV_CACHE_PRECISION": precision}
    if settings.concurrency > 1:
        optional |= {
            "PERFORMANCE_HINT": "THROUGHPUT",
            "PERFORMANCE_HINT_NUM_REQUESTS": str(settings.concurrency),
        }
    else:
        optional["PERFORMANCE_HINT"] = "LATENCY"
    if settings.threads is not None:
        # Pinned pools all start from the first core, so several small ones would share it.
        optional |= {"INFERENCE_NUM_THREADS": str(settings.threads), "ENABLE_CPU_PINNING": False}
    if target == "CPU":
        optional["CPU_DENORMALS_OPTIMIZATION"] = False
        if stealing == "on":
            optional["TBB_PARTITIONER"] = "AUTO"
    supported = engine.supported_properties(target)
    properties = {name: value for name, value in optional.items() if name in supported}
    # Some NPU drivers lack this property; they compute in float16 regardless.
    if device.kind != "npu" or "INFERENCE_PRECISION_HINT" in supported:
        properties["INFERENCE_PRECISION_HINT"] = precision
    if snippets == "off" and target == "CPU":
        properties["SNIPPETS_MODE"] = "DISABLE"
    return properties


def _kernels_to_keep(model: Model) -> int:
    """Each new shape generates kernels of about 100 kB for each layer, and by default thousands are kept."""
    layers = sum(operation.op_type in _LAYERS for operation in model.operations)
    return min(max(_SHAPES_KEPT * layers, _FEWEST_KERNELS), _MOST_KERNELS)


def round_to_float16(array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return array.astype(np.float16).astype(np.float32)


def _with_float16_weights(model: Model) -> Model:
    """The weights as an NPU holds them. Its compiler clamps the huge constants that masks use."""

    def lowered(name: str, array: np.ndarray) -> np.ndarray:
        readers = model.readers.get(name, ())
        if (
            array.dtype != np.float32
            or not array.ndim
            or any(x.op_type in _READS_FLOATS_AS_SIZES for x in readers)
        ):
            return array
        return round_to_float16(np.where(np.isinf(array), array, array.clip(-_FLOAT16_LIMIT, _FLOAT16_LIMIT)))

    return dataclasses.replace(
        model, constants={name: lowered(name, x) for name, x in model.constants.items()}
    )
