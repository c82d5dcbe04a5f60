"""Measures a device's profile by timing small models through its provider."""

from __future__ import annotations

import logging
import math
import statistics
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
from trivium.providers.bound import Bound
from trivium.providers.interface import HOST, Device, Effort, Memory, Settings, Store
from trivium.providers.isolation import trial_compile

logger = logging.getLogger(__name__)

_SECONDS_PER_BURST = 0.01
_LATER_ROUNDS = 3
SECONDS_PER_DEVICE = 6.0
"""No benchmark starts after this."""
_TRIAL_SECONDS = 15.0
"""An accelerator compiles each benchmark in a child process first, in case its driver aborts or hangs."""
_CHAIN = 33
_LARGEST_SCALE = 64


class _Benchmark:
    """A compiled model and its best time so far. The best, since other load only ever adds time."""

    def __init__(self, model: Model, run: Callable[[], object]) -> None:
        self.model, self.run = model, run
        run()
        self.seconds = _time(run)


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
    deadline = time.perf_counter() + SECONDS_PER_DEVICE
    profile = prior = default_profile(device, threads)
    one = _prepare(profile, trivial(1))
    if one:
        # Loading the engine and starting a child process are paid once, and would be without measuring too.
        deadline = time.perf_counter() + SECONDS_PER_DEVICE
    many = one and _prepare(profile, trivial(_CHAIN))
    benchmarks: dict[OperatorClass, _Benchmark] = {}
    skipped: list[OperatorClass] = []
    for operator_class, build in MICROBENCHMARKS.items():
        if time.perf_counter() > deadline:
            logger.info("no time was left to measure %s on %s", operator_class, device.label)
            skipped.append(operator_class)
        elif benchmark := _prepare_scaled(profile, build, one.seconds if one else profile.launch):
            benchmarks[operator_class] = benchmark
    # Clocks ramp up and neighbours come and go, for longer than one timing lasts: so time each again later.
    for benchmark in [one, many, *benchmarks.values()] * _LATER_ROUNDS:
        if benchmark and time.perf_counter() < deadline:
            benchmark.seconds = min(benchmark.seconds, _time(benchmark.run))

    if device.space != HOST and (one or benchmarks):
        upload, download = _copy_costs(registry.provider_of(device).memory(device))
        profile = replace(profile, upload=upload, download=download, measured=True)
    if one and many:
        overhead = min(max(many.seconds - one.seconds, 0.1 * one.seconds) / (_CHAIN - 1), one.seconds / 2)
        profile = replace(profile, launch=one.seconds - overhead, overhead=overhead, measured=True)
    for operator_class, benchmark in benchmarks.items():
        profile = _fit(profile, operator_class, benchmark.model, benchmark.seconds - profile.launch)
    if skipped and benchmarks:
        # A device too slow to finish is unlikely to live up to its priors in the classes that were left.
        ratio = statistics.median(profile.throughput[name] / prior.throughput[name] for name in benchmarks)
        guesses = {name: prior.throughput[name] * min(ratio, 1) for name in skipped}
        profile = replace(profile, throughput={**profile.throughput, **guesses})
    return profile


def _recall(cache: Store | None, key: str) -> Profile | None:
    data = None if cache is None else cache.get("profiles", key)
    try:
        return None if data is None else Profile.loads(data)
    except DataError as error:  # another version of Trivium shares the cache
        logger.info("ignoring a cached profile: %s", error)
        return None


def _prepare_scaled(
    profile: DeviceProfile, build: Callable[[int], Model], launch: float
) -> _Benchmark | None:
    """The benchmark at a size that suits the device: on a fast one it grows until it outlasts the launch."""
    device = profile.device
    scale = 1 if device.emulated or device.role == "last-resort" else 4 if device.kind == "cpu" else 16
    benchmark = _prepare(profile, build(scale))
    while benchmark and benchmark.seconds < 2 * launch and scale < _LARGEST_SCALE:
        scale *= 4
        larger = _prepare(profile, build(scale))
        if larger is None:
            break
        benchmark = larger
    return benchmark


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


def _prepare(profile: DeviceProfile, model: Model) -> _Benchmark | None:
    """Compile the model and put its inputs on the device. `None` if the device refuses it."""
    device = profile.device
    provider, settings = registry.provider_of(device), Settings(threads=profile.threads)
    try:
        if refusals := provider.support(device, model):
            logger.debug("%s refuses a benchmark: %s", device.label, dict(refusals))
            return None
        if failure := trial_compile(device, model, settings, Effort(), seconds=_TRIAL_SECONDS):
            if failure.lost:
                raise DeviceError(f"{device.label} cannot be measured: {failure.reason}")
            logger.info("%s failed a benchmark: %s", device.label, failure.reason)
            return None
        executable = provider.compile(device, model, settings, Effort())
    except UnsupportedError as error:
        logger.debug("%s cannot compile a benchmark: %s", device.label, error)
        return None
    random = np.random.default_rng(0)
    bound = Bound(provider, device, model, executable)
    bound.run([random.random(model.types[name].sizes, np.float32) for name in model.inputs])
    return _Benchmark(model, bound.repeat)


def _copy_costs(memory: Memory) -> tuple[CopyCost, CopyCost]:
    """The upload and the download, each as a line through a tiny copy and a large one."""

    def copy(array: np.ndarray) -> tuple[float, float]:
        buffer = memory.allocate(ValueType.of(array))
        calls = (
            lambda: (memory.upload(array, buffer), memory.synchronize()),
            lambda: memory.download(buffer),
        )
        upload, download = (min(_time(call) for _ in range(1 + _LATER_ROUNDS)) for call in calls)
        return upload, download

    large = np.ones(1 << 20, np.float32)
    upload, download = (
        CopyCost(latency, large.nbytes / max(seconds - latency, 0.1 * seconds))
        for latency, seconds in zip(copy(large[:4]), copy(large), strict=True)
    )
    return upload, download


def _time(call: Callable[[], object]) -> float:
    """The median of a short burst of calls, or one call if it is slow."""
    times: list[float] = []
    while sum(times) < _SECONDS_PER_BURST and len(times) < 100:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return sorted(times)[(len(times) - 1) // 2]
