"""Keeps each submit short, since a driver resets a GPU that one holds too long.

Windows allows about 2 s, and on Metal a few tenths of a second can hang the wait.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trivium.providers.interface import Device
from trivium.providers.wgpu.shader import FIRST_WORKGROUP, Kernel

_LONGEST_SECONDS = 0.1
_INTEGRATED_RATE = 2.5e10
"""Statements a second over all lanes: a cautious estimate for a GPU of 400 GFLOP/s."""
_DISCRETE_RATE = 10 * _INTEGRATED_RATE


def most_work(device: Device) -> float:
    """The `Kernel.work` that one submit may hold. Nothing watches over a software adapter."""
    if device.emulated:
        return math.inf
    return _LONGEST_SECONDS * (_INTEGRATED_RATE if device.integrated else _DISCRETE_RATE)


def pieces(kernel: Kernel, most: float) -> Iterator[Kernel]:
    """Kernels that share out the workgroups of one, each with at most so much work or a single workgroup."""
    start = FIRST_WORKGROUP.format(0)
    if kernel.work <= most or start not in kernel.text:
        yield kernel
        return
    columns, rows, _ = kernel.workgroups
    total = columns * rows
    largest = max(int(most * total // kernel.work), 1)
    size = -(-total // -(-total // largest))  # As many pieces, but even ones.
    size = size // columns * columns or size
    for first in range(0, total, size):
        count = min(size, total - first)
        yield replace(
            kernel,
            text=kernel.text.replace(start, FIRST_WORKGROUP.format(first)),
            workgroups=(min(count, columns), max(count // columns, 1), 1),
            work=kernel.work * count // total,
        )


def group(works: Sequence[int], most: float) -> list[slice]:
    """The runs of dispatches that go into one submit each, given the work of each."""
    starts, work = [0], 0
    for number, own in enumerate(works):
        if work and work + own > most:
            starts.append(number)
            work = 0
        work += own
    return [slice(*ends) for ends in zip(starts, [*starts[1:], len(works)], strict=True)]
