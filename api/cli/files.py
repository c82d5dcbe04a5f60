"""Reads arrays without unpickling, and writes files whole or not at all."""

from __future__ import annotations

import io
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from trivium.graph.errors import DataError
from trivium.profiles.document import write_atomically

_DAMAGE = (
    *(ValueError, TypeError, SyntaxError, TokenError, OverflowError, EOFError, MemoryError),
    *(zipfile.BadZipFile, zlib.error, RuntimeError),
)
"""What numpy and zipfile raise on bytes that they cannot make sense of."""
_SAVE = "Save the inputs with numpy.savez(file, name=array), or one with numpy.save."


def read_arrays(path: Path) -> dict[str, np.ndarray] | np.ndarray:
    """An .npz file's arrays by name, or an .npy file's one array, whatever the file is called."""
    subject = repr(str(path))
    try:
        with open(path, "rb") as opened:
            file = opened if path.is_file() else io.BytesIO(opened.read())
            start = file.read(len(npy.MAGIC_PREFIX))
            file.seek(0)
            if start == npy.MAGIC_PREFIX:
                return _read_array(file, subject)
            if not start.startswith(b"PK"):
                raise DataError(f"{subject} is {'not an .npz or .npy file' if start else 'empty'}. {_SAVE}")
            with zipfile.ZipFile(file) as archive:
                names = [name for name in archive.namelist() if name.endswith(".npy")]
                if archive.namelist() and not names:
                    raise DataError(f"{subject} is a zip archive with no arrays in it. {_SAVE}")
                return {
                    name.removesuffix(".npy"): _read_array(archive.open(name), f"{name!r} in {subject}")
                    for name in names
                }
    except OSError as error:
        raise DataError(f"cannot read {subject}: {error.strerror or error}. Check the path.") from error
    except _DAMAGE as error:
        raise DataError(f"{subject} is damaged or cut short ({error}). Save it again.") from error


def write_arrays(path: Path, values: Mapping[str, Any]) -> None:
    """As an .npz file, under exactly these names; or, where the path says so, as an .npy file."""
    arrays = [pair for name, value in values.items() for pair in flatten(name, value)]
    data = io.BytesIO()
    if path.suffix == ".npy":
        check_single(path, len(arrays))
        npy.write_array(data, _storable(arrays[0][1]), allow_pickle=False)
    else:
        # numpy.savez takes names as keywords, so it cannot write one called `file`.
        with zipfile.ZipFile(data, "w") as archive:
            for name, array in arrays:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, _storable(array), allow_pickle=False)
    write(path, data.getvalue())


def check_single(path: Path, arrays: int) -> None:
    if path.suffix == ".npy" and arrays != 1:
        raise DataError(f"{str(path)!r} can hold one array, but the model gives {arrays}. Name an .npz file.")


def flatten(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    """A sequence becomes `name/0`, `name/1`, …; a map, `name/keys` and `name/values`."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from flatten(f"{name}/{index}", item)
    elif isinstance(value, Mapping):
        yield f"{name}/keys", np.array(list(value))
        yield f"{name}/values", np.array(list(value.values()))
    elif value is not None:
        yield name, np.asarray(value)


def write(path: Path, data: bytes | str) -> None:
    try:
        write_atomically(path, data)
    except OSError as error:
        raise _unwritable(path, error.strerror) from error


def check_writable(path: Path | None, *sources: str | Path | None) -> None:
    """Fail now rather than after long work, and keep a slip from destroying one of the `sources`."""
    if path is None:
        return
    try:
        if path.is_dir():
            raise _unwritable(path, "it is a folder")
        if path.exists() and not os.access(path, os.W_OK):
            raise _unwritable(path, "it is read-only")
        if path.is_file() and any(each and os.path.exists(each) and path.samefile(each) for each in sources):
            raise _unwritable(path, "this command reads it")
        if path.is_file() or not path.exists():
            folder = Path(os.path.realpath(path)).parent
            if not folder.is_dir():
                raise _unwritable(path, f"there is no folder {str(folder)!r}")
            tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise _unwritable(path, error.strerror) from error


def _unwritable(path: Path, cause: str | None) -> DataError:
    return DataError(f"cannot write {str(path)!r}: {cause}. Choose another path.")


def _read_array(file: IO[bytes], subject: str) -> np.ndarray:
    try:
        return npy.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "Object arrays" not in str(error):
            raise
        raise DataError(
            f"{subject} holds pickled Python objects, which are never loaded, since they can run code. "
            "Save numbers as a plain array, and text with dtype=str."
        ) from error


def _storable(array: np.ndarray) -> np.ndarray:
    """Text without pickling, and types that the format lacks, such as bfloat16, widened exactly."""
    if array.dtype == object:
        texts = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in array.flat]
        return np.array(texts, dtype=str).reshape(array.shape)
    if not is_standard(array.dtype):
        return array.astype(np.float32 if "float" in array.dtype.name else np.int8)
    return array


def is_standard(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ == "numpy"
