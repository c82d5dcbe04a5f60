"""Measures a device's profile by timing small models through its provider."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from trivium.graph.errors import DataError, DeviceError, UnsupportedError
from trivium.graph.model import Model, ValueType
from trivium.profiles.estimate import default_profile, estimate
from trivium.profiles.machine import Machine, device_key, staleness
from trivium.profiles.microbenchmarks import MICROBENCHMARKS, trivial
from trivium.profiles.profile import CopyCost, DeviceProfile, OperatorClass, Profile
from trivium.providers import registry
from trivium.providers.interface import HOST, Device, Effort, HostExecutable, Memory, Settings, Store

logger = logging.getLogger(__name__)

_SECONDS_PER_TIMING = 0.03
_SECONDS_PER_DEVICE = 8.0
"""No benchmark starts after this; the classes that are left keep their priors."""
_CHAIN = 33
_LARGEST_SCALE = 64


def device_profile(device: Device, threads: int | None, cache: Store | None, measure: bool) -> DeviceProfile:
    """The cached profile; else a new one if `measure` allows it; else the priors."""
    key, latest = device_key(device, threads), f"latest {device.id} {device.emulated} {threads}"
    if cached := _recall(cache, key):
        return replace(cached.devices[0], device=device, threads=threads)
    if stale := _recall(cache, latest):
        changes = staleness(stale, [device], threads) or ["its features or limits changed."]
        logger.info("the cached profile of %s is stale: %s", device.label, " Also, ".join(changes))
    if not measure:
        return default_profile(device, threads)
    try:
        profile = measure_device(device, threads)
    except DeviceError as error:
        logger.warning("cannot measure %s, so its costs are assumed: %s", device.label, error)
        return default_profile(device, threads)
    if cache is not None:
        data = Profile(Machine.current(), (profile,)).dumps().encode()
        cache.put("profiles", key, data)
        cache.put("profiles", latest, data)
    return profile


def measure_device(device: Device, threads: int | None = None) -> DeviceProfile:
    """Time the launch, copies and each operator class. What the device refuses keeps its prior."""
    deadline = time.perf_counter() + _SECONDS_PER_DEVICE
    profile = default_profile(device, threads)
    if device.space != HOST:
        upload, download = _copy_costs(registry.provider(device.provider).memory(device))
        profile = replace(profile, upload=upload, download=download, measured=True)
    one, many = _time_model(profile, trivial(1)), _time_model(profile, trivial(_CHAIN))
    if one is not None and many is not None:
        overhead = min(max(many - one, 0.1 * one) / (_CHAIN - 1), one / 2)
        profile = replace(profile, launch=one - overhead, overhead=overhead, measured=True)
    for operator_class in MICROBENCHMARKS:
        if time.perf_counter() > deadline:
            logger.info("no time was left to measure %s on %s", operator_class, device.label)
        else:
            profile = _measure_class(profile, operator_class)
    return profile


def _recall(cache: Store | None, key: str) -> Profile | None:
    data = None if cache is None else cache.get("profiles", key)
    try:
        return None if data is None else Profile.loads(data)
    except DataError as error:  # another version of Trivium shares the cache
        logger.info("ignoring a cached profile: %s", error)
        return None


def _measure_class(profile: DeviceProfile, operator_class: OperatorClass) -> DeviceProfile:
    device = profile.device
    scale = 1 if device.emulated or device.role == "last-resort" else 4 if device.kind == "cpu" else 16
    while True:
        model = MICROBENCHMARKS[operator_class](scale)
        seconds = _time_model(profile, model)
        if seconds is None:
            return profile
        profile = _fit(profile, operator_class, model, seconds - profile.launch)
        # On a fast device, the work must grow until it stands out from the launch.
        if seconds > 2 * profile.launch or scale >= _LARGEST_SCALE:
            return profile
        scale *= 4


def _fit(
    profile: DeviceProfile, operator_class: OperatorClass, model: Model, seconds: float
) -> DeviceProfile:
    """The profile with the throughput at which the model's estimate equals its measured time."""

    def at(rate: float) -> DeviceProfile:
        return replace(profile, throughput={**profile.throughput, operator_class: rate}, measured=True)

    def estimated(rate: float) -> float:
        return sum(estimate(model, at(rate)).values())

    slow, fast = 1e3, 1e18
    # Noise may leave no time for this class once the other costs are paid; that is not infinite speed.
    others = estimated(fast)
    target = others + max(seconds - others, 0.1 * others)
    while fast > slow * 1.001:
        middle = math.sqrt(slow * fast)
        slow, fast = (middle, fast) if estimated(middle) > target else (slow, middle)
    return at(float(f"{fast:.3g}"))


def _time_model(profile: DeviceProfile, model: Model) -> float | None:
    """Seconds for a run with the inputs already on the device, or `None` if the device refuses the model."""
    device = profile.device
    provider = registry.provider(device.provider)
    try:
        if refusals := provider.support(device, model):
            logger.debug("%s refuses a benchmark: %s", device.label, dict(refusals))
            return None
        executable = provider.compile(device, model, Settings(threads=profile.threads), Effort())
    except UnsupportedError as error:
        logger.debug("%s cannot compile a benchmark: %s", device.label, error)
        return None
    random = np.random.default_rng(0)
    arrays = [random.random(model.types[name].sizes, np.float32) for name in model.inputs]
    if isinstance(executable, HostExecutable):
        return _time(lambda: executable.run(arrays))
    memory = provider.memory(device)
    inputs = [memory.allocate(model.types[name]) for name in model.inputs]
    for array, buffer in zip(arrays, inputs, strict=True):
        memory.upload(array, buffer)
    outputs = [memory.allocate(model.types[name]) for name in model.outputs]
    launch = executable.bind(inputs, outputs)
    return _time(lambda: (launch(), memory.synchronize()))


def _copy_costs(memory: Memory) -> tuple[CopyCost, CopyCost]:
    """The upload and the download, each as a line through a tiny copy and a large one."""

    def copy(array: np.ndarray) -> tuple[float, float]:
        buffer = memory.allocate(ValueType.of(array))
        upload = _time(lambda: (memory.upload(array, buffer), memory.synchronize()))
        return upload, _time(lambda: memory.download(buffer))

    large = np.ones(1 << 20, np.float32)
    upload, download = (
        CopyCost(latency, large.nbytes / max(seconds - latency, 0.1 * seconds))
        for latency, seconds in zip(copy(large[:4]), copy(large), strict=True)
    )
    return upload, download


def _time(call: Callable[[], object]) -> float:
    """The lower quartile of repeated calls: other load only ever adds time, and the least is a fluke."""
    call()
    times: list[float] = []
    spent = 0.0
    # A slow call is timed once, and any other at least three times.
    while spent < _SECONDS_PER_TIMING * (8 if len(times) < 3 else 1) and len(times) < 200:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        spent += times[-1]
    return sorted(times)[len(times) // 4]
