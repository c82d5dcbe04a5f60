"""Lays weights out at compile time in the order in which a kernel reads them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.ir.node import FLOAT32, Index, Value, loads, ravel, substitute, walk
from trivium.providers.wgpu.ir.structure import describe
from trivium.providers.wgpu.ir.tensor import Constant, Indices, Tensor, variables


class Packed(Constant):
    """A constant's elements in another order. The array is made on each request, and so is never kept."""

    def __init__(
        self, base: Constant, shape: Sequence[int], axes: Indices, position: Index, dtype: Any
    ) -> None:
        Tensor.__init__(self, shape, dtype)
        self.base, self._axes, self._position = base, axes, position
        self.order = (describe([*axes, position])[0], self.dtype)
        """Equal for two packings that would give the same array from the same base."""

    def of(self, base: Constant) -> Packed:
        """The same packing of another constant of the same shape."""
        other = copy.copy(self)
        other.base = base
        return other

    @property
    def array(self) -> np.ndarray:  # pyright: ignore[reportIncompatibleVariableOverride]
        flat, position = np.ascontiguousarray(self.base.array).reshape(-1), self._position
        if set(position.terms) <= set(self._axes) and position.low >= 0 and position.high < flat.size:
            strides = [position.terms.get(axis, 0) * flat.itemsize for axis in self._axes]
            elements = np.lib.stride_tricks.as_strided(flat[position.offset :], self.shape, strides)
        else:
            # What overhangs the last tile gets any weight; kernels discard those results.
            elements = np.broadcast_to(flat.take(self._positions(), mode="clip"), self.shape)
        with np.errstate(over="ignore"):  # A weight too large for float16 fails verification.
            return np.ascontiguousarray(elements, self.dtype)

    def _positions(self) -> np.ndarray:
        values: dict[Index, Any] = dict(
            zip(self._axes, np.indices(self.shape, np.int32, sparse=True), strict=True)
        )
        for node in walk(self._position):
            arguments = [values[each] for each in node.arguments]
            match node.operator:
                case "sum":
                    terms = (each * factor for each, factor in zip(arguments, node.detail[0], strict=True))
                    values[node] = sum(sorted(terms, key=np.size), node.offset)
                case "divide":
                    values[node] = arguments[0] // node.detail
                case "modulo":
                    values[node] = arguments[0] % node.detail
                case "clamp":
                    values[node] = np.clip(arguments[0], 0, node.detail)
        return values[self._position]

    def _element(self, indices: Indices) -> Value:
        return Tensor._element(self, indices)


def weight_load(factor: Value) -> Value | None:
    """The load behind a factor that is only a weight, perhaps widened."""
    site = factor.arguments[0] if factor.operator == "cast" else factor
    if site.operator == "load" and isinstance(site.detail, Constant) and len(loads(site)) == 1:
        return site if all(node.operator != "data" for node in walk(site)) else None
    return None


def pack(
    factor: Value,
    shape: Sequence[int],
    place: Callable[[Indices], Mapping[Index, Index]],
    capabilities: Capabilities,
) -> Tensor | None:
    """The tensor that holds at `i` the factor with its axes at `place(i)`, if the factor is a weight."""
    site = weight_load(factor)
    if site is None:
        return None
    axes = variables(shape)
    position = substitute(ravel(site.arguments, site.detail.shape), place(axes))
    # Software pays for every instruction that widens a weight; hardware pays for every byte.
    dtype = FLOAT32 if capabilities.software and site.dtype == np.float16 else site.dtype
    if capabilities.float16 and dtype == FLOAT32:
        dtype = np.float16
    packed = Packed(site.detail, shape, axes, position, dtype)
    # Overlapping windows or a broadcast could make the copy far larger than the weights.
    fits = packed.size * packed.dtype.itemsize <= capabilities.binding_bytes
    return packed if fits and packed.size <= 2 * site.detail.size + 4096 else None
