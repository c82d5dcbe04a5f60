"""A device's memory space: buffers of plain C-ordered bytes, our own or the caller's."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import wgpu

from trivium.graph.errors import DataError
from trivium.graph.model import ValueType
from trivium.providers.growing import room_for
from trivium.providers.interface import Memory
from trivium.providers.refusal import RefusedValuesError
from trivium.providers.wgpu import native
from trivium.providers.wgpu.gpu import Gpu, padded
from trivium.providers.wgpu.ir.caches import outermost
from trivium.providers.wgpu.ir.tensor import Constant

_Usage = wgpu.BufferUsage
_STAGING = _Usage.MAP_READ | _Usage.COPY_DST
_LARGEST_STAGING = 64 << 20
_FLUSHED_BYTES = 32 << 20
"""wgpu holds a host copy of each queued write until it has run."""

Checks = Mapping[tuple[str, ...], "WgpuBuffer"]
"""A kernel cannot raise, so it sets a flag: these are the errors of some launches, each with their flags."""


class WgpuBuffer:
    """A tensor on the device."""

    def __init__(self, gpu: Gpu, handle: Any, type: ValueType, *, shared: bool) -> None:
        self.gpu, self.handle, self.type = gpu, handle, type
        self.shape = tuple(size if isinstance(size, int) else 0 for size in type.shape or ())
        """Where its type is open, that of what was last put in it."""
        self.size = min(padded(type.nbytes), handle.size) if type.is_static else handle.size
        """The bytes that kernels bind."""
        self.shared = shared
        """Whether the caller holds the handle too, and so may have destroyed or mapped it."""
        self.outer_axis = 0
        """The axis that lies outermost: for a cache that is appended to in place, the one that grows."""
        self.checks: Checks = {}
        """Those of the launches that its values came from. A download raises the errors that they flag."""

    @property
    def dtype(self) -> np.dtype[Any]:
        assert self.type.dtype is not None
        return self.type.dtype

    @property
    def nbytes(self) -> int:
        return ValueType(self.type.dtype, self.shape).nbytes

    def resize(self, shape: tuple[int, ...]) -> None:
        """Give it a shape that its type allows. What it held is lost if it has to grow."""
        if shape == self.shape:
            return
        wanted, allowed = ValueType(self.type.dtype, shape), self.type.shape
        if allowed is not None and (
            len(allowed) != len(shape)
            or any(
                isinstance(size, int) and size != given for size, given in zip(allowed, shape, strict=True)
            )
        ):
            raise DataError(f"a {wanted} array does not fit a {self.type} tensor.")
        if wanted.nbytes > self.gpu.capabilities.binding_bytes:
            raise RefusedValuesError(f"a {wanted} tensor exceeds the binding size of {self.gpu.device.id}.")
        if wanted.nbytes > self.size:
            self.handle = self.gpu.buffer(self.gpu.with_room(wanted.nbytes))
            self.size = self.handle.size
        self.shape = shape

    @property
    def gpu_buffer(self) -> Any:
        """The `wgpu.GPUBuffer`, which holds the elements in C order from its start."""
        self.shared = True
        return self.handle

    def check(self) -> None:
        """Raise `DataError` if submitting work on this buffer would abort. The caller holds the device."""
        if not self.shared:
            return
        if self.handle.map_state != "unmapped":
            raise DataError(f"the GPUBuffer of a {self.type} tensor is mapped. Call its unmap() first.")
        try:
            # Encoding accepts a destroyed buffer. Binding it is the one call that tells.
            self.gpu.bind_group(self.gpu.layout(("read-only-storage",)), [(self.handle, 0, 4)])
        except wgpu.GPUValidationError as error:
            if "destroyed" not in str(error):
                raise
            raise DataError(
                f"the GPUBuffer of a {self.type} tensor was destroyed. Use a live one."
            ) from error


class _Read(NamedTuple):
    buffer: WgpuBuffer
    start: int
    staging_offset: int
    into: np.ndarray


class WgpuMemory(Memory):
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._idle_staging: list[Any] = []
        self._staging_lock = threading.Lock()
        self._weights: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
        self._queued_bytes = 0

    @property
    def gpu_device(self) -> Any:
        """The `wgpu.GPUDevice`."""
        return self._gpu.gpu_device

    def allocate(self, type: ValueType) -> WgpuBuffer:
        if type.container is not None or type.dtype is None or type.dtype == object:
            raise DataError(f"a GPU tensor cannot have type {type}. Give it a numeric dtype.")
        handle = self._gpu.buffer(type.nbytes if type.is_static else self._gpu.with_room(0))
        return WgpuBuffer(self._gpu, handle, type, shared=False)

    def wrap(self, gpu_buffer: Any, type: ValueType) -> WgpuBuffer:
        """The caller's `wgpu.GPUBuffer` as a tensor, without a copy."""
        if not type.is_static or type.dtype == object:
            raise DataError(f"a GPU tensor cannot have type {type}. Give it a numeric dtype and fixed sizes.")
        if not isinstance(gpu_buffer, wgpu.GPUBuffer):
            raise DataError(f"a {gpu_buffer.__class__.__name__} is not a GPU buffer. Pass a wgpu.GPUBuffer.")
        if native.device_of(gpu_buffer) is not self.gpu_device:  # wgpu panics on a mix.
            raise DataError("the GPUBuffer belongs to another device. Create it on the context's gpu_device.")
        _check_usage(gpu_buffer, "STORAGE")
        needed = padded(type.nbytes or 4)
        if gpu_buffer.size < needed:
            raise DataError(f"the GPUBuffer has {gpu_buffer.size} bytes; {type} needs {needed}. Enlarge it.")
        buffer = WgpuBuffer(self._gpu, gpu_buffer, type, shared=True)
        with self._gpu.using("wrapping a buffer", DataError):
            buffer.check()
        return buffer

    def own(self, buffer: Any, usage: str = "STORAGE") -> WgpuBuffer:
        """The buffer, once it is known to be of this space and to allow the usage."""
        if not isinstance(buffer, WgpuBuffer) or buffer.gpu is not self._gpu:
            raise DataError(f"a tensor is not on {self._gpu.device.space}. Create it in the same context.")
        _check_usage(buffer.handle, usage)
        return buffer

    def upload(self, array: np.ndarray, buffer: Any) -> None:
        buffer = self.own(buffer, "COPY_DST")
        if array.dtype != buffer.type.dtype:
            raise DataError(f"a {ValueType.of(array)} array does not fit a {buffer.type} tensor.")
        with self._gpu.using("uploading"):
            buffer.check()
            buffer.resize(array.shape)
            self.write(array, buffer.handle, 0)
            buffer.checks, buffer.outer_axis = {}, 0

    def extend(self, past: WgpuBuffer, present: WgpuBuffer, axis: int, shape: tuple[int, ...]) -> None:
        """Make `present` a longer view of the memory of `past`. The caller holds the device."""
        if past.outer_axis != axis and past.nbytes:
            self.write(np.moveaxis(self.download(past), axis, 0), past.handle, 0)
        past.outer_axis = present.outer_axis = axis
        needed, limit = math.prod(shape) * past.dtype.itemsize, self._gpu.capabilities.binding_bytes
        if needed > past.size:
            if needed > limit:
                raise RefusedValuesError(f"a cache of {needed} bytes exceeds the binding size, {limit}.")
            position = needed // shape[axis]
            room = min(position * room_for(shape[axis], past.size // position), limit // 16 * 16)
            source, target = past.handle, self._gpu.buffer(max(room, needed))
            if kept := past.nbytes and padded(past.nbytes):
                self._gpu.submit(lambda encoder: encoder.copy_buffer_to_buffer(source, 0, target, 0, kept))
            past.handle, past.size = target, target.size
        present.handle, present.size, present.shape = past.handle, past.size, shape

    def shapes(self, buffers: Sequence[Any]) -> list[tuple[int, ...]]:
        return [buffer.shape for buffer in buffers]

    def weight(self, tensor: Constant) -> Any:
        """The `GPUBuffer` that holds a constant. All that are alive and need the same bytes share it."""
        identity = tensor.identity
        if (handle := self._weights.get(identity)) is not None:
            return handle
        handle, array = self._gpu.buffer(tensor.nbytes), tensor.array
        with self._gpu.using("uploading weights"):
            self.write(array, handle, 0)
            handle = self._weights.setdefault(identity, handle)
            self._queued_bytes += handle.size
        if self._queued_bytes > _FLUSHED_BYTES:
            self._queued_bytes = 0
            self.synchronize()
        return handle

    def write(self, array: np.ndarray, handle: Any, offset: int) -> None:
        """Queue an array's bytes. The caller holds the device."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if data.size % 4:
            data = np.pad(data, (0, -data.size % 4))
        if data.size:
            self.gpu_device.queue.write_buffer(handle, offset, data)

    def copy(self, source: Any, target: Any) -> None:
        """Copy one tensor into another of its type, on the device."""
        source, target = self.own(source, "COPY_SRC"), self.own(target, "COPY_DST")
        if source.type != target.type:
            raise DataError(f"a {source.type} tensor cannot be copied into a {target.type} tensor.")
        with self._gpu.using("copying"):
            source.check()
            target.check()
            target.resize(source.shape)
            target.checks = source.checks
            if source.nbytes and source.handle is not target.handle:
                arguments = (source.handle, 0, target.handle, 0, min(padded(source.nbytes), source.size))
                self._gpu.submit(lambda encoder: encoder.copy_buffer_to_buffer(*arguments))

    def download(self, buffer: Any) -> np.ndarray:
        return self.download_all([buffer])[0]

    def download_all(self, buffers: Sequence[Any]) -> list[np.ndarray]:
        buffers = [self.own(buffer, "COPY_SRC") for buffer in buffers]
        checks = {flags: errors for buffer in buffers for errors, flags in buffer.checks.items()}
        sources = [*buffers, *checks]
        shapes = (outermost(b.shape, b.outer_axis) if b.outer_axis else b.shape for b in sources)
        arrays = [np.empty(shape, buffer.dtype) for shape, buffer in zip(shapes, sources, strict=True)]
        reads: list[_Read] = []
        size = 0
        for buffer, array in zip(sources, arrays, strict=True):
            data = array.reshape(-1).view(np.uint8)
            for start in range(0, data.size, _LARGEST_STAGING):
                into = data[start : start + _LARGEST_STAGING]
                if size + into.size > _LARGEST_STAGING:
                    self._read(reads, size)
                    reads, size = [], 0
                reads.append(_Read(buffer, start, size, into))
                size += padded(into.size)
        if reads:
            self._read(reads, size)
        for errors, flags in zip(checks.values(), arrays[len(buffers) :], strict=True):
            if flags.any():
                raise DataError(errors[flags.argmax()])
        return [
            np.moveaxis(array, 0, buffer.outer_axis).copy() if buffer.outer_axis else array
            for buffer, array in zip(buffers, arrays, strict=False)
        ]

    def synchronize(self) -> None:
        # Unlike waiting on the queue, a map reports a lost device.
        self._read([], 4)

    def _read(self, reads: Sequence[_Read], size: int) -> None:
        """Copy through one staging buffer, with one submit and one wait."""
        staging = self._take_staging(size)

        def record(encoder: Any) -> None:
            for buffer, start, offset, into in reads:
                buffer.check()
                encoder.copy_buffer_to_buffer(buffer.handle, start, staging, offset, padded(into.size))
            if not reads:
                encoder.clear_buffer(staging, 0, size)

        with self._gpu.using("downloading"):
            self._gpu.submit(record)
            mapped = staging.map_async("READ_NOSYNC", 0, size)
        # Other threads may queue work while this one waits.
        with self._gpu.translating("waiting for its work"):
            mapped.sync_wait()
        with self._gpu.using("downloading"):
            data = np.frombuffer(staging.read_mapped(0, size, copy=False), np.uint8)
            for _, _, offset, into in reads:
                into[:] = data[offset : offset + into.size]
            del data
            staging.unmap()
        with self._staging_lock:
            self._idle_staging.append(staging)

    def _take_staging(self, size: int) -> Any:
        """One staging buffer is kept for each download in flight, and grows to the largest seen."""
        with self._staging_lock:
            self._idle_staging.sort(key=lambda staging: staging.size)
            staging = self._idle_staging.pop() if self._idle_staging else None
        return staging if staging is not None and staging.size >= size else self._gpu.buffer(size, _STAGING)

    def reserve_staging(self, sizes: Sequence[int]) -> None:
        """Make sure that downloading buffers of these sizes will allocate nothing."""
        staging = self._take_staging(min(sum(map(padded, sizes)), _LARGEST_STAGING))
        with self._staging_lock:
            self._idle_staging.append(staging)


@cache
def memory_of(gpu: Gpu) -> WgpuMemory:
    return WgpuMemory(gpu)


def _check_usage(handle: Any, usage: str) -> None:
    if not handle.usage & getattr(_Usage, usage):
        raise DataError(f"the GPUBuffer lacks the usage {usage}. Create it with wgpu.BufferUsage.{usage}.")
