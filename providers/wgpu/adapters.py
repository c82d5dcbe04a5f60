"""Finds adapters, and keeps the process's one `Gpu` for each of them and for each adopted device."""

from __future__ import annotations

import glob
import itertools
import os
import sys
import threading
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from trivium.graph.errors import DataError, DeviceError
from trivium.providers import hardware
from trivium.providers.hardware import vulkan
from trivium.providers.hardware.card import APPLE, Card
from trivium.providers.interface import Device, Missing
from trivium.providers.native_output import captured_stderr
from trivium.providers.wgpu.capabilities import FEATURES, Capabilities

if TYPE_CHECKING:
    from trivium.providers.wgpu.gpu import Gpu

_BACKENDS = ("Metal", "Vulkan", "D3D12")
_TYPES = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
_FIXES = {
    "linux": "Install your GPU's Vulkan driver. On Debian or Ubuntu, `sudo apt install mesa-vulkan-drivers` "
    "covers AMD and Intel, and adds a software stand-in.",
    "darwin": "wgpu needs Metal, which a virtual machine may lack.",
}
_DEVICE_FILES = ("dri", "nv[!mr]", "nvmap", "dxg", "kfd", "mali", "kgsl", "galcore", "pvr")

_lock = threading.RLock()
_gpus: dict[str, Gpu] = {}
_adopted: dict[Any, Device] = {}
_adoptions = itertools.count(1)


def list_devices(emulate: bool) -> Sequence[Device | Missing]:
    if not emulate and "wgpu" not in sys.modules and _lacks_gpu():
        # Loading the drivers just to learn this takes a second, and their memory is never given back.
        fix = f"{_FIXES['linux']} A container needs the GPU passed in. emulate=True admits the stand-in."
        return [Missing("wgpu GPU", "there is no GPU device under /dev", fix)]
    with _lock:
        found = _discover()
    if isinstance(found, Missing):
        return [found]
    devices = [device for device, _ in found if emulate or not device.emulated]
    if any(not device.emulated for device in devices):
        return devices
    cause = f"the only adapter, {found[0][0].name}, is software" if found else "wgpu found no adapter"
    fix = _FIXES.get(sys.platform, "Install your GPU's current driver, which brings Vulkan or Direct3D 12.")
    if found:
        fix = "Install your GPU's Vulkan driver, or pass emulate=True (--emulate) to use the stand-in."
    return devices or [Missing("wgpu GPU", cause, fix)]


def _lacks_gpu() -> bool:
    """Whether this is Linux with none of the device files through which a Vulkan driver reaches a GPU."""
    if sys.platform != "linux" or any(name.startswith("VK_") for name in os.environ):
        return False
    return not any(glob.glob(f"/dev/{name}*") for name in _DEVICE_FILES)


@cache
def _discover() -> Sequence[tuple[Device, Any]] | Missing:
    try:
        with captured_stderr():
            adapters = _enumerate()
    except Exception as error:  # A broken driver or native library can fail in any way.
        return Missing("wgpu", f"it did not load: {error}", "Run `pip install --force-reinstall wgpu`.")

    def rank(backend: str) -> tuple[int, int]:
        kinds = [each.info["adapter_type"] for each in adapters if each.info["backend_type"] == backend]
        return sum(kind != "CPU" for kind in kinds), min(len(kinds), 1)

    # Every backend lists the same cards, and wgpu gives identical ones no id to match them by.
    best = max(_BACKENDS, key=rank)
    chosen = [adapter for adapter in adapters if adapter.info["backend_type"] == best]
    chosen.sort(
        key=lambda adapter: (*_TYPES, adapter.info["adapter_type"]).index(adapter.info["adapter_type"])
    )
    found = []
    for number, adapter in enumerate(chosen):
        twin = sum(_is_alike(adapter, earlier) for earlier in chosen[:number])
        found.append((_describe(adapter, adapter, f"wgpu:{number}", f"wgpu:{number}", twin), adapter))
    return found


def _enumerate() -> list[Any]:
    first_user = "wgpu" not in sys.modules
    vulkan.prepare_drivers()
    import wgpu
    from wgpu.backends.wgpu_native import extras

    if first_user:
        # OpenGL takes most of a second to start, and is never chosen.
        extras.set_instance_extras(backends=["Primary"])
    return wgpu.gpu.enumerate_adapters_sync()


def _describe(adapter: Any, limited: Any, id: str, space: str, twin: int = 0) -> Device:
    """`limited` is the adapter or the device whose limits and features hold."""
    info = adapter.info
    software = info["adapter_type"] == "CPU"
    identity = hardware.Identity("cpu", Card(0)) if software else _identify(info, twin)
    capabilities = Capabilities.measure(info, limited.limits, limited.features)
    return Device(
        id=id,
        kind="gpu",
        provider="wgpu",
        name=info["device"],
        emulated=software,
        space=space,
        hardware=identity.hardware,
        integrated=info["adapter_type"] == "IntegratedGPU",
        memory=identity.card.memory,
        precisions=capabilities.precisions,
        shapes="open",
        engine_version=version("wgpu"),
        driver=f"{info['backend_type']} {info['description'] or identity.card.driver}".strip(),
        capabilities=capabilities.describe(),
    )


def _listed(adapter: Any) -> list[Device]:
    """The listed devices that this adapter may be. wgpu makes new adapter objects on every request."""
    found = _discover()
    pairs = () if isinstance(found, Missing) else found
    return [each for each, own in pairs if _is_alike(own, adapter)]


def _is_alike(first: Any, second: Any) -> bool:
    keys = ("vendor_id", "device_id", "adapter_type", "device")
    return all(first.info[key] == second.info[key] for key in keys)


def _identify(info: Any, twin: int) -> hardware.Identity:
    """`twin` counts the identical adapters before this one."""
    # Metal gives no ids.
    vendor = APPLE if info["device"].startswith("Apple") else info["vendor_id"]
    seen = Card(vendor, info["device_id"], info["device"], integrated=info["adapter_type"] == "IntegratedGPU")
    if info["backend_type"] == "Vulkan":
        alike = [each for each in vulkan.cards() if (each.vendor, each.product) == (vendor, seen.product)]
        seen = alike[twin] if twin < len(alike) else seen
    return hardware.identify_gpu(seen, twin)


def _register(adapter: Any, gpu_device: Any) -> Device:
    from trivium.providers.wgpu.gpu import Gpu

    id = next((device.id for device in _listed(adapter)), "wgpu:adopted")
    device = _describe(adapter, gpu_device, id, f"{id}/{next(_adoptions)}")
    _gpus[device.space] = Gpu(device, gpu_device)
    return device


def adopt(gpu_device: Any) -> Device:
    import wgpu

    if not isinstance(gpu_device, wgpu.GPUDevice):
        raise DataError(f"gpu_device is a {type(gpu_device).__name__}. Pass a wgpu.GPUDevice.")
    with _lock:
        known = next((gpu.device for gpu in _gpus.values() if gpu.gpu_device is gpu_device), None)
        return known or _register(gpu_device.adapter, gpu_device)


def adopt_adapter(adapter: Any) -> Device:
    import wgpu

    if not isinstance(adapter, wgpu.GPUAdapter):
        raise DataError(f"adapter is a {type(adapter).__name__}. Pass a wgpu.GPUAdapter.")
    with _lock:
        if len(listed := _listed(adapter)) == 1:
            return listed[0]
        if adapter not in _adopted:
            _adopted[adapter] = _register(adapter, _request(adapter))
        return _adopted[adapter]


def _request(adapter: Any) -> Any:
    import wgpu

    try:
        features = [feature for feature in FEATURES if feature in adapter.features]
        return adapter.request_device_sync(label="trivium", required_features=features)
    except (wgpu.GPUError, RuntimeError) as error:
        raise DeviceError(f"{adapter.info['device']} did not open: {error}. Update its driver.") from error


def open_gpu(device: Device) -> Gpu:
    """The device's `Gpu`, which is created on first use."""
    from trivium.providers.wgpu.gpu import Gpu

    with _lock:
        if device.space not in _gpus:
            found = _discover()
            for listed, adapter in () if isinstance(found, Missing) else found:
                if listed.space == device.space:
                    _gpus[device.space] = Gpu(listed, _request(adapter))
                    break
            else:
                raise DeviceError(f"{device.id} is not on this machine. `trivium devices` lists what is.")
        return _gpus[device.space]
