"""Memory that a parent and its child process both map. It has no name on disk, so a crash leaves nothing."""

from __future__ import annotations

import mmap
import os
import secrets
import sys
import tempfile
import threading
import weakref
from collections import defaultdict

Region = tuple[int, int, int, int]
"""The offset and size of a chunk in the whole, and of the region in that chunk."""

# Each mapping costs a file descriptor, so regions are cut from large chunks. Untouched pages cost nothing.
_CHUNK_BYTES = 64 << 20
_LEAST_BYTES = 4096


class SharedMemory:
    """Either process's view. `address` is an inherited descriptor or, on Windows, the start of a name."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._chunks: dict[int, memoryview] = {}

    def view(self, region: Region) -> memoryview:
        offset, length, start, size = region
        if offset not in self._chunks:
            if sys.platform == "win32":
                chunk = mmap.mmap(-1, length, tagname=f"{self.address}-{offset}")
            else:
                chunk = mmap.mmap(int(self.address), length, offset=offset)
            self._chunks[offset] = memoryview(chunk)
        return self._chunks[offset][start : start + size]


class Pool(SharedMemory):
    """The parent's view, which lends the regions. Their sizes are powers of two, so that they are reused."""

    def __init__(self) -> None:
        self.descriptors = () if sys.platform == "win32" else (_nameless_file(),)
        """For the child to inherit."""
        super().__init__(str(self.descriptors[0]) if self.descriptors else f"trivium-{secrets.token_hex(16)}")
        for descriptor in self.descriptors:
            weakref.finalize(self, os.close, descriptor)
        self._lock = threading.Lock()
        self._spare: defaultdict[int, list[Region]] = defaultdict(list)
        self._offset = self._length = self._used = 0

    def borrow(self, nbytes: int) -> Region:
        """Raises `OSError` if there is no memory."""
        size = max(_LEAST_BYTES, 1 << (nbytes - 1).bit_length())
        with self._lock:
            if self._spare[size]:
                return self._spare[size].pop()
            if self._used + size > self._length:
                self._grow(max(size, _CHUNK_BYTES))
            self._used += size
            return self._offset, self._length, self._used - size, size

    def give_back(self, region: Region) -> None:
        with self._lock:
            self._spare[region[3]].append(region)

    def _grow(self, length: int) -> None:
        offset = self._offset + self._length
        for descriptor in self.descriptors:
            os.ftruncate(descriptor, offset + length)
        self.view((offset, length, 0, 0))
        self._offset, self._length, self._used = offset, length, 0


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        # Not /dev/shm, which has 64 MB in a container, and ends a process that writes beyond that.
        return os.memfd_create("trivium")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
