"""A bounded store on disk for what is slow to learn. Losing it costs time and nothing else."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import platformdirs
import xxhash

from trivium.graph.errors import DataError
from trivium.profiles.document import write_atomically

logger = logging.getLogger(__name__)

DEFAULT_LIMIT = 4 * 10**9

_MAGIC = b"trivium\x01"
"""Its last byte is the format version. A 16-byte checksum of the entry's name and data follows."""
_HEADER = len(_MAGIC) + 16
_KIND = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")
_ENTRY = re.compile(r"[0-9a-f]{32}\.trivium")
_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.trivium\.[0-9a-f]+\.partial")
_ABANDONED_AFTER = 3600 * 10**9
"""Nanoseconds after which a partial file must belong to a writer that was killed."""

_reported: set[Path] = set()
_room: dict[tuple[Path, int], int] = {}
"""By folder and limit, the bytes that this process may write before it measures the folder again."""


class _File(NamedTuple):
    used: int
    size: int
    path: str
    kind: str
    partial: bool


class Cache:
    """Bytes by kind and key, one file each, shared between threads and processes.

    It needs no lock: a file appears whole or not at all, and any file may be removed at any time.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, limit: int | None = None) -> None:
        """`path` defaults to `TRIVIUM_CACHE_DIR`, and `limit`, in bytes, to `TRIVIUM_CACHE_LIMIT`."""
        path = path or os.environ.get("TRIVIUM_CACHE_DIR") or platformdirs.user_cache_dir("trivium", False)
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.limit = _limit_from_environment() if limit is None else limit

    def __repr__(self) -> str:
        return f"Cache({str(self.path)!r}, limit={self.limit})"

    def get(self, kind: str, key: str) -> bytes | None:
        path = self._locate(kind, key)
        try:
            # Unbuffered, so that a large entry is read straight into its result.
            with open(path, "rb", buffering=0) as file:
                header, data = file.read(_HEADER), file.readall()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            logger.debug("cannot read the cache entry %s: %s", path, error)
            return None
        if header != _header(path, data):
            logger.info("the cache entry %s is damaged, and will be rebuilt", path)
            _remove(path)
            return None
        _touch(path)
        return data

    def put(self, kind: str, key: str, data: bytes) -> None:
        """Store an entry if there is room for it and the folder can be written."""
        path = self._locate(kind, key)
        size = _HEADER + len(data)
        if size > self.limit:
            logger.debug("not caching %d bytes of %s: the cache's limit is %d", size, kind, self.limit)
            _remove(path)
            return
        try:
            _write(path, data)
        except OSError as error:
            _remove(path)  # an older value must not outlive the attempt to replace it
            self._report(error)
            return
        room = _room[self.path, self.limit] = _room.get((self.path, self.limit), 0) - size
        if room < 0:
            self._trim()

    def usage(self) -> dict[str, tuple[int, int]]:
        """The number of entries and their bytes, by kind."""
        usage: dict[str, tuple[int, int]] = {}
        for file in self._files():
            if not file.partial:
                entries, size = usage.get(file.kind, (0, 0))
                usage[file.kind] = (entries + 1, size + file.size)
        return dict(sorted(usage.items()))

    def clear(self, kind: str | None = None) -> None:
        """Remove the entries of one kind, or all. Files that are not Trivium's stay."""
        files = [file for file in self._files() if kind in (None, file.kind)]
        stuck = [file.path for file in files if not _remove(file.path)]
        for emptied in {file.kind for file in files}:
            with contextlib.suppress(OSError):  # it holds something else, or a new entry
                (self.path / emptied).rmdir()
        if stuck:
            raise DataError(
                f"cannot remove {len(stuck)} of the cache's files, such as {stuck[0]!r}: they are read-only "
                "or in use. Check the folder's permissions."
            )

    def _locate(self, kind: str, key: str) -> Path:
        if not _KIND.fullmatch(kind):
            raise DataError(
                f"{kind!r} is not a kind of cache entry. Use lower-case letters, digits, - and _."
            )
        name = xxhash.xxh3_128_hexdigest(f"{kind}/{key}".encode(errors="surrogatepass"))
        return self.path / kind / f"{name}.trivium"

    def _files(self) -> Iterator[_File]:
        for folder in _list(self.path):
            if not _KIND.fullmatch(folder.name):
                continue
            for entry in _list(folder.path):
                partial = _PARTIAL.fullmatch(entry.name) is not None
                if partial or _ENTRY.fullmatch(entry.name):
                    with contextlib.suppress(OSError):  # another process removed it meanwhile
                        status = entry.stat(follow_symlinks=False)
                        yield _File(status.st_mtime_ns, status.st_size, entry.path, folder.name, partial)

    def _trim(self) -> None:
        """Remove the least recently used entries, with some slack so that the next write need not."""
        entries: list[_File] = []
        for file in self._files():
            if not file.partial:
                entries.append(file)
            elif time.time_ns() - file.used > _ABANDONED_AFTER:
                _remove(file.path)
        total = sum(entry.size for entry in entries)
        if total > self.limit:
            for entry in sorted(entries)[:-1]:
                if total <= self.limit * 0.9:
                    break
                if _remove(entry.path):
                    total -= entry.size
        # Other processes write too, so each takes only a small share of the room before it looks again.
        _room[self.path, self.limit] = (self.limit - total) // 16

    def _report(self, error: OSError) -> None:
        level = logging.DEBUG if self.path in _reported else logging.WARNING
        _reported.add(self.path)
        message = "cannot write to the cache %s (%s), so work will be repeated. TRIVIUM_CACHE_DIR moves it."
        logger.log(level, message, self.path, error.strerror)


def _header(path: Path, data: bytes) -> bytes:
    checksum = xxhash.xxh3_128(path.name.encode())
    checksum.update(data)
    return _MAGIC + checksum.digest()


def _write(path: Path, data: bytes) -> None:
    # The checksum catches what a power cut leaves, so there is no need to wait for the disk.
    chunks = (_header(path, data), data)
    try:
        write_atomically(path, chunks, durable=False)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, chunks, durable=False)
    _touch(path)


def _touch(path: Path) -> None:
    now = time.time_ns()
    with contextlib.suppress(OSError):  # a read-only cache still serves its entries
        os.utime(path, ns=(now, now))


def _remove(path: str | Path) -> bool:
    """Whether the file is gone."""
    try:
        Path(path).unlink(missing_ok=True)
    except OSError as error:
        logger.debug("cannot remove %s: %s", path, error)
        return False
    return True


def _list(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []


def _limit_from_environment() -> int:
    text = os.environ.get("TRIVIUM_CACHE_LIMIT", "").strip()
    if not text:
        return DEFAULT_LIMIT
    if (limit := parse_size(text)) is None:
        raise DataError(
            f"TRIVIUM_CACHE_LIMIT is {text!r}, which is not a size. Use one such as 500MB or 4GB."
        )
    return limit


def parse_size(text: str) -> int | None:
    """The bytes in a size such as 500MB or 4GiB. `None` if it is not one."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if match is None:
        return None
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
