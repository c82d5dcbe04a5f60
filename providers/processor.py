"""Describes this machine's CPU, for the engines that do not."""

import platform
from functools import cache
from pathlib import Path


@cache
def processor_name() -> str:
    return _described("model name") or platform.processor() or platform.machine()


@cache
def saturates_bytes() -> bool:
    """Whether it may add pairs of 8-bit products in 16 bits, as an x86 without VNNI does."""
    return platform.machine().lower() in ("x86_64", "amd64") and "vnni" not in _described("flags")


def _described(field: str) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        with cpuinfo.open(errors="replace") as lines:
            for line in lines:
                if line.startswith(field):
                    return line.partition(":")[2].strip()
    return ""
