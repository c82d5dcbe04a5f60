"""Keeps compiled models between processes, where importing one is faster than compiling it."""

from __future__ import annotations

import hashlib
import io
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from trivium.providers.interface import Device, Store
from trivium.providers.openvino import engine

logger = logging.getLogger(__name__)

_KIND = "blobs"
# Raise it when the same subgraph would now be converted differently, such as with other watched outputs.
_VERSION = 1
# A CPU blob holds the weights again, and importing it saves only the graph's transformations. On an EPYC
# that paid once a compile took longer than this rate would need for the weights.
_BYTES_A_SECOND = 100e6
_LEAST_SECONDS = 0.1


class Blobs:
    """The blobs of one device under one set of properties."""

    def __init__(self, device: Device, properties: Mapping[str, Any]) -> None:
        self._device = device
        self._properties = dict(properties)
        self._worthwhile = False

    def weigh(self, compile_seconds: float, weight_bytes: int) -> None:
        """Note what a compile cost. A model that was imported is never stored again."""
        slow = compile_seconds > _LEAST_SECONDS + weight_bytes / _BYTES_A_SECOND
        self._worthwhile = slow or self._device.kind != "cpu"

    def restore(self, store: Store, key: str) -> tuple[Any, np.ndarray | None]:
        """The compiled model, and the memory that must outlive it; or `None` twice."""
        data = store.get(_KIND, self._key(key))
        if data is None:
            return None, None
        # A tensor is imported without another copy, but only a writable array can be shared as one.
        blob = np.frombuffer(data, np.uint8).copy()
        del data
        try:
            tensor = engine.load().Tensor(blob, True)
            return engine.core().import_model(tensor, engine.target(self._device), self._properties), blob
        except RuntimeError as error:
            logger.debug("compiling afresh, since a blob does not import: %s", engine.complaint(error))
            return None, None

    def remember(self, compiled: Any, store: Store, key: str) -> None:
        if not self._worthwhile:
            return
        stream = io.BytesIO()
        try:
            compiled.export_model(stream)
        except (RuntimeError, MemoryError) as error:
            logger.debug("the compiled model cannot be exported: %s", engine.complaint(error))
        else:
            store.put(_KIND, self._key(key), stream.getvalue())

    def _key(self, key: str) -> str:
        identity = (_VERSION, key, self._device, engine.load().__version__, sorted(self._properties.items()))
        return hashlib.sha256(repr(identity).encode()).hexdigest()
