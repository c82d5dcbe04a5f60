"""Keeps compiled models between processes, where importing one is faster than compiling it."""

from __future__ import annotations

import ctypes
import io
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from trivium.providers.forks import in_engine
from trivium.providers.interface import Device, Store
from trivium.providers.openvino import engine

logger = logging.getLogger(__name__)

_KIND = "blobs"
# Raise it when the same subgraph would now be converted differently, such as with other watched outputs.
_VERSION = 2
# A CPU blob holds the weights again. On an EPYC, importing one took a third as long as converting and
# compiling, and reading it went at about this rate.
_BYTES_A_SECOND = 1e9
_LEAST_SECONDS = 0.03
# A larger blob displaces much else from the cache, or does not fit, so it has to save far more.
_LARGE_BYTES, _LARGE_PENALTY = 1e9, 10


class Blobs:
    """The blobs of one device under one set of properties."""

    def __init__(self, device: Device, properties: Mapping[str, Any]) -> None:
        self._device = device
        self._properties = dict(properties)
        self._worthwhile = False

    def weigh(self, compile_seconds: float, weight_bytes: int) -> None:
        """Note what a compile cost. A model that was imported is never stored again."""
        reading = weight_bytes / _BYTES_A_SECOND * (_LARGE_PENALTY if weight_bytes > _LARGE_BYTES else 1)
        self._worthwhile = compile_seconds > _LEAST_SECONDS + reading or self._device.kind != "cpu"

    def restore(self, store: Store, key: str) -> tuple[Any, bytes | None]:
        """The compiled model, and the memory that must outlive it; or `None` twice."""
        blob = store.get(_KIND, self._key(key))
        if not blob:
            return None, None
        # Only a writable array can be shared as a tensor, though importing never writes: OpenVINO's own
        # cache imports from a read-only mapping.
        address = np.frombuffer(blob, np.uint8).ctypes.data
        shared = np.asarray((ctypes.c_uint8 * len(blob)).from_address(address))
        try:
            tensor = engine.load().Tensor(shared, True)
            with in_engine:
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
        properties = sorted(self._properties.items())
        return repr((_VERSION, key, self._device, engine.load().__version__, properties))
