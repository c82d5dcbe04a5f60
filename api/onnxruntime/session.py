"""onnxruntime's session interface over a Trivium graph."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import onnx

from trivium import context
from trivium.binding import IOBinding, ort_value
from trivium.graph.errors import DataError
from trivium.graph.model import Dimension, ValueType
from trivium.graph.onnx.load import with_any_shape
from trivium.graph.onnx.types import type_proto, value_type
from trivium.providers.onnxruntime import engine
from trivium.tuner.inventory import matches

if TYPE_CHECKING:
    from concurrent.futures import Future

    from trivium.context import ModelSource

    Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

_SUFFIX = "ExecutionProvider"
_CPU = "CPUExecutionProvider"
_KINDS = {
    **dict.fromkeys(("CPU", "Dnnl", "Xnnpack", "ACL", "Azure"), ("cpu",)),
    **dict.fromkeys(
        ("CUDA", "Tensorrt", "NvTensorRTRTX", "ROCM", "MIGraphX", "Dml", "WebGpu", "CoreML"), ("gpu",)
    ),
    **dict.fromkeys(("QNN", "VitisAI", "CANN", "Nnapi"), ("npu",)),
}
"""The hardware that each execution provider stands for. Which engine drives it is the tuner's choice."""
_NAMES = {"wgpu": "WebGpu", "openvino": "OpenVINO"}
_ENGINE_KEYWORDS = ("enable_fallback", "disabled_optimizers", "read_config_from_model")
_FILE_OPTIONS = ("optimized_model_filepath", "enable_profiling")
"""Session options whose user expects a file afterwards."""


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    """Such as `tensor(float)`."""
    shape: list[Dimension]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Stands in for `onnxruntime.InferenceSession`. `.graph` is the `trivium.Graph` inside.

    `providers` says which kinds of hardware may be used, beside the CPU; by default, all. Of `sess_options`,
    the thread count is used. Other keywords are those of `trivium.compile`; as in onnxruntime, unknown ones
    are ignored.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        if not (sess_options is None or hasattr(sess_options, "intra_op_num_threads")):
            raise DataError(
                f"sess_options is a {type(sess_options).__name__}; expected an onnxruntime.SessionOptions. "
                "Give providers by keyword."
            )
        known = inspect.signature(context.compile).parameters
        ignored = [name for name in options if name not in known and name not in _ENGINE_KEYWORDS]
        ignored += [f"sess_options.{name}" for name in _FILE_OPTIONS if getattr(sess_options, name, None)]
        if ignored:
            warnings.warn(f"Trivium ignores {', '.join(ignored)}.", RuntimeWarning, stacklevel=2)
        self._options = {name: value for name, value in options.items() if name in known}
        if (threads := getattr(sess_options, "intra_op_num_threads", 0)) > 0:
            self._options.setdefault("threads", threads)
        self._model, self._session_options = path_or_bytes, sess_options
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._compile(providers, provider_options)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The named outputs in that order, or all of them in the model's."""
        names = self._checked(output_names) if output_names else self._output_names
        try:
            outputs = self.graph.run(input_feed)
        except DataError:
            if not self._admit_scalars(input_feed):
                raise
            outputs = self.graph.run(input_feed)
        return [outputs[name] for name in names]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Another thread calls `callback(outputs, user_data, error)`. On success the error is empty."""
        names = self._checked(output_names) if output_names else self._output_names

        def finish(future: Future[dict[str, Any]]) -> None:
            if future.cancelled() or future.exception():
                callback([], user_data, "cancelled" if future.cancelled() else str(future.exception()))
            else:
                callback([future.result()[name] for name in names], user_data, "")

        self.graph._submit(input_feed).add_done_callback(finish)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        return [ort_value(output) for output in self.run(output_names, input_dict_ort_values)]

    def io_binding(self) -> IOBinding:
        """For tensors in host memory."""
        return IOBinding()

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        iobinding._run(self.run)

    def get_inputs(self) -> list[NodeArg]:
        return self._describe(self.graph._source.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return self._describe(self._output_names)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._describe(self.graph._source.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        metadata = self.graph._source.metadata
        return ModelMetadata(
            metadata.producer_name,
            metadata.graph_name,
            metadata.graph_description,
            metadata.domain,
            metadata.description,
            metadata.version,
            dict(metadata.custom),
        )

    def get_providers(self) -> list[str]:
        """onnxruntime's names for the accelerators in use now, and then the CPU's."""
        names = [
            dict(device.capabilities).get("execution_provider")
            or _NAMES.get(device.provider, device.provider) + _SUFFIX
            for device in (subgraph.device for subgraph in self.graph.plan.subgraphs)
            if device.kind != "cpu"
        ]
        return list(dict.fromkeys([*names, _CPU]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self.get_providers()}

    def get_session_options(self) -> Any:
        return self._session_options or engine.load().SessionOptions()

    def disable_fallback(self) -> None:
        """Does nothing: Trivium never falls back unseen, and `devices=` rules devices out."""

    def enable_fallback(self) -> None:
        """Does nothing: a failed device's work always goes to another that is allowed."""

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Compile again for these providers."""
        self._compile(providers, provider_options)

    # Well-known clients read these, as they do `_model_path`, although onnxruntime keeps them private.
    _providers = property(get_providers)
    _provider_options = property(get_provider_options)

    def _compile(
        self, providers: Providers | None, provider_options: Sequence[Mapping[str, Any]] | None
    ) -> None:
        options = dict(self._options)
        if providers:
            if "devices" in options:
                raise DataError("both providers and devices are given. Keep one of them.")
            options["devices"] = _selectors(providers, provider_options, options.get("emulate"))
        self.graph = context.compile(self._model, **options)
        self._compiled_with = options
        self._output_names = self.graph._source.outputs
        self._known_outputs = frozenset(self._output_names)

    def _admit_scalars(self, feed: Mapping[str, Any]) -> bool:
        """onnxruntime takes any shape for an input that is declared a scalar, and clients rely on it."""
        source = self.graph._source
        scalars = [name for name in source.inputs if source.declared[name].shape == ()]
        if not (isinstance(feed, Mapping) and any(getattr(feed.get(name), "ndim", 0) for name in scalars)):
            return False
        if any(source.types[name].shape == () for name in scalars):
            self.graph = context.compile(with_any_shape(source, scalars), **self._compiled_with)
        return True

    def _checked(self, names: Sequence[str]) -> Sequence[str]:
        if isinstance(names, str):
            raise DataError(f"output_names is the string {names!r}; expected a list, such as [{names!r}].")
        if not self._known_outputs.issuperset(names):
            unknown = next(name for name in names if name not in self._known_outputs)
            raise DataError(f"{unknown!r} is not an output; the model has {list(self._output_names)}.")
        return names

    def _describe(self, names: Sequence[str]) -> list[NodeArg]:
        source = self.graph._source
        types = [_merged(source.declared.get(name, ValueType()), source.types[name]) for name in names]
        return [
            NodeArg(name, _type_name(proto), _shape(proto))
            for name, proto in zip(names, map(type_proto, types), strict=True)
        ]


def _selectors(
    providers: Providers, provider_options: Sequence[Mapping[str, Any]] | None, emulate: bool | None
) -> list[str]:
    if isinstance(providers, str) or len(provider_options or providers) != len(providers):
        raise DataError("providers must be a list, and provider_options, if given, one of the same length.")
    selectors = []
    for index, entry in enumerate(providers):
        match entry:
            case str(name):
                settings = provider_options[index] if provider_options else {}
            case (str(name), Mapping() as settings):
                pass
            case _:
                raise DataError(f"providers[{index}] is {entry!r}; expected a name, or (name, options).")
        if not name.endswith(_SUFFIX):
            selectors.append(name)
            continue
        kinds = _KINDS.get(name.removesuffix(_SUFFIX), ())
        if name == "OpenVINO" + _SUFFIX:
            target = str(settings.get("device_type", "CPU")).lower()
            kinds = [kind for kind in ("cpu", "gpu", "npu") if kind in target] or ["cpu", "gpu"]
        present = [
            kind
            for kind in kinds
            if kind == "cpu" or any(matches(kind, d) for d in context.devices(emulate=emulate))
        ]
        if not present:
            message = (
                f"{name} matches no device here, and is left out. `trivium devices` says what is missing."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        selectors += present
    return list(dict.fromkeys([*selectors, "cpu"]))


def _merged(declared: ValueType, inferred: ValueType) -> ValueType:
    """The file's own description, with the sizes that inference adds."""
    if declared.container is not None or inferred.shape is None:
        return declared if declared != ValueType() else inferred
    if declared.shape is None or len(declared.shape) != len(inferred.shape):
        return inferred
    pairs = zip(declared.shape, inferred.shape, strict=True)
    return ValueType(
        inferred.dtype, tuple(new if isinstance(new, int) or old is None else old for old, new in pairs)
    )


def _shape(proto: onnx.TypeProto) -> list[Dimension]:
    tensor = proto.optional_type.elem_type if proto.HasField("optional_type") else proto
    return list(value_type(tensor).shape or ())


def _type_name(proto: onnx.TypeProto) -> str:
    element = onnx.TensorProto.DataType.Name
    match proto.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(proto.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(proto.map_type.key_type).lower()},{_type_name(proto.map_type.value_type)})"
        case _:
            return f"tensor({element(proto.tensor_type.elem_type).lower()})"
