"""One open wgpu device: its lock, its pipelines, and the guard that keeps errors away from `submit`."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import wgpu

from trivium.graph.errors import DeviceError, TriviumError, UnsupportedError
from trivium.providers.interface import Device
from trivium.providers.wgpu import native
from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.shader import Kernel, is_writable

USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_CACHED_PIPELINES = 512

Range = tuple[Any, int, int]
"""A `GPUBuffer`, an offset and a size."""


@dataclass(frozen=True, eq=False)
class Pipeline:
    handle: Any
    layout: Any


Dispatch = tuple[Any, Any, tuple[int, int, int]]
"""A pipeline's handle, a bind group and a number of workgroups."""


def padded(nbytes: int) -> int:
    """A buffer's size: whole words, and never empty, since an empty range cannot be bound."""
    return (nbytes + 3) // 4 * 4 or 8


class Gpu:
    def __init__(self, device: Device, gpu_device: Any) -> None:
        self.device, self.gpu_device = device, gpu_device
        self.capabilities = Capabilities.of(device)
        self._lock = threading.RLock()
        self._pipelines: OrderedDict[tuple[str, tuple[str, ...]], Pipeline] = OrderedDict()
        self._layouts: dict[tuple[str, ...], Any] = {}

    @contextmanager
    def using(self, doing: str, invalid: type[TriviumError] = DeviceError) -> Generator[Any]:
        """Hold the device, and translate its errors."""
        with self._lock, self.translating(doing, invalid):
            yield self.gpu_device

    @contextmanager
    def translating(self, doing: str, invalid: type[TriviumError] = DeviceError) -> Generator[None]:
        """Turn wgpu's errors into ours. `invalid` is for all but a lost device and a lack of memory."""
        try:
            yield
        except (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError) as error:
            detail = str(error).replace("Validation Error\n\nCaused by:", "").strip()
            where = f"{self.device.id} ({self.device.name})"
            if "device is lost" in detail.lower():
                raise DeviceError(f"{where} was lost while {doing}. Use another device.") from error
            if isinstance(error, wgpu.GPUOutOfMemoryError) or "not enough memory" in detail.lower():
                raise DeviceError(
                    f"{where} ran out of memory while {doing}. Free some, or use a smaller batch."
                ) from error
            raise invalid(f"{where} failed while {doing}: {detail}") from error

    def buffer(self, nbytes: int, usage: int = USAGE) -> Any:
        if nbytes > self.capabilities.buffer_bytes:
            raise DeviceError(
                f"{self.device.id} cannot hold {nbytes} bytes in one buffer; its limit is "
                f"{self.capabilities.buffer_bytes}. Use a smaller batch."
            )
        with self.using(f"allocating {nbytes} bytes") as device:
            return device.create_buffer(size=padded(nbytes), usage=usage)

    def with_room(self, nbytes: int) -> int:
        """Up to an eighth more, so that a tensor which keeps growing is seldom moved."""
        step = max(1 << max(nbytes.bit_length() - 4, 0), 256)
        return max(
            min(-(-nbytes // step) * step, self.capabilities.binding_bytes // 16 * 16), padded(nbytes), 16
        )

    def layout(self, kinds: tuple[str, ...]) -> Any:
        """Explicit, since an automatic layout drops the bindings that a shader does not use."""
        if kinds not in self._layouts:
            self._layouts[kinds] = self.gpu_device.create_bind_group_layout(
                entries=[
                    {"binding": slot, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                    for slot, kind in enumerate(kinds)
                ]
            )
        return self._layouts[kinds]

    def pipeline(self, kernel: Kernel) -> Pipeline:
        kinds = ["storage" if is_writable(tensor) else "read-only-storage" for tensor in kernel.tensors]
        key = (kernel.text, (*kinds, *["uniform"] * bool(kernel.sizes)))
        with self.using(f"compiling the shader of {kernel.name}", UnsupportedError) as device:
            if key not in self._pipelines:
                layout = self.layout(key[1])
                if kernel.trusted:
                    module = native.trusted_shader_module(device, kernel.text)
                else:
                    module = device.create_shader_module(code=kernel.text)
                handle = device.create_compute_pipeline(
                    layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
                    compute={"module": module, "entry_point": "main"},
                )
                self._pipelines[key] = Pipeline(handle, layout)
                if len(self._pipelines) > _CACHED_PIPELINES:
                    self._pipelines.popitem(last=False)
            self._pipelines.move_to_end(key)
            return self._pipelines[key]

    def bind_group(self, layout: Any, ranges: Iterable[Range]) -> Any:
        entries = [
            {"binding": slot, "resource": {"buffer": buffer, "offset": offset, "size": size}}
            for slot, (buffer, offset, size) in enumerate(ranges)
        ]
        return self.gpu_device.create_bind_group(layout=layout, entries=entries)

    def commands(self, record: Callable[[Any], Any]) -> Any:
        """What `record(encoder)` encodes, good for one submit. It raises on errors that would abort there."""
        encoder = self.gpu_device.create_command_encoder()
        record(encoder)
        return encoder.finish()

    def check_alive(self) -> None:
        """Raise if the device has been destroyed, since submitting commands made before that would abort."""
        self.gpu_device.create_command_encoder().finish()

    def submit(self, record: Callable[[Any], Any]) -> None:
        self.gpu_device.queue.submit([self.commands(record)])


def encode(encoder: Any, dispatches: Sequence[Dispatch], **options: Any) -> None:
    compute = encoder.begin_compute_pass(**options)
    native.add_dispatches(compute, dispatches)
    compute.end()
