"""The saved plan: a file that people may edit, from which a plan is rebuilt without measuring."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import msgspec
import numpy as np

from trivium.graph.errors import DataError
from trivium.partitioner.plan import Plan
from trivium.partitioner.wording import some
from trivium.profiles.document import Format
from trivium.profiles.records import DeviceRecord, Name, SettingsRecord
from trivium.providers.interface import Device, Settings

FORMAT_VERSION = 2

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class SavedSubgraph:
    device: str
    """The id of one of the plan's devices."""
    operations: tuple[str, ...]
    settings: Settings = field(default_factory=Settings)
    predicted: float = 0.0
    """Seconds, where the plan was made."""


@dataclass(frozen=True)
class SavedPlan:
    """It holds no boundaries and no transfers, so an operation is moved by moving its name."""

    fingerprint: str
    """Of the model that it was made for."""
    subgraphs: tuple[SavedSubgraph, ...]
    devices: tuple[Device, ...]
    """As they were described where the plan was made. A subgraph that was added by hand may name another."""
    shapes: Mapping[str, tuple[int, ...]] | None = None
    """The sizes of each input, or `None` if the plan leaves them open."""
    values: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)
    """Small inputs whose values fix a shape."""
    rewrites: Mapping[str, str] = field(default_factory=dict)
    """The equivalent form that replaces an operation, by operation name."""
    tolerance: float | None = None
    overlap: bool = False
    origin: str = ""
    """Where its costs came from, such as "measured"."""
    buckets: tuple[SavedBucket, ...] = ()
    accuracy: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """The goal that it was tuned to, by output and metric. The empty name stands for every output."""
    _comparable_values: object = field(init=False, repr=False)

    def __post_init__(self) -> None:
        # Arrays have no plain equality.
        comparable = {
            name: (str(array.dtype), array.shape, array.tobytes()) for name, array in self.values.items()
        }
        object.__setattr__(self, "_comparable_values", comparable)

    @classmethod
    def of(
        cls,
        plan: Plan,
        *,
        fingerprint: str,
        shapes: Mapping[str, Sequence[int]] | None = None,
        values: Mapping[str, np.ndarray] | None = None,
        rewrites: Mapping[str, str] | None = None,
        tolerance: float | None = None,
        origin: str = "",
        accuracy: Mapping[str, Mapping[str, float]] | None = None,
    ) -> SavedPlan:
        return cls(
            fingerprint,
            tuple(
                SavedSubgraph(each.device.id, each.operations, each.settings, each.predicted)
                for each in plan.subgraphs
            ),
            tuple({each.device.id: each.device for each in plan.subgraphs}.values()),
            None if shapes is None else {name: tuple(map(int, sizes)) for name, sizes in shapes.items()},
            {name: np.array(array) for name, array in (values or {}).items()},
            dict(rewrites or {}),
            tolerance,
            plan.overlap,
            origin,
            accuracy=accuracy or {},
        )

    @property
    def groups(self) -> list[tuple[str, tuple[str, ...], Settings]]:
        """What `from_groups` takes."""
        return [(each.device, each.operations, each.settings) for each in self.subgraphs]

    def with_buckets(self, buckets: Sequence[SavedBucket]) -> SavedPlan:
        """A file describes the devices, the model and the tolerance once for all of its plans."""
        plans = [self, *(bucket.plan for bucket in buckets)]
        devices = tuple({device.id: device for plan in plans for device in plan.devices}.values())
        shared = {"devices": devices, "tolerance": self.tolerance, "origin": self.origin}
        shared["accuracy"] = self.accuracy
        own = tuple(replace(bucket, plan=replace(bucket.plan, **shared)) for bucket in buckets)
        return replace(self, devices=devices, buckets=own)


@dataclass(frozen=True)
class SavedBucket:
    """A further plan, for requests whose work is in a range. If it has shapes, they are padded to those."""

    plan: SavedPlan
    least_work: int = 0
    most_work: int | None = None


class _SubgraphRecord(msgspec.Struct, frozen=True, kw_only=True):
    device: Name
    settings: SettingsRecord = SettingsRecord()
    predicted_seconds: float = 0.0
    operations: tuple[Name, ...]


class _ValueRecord(msgspec.Struct, frozen=True):
    dtype: str
    shape: Annotated[tuple[int, ...], msgspec.Meta(max_length=32)]
    elements: str
    """Separated by spaces. As text they may be negative, infinite or any 64-bit integer."""


class _BucketRecord(msgspec.Struct, frozen=True, kw_only=True):
    shapes: dict[str, tuple[int, ...]] | None = None
    least_work: int = 0
    most_work: int | None = None
    overlap: bool = False
    rewrites: dict[str, Name] = {}
    subgraphs: tuple[_SubgraphRecord, ...]


class _PlanRecord(msgspec.Struct, frozen=True, kw_only=True):
    origin: str = ""
    fingerprint: Name
    tolerance: float | None = None
    accuracy: dict[str, dict[str, float]] | msgspec.UnsetType = msgspec.UNSET
    overlap: bool = False
    shapes: dict[str, tuple[int, ...]] | None = None
    values: dict[str, _ValueRecord] = {}
    rewrites: dict[str, Name] = {}
    subgraphs: tuple[_SubgraphRecord, ...]
    buckets: tuple[_BucketRecord, ...] = ()
    devices: tuple[DeviceRecord, ...] = ()


# Version 2 only adds fields that have defaults.
_FORMAT = Format("plan", FORMAT_VERSION, _PlanRecord, {1: dict})
_ELEMENT_TYPES: Mapping[str, Any] = {
    "bool": {"True": True, "False": False, "true": True, "false": False}.__getitem__,
    **{f"{sign}int{bits}": int for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": float for bits in (16, 32, 64)},
}


def dumps(saved: SavedPlan) -> str:
    """JSON with one operation a line."""
    return _FORMAT.dumps(_record(saved))


def loads(data: bytes | str, source: FilePath | None = None) -> SavedPlan:
    """Any mistake raises `DataError` naming its field, and `source` if that is given."""
    return _restore(_FORMAT.loads(data, source), source)


def save(path: FilePath, saved: SavedPlan) -> None:
    _FORMAT.save(path, _record(saved))


def load(path: FilePath) -> SavedPlan:
    return _restore(_FORMAT.load(path), path)


def _record(saved: SavedPlan) -> _PlanRecord:
    for name, array in saved.values.items():
        if array.dtype.name not in _ELEMENT_TYPES:
            raise DataError(f"a plan cannot hold the {array.dtype} values of {name!r}. Make it a constant.")
    return _PlanRecord(
        origin=saved.origin,
        fingerprint=saved.fingerprint,
        tolerance=saved.tolerance,
        accuracy={output: dict(metrics) for output, metrics in saved.accuracy.items()} or msgspec.UNSET,
        overlap=saved.overlap,
        shapes=None if saved.shapes is None else dict(saved.shapes),
        values={
            name: _ValueRecord(array.dtype.name, array.shape, " ".join(map(str, array.ravel().tolist())))
            for name, array in saved.values.items()
        },
        rewrites=dict(saved.rewrites),
        subgraphs=_subgraph_records(saved),
        buckets=tuple(
            _BucketRecord(
                shapes=None if each.plan.shapes is None else dict(each.plan.shapes),
                least_work=each.least_work,
                most_work=each.most_work,
                overlap=each.plan.overlap,
                rewrites=dict(each.plan.rewrites),
                subgraphs=_subgraph_records(each.plan),
            )
            for each in saved.buckets
        ),
        devices=tuple(DeviceRecord.of(device) for device in saved.devices),
    )


def _subgraph_records(saved: SavedPlan) -> tuple[_SubgraphRecord, ...]:
    return tuple(
        _SubgraphRecord(
            device=each.device,
            settings=SettingsRecord.of(each.settings),
            predicted_seconds=each.predicted,
            operations=each.operations,
        )
        for each in saved.subgraphs
    )


def _restore(record: _PlanRecord, source: FilePath | None) -> SavedPlan:
    devices: dict[str, Device] = {}
    for index, device in enumerate(record.devices):
        if device.id in devices:
            raise _FORMAT.error(f"field 'devices[{index}].id' repeats {device.id!r}. Remove one.", source)
        devices[device.id] = device.restore()

    def restored(placement: _PlanRecord | _BucketRecord, owner: str) -> SavedPlan:
        return SavedPlan(
            record.fingerprint,
            _subgraphs(placement.subgraphs, devices, owner, source),
            tuple(devices.values()),
            placement.shapes,
            rewrites=placement.rewrites,
            tolerance=record.tolerance,
            overlap=placement.overlap,
            origin=record.origin,
            accuracy=record.accuracy or {},
        )

    return replace(
        restored(record, ""),
        values={name: _array(name, value, source) for name, value in record.values.items()},
        buckets=tuple(
            SavedBucket(restored(each, f"buckets[{index}]."), each.least_work, each.most_work)
            for index, each in enumerate(record.buckets)
        ),
    )


def _subgraphs(
    records: Sequence[_SubgraphRecord], devices: Mapping[str, Device], owner: str, source: FilePath | None
) -> tuple[SavedSubgraph, ...]:
    """`owner` comes before the names of these fields."""
    places: dict[str, str] = {}
    for index, subgraph in enumerate(records):
        precision, device = subgraph.settings.precision, devices.get(subgraph.device)
        if precision is not None and device is not None and precision not in device.precisions:
            raise _FORMAT.error(
                f"field '{owner}subgraphs[{index}].settings.precision' is {precision!r}, "
                f"which {device.id} lacks. Use {some(device.precisions)}, or remove the field.",
                source,
            )
        for position, name in enumerate(subgraph.operations):
            place = f"{owner}subgraphs[{index}].operations[{position}]"
            if name in places:
                raise _FORMAT.error(
                    f"operation {name!r} is listed twice, in fields {places[name]!r} and {place!r}. "
                    "Remove one.",
                    source,
                )
            places[name] = place
    return tuple(
        SavedSubgraph(each.device, each.operations, each.settings.restore(), each.predicted_seconds)
        for each in records
    )


def _array(name: str, value: _ValueRecord, source: FilePath | None) -> np.ndarray:
    def mistake(key: str, problem: str) -> DataError:
        return _FORMAT.error(f"field 'values.{name}.{key}' {problem}.", source)

    if value.dtype not in _ELEMENT_TYPES:
        raise mistake("dtype", f"is {value.dtype!r}; expected one of {', '.join(_ELEMENT_TYPES)}")
    words = value.elements.split()
    if len(words) != math.prod(value.shape):
        raise mistake(
            "elements", f"has {len(words)} elements, which do not fill the shape {list(value.shape)}"
        )
    try:
        with np.errstate(over="raise"):
            return np.array(list(map(_ELEMENT_TYPES[value.dtype], words)), value.dtype).reshape(value.shape)
    except (ValueError, KeyError, ArithmeticError):
        raise mistake("elements", f"should hold {value.dtype} values, with spaces between them") from None
