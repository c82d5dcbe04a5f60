"""Times dispatches on the device."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np
import wgpu

from trivium.graph.model import ValueType
from trivium.providers.wgpu.gpu import USAGE, Dispatch, Gpu, encode
from trivium.providers.wgpu.memory import WgpuBuffer, memory_of

_MOST_QUERIES = 2048


def time_together(gpu: Gpu, dispatches: Sequence[Dispatch]) -> float:
    """Seconds by the host's clock, with one submit and one wait. Encoding is left out."""
    memory_of(gpu).synchronize()
    with gpu.using("timing kernels") as device:
        commands = gpu.commands(lambda encoder: encode(encoder, dispatches))
        start = time.perf_counter()
        device.queue.submit([commands])
    memory_of(gpu).synchronize()
    return time.perf_counter() - start


def time_dispatches(gpu: Gpu, dispatches: Sequence[Dispatch]) -> list[float]:
    """Seconds for each dispatch, as they run once in order."""
    idle = min(time_together(gpu, ()) for _ in range(3))
    if not gpu.capabilities.timestamps:
        return [max(time_together(gpu, [dispatch]) - idle, 1e-6) for dispatch in dispatches]
    # A tick has no standard length, so ticks only share out the time that the host measures.
    total, ticks = max(time_together(gpu, dispatches) - idle, 1e-6), []
    for start in range(0, len(dispatches), _MOST_QUERIES // 2):
        ticks += _count_ticks(gpu, dispatches[start : start + _MOST_QUERIES // 2])
    return [total * each / sum(ticks) for each in ticks]


def _count_ticks(gpu: Gpu, dispatches: Sequence[Dispatch]) -> list[int]:
    type = ValueType(np.dtype(np.int64), (len(dispatches), 2))
    handle = gpu.buffer(type.nbytes, USAGE | wgpu.BufferUsage.QUERY_RESOLVE)
    with gpu.using("timing kernels") as device:
        queries = device.create_query_set(type="timestamp", count=2 * len(dispatches))

        def record(encoder: wgpu.GPUCommandEncoder) -> None:
            for n, dispatch in enumerate(dispatches):
                ends = {"beginning_of_pass_write_index": 2 * n, "end_of_pass_write_index": 2 * n + 1}
                encode(encoder, [dispatch], timestamp_writes={"query_set": queries, **ends})
            encoder.resolve_query_set(queries, 0, 2 * len(dispatches), handle, 0)

        gpu.submit(record)
    stamps = memory_of(gpu).download(WgpuBuffer(gpu, handle, type, shared=False))
    return np.maximum(stamps[:, 1] - stamps[:, 0], 1).tolist()
