"""A compiled subgraph on a device: its weights, its arena, and launches that only encode and submit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import wgpu

from trivium.graph.errors import DataError
from trivium.graph.model import ValueType
from trivium.providers.interface import DeviceExecutable, Launch
from trivium.providers.wgpu import native, submits
from trivium.providers.wgpu.arena import Lifetime, live_peak, place
from trivium.providers.wgpu.gpu import Dispatch, Gpu, Pipeline, Range, encode, padded
from trivium.providers.wgpu.ir.node import UINT32
from trivium.providers.wgpu.ir.tensor import Constant, Tensor
from trivium.providers.wgpu.lowering import Network
from trivium.providers.wgpu.memory import Checks, WgpuBuffer, memory_of
from trivium.providers.wgpu.shader import Kernel


@dataclass(frozen=True)
class _Step:
    pipeline: Pipeline
    workgroups: tuple[int, int, int]
    bindings: tuple[Range | int, ...]
    """A number stands for that buffer of the inputs followed by the outputs."""
    group: Any
    """The bind group, if it is the same for every launch."""


class WgpuExecutable(DeviceExecutable):
    """Launches share the arena. That is safe, since each holds the device while it submits."""

    def __init__(
        self,
        gpu: Gpu,
        kernels: Sequence[Kernel],
        network: Network,
        input_types: Sequence[ValueType],
        output_types: Sequence[ValueType],
        *,
        reuse: bool = True,
    ) -> None:
        self._gpu, self._types = gpu, (tuple(input_types), tuple(output_types))
        self._memory = memory_of(gpu)
        self._errors = network.errors
        most = submits.most_work(gpu.device)
        kernels = [piece for kernel in kernels for piece in submits.pieces(kernel, most)]
        self._submits = submits.group(kernels, most)
        self.kernel_names = tuple(kernel.name for kernel in kernels)
        self.operations = tuple(kernel.operation for kernel in kernels)
        """The operation that each dispatch is accounted to."""
        boundary = (*network.inputs, *network.outputs)
        places: dict[Tensor, Range | int] = {tensor: number for number, tensor in enumerate(boundary)}
        lifetimes: dict[Tensor, Lifetime] = {}
        weights: dict[Constant, None] = {}
        for step, kernel in enumerate(kernels):
            for tensor in kernel.tensors:
                if isinstance(tensor, Constant):
                    weights[tensor] = None
                elif tensor not in places:
                    first = lifetimes[tensor].first if tensor in lifetimes else step
                    lifetimes[tensor] = Lifetime(_nbytes(tensor), first, step if reuse else len(kernels))
        limits = gpu.capabilities
        layout = place(lifetimes, max(limits.alignment, 64), limits.buffer_bytes)
        self.arena_bytes = sum(layout.sizes)
        """The memory that all intermediates take."""
        self.live_bytes = live_peak(lifetimes)
        """The largest sum of intermediates that are alive together."""
        arenas = [gpu.buffer(size) for size in layout.sizes]
        for tensor, (number, offset) in layout.places.items():
            places[tensor] = (arenas[number], offset, _nbytes(tensor))
        for tensor in weights:
            buffer = self._memory.weight(tensor)
            places[tensor] = (buffer, 0, buffer.size)
        self._steps = [self._prepare(kernel, places) for kernel in kernels]

    def _prepare(self, kernel: Kernel, places: dict[Tensor, Range | int]) -> _Step:
        pipeline = self._gpu.pipeline(kernel)
        bindings = tuple(places[tensor] for tensor in kernel.tensors)
        ranges = [each for each in bindings if not isinstance(each, int)]
        with self._gpu.using(f"binding {kernel.name}"):
            group = self._gpu.bind_group(pipeline.layout, ranges) if len(ranges) == len(bindings) else None
        return _Step(pipeline, kernel.workgroups, bindings, group)

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> WgpuLaunch:
        buffers = [self._memory.own(buffer) for buffer in (*inputs, *outputs)]
        for role, given, expected in zip(("input", "output"), (inputs, outputs), self._types, strict=True):
            if tuple(buffer.type for buffer in given) != expected:
                found, wanted = ", ".join(str(each.type) for each in given), ", ".join(map(str, expected))
                raise DataError(f"the {role} tensors are ({found}); the graph expects ({wanted}).")
        handles = [buffer.handle for buffer in buffers]
        if any(handles.count(buffer.handle) > 1 for buffer in outputs):
            raise DataError("an output's buffer is also an input or another output. Give each its own.")
        checks = {}
        if self._errors:
            buffers.append(self._memory.allocate(ValueType(UINT32, (len(self._errors),))))
            handles.append(buffers[-1].handle)
            checks[self._errors] = buffers[-1]
        dispatches = []
        with self._gpu.using("binding buffers", DataError):
            for buffer in buffers:
                buffer.check()
            for step in self._steps:
                ranges = (
                    (handles[each], 0, buffers[each].size) if isinstance(each, int) else each
                    for each in step.bindings
                )
                group = step.group or self._gpu.bind_group(step.pipeline.layout, ranges)
                dispatches.append((step.pipeline.handle, group, step.workgroups))
        return WgpuLaunch(self._gpu, [dispatches[each] for each in self._submits], inputs, outputs, checks)

    def scratch_launch(self) -> WgpuLaunch:
        """A launch on zeroed buffers of its own."""
        inputs, outputs = ([self._memory.allocate(type) for type in types] for types in self._types)
        return self.bind(inputs, outputs)

    def warm(self) -> None:
        """Run a workgroup of each kernel: drivers compile, and wgpu clears buffers, on first use."""
        dispatches = self.scratch_launch().dispatches
        samples = [(pipeline, group, (1, 1, 1)) for pipeline, group, _ in dispatches]
        with self._gpu.using("running a subgraph"):
            self._gpu.submit(lambda encoder: encode(encoder, samples))
        self._memory.reserve_staging([*(type.nbytes for type in self._types[1]), 4 * len(self._errors)])
        self._memory.synchronize()


class WgpuLaunch(Launch):
    def __init__(
        self,
        gpu: Gpu,
        submits: Sequence[Sequence[Dispatch]],
        inputs: Sequence[WgpuBuffer],
        outputs: Sequence[WgpuBuffer],
        checks: Checks,
    ) -> None:
        self._gpu, self._submits, self._checks = gpu, submits, checks
        self._inputs, self._outputs = tuple(inputs), tuple(outputs)
        self._encoded: list[Any] = []

    @property
    def dispatches(self) -> list[Dispatch]:
        return [dispatch for submit in self._submits for dispatch in submit]

    def __call__(self) -> None:
        """Commands are good for one submit. The next call's are encoded while the GPU runs this one's."""
        with self._gpu.using("running a subgraph") as device:
            self._prepare()
            encoded, self._encoded = self._encoded, []
            if encoded:
                self._gpu.check_alive()
            for commands in encoded or self._encode():
                device.queue.submit([commands])
            self._encoded = self._encode()

    def record(self, encoder: Any) -> None:
        if not isinstance(encoder, wgpu.GPUCommandEncoder):
            raise DataError(f"encoder is a {type(encoder).__name__}. Pass a wgpu.GPUCommandEncoder.")
        if native.device_of(encoder) is not self._gpu.gpu_device:
            raise DataError("the encoder belongs to another device. Create it on the context's gpu_device.")
        with self._gpu.using("recording a subgraph", DataError):
            self._prepare()
            encode(encoder, self.dispatches)

    def _prepare(self) -> None:
        """Check the buffers, and hand on to the outputs every check that their values rest on."""
        checks = dict(self._checks)
        for buffer in self._inputs:
            buffer.check()
            checks = {**buffer.checks, **checks} if buffer.checks else checks
        for buffer in self._outputs:
            buffer.check()
            buffer.checks = checks

    def _encode(self) -> list[Any]:
        return [self._gpu.commands(partial(encode, dispatches=each)) for each in self._submits]


def _nbytes(tensor: Tensor) -> int:
    return padded(tensor.nbytes)
