"""Kernels on a device: their pipelines, their weights, and the places of their intermediates."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import wgpu

from trivium.providers.wgpu import submits
from trivium.providers.wgpu.arena import Lifetime, live_peak, place
from trivium.providers.wgpu.gpu import Gpu, Range, padded
from trivium.providers.wgpu.ir.sizes import Numbers, is_open
from trivium.providers.wgpu.ir.tensor import Constant, Source, Tensor
from trivium.providers.wgpu.lowering import Network
from trivium.providers.wgpu.memory import WgpuBuffer, memory_of
from trivium.providers.wgpu.shader import Kernel, is_writable

_UNIFORM_WORDS = 64
"""Every device can bind a uniform buffer at a multiple of so many words."""


class Arena:
    """The buffers that hold intermediates. Compiles of one subgraph share them, since one runs at a time."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.buffers: list[Any] = []
        self.version = 0
        """Changes when a buffer is replaced, after which nothing that was bound to it may be submitted."""

    def reserve(self, sizes: Sequence[int]) -> None:
        for number, size in enumerate(sizes):
            if number == len(self.buffers):
                self.buffers.append(self._gpu.buffer(size))
            elif self.buffers[number].size < size:
                previous, self.buffers[number] = self.buffers[number], self._gpu.buffer(size)
                self.version += 1
                previous.destroy()  # Idle launches would otherwise keep it alive.


@dataclass(frozen=True, eq=False)
class Sized:
    """All that depends on the shapes of a request."""

    loaded: Loaded
    output_shapes: Sequence[tuple[int, ...]]
    needs: Sequence[int]
    """The bytes of each intermediate."""
    uniform: np.ndarray
    """The open sizes, as the kernels read them."""
    submits: Sequence[Sequence[tuple[int, Any, tuple[int, int, int]]]]
    """For each dispatch of each submit: the number of its kernel, a pipeline's handle, and its workgroups."""


class Loaded:
    """The caller holds the device for `prepare` and `bind`."""

    def __init__(
        self, gpu: Gpu, kernels: Sequence[Kernel], network: Network, arena: Arena, *, reuse: bool
    ) -> None:
        self._gpu, self._arena = gpu, arena
        self.errors, self._output_shapes = network.errors, network.output_shapes
        # A tensor's definition leads back to the host's copy of the weights, so only its outline is kept.
        outlines = {tensor: _outline(tensor) for kernel in kernels for tensor in kernel.tensors}
        self.kernels = [replace(each, tensors=tuple(outlines[t] for t in each.tensors)) for each in kernels]
        boundary = enumerate((*network.inputs, *network.outputs))
        self._places: dict[Tensor, Range | int] = {outlines[t]: n for n, t in boundary if t in outlines}
        """A number stands for that buffer of the inputs followed by the outputs."""
        for tensor, outline in outlines.items():
            if isinstance(tensor, Constant):
                buffer = memory_of(gpu).weight(tensor)
                self._places[outline] = (buffer, 0, buffer.size)
        self._lifetimes: dict[Tensor, Lifetime] = {}
        for step, kernel in enumerate(self.kernels):
            for tensor in kernel.tensors:
                if tensor not in self._places:
                    first = self._lifetimes[tensor].first if tensor in self._lifetimes else step
                    self._lifetimes[tensor] = Lifetime(0, first, step if reuse else len(kernels))
        self._pipelines = [gpu.pipeline(kernel) for kernel in self.kernels]
        self._lay_out_uniform()
        self._groups: list[Any] = []
        """Each kernel's bind group, if it is the same for every launch."""
        self._prepared: weakref.ref[Sized] | None = None
        self._arena_version = -1
        self.version = 0
        """Changes when intermediates move, after which launches must bind again."""
        self.arena_bytes = 0
        """The memory that all intermediates take."""

    @property
    def live_bytes(self) -> int:
        """The largest sum of intermediates that are alive together."""
        return live_peak(self._lifetimes)

    def sized(self, numbers: Numbers) -> Sized:
        uniform = np.zeros(self._uniform_words, np.uint32)
        uniform[self._uniform_slots] = np.array([*map(_bits, map(numbers, self._sizes))])[self._size_numbers]
        return Sized(
            self,
            [tuple(map(numbers, shape)) for shape in self._output_shapes],
            [numbers(tensor.nbytes) for tensor in self._lifetimes],
            uniform,
            self._submits(numbers),
        )

    def prepare(self, sized: Sized) -> None:
        """Make room for a request's intermediates, and give the kernels its sizes."""
        lives, is_new = self._lifetimes.values(), not self._prepared or self._prepared() is not sized
        if self._arena_version != self._arena.version or (
            is_new and any(n > life.nbytes for n, life in zip(sized.needs, lives, strict=True))
        ):
            self._place(sized.needs)
        if is_new and self._uniform is not None:
            memory_of(self._gpu).write(sized.uniform, self._uniform, 0)
        self._prepared = weakref.ref(sized)

    def bind(self, buffers: Sequence[WgpuBuffer]) -> list[Any]:
        """Each kernel's bind group, given the inputs followed by the outputs."""
        return [group or self._bind_group(number, buffers) for number, group in enumerate(self._groups)]

    def _place(self, needs: Sequence[int]) -> None:
        gpu, limits, lifetimes = self._gpu, self._gpu.capabilities, {}
        for (tensor, life), need in zip(self._lifetimes.items(), needs, strict=True):
            room = gpu.with_room(need) if is_open(tensor.size) else padded(need)
            lifetimes[tensor] = replace(life, nbytes=max(life.nbytes, room))
        layout = place(lifetimes, max(limits.alignment, 64), limits.buffer_bytes)
        self._arena.reserve(layout.sizes)
        for tensor, (number, offset) in layout.places.items():
            self._places[tensor] = (self._arena.buffers[number], offset, lifetimes[tensor].nbytes)
        self._groups = [
            None
            if any(isinstance(self._places[each], int) for each in kernel.tensors)
            else self._bind_group(n, ())
            for n, kernel in enumerate(self.kernels)
        ]
        self._lifetimes, self.arena_bytes = lifetimes, sum(layout.sizes)
        self._arena_version, self.version = self._arena.version, self.version + 1

    def _bind_group(self, number: int, buffers: Sequence[WgpuBuffer]) -> Any:
        kernel = self.kernels[number]
        places = (self._places[tensor] for tensor in kernel.tensors)
        ranges = [(buffers[n].handle, 0, buffers[n].size) if isinstance(n, int) else n for n in places]
        if kernel.sizes:
            ranges.append(
                (self._uniform, 4 * self._uniform_starts[kernel.sizes], -(-len(kernel.sizes) // 4) * 16)
            )
        return self._gpu.bind_group(self._pipelines[number].layout, ranges)

    def _lay_out_uniform(self) -> None:
        """Each kernel has its own list of sizes, so that its text does not depend on the other kernels."""
        self._uniform_starts: dict[tuple[float, ...], int] = {}
        self._sizes: dict[float, int] = {}
        self._uniform_words, slots, numbers = 0, [], []
        for sizes in dict.fromkeys(kernel.sizes for kernel in self.kernels):
            self._uniform_starts[sizes] = start = self._uniform_words
            self._uniform_words += -(-len(sizes) // _UNIFORM_WORDS) * _UNIFORM_WORDS
            slots += range(start, start + len(sizes))
            numbers += (self._sizes.setdefault(size, len(self._sizes)) for size in sizes)
        self._uniform_slots, self._size_numbers = np.array(slots, int), np.array(numbers, int)
        usage = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        self._uniform = self._gpu.buffer(4 * self._uniform_words, usage) if slots else None

    def _submits(self, numbers: Numbers) -> list[list[tuple[int, Any, tuple[int, int, int]]]]:
        most, dispatches, works = submits.most_work(self._gpu.device), [], []
        for number, kernel in enumerate(self.kernels):
            (x, y, z), work = map(numbers, kernel.workgroups), numbers(kernel.work)
            if work <= most:
                dispatches.append((number, self._pipelines[number].handle, (x, y, z)))
                works.append(work)
                continue
            for piece in submits.pieces(replace(kernel, workgroups=(x, y, z), work=work), most):
                dispatches.append((number, self._gpu.pipeline(piece).handle, piece.workgroups))
                works.append(piece.work)
        return [dispatches[each] for each in submits.group(works, most)]


def _outline(tensor: Tensor) -> Tensor:
    return (Tensor if is_writable(tensor) else Source)(tensor.shape, tensor.dtype)


def _bits(number: float) -> int:
    return int(np.float32(number).view(np.uint32)) if isinstance(number, float) else number % 2**32
