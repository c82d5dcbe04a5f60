"""A choice of devices, on which models are compiled."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

from trivium import options, progress
from trivium.compiled import Graph
from trivium.graph.custom import CustomOperator
from trivium.graph.model import Model
from trivium.graph.onnx.load import load
from trivium.options import CompileKeywords, ContextKeywords, FilePath, Keywords, takes
from trivium.profiles.cache import Cache
from trivium.profiles.machine import staleness
from trivium.providers import registry
from trivium.providers.interface import Device
from trivium.runtime.exhaustion import out_of_memory
from trivium.tuner.inventory import Inventory
from trivium.tuner.options import CompileOptions, ContextOptions
from trivium.tuner.tuner import Tuner
from trivium.webnn.context import WebnnContext

if TYPE_CHECKING:
    import onnx

    from trivium.profiles.profile import Profile

    ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto | Model


class Context(WebnnContext):
    """The devices that graphs may use, and which are favoured. Get one from `create_context`."""

    def __init__(self, options: ContextOptions) -> None:
        super().__init__(Inventory(options), Cache())

    @property
    def devices(self) -> list[Device]:
        """The devices that this context may use."""
        return list(self._inventory.allowed)

    @property
    def accelerated(self) -> bool:
        """Whether this context has a GPU or an NPU. A stand-in counts, if `emulate` admitted it."""
        return self._inventory.options.accelerated and any(d.kind != "cpu" for d in self._inventory.allowed)

    @takes(CompileKeywords)
    def compile(self, model: ModelSource, **keywords: Unpack[CompileKeywords]) -> Graph:
        """Plan, verify and prepare a model: a path, `hf://repo/file`, bytes or a `ModelProto`.

        `trivium.options.CompileKeywords` describes the options.
        """
        options.check_names(keywords, CompileKeywords)
        self._check_alive()
        chosen = options.compile_options(keywords)
        if chosen.profile is not None:
            self._warn_if_stale(chosen.profile, keywords.get("profile") or "")
        samples, operators = options.samples_of(keywords), options.custom_operators_of(keywords)
        return self._compile(model, chosen, samples, operators)

    def __repr__(self) -> str:
        return f"<trivium.Context {[device.label for device in self.devices]}>"

    def _compile(
        self,
        model: ModelSource,
        chosen: CompileOptions,
        samples: Sequence[Mapping[str, Any]],
        custom_operators: Sequence[CustomOperator],
    ) -> Graph:
        try:
            with progress.shown(chosen.budget) as budget:
                source = model if isinstance(model, Model) else load(model, tuple(custom_operators))
                graph = Graph(self._tuner(source, chosen), samples, budget)
        except MemoryError as error:
            raise out_of_memory(error) from error
        return self._adopt(graph)

    def _tuner(self, model: Model, chosen: CompileOptions) -> Tuner:
        return Tuner(model, self._inventory, chosen, self._cache)

    def _warn_if_stale(self, profile: Profile, path: FilePath) -> None:
        allowed = tuple(each for each in profile.devices if self._inventory.allows(each.device))
        changes = staleness(replace(profile, devices=allowed), self.devices, self._inventory.options.threads)
        if changes and not profile.made_up:
            message = (
                f"the profile {os.fspath(path)} is stale: {' '.join(changes)} Run `trivium profile` again."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)


@takes(ContextKeywords)
def create_context(**keywords: Unpack[ContextKeywords]) -> Context:
    """Choose devices by kind (`"gpu"`), provider (`"wgpu"`) or id (`"openvino:cpu"`).

    `trivium.options.ContextKeywords` describes the options.
    """
    options.check_names(keywords, ContextKeywords)
    return Context(options.context_options(keywords))


@takes(Keywords)
def compile(model: ModelSource, **keywords: Unpack[Keywords]) -> Graph:
    """`create_context(…).compile(model, …)` in one call. `trivium.options.Keywords` describes the options."""
    options.check_names(keywords, Keywords)
    own: dict[str, Any] = {k: v for k, v in keywords.items() if k in CompileKeywords.__annotations__}
    return Context(options.context_options(keywords)).compile(model, **own)


def devices(*, emulate: bool | None = None) -> list[Device]:
    """The devices of this machine, each with `.id`, `.kind`, `.provider`, `.name` and `.emulated`."""
    if emulate is None:
        emulate = options.from_environment(["emulate"]).get("emulate")
    found = registry.discover(bool(emulate))
    return [*found.devices, *found.on_request]


# For the other parts of Trivium, which have checked options in hand.


def compile_with(
    context: Context,
    model: ModelSource,
    chosen: CompileOptions,
    samples: Sequence[Mapping[str, Any]] = (),
    custom_operators: Sequence[CustomOperator] = (),
) -> Graph:
    return context._compile(model, chosen, samples, custom_operators)


def tuner_for(context: Context, model: Model, chosen: CompileOptions) -> Tuner:
    return context._tuner(model, chosen)


def inventory_of(context: Context) -> Inventory:
    return context._inventory
