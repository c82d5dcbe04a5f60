"""Open what the caller names as a model, and say what it is if it is not one."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from trivium.graph import limits
from trivium.graph.errors import ModelError
from trivium.graph.onnx import hub, wire
from trivium.graph.weights import map_file

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto

MAPPED_BYTES = 8 * limits.MIB
"""A smaller file is read, which leaves its owner free to overwrite or delete it."""
_SCANNED_BYTES = 1 * limits.MIB

_EXPORT = "Export the model to ONNX first, for example with torch.onnx.export."
_UNPACK = "Unpack it and pass the .onnx file inside."
_FORMATS = (
    (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the real file with `git lfs pull`."),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)",
        "an HTML page",
        "The download probably failed: fetch the raw file again.",
    ),
    (rb"PK\x03\x04.*(\.pkl|\.format_version|byteorder)", "a PyTorch checkpoint", _EXPORT),
    (rb"\x80[\x02-\x05]", "a pickle, such as a PyTorch checkpoint", _EXPORT),
    (rb"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint or an .npz file", _EXPORT),
    (rb".{4}\0{4}\{\s*\"", "a safetensors file, which holds weights but no graph", _EXPORT),
    (rb"GGUF", "a GGUF file", "Use an ONNX export of the model."),
    (rb"\x89HDF", "an HDF5 file, such as a Keras model", "Convert it to ONNX, for example with tf2onnx."),
    (rb".{4}TFL3", "a TensorFlow Lite model", "Convert it to ONNX, for example with tf2onnx."),
    (rb".{4}ORTM", "in onnxruntime's own .ort format", "Pass the .onnx file that it was made from."),
    (rb"\x93NUMPY", "a numpy array", "Pass the .onnx file."),
    (rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar", "an archive", _UNPACK),
    (rb"\s*[\[{]\s*[\"{\[]", "JSON text", "Pass the .onnx file."),
)


@dataclass(frozen=True)
class Opened:
    """A parsed model, and where to find the weights that it refers to."""

    proto: onnx.ModelProto
    """May be the caller's own, so it is never changed."""
    data: np.ndarray | None = None
    """The serialised model, for tensors located in `wire.OWN_FILE`."""
    path: Path | None = None
    remote: hub.HubFile | None = None
    initializers: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Values that take the place of the file's, by name."""
    input_sizes: Mapping[tuple[str, int], int] = field(default_factory=dict)
    """Sizes that take the place of open ones, by input and axis."""
    session_options: tuple[tuple[str, str], ...] = ()
    """Becomes `Model.session_options`."""


def open_source(source: Source | Opened) -> Opened:
    if isinstance(source, Opened):
        return source
    if isinstance(source, onnx.ModelProto):
        if not source.HasField("graph"):
            raise ModelError("the ModelProto is empty: it has no graph. Pass a complete model.")
        return Opened(source)
    if isinstance(source, bytes | bytearray | memoryview):
        data = np.frombuffer(bytes(source), np.uint8)
        return Opened(_parse(data, "the data given"), data)
    if not isinstance(source, str | os.PathLike):
        raise ModelError(
            f"a model cannot be read from a {type(source).__name__}. "
            "Pass a path, an hf:// address, bytes or an onnx.ModelProto."
        )
    name = os.fsdecode(source)
    if re.match(r"https?://", name):
        raise ModelError(f"{name} is a web address. Download the file, or write hf://owner/repository/file.")
    remote = hub.HubFile.parse(name) if name.startswith(hub.SCHEME) else None
    path = remote.fetch() if remote else Path(os.path.expanduser(name)).absolute()
    data = _read(path, name)
    return Opened(_parse(data, name), data, path, remote)


def read_file(path: Path, may_map: bool = True) -> np.ndarray:
    """A file's bytes, read-only: mapped if it is large."""
    if may_map and path.stat().st_size >= MAPPED_BYTES:
        return map_file(path)
    return np.frombuffer(path.read_bytes(), np.uint8)


def other_format(data: np.ndarray) -> str | None:
    """If the bytes are of a known format other than ONNX, what they are and what to do."""
    head = data[:512].tobytes()
    for pattern, what, remedy in _FORMATS:
        if re.match(pattern, head, re.DOTALL):
            return f"{what}. {remedy}"
    return None


def _read(path: Path, name: str) -> np.ndarray:
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            inside = min(path.glob("*.onnx"), default=None) or min(path.glob("onnx/*.onnx"), default=None)
            example = f", such as {inside}" if inside else ""
            raise ModelError(f"{name} is a folder. Pass the path of an .onnx file{example}.")
        if not (stat.S_ISREG(mode) or stat.S_ISFIFO(mode)):
            raise ModelError(f"{name} is a device, not a file. Pass the path of an .onnx file.")
        return read_file(path)
    except FileNotFoundError as error:
        raise ModelError(f"{name} does not exist. Check the path.") from error
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ModelError(f"{name} cannot be read: {cause}. Check the path and its permissions.") from error


def _parse(data: np.ndarray, name: str) -> onnx.ModelProto:
    if not data.size:
        raise ModelError(f"{name} is empty. Download or export the model again.")
    failure = None
    try:
        content = wire.without_weights(data.data) if data.size >= _SCANNED_BYTES else data.tobytes()
        proto = onnx.ModelProto.FromString(content)
        if proto.HasField("graph"):
            return proto
    except DecodeError as error:
        failure = error
    if found := other_format(data):
        raise ModelError(f"{name} is not an ONNX model: it is {found}") from failure
    # Every writer starts with the IR version, which is field 1.
    if data[0] == 0x08:
        raise ModelError(
            f"{name} is truncated or damaged: its {data.size:,} bytes start like an ONNX model but do not "
            "hold a whole one. Download or export it again."
        ) from failure
    raise ModelError(
        f"{name} is not an ONNX model: it starts with {data[:24].tobytes()!r}. Pass an .onnx file."
    ) from failure
