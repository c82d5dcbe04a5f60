"""Sends a model through Ray's object store, so that nodes need no shared disk."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from trivium.cluster.runtime import connect
from trivium.graph.custom import CustomOperator
from trivium.graph.errors import DeviceError
from trivium.graph.model import Model
from trivium.graph.onnx.load import load
from trivium.graph.serialize import pack, unpack
from trivium.graph.weights import contiguous, release_pages

if TYPE_CHECKING:
    from trivium.context import ModelSource

_PARCEL_BYTES = 128 << 20
"""Weights go in objects of about this size, so that the sender copies, and Ray spills, a little at a time."""


@dataclass(frozen=True)
class SharedModel:
    """A model in the object store. It lasts as long as the process that shared it."""

    structure: Any
    parcels: tuple[Any, ...] = field(repr=False)
    custom_operators: tuple[CustomOperator, ...] = field(repr=False)

    @classmethod
    def of(cls, model: Model) -> SharedModel:
        import ray
        from ray.exceptions import ObjectStoreFullError, OutOfDiskError

        structure, arrays = pack(model)
        try:
            parcels = tuple(ray.put(parcel) for parcel in _parcels(arrays))
        except (ObjectStoreFullError, OutOfDiskError) as error:
            raise DeviceError(f"the model does not fit in this node's object store: {error}") from error
        return cls(ray.put(structure), parcels, tuple(model.custom_operators.values()))

    def open(self) -> Model:
        """Its weights are views of this node's object store, which all workers of the node share."""
        import ray

        structure, *parcels = ray.get([self.structure, *self.parcels])
        arrays = {name: array for parcel in parcels for name, array in parcel.items()}
        return unpack(structure, arrays, self.custom_operators)


def share(model: ModelSource, custom_operators: Iterable[CustomOperator] = ()) -> SharedModel:
    """Put a model in Ray's object store, for a `Predictor` or a `deployment` on nodes that lack the file."""
    source = opened(model, custom_operators)
    connect()
    return SharedModel.of(source)


def opened(model: ModelSource | SharedModel, custom_operators: Iterable[CustomOperator]) -> Model:
    if isinstance(model, SharedModel):
        return model.open()
    return model if isinstance(model, Model) else load(model, tuple(custom_operators))


def anchored(model: ModelSource | SharedModel) -> ModelSource | SharedModel:
    """The same model for a process with another working directory and home."""
    if isinstance(model, str | os.PathLike) and "://" not in (name := os.fsdecode(model)):
        return os.path.abspath(os.path.expanduser(name))
    return model


def _parcels(arrays: Mapping[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    parcel: dict[str, np.ndarray] = {}
    size = 0
    for position, (name, array) in enumerate(arrays.items(), 1):
        # Ray shares without copying only C-ordered arrays of numpy's own types.
        parcel[name] = contiguous(array).reshape(-1).view(np.uint8)
        size += array.nbytes
        if size >= _PARCEL_BYTES or position == len(arrays):
            yield parcel
            for sent in parcel:
                release_pages(arrays[sent])
            parcel, size = {}, 0
