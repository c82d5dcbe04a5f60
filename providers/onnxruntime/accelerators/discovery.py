"""Finds the devices behind the execution providers that the user's onnxruntime has."""

from __future__ import annotations

import dataclasses
import os
import platform
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from trivium.graph.errors import DeviceError
from trivium.graph.model import ValueType
from trivium.providers import hardware
from trivium.providers.hardware import nvidia, vulkan
from trivium.providers.hardware.card import APPLE, Card, marks_of
from trivium.providers.interface import HOST, Device, Kind, Missing, Settings
from trivium.providers.isolation import trials
from trivium.providers.onnxruntime import engine
from trivium.providers.onnxruntime.accelerators import plug_ins
from trivium.providers.onnxruntime.accelerators.opening import open_job
from trivium.providers.onnxruntime.accelerators.vendors import (
    COREML,
    CUDA,
    QNN,
    TENSORRT,
    WEBGPU,
    Job,
    name_of,
    short,
    vendor_of,
)
from trivium.providers.onnxruntime.turns import turn_for

# Azure's provider sends the inputs to a remote service.
_NEVER = ("CPUExecutionProvider", "AzureExecutionProvider")


def find_accelerators(emulate: bool) -> Iterator[Device | Missing]:
    yield from plug_ins.broken()
    onnxruntime = engine.load()
    listed = sorted({entry.ep_name for entry in onnxruntime.get_ep_devices()})
    names = [*onnxruntime.get_available_providers(), *listed, *plug_ins.installed()]
    # CUDA comes before TensorRT, whose first compile takes minutes.
    for name in sorted(dict.fromkeys(names), key=lambda name: name != CUDA):
        if name not in _NEVER:
            yield from _devices_of(name, emulate)


def _devices_of(name: str, emulate: bool) -> list[Device | Missing]:
    if name in (CUDA, TENSORRT):
        return _on_cuda(name)
    if name == COREML:
        return _on_apple()
    if usable := _usable_entries(name):
        return list(_on_entries(name, usable))
    if name not in plug_ins.installed():
        return _checked([_describe(name, vendor_of(name).kind)])
    if emulate and name == WEBGPU:
        return [_software_adapter()]
    if emulate and name == QNN and _has_simulator():
        return [_simulator()]
    return [
        Missing(_identifier(name), "its plug-in finds no hardware", "Install the device's current driver.")
    ]


def _usable_entries(name: str) -> list[tuple[int, Any]]:
    """With their places in the provider's list."""
    entries, kind = list(enumerate(plug_ins.entries(name))), vendor_of(name).kind
    if kind != "cpu":
        # The rest are software adapters, or backends that Trivium has other engines for.
        entries = [(index, entry) for index, entry in entries if _kind(entry) == kind]
    if name != WEBGPU:
        return entries
    if sys.platform == "linux":
        # Every display controller is listed, even a server's, for which there is no Vulkan driver.
        entries = [x for x in entries if any(x[1].device.vendor_id == each.vendor for each in vulkan.cards())]
    return entries[:1]  # It takes the fastest adapter, whichever entry it is given.


def _on_entries(name: str, entries: list[tuple[int, Any]]) -> Iterator[Device]:
    twins: Counter[tuple[int, int]] = Counter()
    for number, (index, entry) in enumerate(entries):
        seen, kind = _card(entry), _kind(entry)
        device = _describe(name, kind, number, index=str(index))
        device = dataclasses.replace(
            device,
            name=f"{name} on {seen.name or f'{entry.device.vendor} {kind.upper()}'.strip()}",
            driver=plug_ins.version(name) or entry.ep_metadata.get("version", ""),
        )
        if kind == "gpu":
            device = _on_card(device, seen, twins[seen.vendor, seen.product])
            twins[seen.vendor, seen.product] += 1
        elif kind == "npu":
            device = dataclasses.replace(device, hardware=hardware.name_npu(seen.vendor))
        yield device


def _on_cuda(name: str) -> list[Device | Missing]:
    """onnxruntime pairs CUDA's numbers with cards by guessing, so the driver is asked."""
    try:
        cards = msgspec.convert(trials.ask(_cuda_cards, _describe(name, "gpu")), list[Card])
    except DeviceError as error:
        return [Missing(_identifier(name), str(error), vendor_of(name).fix)]
    devices = [_describe(name, "gpu", number, device_id=str(number)) for number in range(len(cards))]
    return _checked([_on_card(*pair, number) for number, pair in enumerate(zip(devices, cards, strict=True))])


def _cuda_cards(device: Device) -> list[Card]:
    try:
        return nvidia.cuda_cards()
    except OSError as error:
        raise DeviceError(f"CUDA's driver does not start: {error}") from error


def _on_apple() -> list[Device | Missing]:
    """Core ML has two devices, whether or not this onnxruntime lists them."""
    listed = {_kind(entry): {"index": str(index)} for index, entry in enumerate(plug_ins.entries(COREML))}
    gpu = _on_card(_describe(COREML, "gpu", 0, **listed.get("gpu", {})), Card(APPLE, name="Apple GPU"), 0)
    npu = dataclasses.replace(
        _describe(COREML, "npu", 0, **listed.get("npu", {})),
        id="onnxruntime:coreml.npu",
        name=f"{COREML} on the Neural Engine",
        hardware=hardware.name_npu(APPLE),
        driver=gpu.driver,
    )
    # The system brings Core ML, so there is no library to miss. A virtual machine has no Neural Engine.
    return [gpu, npu] if "npu" in listed or (not listed and platform.machine() == "arm64") else [gpu]


def _software_adapter() -> Device | Missing:
    device = _stand_in(_describe(WEBGPU, "gpu", index="0"), "a software adapter")
    if not _problem(device):
        return device
    return Missing(
        device.id,
        "there is no GPU, and no software Vulkan driver that the plug-in accepts",
        "For a stand-in, install a recent lavapipe (conda-forge's mesa-lavapipe) and name its "
        "lvp_icd.*.json in VK_DRIVER_FILES.",
    )


def _has_simulator() -> bool:
    """The wheel for x86-64 Windows only compiles."""
    library = plug_ins.installed()[QNN].get_qnn_htp_path()
    is_x86_linux = sys.platform == "linux" and platform.machine() == "x86_64"
    return is_x86_linux and os.path.exists(library) and bool(plug_ins.entries(QNN))


def _simulator() -> Device:
    device = _stand_in(_describe(QNN, "npu", index="0"), "Qualcomm's Hexagon simulator")
    return dataclasses.replace(device, on_request=True)


def _stand_in(device: Device, what: str) -> Device:
    version = plug_ins.version(name_of(device))
    return dataclasses.replace(
        device, name=f"{name_of(device)} on {what}", emulated=True, hardware="cpu", driver=version
    )


def _identifier(name: str, number: int = 0) -> str:
    return f"onnxruntime:{short(name)}" + (f".{number}" if number else "")


def _describe(name: str, kind: Kind, number: int = 0, **place: str) -> Device:
    """`place` is the `index` of the provider's entry, or CUDA's `device_id`, if it has either."""
    identifier, vendor = _identifier(name, number), vendor_of(name)
    # Before this method came, a tensor on a WebGPU device could not be read back.
    keeps = name != WEBGPU or hasattr(engine.session_class(), "create_ortvalue_from_shape_and_type")
    return Device(
        identifier,
        kind,
        "onnxruntime",
        name,
        # CUDA and TensorRT share a card's memory.
        space=_identifier(vendor.memory, number) if vendor.memory and keeps else HOST,
        hardware="cpu" if kind == "cpu" else identifier,
        integrated=kind == "npu",
        precisions=("f16",) if kind == "npu" else vendor.precisions,
        engine_version=engine.load().__version__,
        capabilities=tuple(sorted({"execution_provider": name, **place}.items())),
        shapes="open" if kind != "npu" and vendor.takes_open_shapes else "static",
    )


def _on_card(device: Device, seen: Card, twin: int) -> Device:
    identity = hardware.identify_gpu(seen, twin)
    card = identity.card
    plug_in = plug_ins.version(name_of(device))
    return dataclasses.replace(
        device,
        name=f"{name_of(device)} on {card.name}" if card.name else device.name,
        hardware=identity.hardware,
        integrated=bool(card.integrated),
        memory=card.memory,
        driver=", ".join(filter(None, (card.driver, plug_in and f"plug-in {plug_in}"))),
    )


def _kind(entry: Any) -> Kind:
    return entry.device.type.name.lower()


def _card(entry: Any) -> Card:
    metadata = entry.device.metadata
    megabytes = metadata.get("DxgiVideoMemory", "0").partition(" ")[0]
    return Card(
        entry.device.vendor_id,
        entry.device.device_id,
        metadata.get("Description", "").strip(),
        marks_of(metadata.get("pci_bus_id", ""), luid=int(metadata.get("LUID", 0))),
        int(megabytes) << 20 or None,
        integrated={"0": True, "1": False}.get(metadata.get("Discrete")),
    )


def _checked(devices: list[Device]) -> list[Device | Missing]:
    """A provider that is built in is listed even without its libraries. One card shows that for all."""
    if not devices or not (problem := _problem(devices[0])):
        return list(devices)
    name = name_of(devices[0])
    return [Missing(_identifier(name), f"{name} does not start: {problem}", vendor_of(name).fix)]


def _problem(device: Device) -> str | None:
    """Why a device opens no session, tried in a child process, since a bad driver may abort."""
    try:
        # A child is only ever given devices that its parent has tried.
        return None if trials.is_child else trials.ask(_try_opening, device)
    except DeviceError as error:
        return str(error)


def _try_opening(device: Device) -> str | None:
    model = trials.smallest_model()
    if name_of(device) == TENSORRT:
        # With an open shape, it waits for a run before it builds an engine.
        types = {name: ValueType(type.dtype, ("rows", 4)) for name, type in model.types.items()}
        model = dataclasses.replace(model, types=types)
    try:
        with turn_for(device):
            open_job(Job(device, model, Settings()))
    except Exception as error:
        return engine.complaint(error)
    return None
