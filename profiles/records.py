"""The saved forms of `Device` and `Settings`, which change only with a new format version."""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec

from trivium.graph.quantisation.recipe import Quantisation
from trivium.providers.interface import Device, Settings

MOST_THREADS = 4096
"""More is a mistake, and an engine would try to start them all."""

Count = Annotated[int, msgspec.Meta(ge=1, le=MOST_THREADS)]
Name = Annotated[str, msgspec.Meta(min_length=1)]
_Precision = Literal["f32", "bf16", "f16"]


class DeviceRecord(msgspec.Struct, frozen=True):
    id: Name
    kind: Literal["cpu", "gpu", "npu"]
    provider: Name
    name: str = ""
    emulated: bool = False
    space: Name = "host"
    hardware: str = "cpu"
    integrated: bool = False
    memory: int | None = None
    precisions: Annotated[tuple[_Precision, ...], msgspec.Meta(min_length=1)] = ("f32",)
    role: Literal["engine", "reference", "last-resort"] = "engine"
    engine_version: str = ""
    driver: str = ""
    capabilities: dict[str, str] = {}
    shapes: Literal["open", "static"] | msgspec.UnsetType = msgspec.UNSET

    @classmethod
    def of(cls, device: Device) -> DeviceRecord:
        fields = {name: getattr(device, name) for name in cls.__struct_fields__}
        fields |= {"capabilities": dict(device.capabilities), "shapes": device.shapes or msgspec.UNSET}
        return cls(**fields)

    def restore(self) -> Device:
        fields = msgspec.structs.asdict(self)
        fields |= {"capabilities": tuple(sorted(self.capabilities.items())), "shapes": self.shapes or None}
        return Device(**fields)


class SettingsRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    precision: _Precision | None = None
    threads: Count | None = None
    concurrency: Count = 1
    options: dict[str, str] = {}
    quantisation: Quantisation | None = None

    @classmethod
    def of(cls, settings: Settings) -> SettingsRecord:
        options = dict(settings.options)
        return cls(settings.precision, settings.threads, settings.concurrency, options, settings.quantisation)

    def restore(self) -> Settings:
        options = tuple(sorted(self.options.items()))
        return Settings(self.precision, self.threads, self.concurrency, options, self.quantisation)
