"""Describes the devices that OpenVINO finds, and how to get those that it does not."""

from __future__ import annotations

import dataclasses
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from trivium.providers import hardware
from trivium.providers.hardware.card import INTEL, Card, marks_of
from trivium.providers.interface import Device, Kind, Missing, Precision
from trivium.providers.openvino import engine

_KINDS: dict[str, Kind] = {"CPU": "cpu", "GPU": "gpu", "NPU": "npu"}
_PRECISIONS: dict[str, Precision] = {"FP32": "f32", "BF16": "bf16", "FP16": "f16"}
_FIXES = {
    (
        "gpu",
        "linux",
    ): "If there is one, install Intel's OpenCL runtime (apt install intel-opencl-icd) and join "
    "the group that owns /dev/dri/renderD128.",
    ("gpu", "win32"): "If there is one, install the current Intel graphics driver.",
    (
        "npu",
        "linux",
    ): "If there is one (Core Ultra), load the intel_vpu module, install the Level Zero loader and "
    "the packages from github.com/intel/linux-npu-driver, and join the group that owns /dev/accel/accel0.",
    ("npu", "win32"): "If there is one (Core Ultra), install the current Intel NPU driver.",
}


def find_devices(emulate: bool) -> list[Device | Missing]:
    if importlib.util.find_spec("openvino") is None:
        fix = "Trivium works without it. For Intel's GPUs and NPUs, and some CPUs' best: pip install openvino"
        return [Missing("openvino", "it is not installed", fix)]
    targets = [name for name in engine.core().available_devices if name.partition(".")[0] in _KINDS]
    found: list[Device | Missing] = []
    for family, kind in _KINDS.items():
        members = [name for name in targets if name.partition(".")[0] == family]
        for index, name in enumerate(members):
            identifier = f"openvino:{kind}" if index == 0 else f"openvino:{kind}.{index}"
            try:
                found.append(_describe(identifier, kind, name, found))
            except RuntimeError as error:
                found.append(Missing(identifier, engine.complaint(error), _fix(kind)))
        if not members:
            found.append(
                Missing(f"openvino:{kind}", f"OpenVINO finds no Intel {family} with a driver", _fix(kind))
            )
    if emulate and "CPU" in targets and not any(isinstance(x, Device) and x.kind == "npu" for x in found):
        found.append(
            Device(
                "openvino:npu",
                "npu",
                "openvino",
                "NPU stand-in on the CPU",
                emulated=True,
                space="openvino:npu",
                integrated=True,
                precisions=("f16",),
                engine_version=engine.load().__version__,
            )
        )
    return found


def _fix(kind: Kind) -> str:
    if kind == "cpu":
        return "Run: pip install --force-reinstall openvino"
    return _FIXES.get(
        (kind, sys.platform), f"OpenVINO drives Intel {kind.upper()}s on Linux and Windows only."
    )


def _describe(identifier: str, kind: Kind, target: str, earlier: list[Device | Missing]) -> Device | Missing:
    def read(name: str, default: Any = "") -> Any:
        return (
            engine.core().get_property(target, name)
            if name in engine.supported_properties(target)
            else default
        )

    name = str(read("FULL_DEVICE_NAME", target)).strip()
    abilities = read("OPTIMIZATION_CAPABILITIES", ())
    precisions: tuple[Precision, ...] = tuple(x for key, x in _PRECISIONS.items() if key in abilities)
    version = engine.load().__version__
    if kind == "cpu":
        return Device(
            identifier, kind, "openvino", name, precisions=precisions or ("f32",), engine_version=version
        )
    if kind == "gpu" and "intel" not in name.lower():
        # The plug-in lists every OpenCL device, but its kernels are written for Intel's.
        return Missing(identifier, f"{name} is not an Intel GPU", "Use it through wgpu.")
    driver = read(f"{kind.upper()}_DRIVER_VERSION"), read("DEVICE_ARCHITECTURE")
    device = Device(
        identifier,
        kind,
        "openvino",
        name,
        space=identifier,
        hardware=hardware.name_npu(INTEL),
        integrated=kind == "npu" or "INTEGRATED" in str(read("DEVICE_TYPE")),
        memory=int(read(f"{kind.upper()}_DEVICE_TOTAL_MEM_SIZE", 0)) or None,
        precisions=("f16",) if kind == "npu" else precisions or ("f32",),
        engine_version=version,
        driver=" ".join(str(x) for x in driver if x),
        capabilities=(("target", target),),
    )
    if kind == "npu":
        return device
    twin = sum(isinstance(each, Device) and each.name == name for each in earlier)
    identity = hardware.identify_gpu(_card(device, read), twin)
    # Of the system's memory, the driver lets an integrated GPU have only a part.
    memory = device.memory if device.integrated else identity.card.memory or device.memory
    return dataclasses.replace(device, hardware=identity.hardware, memory=memory)


def _card(device: Device, read: Callable[..., Any]) -> Card:
    pci = read("DEVICE_PCI_INFO", None)
    marks = marks_of(
        "" if pci is None else f"{pci.domain:x}:{pci.bus:x}:{pci.device:x}",
        bytes.fromhex(str(read("DEVICE_UUID"))),
        int.from_bytes(bytes.fromhex(str(read("DEVICE_LUID"))), "little"),
    )
    return Card(INTEL, int(str(read("GPU_DEVICE_ID", "0")), 16), marks=marks, integrated=device.integrated)
