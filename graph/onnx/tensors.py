"""Turn a model's stored tensors into checked, read-only arrays, wherever their data lies."""

from __future__ import annotations

import math
import posixpath
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
import onnx.numpy_helper
from onnx import AttributeProto, TensorProto

from trivium.graph import limits
from trivium.graph.errors import ModelError
from trivium.graph.onnx import wire
from trivium.graph.onnx.sources import MAPPED_BYTES, Opened, other_format, read_file
from trivium.graph.onnx.types import DTYPES

PACKED_BITS: dict[int, int] = {
    TensorProto.INT2: 2,
    TensorProto.UINT2: 2,
    TensorProto.INT4: 4,
    TensorProto.UINT4: 4,
    TensorProto.FLOAT4E2M1: 4,
    TensorProto.FLOAT6E2M3: 6,
    TensorProto.FLOAT6E3M2: 6,
}
"""Element types that files pack, while an array gives each element a byte."""

# A mapping holds a file descriptor, of which macOS allows 256, and some exporters write a file per tensor.
_MOST_MAPPINGS = 128
_AGAIN = "Download or export the model again."
_LITERALS = {
    "value_float": ("f", np.float32),
    "value_floats": ("floats", np.float32),
    "value_int": ("i", np.int64),
    "value_ints": ("ints", np.int64),
}


def stored_bytes(data_type: int, count: int) -> int:
    """The length of the raw data of `count` elements."""
    return (count * PACKED_BITS.get(data_type, 8 * DTYPES[data_type].itemsize) + 7) // 8


class TensorReader:
    """Reads the tensors of one model, and opens each file of external data once."""

    def __init__(self, opened: Opened | None = None) -> None:
        self._opened = opened or Opened(onnx.ModelProto())
        self._files: dict[str, np.ndarray] = {}
        self._mappings = 0
        self._expanded_bytes = 0
        if self._opened.data is not None:
            self._files[wire.OWN_FILE] = self._opened.data

    def dense(self, tensor: TensorProto, name: str) -> np.ndarray:
        data_type, shape = tensor.data_type, tuple(tensor.dims[:])
        dtype = DTYPES.get(data_type)
        if dtype is None:
            raise ModelError(f"tensor {name!r} has the unknown element type {data_type}. {_AGAIN}")
        _check_shape(shape, name)
        try:
            if (array := self._opened.initializers.get(name)) is not None:
                if (array.dtype, array.shape) != (dtype, shape):
                    raise ModelError(
                        f"initialiser {name!r} is {dtype}{list(shape)}, but the value that replaces it is "
                        f"{array.dtype}{list(array.shape)}. Give one of the same type and shape."
                    )
            elif data_type == TensorProto.STRING:
                array = np.array([text.decode() for text in tensor.string_data], object).reshape(shape)
            elif tensor.data_location == TensorProto.EXTERNAL:
                size = stored_bytes(data_type, math.prod(shape))
                array = _decode(self._external(tensor, name, size), data_type, shape)
            elif raw := tensor.raw_data:
                array = _decode(raw, data_type, shape)
            else:
                array = onnx.numpy_helper.to_array(tensor)
        except (ValueError, TypeError, OverflowError) as error:
            raise ModelError(
                f"the data of tensor {name!r} does not match its type, {dtype}{list(shape)}: "
                f"{error}. {_AGAIN}"
            ) from error
        array.setflags(write=False)
        return array

    def sparse(self, tensor: onnx.SparseTensorProto, name: str) -> np.ndarray:
        values, indices = self.dense(tensor.values, name), self.dense(tensor.indices, name)
        shape = tuple(tensor.dims)
        _check_shape(shape, name)
        self._expanded_bytes += math.prod(shape) * values.itemsize
        if self._expanded_bytes > limits.COMPUTED_CONSTANT_BYTES:
            raise ModelError(
                f"sparse tensor {name!r} of shape {shape} takes the model's sparse tensors over the limit of "
                f"{limits.COMPUTED_CONSTANT_BYTES // limits.GIB} GiB. Store them as dense external data."
            )
        try:
            array = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
            if indices.dtype.kind != "i" or indices.shape[:1] != values.shape or (indices < 0).any():
                raise ValueError("they do not pair with its values")
            flat = np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices
            array.reshape(-1)[flat] = values
        except (ValueError, IndexError) as error:
            raise ModelError(f"sparse tensor {name!r} has bad indices: {error}. {_AGAIN}") from error
        array.setflags(write=False)
        return array

    def constant(self, node: onnx.NodeProto, name: str) -> np.ndarray:
        """The value of a `Constant` node."""
        attributes = node.attribute
        attribute = attributes[0] if len(attributes) == 1 else AttributeProto()
        key = attribute.name
        if key == "value":
            return self.dense(attribute.t, name)
        if key == "sparse_value":
            return self.sparse(attribute.sparse_tensor, name)
        if key in ("value_string", "value_strings"):
            strings, dims = [attribute.s], []
            if key == "value_strings":
                strings, dims = attribute.strings, [len(attribute.strings)]
            return self.dense(TensorProto(data_type=TensorProto.STRING, dims=dims, string_data=strings), name)
        if key not in _LITERALS:
            raise ModelError(
                f"the Constant node for {name!r} must have exactly one value attribute. {_AGAIN}"
            )
        field, dtype = _LITERALS[key]
        array = np.array(getattr(attribute, field), dtype)
        array.setflags(write=False)
        return array

    def _external(self, tensor: TensorProto, name: str, size: int) -> np.ndarray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or size
        if offset < 0 or length < 0:
            raise ValueError("its external data has a negative offset or length")
        if location not in self._files:
            self._files[location] = self._open(location, name)
        data = self._files[location]
        if offset + length > data.size:
            found = other_format(data)
            raise ModelError(
                f"the external data file {location!r} is too short: it has {data.size:,} bytes, and tensor "
                f"{name!r} ends at byte {offset + length:,}. " + (f"It is {found}" if found else _AGAIN)
            )
        return data[offset : offset + length]

    def _open(self, location: str, name: str) -> np.ndarray:
        model = self._opened.path
        if model is None:
            raise ModelError(
                f"tensor {name!r} is in the external data file {location!r}, which cannot be found for a "
                "model given in memory. Pass the model's path instead."
            )
        if not isinstance(location, str) or not location or "\0" in location:
            raise ModelError(f"tensor {name!r} has external data but no valid file name for it. {_AGAIN}")
        outside = ModelError(
            f"tensor {name!r} has its external data at {location!r}, which is outside the model's folder. "
            "Put the data beside the model, and refer to it by a relative path."
        )
        relative = posixpath.normpath(location.replace("\\", "/"))
        if PureWindowsPath(relative).anchor or relative.split("/")[0] == "..":
            raise outside
        if remote := self._opened.remote:
            remote.beside(relative, model).fetch()
        try:
            folders = _folders(model)
            path = next((folder / relative for folder in folders if (folder / relative).is_file()), None)
            if path is None:
                raise ModelError(
                    f"the external data file {location!r}, which holds tensor {name!r}, is missing from "
                    f"{model.parent}. Copy or download it together with the model."
                )
            path = path.resolve()
            if not any(path.is_relative_to(folder) for folder in (*folders, *_blob_folders(model))):
                raise outside
            data = read_file(path, may_map=self._mappings < _MOST_MAPPINGS)
        except OSError as error:
            raise ModelError(
                f"the external data file {location!r} cannot be read: {error.strerror}. "
                "Check its permissions."
            ) from error
        self._mappings += data.size >= MAPPED_BYTES
        return data


def _folders(model: Path) -> list[Path]:
    """The model's folder; and, if the model is a link, that of its target."""
    return list(dict.fromkeys((model.parent.resolve(), model.resolve().parent)))


def _blob_folders(model: Path) -> list[Path]:
    """Where a model-hub cache keeps the contents of the snapshot that the model is in."""
    return [
        (folder.parent / "blobs").resolve()
        for folder in model.parent.resolve().parents
        if folder.name == "snapshots" and not (folder.parent / "blobs").is_symlink()
    ]


def _check_shape(shape: tuple[int, ...], name: str) -> None:
    if len(shape) > limits.RANK or (shape and min(shape) < 0):
        raise ModelError(f"tensor {name!r} has the impossible shape {shape[: limits.RANK]}. {_AGAIN}")


def _decode(raw: bytes | np.ndarray, data_type: int, shape: tuple[int, ...]) -> np.ndarray:
    expected = stored_bytes(data_type, math.prod(shape))
    if len(raw) != expected:
        raise ValueError(f"it has {len(raw):,} bytes, not {expected:,}")
    if data_type in PACKED_BITS:
        return onnx.numpy_helper.to_array(TensorProto(data_type=data_type, dims=shape, raw_data=bytes(raw)))
    if isinstance(raw, bytes):
        return np.ndarray(shape, DTYPES[data_type], raw)
    return raw.view(DTYPES[data_type]).reshape(shape)
