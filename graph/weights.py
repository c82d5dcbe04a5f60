"""Map weight files into memory, give their pages back, and notice when they are overwritten."""

from __future__ import annotations

import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

from trivium.graph.errors import ModelError
from trivium.graph.model import Model

_TILE = 256
_RELEASE_SECONDS = 0.005
"""An engine copies some tens of megabytes in this time."""


class _MappedFile(mmap.mmap):
    path: Path
    status: os.stat_result
    address: int


def map_file(path: Path) -> np.ndarray:
    """The bytes of a file that is not empty, mapped read-only for as long as any view of them lives."""
    with path.open("rb") as file:
        mapping = _MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapping.status = os.fstat(file.fileno())
    data = np.frombuffer(mapping, np.uint8)
    mapping.path = path.resolve()
    mapping.address = byte_bounds(data)[0]
    return data


def contiguous(array: np.ndarray) -> np.ndarray:
    """The array if it is aligned and in C order, and otherwise such a copy."""
    if array.flags.c_contiguous or array.ndim != 2:
        return np.require(array, requirements=["C", "A"])
    # numpy transposes a matrix row by row, which misses the cache on every element of a large one.
    copy = np.empty(array.shape, array.dtype)
    for row in range(0, array.shape[0], _TILE):
        for column in range(0, array.shape[1], _TILE):
            tile = np.s_[row : row + _TILE, column : column + _TILE]
            copy[tile] = array[tile]
    return copy


def release_pages(weights: Model | np.ndarray) -> None:
    """Drop mapped weights from resident memory. They stay valid, and are read again when next touched."""
    if isinstance(weights, Model):
        for mapping in _mappings(weights):
            _release(mapping, 0, len(mapping))
    elif weights.size and (mapping := _mapping(weights)) is not None:
        low, high = byte_bounds(weights)
        _release(mapping, low - mapping.address, high - mapping.address)


@contextmanager
def releasing_pages(model: Model) -> Iterator[None]:
    """Keep dropping mapped weights from memory while an engine copies them, so that none counts twice."""
    mappings, done = _mappings(model), threading.Event()

    def release() -> None:
        finished = False
        while not finished:
            finished = done.wait(_RELEASE_SECONDS)
            for mapping in mappings:
                _release(mapping, 0, len(mapping))

    if not mappings:
        yield
        return
    thread = threading.Thread(target=release, name="trivium-pages", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def check_unchanged(model: Model) -> None:
    """Raise `ModelError` if a file that holds the model's weights was written to since it was loaded.

    A file that was deleted, or replaced by renaming another over it, is fine: the mapping keeps the old one.
    """
    for mapping in _mappings(model):
        if mapping.size() != mapping.status.st_size or _was_modified(mapping):
            raise ModelError(
                f"{mapping.path} was overwritten after the model was loaded, so its weights are gone. "
                "Compile the model again. To update a model in use, write a new file and rename it."
            )


def _was_modified(mapping: _MappedFile) -> bool:
    try:
        now = mapping.path.stat()
    except OSError:
        return False
    return os.path.samestat(now, mapping.status) and now.st_mtime_ns != mapping.status.st_mtime_ns


def _release(mapping: _MappedFile, start: int, stop: int) -> None:
    # Windows has no madvise; it trims file-backed pages by itself.
    if hasattr(mmap, "MADV_DONTNEED"):
        start -= start % mmap.PAGESIZE
        mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)


def _mapping(array: np.ndarray) -> _MappedFile | None:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, _MappedFile) else None


def _mappings(model: Model) -> list[_MappedFile]:
    found = (_mapping(array) for array in model.constants.values())
    return list({id(mapping): mapping for mapping in found if mapping is not None}.values())
