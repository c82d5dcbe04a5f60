"""Checks and times devices in this process.

Each piece of work is first reported as unfinished and then again with its outcome, so that a driver which
takes the process down leaves the name of what it was doing.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from trivium.graph.errors import TriviumError
from trivium.graph.passes.fold import fold
from trivium.providers import registry
from trivium.providers.bound import Bound
from trivium.providers.interface import Device, Effort, Settings
from trivium.providers.onnxruntime.options import AS_WRITTEN
from trivium.selftest import cases, networks
from trivium.selftest.builder import Network
from trivium.selftest.findings import Finding
from trivium.tuner import policy, timing
from trivium.tuner.budget import Budget
from trivium.tuner.verify import accuracy

NETWORKS: dict[str, Callable[[], Network]] = {
    "encoder": networks.encoder,
    "4-bit decoder": networks.decoder,
    "ResNet-50": networks.resnet,
}
_TIMING_SECONDS = 4.0
_LONG_ENOUGH_SECONDS = 0.01
"""A rate is taken at the first size that lasts this long, where the cost of a launch no longer shows."""
_MATMUL_SIZES = (256, 512, 1024, 2048, 4096)
_VECTOR_SIZES = (1 << 22, 1 << 25)
"""Three of the first outgrow a CPU's cache, and one of the last fills WebGPU's smallest binding."""


class _Trial:
    """A network, with the answer that the model as written gives."""

    def __init__(self, network: Network) -> None:
        self.model = fold(network.model)
        self.arrays = [network.inputs[name] for name in self.model.inputs]
        (reference,) = (d for d in registry.discover(False, ["onnxruntime"]).devices if d.role == "reference")
        self._expected = self._bind(reference, AS_WRITTEN).run(self.arrays)

    def judge(self, finding: Finding, device: Device, settings: Settings) -> tuple[Finding, Bound | None]:
        """The finding with its outcome, and the compiled network if it ran."""
        try:
            if refusals := registry.provider_of(device).support(device, self.model):
                name, reason = next(iter(refusals.items()))
                return replace(finding, outcome="refused", detail=f"{name}: {reason}"), None
            bound = self._bind(device, settings)
            error = max(map(accuracy.error, bound.run(self.arrays), self._expected))
        except TriviumError as fault:
            return replace(finding, outcome="failed", detail=str(fault)), None
        is_full = (settings.precision or device.precisions[0]) == "f32"
        if error <= (policy.FULL_TOLERANCE if is_full else policy.HALF_TOLERANCE):
            return replace(finding, outcome="passed", error=error), bound
        return replace(finding, outcome="failed", error=error, detail=f"it {accuracy.describe(error)}"), bound

    def _bind(self, device: Device, settings: Settings) -> Bound:
        provider = registry.provider_of(device)
        return Bound(provider, device, self.model, provider.compile(device, self.model, settings, Effort()))


def examine_device(device: Device) -> Iterator[Finding]:
    """Its operators, its kernel variants and its rates."""
    for name, case, settings in _checks(device):
        yield (started := Finding("check", name, device.label, "unfinished"))
        yield _Trial(case()).judge(started, device, settings)[0]
    if device.role == "last-resort":
        return
    for precision in device.precisions:
        yield (started := Finding("rate", f"matmul in {precision}", device.label, "unfinished"))
        yield _rate(started, device, Settings(precision), networks.matmul, _MATMUL_SIZES, lambda n: 2 * n**3)
    yield (started := Finding("rate", "memory bandwidth", device.label, "unfinished"))
    yield _rate(started, device, Settings(), networks.addition, _VECTOR_SIZES, lambda n: 12 * n)


def time_network(name: str, devices: Sequence[Device]) -> Iterator[Finding]:
    """Whole requests, copies included, with the devices taking turns."""
    trial, ready = _Trial(NETWORKS[name]()), {}
    for device in devices:
        yield (started := Finding("network", name, device.label, "unfinished"))
        finding, bound = trial.judge(started, device, Settings())
        yield finding
        if bound is not None:
            ready[finding] = timing.one_at_a_time(partial(bound.run, trial.arrays))
    if ready:
        timings = _rounds(list(ready.values()), _TIMING_SECONDS)
        for finding, times in zip(ready, timings, strict=True):
            yield replace(finding, seconds=times.median, spread=times.spread)


def _rounds(turns: Sequence[timing.Turn], seconds: float) -> list[timing.Timing]:
    return Budget(seconds).spend(timing.paired(turns, seconds, "timing", least_rounds=3, drop_losers=False))


def _checks(device: Device) -> Iterator[tuple[str, cases.Case, Settings]]:
    for name, case in cases.OPERATORS.items():
        yield name, case, Settings()
    for precision in device.precisions[1:]:
        for name, case in cases.LAYERS["product"].items():
            yield f"{name} in {precision}", case, Settings(precision)
    if device.provider == "wgpu":
        from trivium.providers.wgpu.capabilities import Capabilities
        from trivium.providers.wgpu.kernels.variants import catalogue

        for kind, variants in catalogue(Capabilities.of(device)).items():
            for variant in map(repr, variants):
                for name, case in cases.LAYERS[kind].items():
                    yield f"{name} by {variant}", case, Settings(options=(("kernel", variant),))


def _rate(
    started: Finding,
    device: Device,
    settings: Settings,
    build: Callable[[int], Network],
    sizes: Sequence[int],
    work: Callable[[int], int],
) -> Finding:
    """With the inputs already on the device, at the first size that is long enough to time."""
    finding = started
    for size in sizes:
        trial = _Trial(build(size))
        finding, bound = trial.judge(started, device, settings)
        if bound is None or finding.outcome != "passed":
            break
        seconds = _seconds_on_device(bound)
        finding = replace(finding, seconds=seconds, rate=work(size) / seconds, detail=f"size {size:,}")
        if seconds >= _LONG_ENOUGH_SECONDS:
            break
    return finding


def _seconds_on_device(bound: Bound) -> float:
    """Launches go back to back, so that the wait for the last is a small part of the time."""
    start = time.perf_counter()
    bound.repeat()
    times = min(max(int(_LONG_ENOUGH_SECONDS / (time.perf_counter() - start)), 1), 50)
    (measured,) = _rounds([timing.one_at_a_time(partial(bound.repeat, times))], 0)
    return measured.median / times
