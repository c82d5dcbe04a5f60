"""Registers the execution providers that come as packages, and lists every provider's hardware."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import Any

from trivium.providers.interface import Missing
from trivium.providers.native_output import captured_stderr
from trivium.providers.onnxruntime import engine

_PREFIX = "onnxruntime_ep_"
_ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
_QUALCOMM = "onnxruntime_qnn"


def installed() -> Mapping[str, ModuleType]:
    """The packages that are registered, by the name of their execution provider."""
    return _register_all()[0]


def broken() -> tuple[Missing, ...]:
    return _register_all()[1]


def version(name: str) -> str:
    """Of a provider's package. It is empty for one that is built in."""
    if name not in installed():
        return ""
    from importlib import metadata

    try:
        return metadata.version(installed()[name].__name__)
    except metadata.PackageNotFoundError:
        return ""


def entries(name: str) -> list[Any]:
    """A provider's `OrtEpDevice`s, in the same order in every process: discrete cards first."""
    installed()

    def order(entry: Any) -> tuple[bool, str, str]:
        metadata = entry.device.metadata
        place = metadata.get("DxgiHighPerformanceIndex") or metadata.get("pci_bus_id", "")
        return metadata.get("Discrete") != "1", entry.device.type.name, place

    return sorted((each for each in engine.load().get_ep_devices() if each.ep_name == name), key=order)


@cache
def admit_software_adapter(name: str) -> None:
    """Have the WebGPU plug-in list a software adapter. It reads its variable when it is registered."""
    if name in installed() and not entries(name):
        engine.load().unregister_execution_provider_library(_registration(installed()[name]))
        earlier, os.environ[_ALLOW_SOFTWARE] = os.environ.get(_ALLOW_SOFTWARE), "1"
        try:
            with captured_stderr():
                _register(installed()[name])
        finally:
            # The user's own child processes would inherit it.
            if earlier is None:
                del os.environ[_ALLOW_SOFTWARE]
            else:
                os.environ[_ALLOW_SOFTWARE] = earlier


@cache
def _register_all() -> tuple[Mapping[str, ModuleType], tuple[Missing, ...]]:
    modules: dict[str, ModuleType] = {}
    failures: list[Missing] = []
    for package in _packages():
        try:
            module = importlib.import_module(package)
            names = module.get_ep_names()
            if not any(entry.ep_name in names for entry in engine.load().get_ep_devices()):
                _register(module)
            modules.update(dict.fromkeys(names, module))
        except Exception as error:  # Someone else's package can fail in any way.
            fix = f"Run: pip install --upgrade {package.replace('_', '-')}"
            short = package.removeprefix(_PREFIX).removeprefix("onnxruntime_")
            failures.append(Missing(f"onnxruntime:{short}", engine.complaint(error), fix))
    return modules, tuple(failures)


def _packages() -> list[str]:
    """By the names of files, since `pkgutil` would look inside every package that is installed."""
    names: set[str] = set()
    for folder in sys.path:
        with suppress(OSError):  # It is an archive, or is not there.
            names.update(name.removesuffix(".py") for name in os.listdir(folder or "."))
    return sorted(
        name for name in names if name.isidentifier() and (name.startswith(_PREFIX) or name == _QUALCOMM)
    )


def _register(module: ModuleType) -> None:
    engine.load().register_execution_provider_library(_registration(module), module.get_library_path())


def _registration(module: ModuleType) -> str:
    # Qualcomm's provider takes the name that it is registered under.
    return module.get_ep_names()[0] if module.__name__ == _QUALCOMM else f"trivium.{module.__name__}"
