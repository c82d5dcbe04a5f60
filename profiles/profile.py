"""What devices and models cost, as plain data and as a file. Times are seconds."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, get_args

import msgspec

from trivium.profiles.document import Format
from trivium.profiles.machine import Machine
from trivium.profiles.records import Count, DeviceRecord, SettingsRecord
from trivium.providers.interface import HOST, Device, Settings

OperatorClass = Literal[
    "convolution",
    "depthwise",
    "matmul",
    "quantized",
    "weights",
    "elementwise",
    "chained",
    "transcendental",
    "normalization",
    "reduction",
    "movement",
]
"""`weights` is the reading of weights that are used only once each, as in a matrix times a vector.
`chained` is an elementwise operation that follows another, which some engines fuse."""
OPERATOR_CLASSES: tuple[OperatorClass, ...] = get_args(OperatorClass)
ARITHMETIC_CLASSES = frozenset[OperatorClass]({"convolution", "depthwise", "matmul", "quantized"})
"""Their throughput is in arithmetic operations a second; that of the others is in bytes a second."""


@dataclass(frozen=True)
class CopyCost:
    """Copying in one direction between the host and a device's memory space."""

    latency: float
    bandwidth: float
    """Bytes a second."""


@dataclass(frozen=True)
class DeviceProfile:
    device: Device
    threads: int | None
    """As in `Settings`: `None` is the engine's own choice."""
    launch: float
    """The fixed cost of running a subgraph."""
    upload: CopyCost | None
    """`None` in the host's space. Copies between two other spaces go through the host."""
    download: CopyCost | None
    overhead: float
    """The fixed cost of each operation that is not fused away."""
    throughput: Mapping[OperatorClass, float]
    """Has every class."""
    measured: bool = False


@dataclass(frozen=True)
class RegionTiming:
    """Several operations timed together as one subgraph."""

    device: str
    settings: Settings
    operations: tuple[str, ...]
    seconds: float


@dataclass(frozen=True)
class Winner:
    """The plan that won the race on the profiled machine, and what it was allowed."""

    regions: tuple[RegionTiming, ...]
    tolerance: float
    accuracy: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """The goal, by output and metric, if the plan needs one. The empty name stands for every output."""
    overlap: bool = False


@dataclass(frozen=True)
class ModelProfile:
    """One model at one set of input shapes or, where `shapes` is empty, for any."""

    fingerprint: str
    shapes: Mapping[str, tuple[int, ...]]
    operations: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """Seconds, by device id and operation."""
    refusals: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Reasons, by device id and operation."""
    regions: tuple[RegionTiming, ...] = ()
    winner: Winner | None = None


@dataclass(frozen=True)
class Profile:
    """All that is needed to plan for a machine without being on it."""

    machine: Machine
    devices: tuple[DeviceProfile, ...]
    models: tuple[ModelProfile, ...] = ()
    note: str = ""
    made_up: bool = False
    """Its figures were invented, and every report from it must say so."""

    def model(self, fingerprint: str, shapes: Mapping[str, Sequence[int]]) -> ModelProfile | None:
        own = [each for each in self.models if each.fingerprint == fingerprint]
        return next((x for wanted in (_tuples(shapes), {}) for x in own if _tuples(x.shapes) == wanted), None)

    def dumps(self) -> str:
        return _oldest_format(self).dumps(_to_file(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        _oldest_format(self).save(path, _to_file(self))

    @staticmethod
    def loads(data: bytes | str) -> Profile:
        return _from_file(_FORMAT.loads(data), None)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Profile:
        return _from_file(_FORMAT.load(path), path)


def _tuples(shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(shape) for name, shape in shapes.items()}


# Format version 2. These records are the file: changing one needs a new version, a migration and a fixture.

_Rate = Annotated[float, msgspec.Meta(ge=1)]


class _MachineRecord(msgspec.Struct, frozen=True):
    cpu: str
    cores: Count
    os: str
    architecture: str
    features: tuple[str, ...] = ()


class _CopyRecord(msgspec.Struct, frozen=True):
    latency: float
    bandwidth: _Rate


class _ThroughputRecord(msgspec.Struct, frozen=True):
    convolution: _Rate
    depthwise: _Rate
    matmul: _Rate
    quantized: _Rate
    weights: _Rate
    elementwise: _Rate
    chained: _Rate
    transcendental: _Rate
    normalization: _Rate
    reduction: _Rate
    movement: _Rate


class _CostsRecord(msgspec.Struct, frozen=True, kw_only=True):
    device: DeviceRecord
    measured: bool = False
    threads: Count | None = None
    launch: float
    overhead: float
    upload: _CopyRecord | None = None
    download: _CopyRecord | None = None
    throughput: _ThroughputRecord


class _RegionRecord(msgspec.Struct, frozen=True, kw_only=True):
    device: str
    settings: SettingsRecord = msgspec.field(default_factory=SettingsRecord)
    seconds: float
    operations: tuple[str, ...]


class _WinnerRecord(msgspec.Struct, frozen=True, kw_only=True):
    tolerance: float
    accuracy: dict[str, dict[str, float]] = {}
    overlap: bool = False
    regions: tuple[_RegionRecord, ...]


class _ModelRecord(msgspec.Struct, frozen=True):
    fingerprint: str
    shapes: dict[str, tuple[int, ...]]
    operations: dict[str, dict[str, float]] = {}
    refusals: dict[str, dict[str, str]] = {}
    regions: tuple[_RegionRecord, ...] = ()
    winner: _WinnerRecord | msgspec.UnsetType = msgspec.UNSET


class _File(msgspec.Struct, frozen=True, kw_only=True):
    note: str = ""
    made_up: bool = False
    machine: _MachineRecord
    devices: tuple[_CostsRecord, ...]
    models: tuple[_ModelRecord, ...] = ()


# Version 2 only adds fields that have defaults.
_FORMAT = Format("profile", 2, _File, {1: dict})


def _oldest_format(profile: Profile) -> Format[_File]:
    """A profile that needs nothing of version 2 is written as version 1, which every release opens."""
    is_plain = not any(
        model.winner or any(each.settings.quantisation for each in model.regions) for model in profile.models
    )
    return Format("profile", 1, _File) if is_plain else _FORMAT


def _to_file(profile: Profile) -> _File:
    machine = profile.machine
    devices = tuple(
        _CostsRecord(
            device=DeviceRecord.of(each.device),
            measured=each.measured,
            threads=each.threads,
            launch=each.launch,
            overhead=each.overhead,
            upload=each.upload and _CopyRecord(each.upload.latency, each.upload.bandwidth),
            download=each.download and _CopyRecord(each.download.latency, each.download.bandwidth),
            throughput=_ThroughputRecord(**each.throughput),
        )
        for each in profile.devices
    )
    models = tuple(
        _ModelRecord(
            each.fingerprint,
            _tuples(each.shapes),
            {device: dict(seconds) for device, seconds in each.operations.items()},
            {device: dict(reasons) for device, reasons in each.refusals.items()},
            _region_records(each.regions),
            _winner_record(each.winner) if each.winner else msgspec.UNSET,
        )
        for each in profile.models
    )
    return _File(
        note=profile.note,
        made_up=profile.made_up,
        machine=_MachineRecord(
            machine.cpu, machine.cores, machine.os, machine.architecture, machine.features
        ),
        devices=devices,
        models=models,
    )


def _region_records(regions: Sequence[RegionTiming]) -> tuple[_RegionRecord, ...]:
    return tuple(
        _RegionRecord(
            device=each.device,
            settings=SettingsRecord.of(each.settings),
            seconds=each.seconds,
            operations=each.operations,
        )
        for each in regions
    )


def _winner_record(winner: Winner) -> _WinnerRecord:
    return _WinnerRecord(
        tolerance=winner.tolerance,
        accuracy={output: dict(metrics) for output, metrics in winner.accuracy.items()},
        overlap=winner.overlap,
        regions=_region_records(winner.regions),
    )


def _regions(records: Sequence[_RegionRecord]) -> tuple[RegionTiming, ...]:
    return tuple(RegionTiming(x.device, x.settings.restore(), x.operations, x.seconds) for x in records)


def _winner(record: _WinnerRecord | msgspec.UnsetType) -> Winner | None:
    if record is msgspec.UNSET:
        return None
    return Winner(_regions(record.regions), record.tolerance, record.accuracy, record.overlap)


def _from_file(file: _File, source: str | os.PathLike[str] | None) -> Profile:
    for problem in _contradictions(file):
        raise _FORMAT.error(problem, source)
    devices = tuple(
        DeviceProfile(
            each.device.restore(),
            each.threads,
            each.launch,
            each.upload and CopyCost(each.upload.latency, each.upload.bandwidth),
            each.download and CopyCost(each.download.latency, each.download.bandwidth),
            each.overhead,
            {name: getattr(each.throughput, name) for name in OPERATOR_CLASSES},
            each.measured,
        )
        for each in file.devices
    )
    models = tuple(
        ModelProfile(
            each.fingerprint,
            each.shapes,
            each.operations,
            each.refusals,
            _regions(each.regions),
            _winner(each.winner),
        )
        for each in file.models
    )
    return Profile(Machine(**msgspec.structs.asdict(file.machine)), devices, models, file.note, file.made_up)


def _contradictions(file: _File) -> Iterator[str]:
    if not file.devices:
        yield "field 'devices' is empty. Make the profile again."
    known: dict[str, DeviceRecord] = {}
    for index, costs in enumerate(file.devices):
        device = costs.device
        if device.id in known:
            yield f"field 'devices[{index}].device.id' repeats {device.id!r}. Remove one of the two."
        known[device.id] = device
        for name, copy in (("upload", costs.upload), ("download", costs.download)):
            place = f"devices[{index}].{name}"
            if copy is None and device.space != HOST:
                yield f"field {place!r} is missing, and {device.id} has its own memory space. Add it."
            if copy is not None and device.space == HOST:
                yield f"field {place!r} is set, but {device.id} uses the host's memory. Make it null."
    for index, model in enumerate(file.models):
        mentions = [("operations", device) for device in model.operations]
        mentions += [("refusals", device) for device in model.refusals]
        mentions += [(f"regions[{at}].device", region.device) for at, region in enumerate(model.regions)]
        won = () if model.winner is msgspec.UNSET else model.winner.regions
        mentions += [(f"winner.regions[{at}].device", region.device) for at, region in enumerate(won)]
        for place, device in mentions:
            if device not in known:
                yield f"field 'models[{index}].{place}' names {device!r}; the devices are {', '.join(known)}."
        for at, region in enumerate(model.regions):
            place = f"models[{index}].regions[{at}]"
            if not region.operations or len(set(region.operations)) < len(region.operations):
                yield f"field '{place}.operations' is empty or repeats a name. List each operation once."
