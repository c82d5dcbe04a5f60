"""Keeps what a vendor's compiler leaves in a folder as one entry of the bounded store."""

from __future__ import annotations

import dataclasses
import io
import logging
import os
import shutil
import tempfile
import weakref
import zipfile
from pathlib import Path

from trivium.graph.errors import DeviceError
from trivium.providers.interface import Device, Settings, Store

logger = logging.getLogger(__name__)

_KIND = "blobs"


class Folder:
    """One session's folder. It lasts as long as the session, since Core ML runs its model from there."""

    def __init__(self, device: Device, settings: Settings) -> None:
        # A cap on memory changes no compiled code.
        self._identity = repr((dataclasses.replace(device, memory=None), settings))
        try:
            self.path = Path(tempfile.mkdtemp(prefix="trivium-"))
        except OSError as error:
            raise DeviceError(f"{device.id} needs a temporary folder: {error}. Set TMPDIR.") from error
        weakref.finalize(self, _remove, self.path, os.getpid())
        self._stored: tuple[str, list[tuple[Path, int, int]]] | None = None

    def restore(self, store: Store, key: str) -> bool:
        data = store.get(_KIND, f"{key} {self._identity}")
        if data is None:
            return False
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                archive.extractall(self.path)
        except OSError as error:
            logger.info("a stored compile cannot be unpacked: %s", error)
            self.clear()
            return False
        self._stored = key, self._listing()
        return True

    def remember(self, store: Store, key: str) -> None:
        listing = self._listing()
        if not listing or self._stored == (key, listing):
            return
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w") as archive:
            for path, _, _ in listing:
                archive.write(path, path.relative_to(self.path))
        store.put(_KIND, f"{key} {self._identity}", data.getvalue())
        self._stored = key, listing

    def clear(self) -> None:
        shutil.rmtree(self.path)
        self.path.mkdir(0o700)
        self._stored = None

    def _listing(self) -> list[tuple[Path, int, int]]:
        files = ((path, path.stat()) for path in sorted(self.path.rglob("*")) if path.is_file())
        return [(path, status.st_size, status.st_mtime_ns) for path, status in files]


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked process leaves it to its parent.
        shutil.rmtree(path, ignore_errors=True)
