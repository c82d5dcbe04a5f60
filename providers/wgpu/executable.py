"""A compiled subgraph on a device, and launches that only encode and submit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import wgpu

from trivium.graph.errors import DataError, UnsupportedError
from trivium.graph.model import Model, ValueType
from trivium.graph.state.caches import Cache
from trivium.providers.interface import DeviceExecutable, Launch
from trivium.providers.wgpu import native
from trivium.providers.wgpu.gpu import Dispatch, Gpu, encode
from trivium.providers.wgpu.ir.node import UINT32
from trivium.providers.wgpu.loaded import Sized
from trivium.providers.wgpu.memory import WgpuBuffer, memory_of

Shapes = tuple[tuple[int, ...], ...]
"""Of each input."""


class WgpuExecutable(DeviceExecutable):
    """Launches share the intermediates. That is safe, since each holds the device while it submits."""

    def __init__(
        self, gpu: Gpu, model: Model, sized: Callable[[Shapes], Sized], caches: Sequence[Cache] = ()
    ) -> None:
        self.gpu, self.sized = gpu, sized
        self.types = [[model.types[name] for name in names] for names in (model.inputs, model.outputs)]
        self.appended = {
            model.outputs.index(each.output): (model.inputs.index(each.input), each.axis) for each in caches
        }
        """For each output that is appended to in place: the input that it extends, and along which axis."""

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> WgpuLaunch:
        buffers = [memory_of(self.gpu).own(buffer) for buffer in (*inputs, *outputs)]
        for role, given, expected in zip(("input", "output"), (inputs, outputs), self.types, strict=True):
            if len(given) != len(expected) or not all(map(_suits, given, expected)):
                found, wanted = ", ".join(str(each.type) for each in given), ", ".join(map(str, expected))
                raise DataError(f"the {role} tensors are ({found}); the graph expects ({wanted}).")
        uses = Counter(buffer.handle for buffer in buffers)
        if any(uses[buffer.handle] > 1 for at, buffer in enumerate(outputs) if at not in self.appended):
            raise DataError("an output's buffer is also an input or another output. Give each its own.")
        return WgpuLaunch(self, inputs, outputs)


class OpenExecutable(WgpuExecutable):
    """A subgraph with open dimensions, whose kernels are compiled as requests need them."""

    def __init__(
        self, gpu: Gpu, model: Model, sizing: Callable[[Sequence[Cache]], Callable[[Shapes], Sized]]
    ) -> None:
        super().__init__(gpu, model, sizing(()))
        self._model, self._sizing = model, sizing

    def appending(self, caches: Sequence[Cache]) -> WgpuExecutable | None:
        if any(self._model.types[each.input].is_static for each in caches):
            return None
        return WgpuExecutable(self.gpu, self._model, self._sizing(caches), caches)


class StaticExecutable(WgpuExecutable):
    """A subgraph whose shapes are all fixed."""

    def __init__(self, gpu: Gpu, model: Model, sized: Sized) -> None:
        super().__init__(gpu, model, lambda _: sized)
        kernels = [sized.loaded.kernels[number] for submit in sized.submits for number, _, _ in submit]
        self.kernel_names = tuple(kernel.name for kernel in kernels)
        self.operations = tuple(kernel.operation for kernel in kernels)
        """The operation that each dispatch is accounted to."""
        # Drivers compile, and wgpu clears buffers, on first use. So run one workgroup of each kernel now.
        samples = [(pipeline, group, (1, 1, 1)) for pipeline, group, _ in self.scratch_launch().dispatches]
        with gpu.using("running a subgraph"):
            gpu.submit(partial(encode, dispatches=samples))
        memory_of(gpu).reserve_staging(
            [*(type.nbytes for type in self.types[1]), 4 * len(sized.loaded.errors)]
        )
        memory_of(gpu).synchronize()
        self.arena_bytes, self.live_bytes = sized.loaded.arena_bytes, sized.loaded.live_bytes

    def scratch_launch(self) -> WgpuLaunch:
        """A launch on zeroed buffers of its own."""
        inputs, outputs = ([memory_of(self.gpu).allocate(type) for type in types] for types in self.types)
        return self.bind(inputs, outputs)


class WgpuLaunch(Launch):
    def __init__(
        self, executable: WgpuExecutable, inputs: Sequence[WgpuBuffer], outputs: Sequence[WgpuBuffer]
    ) -> None:
        self._gpu, self._sized_for = executable.gpu, executable.sized
        self._inputs, self._outputs = tuple(inputs), tuple(outputs)
        self._appended = executable.appended
        self._is_open = not isinstance(executable, StaticExecutable)
        self._sized: Sized | None = None
        self._bound_for: object = None
        self._groups: list[Any] = []
        self._checks: dict[tuple[str, ...], WgpuBuffer] = {}
        self._submits: list[list[Dispatch]] = []
        self._encoded: list[Any] = []
        if not self._is_open:
            with self._gpu.using("binding buffers", DataError):
                self._check_buffers()
                self._fit(self._sized_for(()))

    @property
    def dispatches(self) -> list[Dispatch]:
        return [dispatch for submit in self._submits for dispatch in submit]

    def __call__(self) -> None:
        """Commands are good for one submit. The next call's are encoded while the GPU runs this one's."""
        sized = self._sized_for(tuple(each.shape for each in self._inputs)) if self._is_open else None
        with self._gpu.using("running a subgraph") as device:
            self._check_buffers()
            is_as_before = sized is None or self._fit(sized)
            self._hand_on_checks()
            encoded, self._encoded = self._encoded, []
            if encoded:
                self._gpu.check_alive()
            for commands in encoded or self._encode():
                device.queue.submit([commands])
            if is_as_before:
                self._encoded = self._encode()

    def record(self, encoder: Any) -> None:
        if not isinstance(encoder, wgpu.GPUCommandEncoder):
            raise DataError(f"encoder is a {type(encoder).__name__}. Pass a wgpu.GPUCommandEncoder.")
        if native.device_of(encoder) is not self._gpu.gpu_device:
            raise DataError("the encoder belongs to another device. Create it on the context's gpu_device.")
        if self._is_open:
            raise UnsupportedError("only fixed shapes can be recorded into an encoder. Give the model those.")
        with self._gpu.using("recording a subgraph", DataError):
            self._check_buffers()
            self._hand_on_checks()
            encode(encoder, self.dispatches)

    def _fit(self, sized: Sized) -> bool:
        """Make the dispatches for a request's shapes, and say whether they are those of the last call."""
        loaded, buffers = sized.loaded, [*self._inputs, *self._outputs]
        loaded.prepare(sized)
        for at, (buffer, shape) in enumerate(zip(self._outputs, sized.output_shapes, strict=True)):
            if at in self._appended:
                past, axis = self._appended[at]
                memory_of(self._gpu).extend(self._inputs[past], buffer, axis, shape)
            else:
                buffer.resize(shape)
        bound_for = (loaded, loaded.version, [buffer.handle for buffer in buffers])
        if bound_for == self._bound_for and sized is self._sized:
            return True
        self._sized, self._encoded = None, []
        if bound_for != self._bound_for:
            flags = ValueType(UINT32, (len(loaded.errors),))
            self._checks = {loaded.errors: memory_of(self._gpu).allocate(flags)} if loaded.errors else {}
            self._groups, self._bound_for = loaded.bind([*buffers, *self._checks.values()]), bound_for
        self._submits = [
            [(pipeline, self._groups[number], workgroups) for number, pipeline, workgroups in submit]
            for submit in sized.submits
        ]
        self._sized = sized
        return False

    def _check_buffers(self) -> None:
        for buffer in (*self._inputs, *self._outputs):
            buffer.check()

    def _hand_on_checks(self) -> None:
        """The outputs' values rest on this launch's checks, and on all that its inputs' values rest on."""
        checks = {errors: flags for buffer in self._inputs for errors, flags in buffer.checks.items()}
        checks.update(self._checks)
        for buffer in self._outputs:
            buffer.checks = checks

    def _encode(self) -> list[Any]:
        return [self._gpu.commands(partial(encode, dispatches=each)) for each in self._submits]


def _suits(buffer: WgpuBuffer, expected: ValueType) -> bool:
    """Where sizes are open, each launch checks them."""
    return buffer.type == expected if expected.is_static else buffer.type.dtype == expected.dtype
