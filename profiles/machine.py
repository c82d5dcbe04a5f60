"""Identifies this machine, so that a measurement is reused only where it still holds."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import platform
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from trivium.profiles.environment import linux_drivers, packages, read_text, variables

if TYPE_CHECKING:
    from trivium.profiles.profile import Profile
    from trivium.providers.interface import Device

_FEATURES = frozenset(
    {"avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "avx512_fp16", "amx_bf16", "amx_int8"}
    | {"asimddp", "asimdhp", "bf16", "i8mm", "sve", "sve2", "sme"}
)
_QUOTA_SECONDS = 10.0
"""A container's quota can change while it runs, but reading it costs as much as compiling a tiny graph."""


@dataclass(frozen=True)
class Machine:
    cpu: str
    cores: int
    """The logical cores that this process may use, given its affinity and its container's quota."""
    os: str
    architecture: str
    features: tuple[str, ...] = ()
    """The instruction sets that decide an engine's kernels. Virtual machines share vague CPU names."""

    @classmethod
    def current(cls) -> Machine:
        cpu, features = _processor()
        return cls(cpu, _usable_cores(), platform.system(), platform.machine(), features)

    def __str__(self) -> str:
        cores = "1 core" if self.cores == 1 else f"{self.cores} cores"
        return f"{self.cpu}, {cores}, {self.os} {self.architecture}"


def device_key(device: Device, threads: int | None) -> str:
    """Equal wherever timings and verdicts on this device carry over."""
    machine = Machine.current()
    # Free memory comes and goes, and changes no timing.
    described = dataclasses.replace(device, memory=None)
    return f"{device.id}-{_digest([machine, described, threads or machine.cores])}"


def staleness(profile: Profile, devices: Sequence[Device], threads: int | None) -> list[str]:
    """What differs between a profile and this machine with these devices, as sentences."""
    then, now = profile.machine, Machine.current()
    changes = [
        ("the CPU", then.cpu, now.cpu),
        ("the number of usable cores", then.cores, now.cores),
        ("the operating system", then.os, now.os),
        ("the architecture", then.architecture, now.architecture),
    ]
    if then.cpu == now.cpu:
        changes.append(("the CPU's instruction sets", " ".join(then.features), " ".join(now.features)))
    present = {device.id: device for device in devices}
    absences: list[str] = []
    for measured in profile.devices:
        old, new = measured.device, present.pop(measured.device.id, None)
        if new is None:
            absences.append(f"{old.label} is in the profile, but is not available here.")
            continue
        changes += [
            (f"the hardware of {old.id}", _hardware(old), _hardware(new)),
            (f"the driver of {old.id}", old.driver, new.driver),
            (f"the engine version of {old.id}", old.engine_version, new.engine_version),
        ]
        if old.hardware == "cpu" and (measured.threads or threads):
            counts = (measured.threads or then.cores, threads or now.cores)
            changes.append((f"the thread count of {old.id}", *counts))
    absences += [
        f"{device.label} is available here, but is not in the profile." for device in present.values()
    ]
    return [
        f"{what} changed from {old or 'none'} to {new or 'none'}." for what, old, new in changes if old != new
    ] + absences


def environment_key() -> str | None:
    """A quick fingerprint of the hardware, drivers, engines and providers here. It imports no engine.

    While it stays the same, device discovery would find the same devices. `None` where that cannot be told.
    """
    if sys.platform == "linux":
        drivers = [os.uname().release, *linux_drivers()]
    elif sys.platform == "darwin" and platform.machine() == "arm64":
        # Apple silicon takes no other GPU, and its drivers change only with the system.
        drivers = [os.uname().version, _sysctl("kern.osversion"), _sysctl("hw.model")]
    else:
        return None
    return _digest([Machine.current(), sys.version, drivers, list(packages()), variables()])


def memory_capacity() -> int:
    """The most bytes that this process could ever hold, with swap and within its container's limit."""
    import psutil

    return min([psutil.virtual_memory().total, *_memory_limits(Path("/"))]) + psutil.swap_memory().total


def free_memory() -> int:
    """The bytes that this process can still take. In a container, the system's own figure is the host's."""
    import psutil

    limits = [limit - psutil.Process().memory_info().rss for limit in _memory_limits(Path("/"))]
    return max(0, min([psutil.virtual_memory().available, *limits]))


def _digest(parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, default=dataclasses.astuple).encode())


def _hardware(device: Device) -> str:
    return f"{device.name} (emulated)" if device.emulated else device.name


@cache
def _processor() -> tuple[str, tuple[str, ...]]:
    if sys.platform == "win32":
        import winreg

        key = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        try:
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, key) as opened:
                return str(winreg.QueryValueEx(opened, "ProcessorNameString")[0]).strip(), ()
        except OSError:
            return platform.processor(), ()
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string") or platform.machine(), ()
    # Only the first core's block: the kernel takes long to write them all.
    block = read_text("/proc/cpuinfo", 8192).split("\n\n")[0]
    fields = {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in block.split("\n"))
    }
    arm = [fields[key] for key in ("CPU implementer", "CPU part") if key in fields]
    name = fields.get("model name") or " ".join([platform.machine(), *arm])
    flags = fields.get("flags") or fields.get("Features", "")
    return name, tuple(sorted(_FEATURES.intersection(flags.split())))


def _sysctl(name: str) -> str:
    import ctypes

    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value.decode(errors="replace")


def _usable_cores() -> int:
    if sys.platform == "linux":
        return min([len(os.sched_getaffinity(0)), *_recent_quotas(time.monotonic() // _QUOTA_SECONDS)])
    if sys.platform == "win32":
        import psutil

        return len(psutil.Process().cpu_affinity() or ()) or os.cpu_count() or 1
    return os.cpu_count() or 1


@lru_cache(maxsize=1)
def _recent_quotas(period: float) -> tuple[int, ...]:
    return tuple(_quotas(Path("/")))


def _quotas(root: Path) -> Iterator[int]:
    """The CPU quota, in whole cores, of each control group around this process."""
    for quota, period in _group_limits(root, "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cpu.max"):
        yield math.ceil(quota / period)


def _memory_limits(root: Path) -> Iterator[int]:
    return (limit for (limit,) in _group_limits(root, "memory", ("memory.limit_in_bytes",), "memory.max"))


def _group_limits(root: Path, controller: str, old: Sequence[str], new: str) -> Iterator[list[int]]:
    """The numbers of each control group that sets them: in the `old` files in version 1, else in `new`."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        inner = Path(group.lstrip("/"))
        for level in (inner, *inner.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            words = " ".join(read_text(folder / name) for name in (old if controllers else (new,))).split()
            if len(words) == len(old) and all(word.isdigit() and int(word) for word in words):
                yield [int(word) for word in words]
