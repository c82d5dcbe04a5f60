"""onnxruntime's session interface over a Trivium graph."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from trivium import context
from trivium.compiled import scheduler_of
from trivium.graph.errors import DataError, TriviumError, UnsupportedError
from trivium.graph.model import Model
from trivium.graph.onnx.load import with_any_shape
from trivium.graph.onnx.sources import open_source
from trivium.onnxruntime.binding import IOBinding, ort_value
from trivium.onnxruntime.descriptions import ModelMetadata, NodeArg, describe_model, describe_values
from trivium.onnxruntime.providers import ProviderOptions, Providers, device_names, provider_names
from trivium.options import NAMES, from_environment
from trivium.providers.onnxruntime import engine, requested

if TYPE_CHECKING:
    from concurrent.futures import Future

    from trivium.context import ModelSource

_PLACING = ("devices", "prefer", "gpu_device", "adapter")
"""The options that outrank `providers`."""
_FILE_OPTIONS = ("optimized_model_filepath", "enable_profiling")
"""Session options whose user expects a file afterwards."""
_TERMINATED = "the run was stopped, since its RunOptions has the terminate flag set. Clear it to run again."


class InferenceSession:
    """Stands in for `onnxruntime.InferenceSession`. `.graph` is the `trivium.Graph` inside.

    `providers` says which kinds of hardware may be used, beside the CPU; by default, all. Other keywords are
    those of `trivium.compile`, and `devices` and `prefer` outrank `providers`. What has no effect on Trivium
    and might have had one on an answer gets a `RuntimeWarning`.
    """

    _defaults: ClassVar[Mapping[str, Any]] = {}
    """The options that were given to `replace_onnxruntime`."""

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
        **options: Any,
    ) -> None:
        if not (sess_options is None or isinstance(sess_options, engine.load().SessionOptions)):
            raise DataError(
                f"sess_options is a {type(sess_options).__name__}; expected an onnxruntime.SessionOptions. "
                "Give providers by keyword."
            )
        self._disabled_optimizers = tuple(options.pop("disabled_optimizers", None) or ())
        if ignored := _ignored(sess_options, options):
            warnings.warn(f"Trivium ignores {', '.join(ignored)}.", RuntimeWarning, stacklevel=2)
        self._options = {**self._defaults, **{name: options[name] for name in NAMES & options.keys()}}
        if (threads := getattr(sess_options, "intra_op_num_threads", 0)) > 0:
            self._options.setdefault("threads", threads)
        self._model, self._session_options = path_or_bytes, sess_options
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._compile(providers, provider_options, self._options)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The named outputs in that order, or all of them in the model's."""
        names = self._checked(output_names) if output_names else self._output_names
        if run_options is not None:
            return self._run_under(run_options, names, input_feed)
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
        if run_options is not None:
            self._check_adapters(run_options)

        def finish(future: Future[dict[str, Any]]) -> None:
            if future.cancelled() or future.exception():
                callback([], user_data, "cancelled" if future.cancelled() else str(future.exception()))
            elif run_options is not None and run_options.terminate:
                callback([], user_data, _TERMINATED)
            else:
                callback([future.result()[name] for name in names], user_data, "")

        self.graph.submit(input_feed).add_done_callback(finish)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        return [ort_value(output) for output in self.run(output_names, input_dict_ort_values, run_options)]

    def io_binding(self) -> IOBinding:
        """For tensors in host memory."""
        return IOBinding()

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        graph = self.graph if run_options is None else None
        iobinding._run(lambda names, feed: self.run(names, feed, run_options), graph)

    def get_inputs(self) -> list[NodeArg]:
        return describe_values(self._source, self._source.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return describe_values(self._source, self._output_names)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return describe_values(self._source, self._source.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return describe_model(self._source)

    def get_providers(self) -> list[str]:
        """onnxruntime's names for the accelerators in use now, and then the CPU's."""
        return provider_names(subgraph.device for subgraph in self.graph.plan.subgraphs)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self.get_providers()}

    def get_session_options(self) -> Any:
        return self._session_options or engine.load().SessionOptions()

    def disable_fallback(self) -> None:
        """Does nothing: Trivium never falls back unseen, and `devices=` rules devices out."""

    def enable_fallback(self) -> None:
        """Does nothing: a failed device's work always goes to another that is allowed."""

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        """Compile again for these providers. They take the place of the constructor's choice of devices."""
        kept = {name: value for name, value in self._options.items() if name not in _PLACING}
        self._compile(providers, provider_options, {**self._defaults, **kept} if providers else self._options)

    # Well-known clients read these, as they do `_model_path`, although onnxruntime keeps them private.
    _providers = property(get_providers)
    _provider_options = property(get_provider_options)

    def _compile(
        self, providers: Providers | None, provider_options: ProviderOptions | None, own: Mapping[str, Any]
    ) -> None:
        options = dict(own)
        placed = from_environment(_PLACING) or any(options.get(name) is not None for name in _PLACING)
        if providers and not placed:
            options["devices"] = device_names(providers, provider_options, options.get("emulate"))
        if getattr(self._session_options, "use_deterministic_compute", False):
            # Measured tuning could choose another engine for another call, or in another process.
            options.setdefault("budget", 0)
        if options.get("samples") is None and options.get("background") is None:
            options["background"] = True
        self.graph = context.compile(self._as_requested(), **options)
        self._compiled_with, self._source = options, scheduler_of(self.graph).model
        self._output_names = self._source.outputs
        self._known_outputs = frozenset(self._output_names)

    def _as_requested(self) -> Any:
        """The model as the session options would have it."""
        settings = requested.settings_of(self._session_options, self._disabled_optimizers)
        if isinstance(self._model, Model):
            return replace(self._model, session_options=settings)
        opened = replace(open_source(self._model), session_options=settings)
        if self._session_options is None:
            return opened
        try:
            return requested.with_overrides(opened, self._session_options)
        except UnsupportedError as error:
            message = f"Trivium ignores any initialiser or dimension that sess_options replaces: {error}."
            warnings.warn(message, RuntimeWarning, stacklevel=4)
            return opened

    def _run_under(self, run_options: Any, names: Sequence[str], feed: Mapping[str, Any]) -> list[Any]:
        """onnxruntime stops midway when `terminate` is set. Other engines finish first."""
        self._check_adapters(run_options)
        token = engine.RUN_OPTIONS.set(run_options)
        try:
            if not run_options.terminate:
                outputs = InferenceSession.run(self, names, feed)
                if not run_options.terminate:
                    return outputs
        except TriviumError:
            if not run_options.terminate:
                raise
        finally:
            engine.RUN_OPTIONS.reset(token)
        raise TriviumError(_TERMINATED)

    def _check_adapters(self, run_options: Any) -> None:
        if self._source.overridable and requested.has_adapters(run_options):
            raise UnsupportedError(
                "run_options has an active LoRA adapter, which Trivium cannot read. "
                "Give its parameters as inputs."
            )

    def _admit_scalars(self, feed: Mapping[str, Any]) -> bool:
        """onnxruntime takes any shape for an input that is declared a scalar, and clients rely on it."""
        source = scheduler_of(self.graph).model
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


def _ignored(sess_options: Any, keywords: Mapping[str, Any]) -> list[str]:
    names = [name for name in keywords if name not in {*NAMES, "enable_fallback", "read_config_from_model"}]
    if int(keywords.get("read_config_from_model", os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1")):
        names.append("read_config_from_model")
    if sess_options is not None:
        names += [f"sess_options.{name}" for name in _FILE_OPTIONS if getattr(sess_options, name)]
        if sess_options.has_providers():
            names.append("the providers that were added to sess_options")
    return names
