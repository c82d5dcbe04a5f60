"""A choice of devices, on which models are compiled."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trivium import progress
from trivium.compiled import Graph
from trivium.graph.custom import CustomOperator
from trivium.graph.errors import DataError
from trivium.graph.model import Model
from trivium.graph.onnx.load import load
from trivium.partitioner import plan_file
from trivium.profiles.cache import Cache
from trivium.profiles.machine import staleness
from trivium.profiles.profile import Profile
from trivium.providers import registry
from trivium.providers.interface import Device
from trivium.scheduler.exhaustion import out_of_memory
from trivium.tuner.inventory import Inventory
from trivium.tuner.options import DEFAULT_BUDGET, CompileOptions, ContextOptions, PowerPreference
from trivium.webnn.context import WebnnContext

if TYPE_CHECKING:
    import onnx

    ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto | Model
    Samples = Sequence[Mapping[str, Any]] | Mapping[str, Any] | None
    FilePath = str | os.PathLike[str]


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

    def compile(
        self,
        model: ModelSource,
        *,
        samples: Samples = None,
        tolerance: float | None = None,
        pin: Mapping[str, str] | None = None,
        budget: float = DEFAULT_BUDGET,
        profile: FilePath | None = None,
        plan: FilePath | None = None,
        custom_operators: Iterable[CustomOperator] = (),
    ) -> Graph:
        """Plan, verify and prepare a model: a path, `hf://repo/file`, bytes or a `ModelProto`.

        Args:
            samples: Real input dicts, for shapes, timing and checking. By default they are made up or,
                where dimensions are open, the first call's inputs are used.
            tolerance: The allowed error on each float output: the largest difference over the largest
                reference value. By default 1e-4; 1e-2 for float16 models, the NPU and low power.
                From 1e-3 up, giving it also lets the tuner lower precision.
            pin: A device for the operations that match each name, glob or operator type.
            budget: Seconds that tuning may take. With 0, estimates decide; the plan is still verified.
            profile: A saved profile to plan from, with nothing measured.
            plan: A saved plan to apply, with nothing measured.
            custom_operators: Implementations of the model's custom-domain operators.
        """
        self._check_alive()
        options = CompileOptions(
            tolerance,
            {} if pin is None else pin,
            budget,
            None if profile is None else self._read_profile(profile),
            None if plan is None else plan_file.load(_path("plan", plan)),
        )
        try:
            with progress.shown(options.budget) as clock:
                source = model if isinstance(model, Model) else load(model, _operators(custom_operators))
                graph = Graph(self._inventory, self._cache, source, options, _listed(samples), clock)
        except MemoryError as error:
            raise out_of_memory(error) from error
        return self._adopt(graph)

    def __repr__(self) -> str:
        return f"<trivium.Context {[device.label for device in self.devices]}>"

    def _read_profile(self, path: FilePath) -> Profile:
        profile = Profile.load(_path("profile", path))
        allowed = tuple(each for each in profile.devices if self._inventory.allows(each.device))
        changes = staleness(replace(profile, devices=allowed), self.devices, self._inventory.options.threads)
        if changes and not profile.made_up:
            message = (
                f"the profile {os.fspath(path)} is stale: {' '.join(changes)} Run `trivium profile` again."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return profile


def create_context(
    *,
    devices: Sequence[str] | str | None = None,
    prefer: str | None = None,
    power_preference: PowerPreference = "default",
    accelerated: bool = True,
    gpu_device: Any = None,
    adapter: Any = None,
    emulate: bool | None = None,
    threads: int | None = None,
) -> Context:
    """Choose devices by kind (`"gpu"`), provider (`"wgpu"`) or id (`"openvino:cpu"`).

    Args:
        devices: The only devices allowed. What they cannot run raises `UnsupportedError`.
        prefer: A device that gets everything it runs correctly, whatever the cost. The rest falls back.
        power_preference: `"low-power"` favours the NPU, then an integrated GPU, then the CPU. `"default"`
            and `"high-performance"` both take the fastest plan.
        accelerated: `False` keeps to the CPU.
        gpu_device: The caller's own `wgpu.GPUDevice`, which is then preferred, and the only one of wgpu's.
        adapter: A `wgpu.GPUAdapter`, treated likewise. All contexts on one adapter share one device.
        emulate: Admit stand-ins for a missing GPU and NPU. By default, whether `TRIVIUM_EMULATE=1` is set.
        threads: The most threads that a CPU engine may use for one request.
    """
    if not (devices is None or isinstance(devices, Iterable)):
        raise DataError(f"devices is {devices!r}; expected names such as ['gpu', 'cpu'].")
    names = None if devices is None else (devices,) if isinstance(devices, str) else tuple(devices)
    adopted = None
    if gpu_device is not None and adapter is not None:
        raise DataError("gpu_device and adapter are both given, but a device has its adapter. Drop one.")
    if gpu_device is not None or adapter is not None:
        from trivium.providers.wgpu import WgpuProvider

        provider = registry.provider(WgpuProvider.name)
        assert isinstance(provider, WgpuProvider)
        adopted = provider.adopt(gpu_device) if adapter is None else provider.adopt_adapter(adapter)
    return Context(
        ContextOptions(names, prefer, power_preference, accelerated, _emulates(emulate), threads, adopted)
    )


def compile(
    model: ModelSource,
    *,
    devices: Sequence[str] | str | None = None,
    prefer: str | None = None,
    power_preference: PowerPreference = "default",
    accelerated: bool = True,
    gpu_device: Any = None,
    emulate: bool | None = None,
    threads: int | None = None,
    samples: Samples = None,
    tolerance: float | None = None,
    pin: Mapping[str, str] | None = None,
    budget: float = DEFAULT_BUDGET,
    profile: FilePath | None = None,
    plan: FilePath | None = None,
    custom_operators: Iterable[CustomOperator] = (),
) -> Graph:
    """`create_context(…).compile(model, …)` in one call. Those two describe the options."""
    context = create_context(
        devices=devices,
        prefer=prefer,
        power_preference=power_preference,
        accelerated=accelerated,
        gpu_device=gpu_device,
        emulate=emulate,
        threads=threads,
    )
    return context.compile(
        model,
        samples=samples,
        tolerance=tolerance,
        pin=pin,
        budget=budget,
        profile=profile,
        plan=plan,
        custom_operators=custom_operators,
    )


def devices(*, emulate: bool | None = None) -> list[Device]:
    """The devices of this machine, each with `.id`, `.kind`, `.provider`, `.name` and `.emulated`."""
    return list(registry.discover(_emulates(emulate)).devices)


def _emulates(emulate: bool | None) -> bool:
    if emulate is None:
        return os.environ.get("TRIVIUM_EMULATE", "").lower() in ("1", "true", "yes")
    return bool(emulate)


def _path(option: str, value: object) -> FilePath:
    if not isinstance(value, str | os.PathLike):
        raise DataError(f"{option} is a {type(value).__name__}; expected the path of a saved {option}.")
    return value


def _operators(given: Iterable[CustomOperator]) -> tuple[CustomOperator, ...]:
    operators = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(each, CustomOperator) for each in operators):
        raise DataError(f"custom_operators is {given!r}; expected a list of trivium.CustomOperator.")
    return operators


def _listed(samples: Samples) -> list[Mapping[str, Any]]:
    if samples is None:
        return []
    if isinstance(samples, Mapping):
        return [samples]
    if isinstance(samples, str) or not isinstance(samples, Iterable):
        raise DataError(f"samples is a {type(samples).__name__}; expected a list of input dicts.")
    return list(samples)
