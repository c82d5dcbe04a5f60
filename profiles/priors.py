"""What each sort of device is assumed to cost until it has been measured."""

from __future__ import annotations

from typing import NamedTuple

from trivium.profiles.machine import Machine
from trivium.profiles.profile import ARITHMETIC_CLASSES, CopyCost, DeviceProfile, OperatorClass
from trivium.providers.interface import HOST, Device


class _Prior(NamedTuple):
    launch: float
    overhead: float
    arithmetic: float
    """Operations a second in a large matrix product."""
    memory: float
    """Bytes a second in an elementwise operation."""
    copy: CopyCost


# The first three follow an AMD EPYC with AVX2, for one core. The others are cautious guesses at what
# data sheets promise: nobody has measured them.
_CPU = _Prior(20e-6, 1.5e-6, 30e9, 15e9, CopyCost(5e-6, 8e9))
_STAND_IN = _Prior(300e-6, 30e-6, 5e9, 1e9, CopyCost(100e-6, 3e9))
_LAST_RESORT = _Prior(100e-6, 30e-6, 2e9, 1e9, CopyCost(5e-6, 8e9))
_INTEGRATED_GPU = _Prior(250e-6, 10e-6, 400e9, 40e9, CopyCost(100e-6, 8e9))
_DISCRETE_GPU = _Prior(200e-6, 6e-6, 2000e9, 200e9, CopyCost(100e-6, 6e9))
_NPU = _Prior(500e-6, 5e-6, 1000e9, 20e9, CopyCost(20e-6, 6e9))

_SHARES: dict[OperatorClass, float] = {
    "convolution": 1.0,
    "depthwise": 0.25,
    "matmul": 1.0,
    "quantized": 1.5,
    "weights": 0.6,
    "elementwise": 1.0,
    "chained": 1.5,
    "transcendental": 0.4,
    "normalization": 0.3,
    "reduction": 0.5,
    "movement": 0.5,
}
"""Each class's throughput, as a share of the prior's arithmetic or memory figure."""


def default_profile(device: Device, threads: int | None = None) -> DeviceProfile:
    """A profile from the device's description alone. Stand-ins and the last resort never look attractive."""
    if device.role == "last-resort":
        prior, cores = _LAST_RESORT, 1
    elif device.emulated or device.kind == "cpu":
        prior = _STAND_IN if device.emulated else _CPU
        usable = Machine.current().cores
        cores = min(threads or usable, usable)
    elif device.kind == "gpu":
        prior, cores = _INTEGRATED_GPU if device.integrated else _DISCRETE_GPU, 1
    else:
        prior, cores = _NPU, 1
    # One request does not use many cores well, and memory bandwidth runs out sooner still.
    arithmetic, memory = prior.arithmetic * cores**0.8, prior.memory * cores**0.5
    throughput: dict[OperatorClass, float] = {
        name: share * (arithmetic if name in ARITHMETIC_CLASSES else memory)
        for name, share in _SHARES.items()
    }
    copy = None if device.space == HOST else prior.copy
    return DeviceProfile(device, threads, prior.launch, copy, copy, prior.overhead, throughput)
