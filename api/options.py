"""The options that users give, declared once, with their defaults from the environment.

To add one, give it a key here and a field of the same name in `trivium.tuner.options`, which checks it.
"""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

from trivium.graph.custom import CustomOperator
from trivium.graph.errors import DataError
from trivium.providers import registry
from trivium.providers.interface import Device
from trivium.tuner.goal import Acceptable
from trivium.tuner.inventory import check_selector
from trivium.tuner.options import ACCURACY_BUDGET, CompileOptions, ContextOptions, PowerPreference

Samples = Sequence[Mapping[str, Any]] | Mapping[str, Any] | None
FilePath = str | os.PathLike[str]
F = TypeVar("F", bound=Callable[..., Any])


class DeviceKeywords(TypedDict, total=False):
    """A device is named by kind (`"gpu"`), provider (`"wgpu"`) or id (`"openvino:cpu"`)."""

    devices: Sequence[str] | str | None
    """The only devices allowed. What they cannot run raises `UnsupportedError`."""
    prefer: str | None
    """A device that gets everything it runs correctly, whatever the cost. The rest falls back."""
    power_preference: PowerPreference
    """`"low-power"` favours the NPU, then an integrated GPU, then the CPU. The rest take the fastest."""
    accelerated: bool
    """`False` keeps to the CPU."""
    emulate: bool | None
    """Admit stand-ins for a missing GPU and NPU."""
    threads: int | None
    """The most threads that a CPU engine may use for one request."""
    isolate: bool
    """Run GPUs and NPUs in a child process, so that a crash, a hang or a reset costs only one retry."""
    memory_limit: int | float | str | None
    """The most a plan may put on each GPU and NPU: bytes, a size such as "6GB", or a share such as 0.25."""


class ContextKeywords(DeviceKeywords, total=False):
    """With the two that belong to this process, and cannot go to another."""

    gpu_device: Any
    """The caller's own `wgpu.GPUDevice`, which is then preferred, and the only one of wgpu's."""
    adapter: Any
    """A `wgpu.GPUAdapter`, treated likewise. All contexts on one adapter share one device."""


class TuningKeywords(TypedDict, total=False):
    samples: Samples
    """Real input dicts, for shapes, timing and checking. By default, made-up ones or requests."""
    tolerance: float | None
    """The allowed error on each float output: the largest difference over the largest reference value.

    By default 1e-4; 1e-2 for float16 models, the NPU and low power. From 1e-3 up, giving it also lets the
    tuner lower precision.
    """
    accuracy: Mapping[str, Any] | Acceptable | None
    """In place of `tolerance`: `{"cosine": 0.99}`, `{"top1": 0.99}` or `{"snr": 30}`, the same by output
    name, or a function of the outputs and the reference's that says whether they will do. It admits 16 and
    8 bits, and needs at least 8 real `samples`."""
    pin: Mapping[str, str] | None
    """A device for the operations that match each name, glob or operator type."""
    budget: float | None
    """Seconds that tuning may take: 30, or 150 with `accuracy`. With 0, estimates decide; the plan is still
    verified."""
    background: bool | None
    """Answer at once, and tune as the requests pay for it. By default, only where tuning would otherwise
    fall into the first call."""


class CompileKeywords(TuningKeywords, total=False):
    """With those that need a model from a file."""

    profile: FilePath | None
    """A saved profile to plan from, with nothing measured."""
    plan: FilePath | None
    """A saved plan to apply, with nothing measured."""
    custom_operators: Iterable[CustomOperator]
    """Implementations of the model's custom-domain operators."""
    max_batch: int
    """The most rows that `map`, `submit` and `run_async` merge waiting requests into. By default 1."""
    latency_target: float | None
    """Seconds in which a request should be answered. A batch is kept to half of this."""


class Keywords(ContextKeywords, CompileKeywords, total=False):
    """All that `trivium.compile` takes."""


NAMES = frozenset(Keywords.__annotations__)


def _device(variable: str, text: str) -> str:
    check_selector(variable, text.strip())
    return text.strip()


def _amount(variable: str, text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise DataError(f"{variable} is {text!r}; expected a number, 0 or more.")


_VARIABLES: dict[str, Callable[[str, str], Any]] = {
    "devices": lambda variable, text: tuple(_device(variable, name) for name in text.split(",")),
    "prefer": _device,
    "emulate": lambda _, text: text.lower() in ("1", "true", "yes"),
    "budget": _amount,
    "tolerance": _amount,
}
"""The options that `TRIVIUM_NAME` gives a default for, with how to read it."""


def from_environment(names: Iterable[str] = NAMES) -> dict[str, Any]:
    """Those of these options that the environment sets."""
    variables = {name: f"TRIVIUM_{name.upper()}" for name in _VARIABLES.keys() & names}
    texts = {name: os.environ.get(variable, "").strip() for name, variable in variables.items()}
    return {name: _VARIABLES[name](variables[name], text) for name, text in texts.items() if text}


def given(keywords: Mapping[str, Any], declared: type) -> dict[str, Any]:
    """Those of the `declared` options that the caller or else the environment sets."""
    names = declared.__annotations__
    own = {name: value for name, value in keywords.items() if name in names and value is not None}
    return from_environment(names.keys() - own.keys()) | own


def check_names(keywords: Mapping[str, Any], declared: type) -> None:
    if unknown := sorted(keywords.keys() - declared.__annotations__.keys()):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")


def context_options(keywords: Mapping[str, Any]) -> ContextOptions:
    values = given(keywords, ContextKeywords)
    if (devices := values.get("devices")) is not None:
        if not isinstance(devices, Iterable):
            raise DataError(f"devices is {devices!r}; expected names such as ['gpu', 'cpu'].")
        values["devices"] = (devices,) if isinstance(devices, str) else tuple(devices)
    values["emulate"] = bool(values.get("emulate"))
    adopted = _adopted(values.pop("gpu_device", None), values.pop("adapter", None))
    return ContextOptions(**values, adopted=adopted)


def compile_options(keywords: Mapping[str, Any]) -> CompileOptions:
    """With the files read. The samples and the custom operators belong to the model, and are left out."""
    values = given(keywords, CompileKeywords)
    if "accuracy" in values:
        # A default from the environment gives way.
        values |= {"tolerance": keywords.get("tolerance"), "budget": values.get("budget", ACCURACY_BUDGET)}
    if "profile" in values:
        from trivium.profiles.profile import Profile

        values["profile"] = Profile.load(_path("profile", values["profile"]))
    if "plan" in values:
        from trivium.partitioner import plan_file

        values["plan"] = plan_file.load(_path("plan", values["plan"]))
    return CompileOptions(**{k: v for k, v in values.items() if k not in ("samples", "custom_operators")})


def samples_of(keywords: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    samples = keywords.get("samples")
    if samples is None:
        return []
    if isinstance(samples, Mapping):
        return [samples]
    if isinstance(samples, str) or not isinstance(samples, Iterable):
        raise DataError(f"samples is a {type(samples).__name__}; expected a list of input dicts.")
    return list(samples)


def custom_operators_of(keywords: Mapping[str, Any]) -> tuple[CustomOperator, ...]:
    value = keywords.get("custom_operators", ())
    operators = tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(isinstance(each, CustomOperator) for each in operators):
        raise DataError(f"custom_operators is {value!r}; expected a list of trivium.CustomOperator.")
    return operators


def takes(declared: type) -> Callable[[F], F]:
    """Have `help` and `inspect.signature` show a function's `**options` by name."""

    def decorate(function: F) -> F:
        signature, parameter = inspect.signature(function), inspect.Parameter
        defaults = vars(ContextOptions()) | vars(CompileOptions()) | {"pin": None, "custom_operators": ()}
        defaults |= dict.fromkeys(_VARIABLES)
        own = [each for each in signature.parameters.values() if each.kind is not parameter.VAR_KEYWORD]
        named = [
            parameter(n, parameter.KEYWORD_ONLY, default=defaults.get(n)) for n in declared.__annotations__
        ]
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *named])
        return function

    return decorate


def _adopted(gpu_device: Any, adapter: Any) -> Device | None:
    if gpu_device is None and adapter is None:
        return None
    if gpu_device is not None and adapter is not None:
        raise DataError("gpu_device and adapter are both given, but a device has its adapter. Drop one.")
    from trivium.providers.wgpu import WgpuProvider

    provider = registry.provider(WgpuProvider.name)
    assert isinstance(provider, WgpuProvider)
    return provider.adopt(gpu_device) if adapter is None else provider.adopt_adapter(adapter)


def _path(option: str, value: object) -> FilePath:
    if not isinstance(value, str | os.PathLike):
        raise DataError(f"{option} is a {type(value).__name__}; expected the path of a saved {option}.")
    return value
