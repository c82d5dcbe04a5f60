"""Translates between onnxruntime's execution providers and Trivium's devices."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trivium import context
from trivium.graph.errors import DataError
from trivium.providers.interface import Device

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]
ProviderOptions = Sequence[Mapping[str, Any]]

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


def provider_names(devices: Iterable[Device]) -> list[str]:
    """onnxruntime's names for the accelerators among the devices, and then the CPU's."""
    names = [
        dict(device.capabilities).get("execution_provider")
        or _NAMES.get(device.provider, device.provider) + _SUFFIX
        for device in devices
        if device.kind != "cpu"
    ]
    return list(dict.fromkeys([*names, _CPU]))


def device_names(
    providers: Providers, provider_options: ProviderOptions | None, emulate: bool | None
) -> list[str]:
    """The value of `devices` that allows the hardware which the providers stand for, and the CPU."""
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
            if kind == "cpu" or any(each.kind == kind for each in context.devices(emulate=emulate))
        ]
        if not present:
            message = (
                f"{name} matches no device here, and is left out. `trivium devices` says what is missing."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        if index == 0 and present not in ([], ["cpu"]):
            # onnxruntime would start on this very device, and an answer on the CPU could be far slower.
            own = (each for each in context.devices(emulate=emulate) if not each.on_request)
            selectors += [x.id for x in own if dict(x.capabilities).get("execution_provider") == name][:1]
        selectors += present
    return list(dict.fromkeys([*selectors, "cpu"]))
