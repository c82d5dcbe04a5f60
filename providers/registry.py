"""Finds the providers, built in and third-party, and the devices that they offer."""

from __future__ import annotations

import importlib
import logging
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from trivium.graph.errors import DeviceError
from trivium.providers.interface import Device, Missing, Provider

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "trivium.providers"
_BUILT_IN = {
    "onnxruntime": "trivium.providers.onnxruntime:OnnxruntimeProvider",
    "openvino": "trivium.providers.openvino:OpenvinoProvider",
    "wgpu": "trivium.providers.wgpu:WgpuProvider",
    "numpy": "trivium.providers.numpy:NumpyProvider",
}

_CPU_ENGINES = {
    "onnxruntime:cpu": "trivium.providers.onnxruntime.engine",
    "openvino:cpu": "trivium.providers.openvino.engine",
}
"""For each device that is there whenever its engine is, the module whose `load` imports that engine."""

_lock = threading.RLock()
_loaded: dict[str, Provider] = {}
_registered: dict[str, Provider] = {}
_found: dict[tuple[str, bool], tuple[Device | Missing, ...]] = {}


@dataclass(frozen=True)
class Discovery:
    devices: tuple[Device, ...]
    """In priority order."""
    missing: tuple[Missing, ...]
    on_request: tuple[Device, ...] = ()
    """Those that are used only where the caller gives their id. They are not among `devices`."""


def discover(emulate: bool, only: Collection[str] | None = None) -> Discovery:
    """The devices of every provider, or of those named in `only`; the others' engines are not imported."""
    with _lock:
        # Listing entry points reads the metadata of every installed package.
        built_in = only is not None and all(name in _BUILT_IN for name in only)
        names = tuple(_BUILT_IN) if built_in else provider_names()
        entries = [entry for name in names if only is None or name in only for entry in _ask(name, emulate)]
    devices = [entry for entry in entries if isinstance(entry, Device)]
    return Discovery(
        tuple(device for device in devices if not device.on_request),
        tuple(entry for entry in entries if isinstance(entry, Missing)),
        tuple(device for device in devices if device.on_request),
    )


def provider_names() -> tuple[str, ...]:
    """The built-in providers in priority order, and then the others. Loads none of them."""
    with _lock:
        return tuple(dict.fromkeys((*_BUILT_IN, *_plug_ins(), *_registered)))


def provider(name: str) -> Provider:
    """The process's one instance of a provider. Raises `DeviceError` if it is absent or does not load."""
    with _lock:
        if name in _registered:
            return _registered[name]
        if name not in _loaded:
            _loaded[name] = _load(name)
        return _loaded[name]


def provider_of(device: Device) -> Provider:
    """What compiles for a device and holds its memory: its provider, in a child process if it is isolated."""
    if not device.isolated:
        return provider(device.provider)
    from trivium.providers.isolation.proxy import IsolatedProvider

    return IsolatedProvider(provider(device.provider))


def is_installed(name: str) -> bool:
    """Whether another process would get the same provider under this name."""
    with _lock:
        return name not in _registered and (name in _BUILT_IN or name in _plug_ins())


def has_registered() -> bool:
    """Whether this process has a provider that another would not get."""
    return bool(_registered)


def usual_reference() -> Device | None:
    """onnxruntime's CPU, found without starting any accelerator. If there is none, `discover` tells why."""
    from trivium.providers.onnxruntime import OnnxruntimeProvider

    try:
        found = provider(OnnxruntimeProvider.name)
        return found.reference() if type(found) is OnnxruntimeProvider else None
    except (Exception, SystemExit):
        logger.debug("onnxruntime does not load", exc_info=True)
        return None


def names_npu(selector: str) -> bool:
    """Whether a kind or an id stands for an NPU, on whichever machine has it."""
    name, _, own = selector.rpartition(":")
    if own.startswith("npu") or own.endswith(".npu"):
        return True
    if name != "onnxruntime" or own == "cpu":
        return False
    from trivium.providers.onnxruntime.accelerators.vendors import vendor_of

    return vendor_of(own.partition(".")[0]).kind == "npu"


def still_has(device: Device) -> bool:
    """Whether a device that was found on this machine is surely still here. If not, `discover` can tell.

    Discovery starts the driver of each accelerator, which a plan for the CPU need not wait for.
    """
    if device.id not in _CPU_ENGINES or device.provider in _registered:
        return False
    try:
        return importlib.import_module(_CPU_ENGINES[device.id]).load().__version__ == device.engine_version
    except (Exception, SystemExit):
        logger.debug("the engine of %s no longer loads", device.id, exc_info=True)
        return False


@contextmanager
def registered(provider: Provider) -> Iterator[Provider]:
    """Add a provider, or replace the one of the same name, in this process until the block ends."""
    name = provider.name
    with _lock:
        previous = _registered.get(name)
        _registered[name] = provider
        set_aside = _forget(name)
    try:
        yield provider
    finally:
        with _lock:
            if previous is None:
                del _registered[name]
            else:
                _registered[name] = previous
            _forget(name)
            _found.update(set_aside)


def _forget(name: str) -> dict[tuple[str, bool], tuple[Device | Missing, ...]]:
    return {key: _found.pop(key) for key in tuple(_found) if key[0] == name}


@cache
def _plug_ins() -> Mapping[str, str]:
    from importlib.metadata import entry_points

    points = sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.name)
    return {point.name: f"{point.module}:{point.attr}" for point in points}


def _load(name: str) -> Provider:
    target = _BUILT_IN.get(name) or _plug_ins().get(name)
    if target is None:
        raise DeviceError(f"there is no provider named {name!r}. Choose from {', '.join(provider_names())}.")
    module, _, attribute = target.partition(":")
    try:
        instance = getattr(importlib.import_module(module), attribute)()
        if not isinstance(instance, Provider):
            raise TypeError(f"{target} is not a subclass of trivium.providers.interface.Provider")
        if instance.name != name:
            raise ValueError(f"{target} calls itself {instance.name!r}, not {name!r} as its entry point does")
    except (Exception, SystemExit) as error:
        raise DeviceError(f"provider {name!r} does not load: {_describe(error)}. {_fix(name)}") from error
    return instance


def _ask(name: str, emulate: bool) -> tuple[Device | Missing, ...]:
    if (name, emulate) not in _found:
        try:
            entries = tuple(provider(name).devices(emulate))
            for entry in entries:
                if not (isinstance(entry, Missing) or (isinstance(entry, Device) and entry.provider == name)):
                    raise TypeError(f"devices() gave {entry!r}, not a Missing or a Device of {name!r}")
        except (Exception, SystemExit) as error:
            logger.debug("provider %s is not usable", name, exc_info=True)
            cause = error.__cause__ if isinstance(error, DeviceError) and error.__cause__ else error
            entries = (Missing(name, _describe(cause), _fix(name)),)
        _found[name, emulate] = tuple(
            entry for entry in entries if emulate or isinstance(entry, Missing) or not entry.emulated
        )
    return _found[name, emulate]


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _fix(name: str) -> str:
    if name == "onnxruntime":
        from trivium.providers.onnxruntime.builds import repair

        return repair()
    if name in _BUILT_IN:
        return f"Run: pip install --upgrade --force-reinstall {'onnx' if name == 'numpy' else name}"
    return f"Upgrade or uninstall the package that provides the plug-in {name!r}."
