"""Lists, without loading any of them, the files and variables that decide which devices are found."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_VARIABLE = re.compile(
    r"(VK|WGPU|MESA|LP|LVP|GALLIUM|RADV|ANV|AMD|DRI|__NV|__VK|__EGL|CUDA|NVIDIA|HIP|ROCR|ZE|OCL|OV|OPENVINO|ORT"
    r"|ONEDNN|DNNL)_.*|LD_LIBRARY_PATH|LD_PRELOAD|OMP_NUM_THREADS|TRIVIUM_(EMULATE|DISABLE)"
)
_IRRELEVANT = re.compile(r"TELEMETRY|LOG_LEVEL|OVERRIDE_CPU_CAPS")
"""Providers set some of these while they import an engine, which must not change the fingerprint."""
_ENGINE = re.compile(r"onnx|openvino|wgpu|trivium|nvidia|tensorrt|intel|(numpy|ml_dtypes)\b", re.IGNORECASE)
_DRIVER_LIBRARY = re.compile(
    r"lib(vulkan|ze_|npu|OpenCL|igdrcl|cuda|cudnn|nvidia|nvinfer|amdhip|Qnn|openvino)"
)
_LIBRARY_PATH = re.compile(r'"library_path"\s*:\s*"([^"]+)"')


def variables() -> list[tuple[str, str]]:
    """The environment variables that steer an engine or a driver."""
    names = (name for name in os.environ if _VARIABLE.fullmatch(name) and not _IRRELEVANT.search(name))
    return sorted((name, os.environ[name]) for name in names)


def packages() -> Iterator[str]:
    """The installed engines, and each package that declares an entry point for Trivium."""
    for folder in dict.fromkeys(os.path.abspath(entry) for entry in sys.path):
        for name in _names(folder):
            if not name.endswith((".dist-info", ".egg-info")):
                continue
            entry_points = read_text(os.path.join(folder, name, "entry_points.txt"))
            if "[trivium" in entry_points or _ENGINE.match(name):
                # A rebuild may keep its version, and an egg's name holds none.
                record = "RECORD" if name.endswith(".dist-info") else "PKG-INFO"
                yield f"{name} {_stamp(os.path.join(folder, name, record))} {entry_points}"


def linux_drivers(root: Path = Path("/")) -> Iterator[str]:
    """The GPUs and NPUs, whether this process may open them, and their kernel and user-space drivers."""
    for folder in (root / "sys/class/drm", root / "sys/class/accel"):
        for name in _names(folder):
            if "-" not in name:  # card0-HDMI-A-1 is a socket for a monitor
                yield name
                for file in ("uevent", "revision", "driver/module/version", "driver/module/srcversion"):
                    yield read_text(folder / name / "device" / file)
    nodes = [f"dev/{name}" for name in _names(root / "dev") if re.fullmatch(r"nvidia\d+|dxg|kfd", name)]
    nodes += [f"{folder}/{name}" for folder in ("dev/dri", "dev/accel") for name in _names(root / folder)]
    yield from (f"{node} {os.access(root / node, os.R_OK | os.W_OK)}" for node in nodes)
    yield read_text(root / "proc/driver/nvidia/version")
    yield from _names(root / "proc/driver/nvidia/gpus")

    # Package managers rewrite the loader's cache whenever they install or upgrade a library.
    yield _stamp(root / "etc/ld.so.cache")
    machine_folder = f"usr/lib/{os.uname().machine}-linux-gnu"
    system = [root / each for each in (machine_folder, "usr/lib64", "usr/local/lib", "usr/lib/wsl/lib")]
    for folder in (*_split("LD_LIBRARY_PATH"), *system):
        yield from (
            f"{name} {_stamp(folder / name)}" for name in _names(folder) if _DRIVER_LIBRARY.match(name)
        )

    for manifest in _manifests(root):
        text = read_text(manifest)
        library = match[1] if (match := _LIBRARY_PATH.search(text)) else text.strip()
        yield f"{manifest} {text} {_stamp(manifest.parent / library) if '/' in library else ''}"


def read_text(path: str | Path, limit: int = 1 << 16) -> str:
    """The start of a file, or nothing if it is absent or cannot be read."""
    try:
        with open(path, "rb") as file:
            return file.read(limit).decode(errors="replace")
    except OSError:
        return ""


def _manifests(root: Path) -> Iterator[Path]:
    """The files in which the Vulkan and OpenCL loaders look for drivers."""
    home = Path(os.path.expanduser("~"))
    bases = [root / "etc", root / "etc/xdg", root / "usr/share", root / "usr/local/share"]
    bases += [home / ".config", home / ".local/share"]
    bases += _split("XDG_CONFIG_HOME", "XDG_CONFIG_DIRS", "XDG_DATA_HOME", "XDG_DATA_DIRS")
    places = [base / "vulkan/icd.d" for base in bases] + [root / "etc/OpenCL/vendors"]
    places += _split("VK_DRIVER_FILES", "VK_ICD_FILENAMES", "VK_ADD_DRIVER_FILES", "OCL_ICD_VENDORS")
    for place in dict.fromkeys(places):
        yield from [place] if os.path.isfile(place) else (place / name for name in _names(place))


def _split(*names: str) -> list[Path]:
    return [Path(part) for name in names for part in os.environ.get(name, "").split(os.pathsep) if part]


def _names(folder: str | Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _stamp(path: str | Path) -> str:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return "absent"
    # Whole seconds, since container images keep no more.
    return f"{status.st_size}@{int(status.st_mtime)}"
