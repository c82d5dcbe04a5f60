"""A tensor: data that a context keeps on a device between dispatches."""

from __future__ import annotations

from typing import Any, Protocol, Self

import numpy as np

from trivium.graph.errors import DataError
from trivium.webnn.descriptors import DataType, Shape
from trivium.webnn.operand import Symbols
from trivium.webnn.storage import Storage

_DLPACK_CPU = (1, 0)


class Owner(Protocol):
    """What a tensor needs from its context."""

    @property
    def eager(self) -> Any: ...
    @property
    def lost(self) -> Any: ...
    def read_tensor(self, tensor: Any) -> np.ndarray: ...
    def _check_alive(self) -> None: ...
    def _space(self, tensor: Any) -> str: ...
    def _share_array(self, tensor: Any) -> np.ndarray | None: ...
    def _share_buffer(self, tensor: Any) -> Any: ...
    def _forget(self, storage: Storage) -> None: ...


class Tensor(Symbols):
    """Made by a context. As a context manager it destroys itself on exit; arithmetic on it is eager."""

    __slots__ = ("__weakref__", "_context", "_descriptor", "_readable", "_storage", "_writable")

    def __init__(
        self, context: Owner, storage: Storage, readable: bool = True, writable: bool = True
    ) -> None:
        self._context = context
        self._storage: Storage | None = storage
        self._descriptor = storage.descriptor
        self._readable, self._writable = readable, writable
        storage.held = True

    def __del__(self) -> None:
        if self._storage is not None:
            self._storage.held = False

    @property
    def shape(self) -> Shape:
        return self._descriptor.shape

    @property
    def data_type(self) -> DataType:
        return self._descriptor.data_type

    @property
    def readable(self) -> bool:
        return self._readable

    @property
    def writable(self) -> bool:
        return self._writable

    @property
    def constant(self) -> bool:
        return self._storage is not None and self._storage.constant

    @property
    def space(self) -> str:
        """The memory space that holds it once all earlier work is done, as `plan.transfers` names it."""
        return self._context._space(self)

    @property
    def gpu_buffer(self) -> Any:
        """The `wgpu.GPUBuffer` with the elements in C order. The tensor stays in it from now on."""
        return self._context._share_buffer(self)

    def destroy(self) -> None:
        """Give up the data. Work that is already dispatched, and graphs built from it, are unaffected."""
        storage, self._storage = self._storage, None
        if storage is not None:
            storage.held = False
            self._context._forget(storage)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.destroy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """A copy of the values; with `copy=False`, the memory of a host tensor itself."""
        if copy is not False:
            return np.asarray(self._context.read_tensor(self), dtype)
        if (array := self._context._share_array(self)) is None:
            raise ValueError(f"{self!r} cannot be shared with the host. Allow a copy.")
        return np.asarray(array, dtype, copy=False)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """The memory of a host tensor, which stays on the host from now on; of any other, a copy."""
        array = None if copy else self._context._share_array(self)
        if array is None and copy is False:
            raise BufferError(f"{self!r} cannot be shared with the host. Allow a copy.")
        return (self._context.read_tensor(self) if array is None else array).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def __repr__(self) -> str:
        gone = self._storage is None or self._context.lost
        return f"<Tensor {self._descriptor}{', destroyed' if gone else ''}>"

    def _apply(self, operator: str, *operands: Any) -> Self:
        return getattr(self._context.eager, operator)(*operands)


def storage_of(context: Owner, tensor: Any, what: str) -> Storage:
    """The storage of a live tensor of this context."""
    if not isinstance(tensor, Tensor):
        raise DataError(
            f"{what} is a {type(tensor).__name__}, not a tensor. Make one with context.create_tensor."
        )
    if tensor._context is not context:
        raise DataError(
            f"{what} belongs to another context. Read it there, and write it to a tensor of this one."
        )
    context._check_alive()
    if tensor._storage is None:
        raise DataError(f"{what} was destroyed. Create a new tensor.")
    return tensor._storage
