"""Turns work and a device's profile into seconds for each operation. It touches no device and no clock."""

from __future__ import annotations

import math
from collections.abc import Mapping

from trivium.graph.model import Model, Operation
from trivium.profiles.operators import Work, all_work, work
from trivium.profiles.priors import default_profile
from trivium.profiles.profile import ARITHMETIC_CLASSES, DeviceProfile

__all__ = ["Work", "apportion", "default_profile", "estimate", "work"]

_EPILOGUES = frozenset(
    {"Add", "BatchNormalization", "Cast", "Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Mul", "Relu"}
)
"""Engines apply these to the result of a convolution or matrix product while it is still in registers."""
_FUSED_SHARE = 0.1
"""What is left of an operation's cost once it is fused or reduced to a view. It is above zero, so that a
plan has no reason to move such an operation away from its neighbours."""
_CPU_CACHE = 4 << 20
"""Bytes. Profiles are measured on less; what an operation moves beyond it goes at main memory's speed."""


def estimate(model: Model, device_profile: DeviceProfile) -> dict[str, float]:
    """Seconds for each operation inside a subgraph on this device, without the launch and copies."""
    counted, rates, overhead = all_work(model), device_profile.throughput, device_profile.overhead
    share = 1.0 if device_profile.device.role == "last-resort" else _FUSED_SHARE
    cached = _CPU_CACHE if device_profile.device.kind == "cpu" else math.inf

    def moving(nbytes: int, rate: float) -> float:
        if nbytes <= cached:
            return nbytes / rate
        return cached / rate + (nbytes - cached) / min(rate, rates["weights"])

    # A lone elementwise operation also pays for a subgraph's edges, where some devices convert precision.
    streaming = max(rates["elementwise"], rates["weights"])
    outputs = frozenset(model.outputs)
    after_product: set[str] = set()
    after_elementwise: set[str] = set()
    seconds: dict[str, float] = {}
    for operation in model.operations:
        operator_class, arithmetic, nbytes, weight_bytes, steps = counted[operation.name]
        fusing = None
        if operator_class == "free":
            cost = overhead * share
        elif operator_class in ARITHMETIC_CLASSES:
            cost = max(arithmetic / rates[operator_class], weight_bytes / rates["weights"])
            cost += overhead * steps + moving(nbytes - weight_bytes, streaming)
            fusing = after_product
        elif operation.op_type in _EPILOGUES and not after_product.isdisjoint(operation.inputs):
            cost = (overhead + moving(nbytes, streaming)) * share
            # Fusion does not save the reading of a second computed tensor, as in a residual connection.
            if len(operation.reads) > 1 and not weight_bytes and share < 1:
                cost += moving(nbytes, streaming) / 3
            fusing = after_product
        else:
            if operator_class in ("elementwise", "transcendental"):
                fusing = after_elementwise
            if operator_class == "elementwise" and not after_elementwise.isdisjoint(operation.inputs):
                operator_class = "chained"
            cost = overhead + moving(nbytes, rates[operator_class])
        if fusing is not None and _has_one_reader(model, operation, outputs):
            fusing.add(operation.writes[0])
        seconds[operation.name] = cost
    return seconds


def _has_one_reader(model: Model, operation: Operation, outputs: frozenset[str]) -> bool:
    writes = operation.writes
    return len(writes) == 1 and writes[0] not in outputs and len(model.readers.get(writes[0], ())) == 1


def apportion(
    total: float, timers: Mapping[str, float] | None, estimates: Mapping[str, float]
) -> dict[str, float]:
    """Share a region's measured time among the operations in `estimates`, which are in running order.

    An engine's timers set the proportions. They name one operation of each fused group, so an operation
    with no timer joins the neighbour whose timer its estimate explains least, and each group's time is
    split by the estimates. With no timers, the estimates set the proportions.
    """
    timed = {name: timers[name] for name in estimates if timers and timers.get(name, 0) > 0}
    if not timed:
        return _scaled(estimates, total)
    expected = _scaled(estimates, sum(timed.values()))
    unexplained = {name: seconds - expected[name] for name, seconds in timed.items()}
    groups = {name: {name: expected[name]} for name in timed}
    heads, passed = list(timed), 0
    for name in estimates:
        if name in timed:
            passed += 1
            continue
        head = max(heads[max(passed - 1, 0) : passed + 1], key=unexplained.__getitem__)
        unexplained[head] -= expected[name]
        groups[head][name] = expected[name]
    shares: dict[str, float] = {}
    for head, group in groups.items():
        shares |= _scaled(group, timed[head])
    return _scaled({name: shares[name] for name in estimates}, total)


def _scaled(shares: Mapping[str, float], total: float) -> dict[str, float]:
    whole = sum(shares.values())
    return {name: total * (share / whole if whole > 0 else 1 / len(shares)) for name, share in shares.items()}
