"""What the compiler may assume about a device, as plain data."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from trivium.providers.interface import Device, Precision

FEATURES = ("timestamp-query", "shader-f16", "subgroup")
"""The optional features that are used where present."""


@dataclass(frozen=True)
class Capabilities:
    """The defaults are WebGPU's minimum limits."""

    software: bool = False
    """Whether shaders run on the CPU, which changes what makes a kernel fast."""
    shared_loads: bool = True
    """Whether lanes that load one address share the work, as on lavapipe 26 but not on lavapipe 22."""
    bindings: int = 8
    binding_bytes: int = 128 << 20
    buffer_bytes: int = 256 << 20
    alignment: int = 256
    workgroup_bytes: int = 16 << 10
    timestamps: bool = False
    subgroups: bool = False
    float16: bool = False
    """Whether products may be computed in float16. A compile keeps this only if its settings ask for it."""

    @property
    def precisions(self) -> tuple[Precision, ...]:
        """A software adapter gains nothing from float16, so it does not offer it."""
        return ("f32", "f16") if self.float16 and not self.software else ("f32",)

    @classmethod
    def measure(
        cls, info: Mapping[str, Any], limits: Mapping[str, int], features: Collection[str]
    ) -> Capabilities:
        software = info["adapter_type"] == "CPU"
        mesa = re.match(r"Mesa (\d+)", info["description"])
        # Shaders address elements with 31 bits.
        largest = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**31 - 4)
        return cls(
            software=software,
            shared_loads=not (software and mesa and int(mesa[1]) < 25),
            bindings=min(limits["max-storage-buffers-per-shader-stage"], 16),
            binding_bytes=largest,
            buffer_bytes=limits["max-buffer-size"],
            alignment=limits["min-storage-buffer-offset-alignment"],
            workgroup_bytes=limits["max-compute-workgroup-storage-size"],
            timestamps="timestamp-query" in features,
            subgroups="subgroup" in features,
            float16="shader-f16" in features,
        )

    @classmethod
    def of(cls, device: Device) -> Capabilities:
        saved = dict(device.capabilities)
        known = [field for field in fields(cls) if field.name in saved]
        return cls(**{field.name: type(field.default)(int(saved[field.name])) for field in known})  # pyright: ignore

    def describe(self) -> tuple[tuple[str, str], ...]:
        return tuple(sorted((name, str(int(value))) for name, value in asdict(self).items()))
