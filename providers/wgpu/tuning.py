"""Chooses between kernel variants by timing them on the device, and remembers the winners."""

from __future__ import annotations

import hashlib
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from trivium.providers.interface import Effort
from trivium.providers.wgpu.fusion import count
from trivium.providers.wgpu.generation import Pattern
from trivium.providers.wgpu.gpu import Dispatch, Gpu, padded
from trivium.providers.wgpu.ir.node import Refusal, building
from trivium.providers.wgpu.timing import time_together

logger = logging.getLogger(__name__)

_KIND = "wgpu-variants"
_MARGIN = 0.93
"""A rival must take less than this share of the holder's time, in each of several rounds."""
_ROUNDS = 3
_SHORTEST_TIMING = 0.003
_SMALLEST_SHARE = 0.01
"""Of a subgraph's work. Faster variants of anything smaller would not show."""
_SMALLEST_WORK = 1 << 20


@dataclass
class _Contest:
    pattern: Pattern
    key: str
    tried: list[str] = field(default_factory=list)
    """The winner first, and then the variants that have lost."""


def tune(gpu: Gpu, patterns: Sequence[Pattern], effort: Effort) -> None:
    """Set each pattern's choice. A search that runs out of time goes on at the next compile."""
    deadline = time.perf_counter() + effort.tuning_seconds
    total = sum(map(_work, patterns))
    contests = []
    for pattern in sorted(patterns, key=_work, reverse=True):
        if len(pattern.variants) > 1 and _work(pattern) >= _SMALLEST_WORK:
            contests.append(_recall(gpu, pattern, effort))
    contests = [each for each in contests if _work(each.pattern) >= _SMALLEST_SHARE * total]
    longest = 0.0
    # Every pattern's second guess is timed before any pattern's third.
    for rival in range(max((len(each.pattern.variants) for each in contests), default=0)):
        for contest in contests:
            variants, start = contest.pattern.variants, time.perf_counter()
            if start + longest >= deadline:
                return
            if rival < len(variants) and repr(variants[rival]) not in contest.tried:
                _challenge(gpu, contest, rival, deadline)
                if effort.store is not None:
                    effort.store.put(_KIND, contest.key, "\n".join(contest.tried).encode())
                longest = max(longest, time.perf_counter() - start)


def _work(pattern: Pattern) -> int:
    terms = sum(count(node.detail[1]) for node in pattern.stage.reductions())
    return pattern.uses * pattern.stage.size * (8 + (terms if pattern.stage.rows is None else 16))


def _recall(gpu: Gpu, pattern: Pattern, effort: Effort) -> _Contest:
    device = gpu.device
    identity = (device.name, device.driver, device.engine_version, pattern.capabilities, pattern.key)
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    saved = effort.store.get(_KIND, key) if effort.store is not None else None
    names = [repr(variant) for variant in pattern.variants]
    tried = saved.decode().splitlines() if saved else []
    if not tried or tried[0] not in names:
        tried = names[:1]
    pattern.choice = names.index(tried[0])
    return _Contest(pattern, key, tried)


def _challenge(gpu: Gpu, contest: _Contest, rival: int, deadline: float) -> None:
    pattern = contest.pattern
    name = repr(pattern.variants[rival])
    try:
        wins = _is_faster(gpu, _load(gpu, pattern, rival), _load(gpu, pattern, pattern.choice), deadline)
    except Refusal as refusal:
        logger.debug("%s cannot run %s: %s", name, pattern.stage.operation, refusal)
        wins = False
    if wins is None:
        return
    logger.debug(
        "%s %s %s on %s", name, "beats" if wins else "loses to", contest.tried[0], pattern.stage.operation
    )
    contest.tried.insert(0 if wins else len(contest.tried), name)
    if wins:
        pattern.choice = rival


def _load(gpu: Gpu, pattern: Pattern, choice: int) -> list[Dispatch]:
    """A variant's dispatches, on zeroed buffers."""
    with building:
        kernels = pattern.build(choice)
    tensors = {tensor for kernel in kernels for tensor in kernel.tensors}
    buffers = {tensor: gpu.buffer(padded(tensor.nbytes)) for tensor in tensors}
    dispatches = []
    for kernel in kernels:
        pipeline = gpu.pipeline(kernel)
        with gpu.using("timing kernels"):
            group = gpu.bind_group(
                pipeline.layout, ((buffers[t], 0, buffers[t].size) for t in kernel.tensors)
            )
        dispatches.append((pipeline.handle, group, kernel.workgroups))
    return dispatches


def _is_faster(gpu: Gpu, rival: list[Dispatch], holder: list[Dispatch], deadline: float) -> bool | None:
    """`None` if there is no time left to tell."""
    # One workgroup of each compiles the pipelines and clears the buffers.
    time_together(gpu, [(pipeline, group, (1, 1, 1)) for pipeline, group, _ in rival + holder])
    idle = time_together(gpu, ())
    once = max(time_together(gpu, holder) - idle, 1e-6)
    repeats = min(math.ceil(_SHORTEST_TIMING / once), 200)
    if time.perf_counter() + 2 * _ROUNDS * repeats * once > deadline:
        return None
    return all(
        time_together(gpu, rival * repeats) - idle < _MARGIN * (time_together(gpu, holder * repeats) - idle)
        for _ in range(_ROUNDS)
    )
