"""Lays weights out at compile time, in a way that suits every kernel variant, so that all share one copy.

A product's weights go in panels of neighbouring results, each with its whole depth. Weights beyond a
binding's size go in parts.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.fusion import Stage
from trivium.providers.wgpu.ir.indices import Index, ravel, variable
from trivium.providers.wgpu.ir.node import FLOAT32, Value, constant, walk, where
from trivium.providers.wgpu.ir.sizes import is_open
from trivium.providers.wgpu.ir.structure import describe
from trivium.providers.wgpu.ir.substitution import assign, substitute
from trivium.providers.wgpu.ir.tensor import Constant, Indices, Tensor, variables
from trivium.providers.wgpu.kernels.product import PANEL, Product, Side, extents, locate, weight_load


class Packed(Constant):
    """A constant's elements in another order. The array is made on each request, and so is never kept."""

    def __init__(
        self, base: Constant, shape: Sequence[int], axes: Indices, position: Index, dtype: Any
    ) -> None:
        Tensor.__init__(self, shape, dtype)
        self.base, self._axes, self._position = base, axes, position

    @property
    def identity(self) -> object:
        return self.base.identity, describe([*self._axes, self._position])[0], self.dtype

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


def lay_out(stage: Stage, capabilities: Capabilities) -> list[Stage]:
    """The stage with its weights packed, as several stages if they would not fit one binding."""
    product = Product.find(stage)
    for side in product.sides if product else ():
        site = weight_load(side.factor)
        if product is None or site is None or isinstance(site.detail, Packed) or _has_open_sizes(site):
            continue
        if side.size <= 4:
            continue
        packed, element = _pack(product, side, site, capabilities)
        # Overlapping windows or a broadcast could make the copy far larger than the weights.
        if packed.size > 2 * site.detail.size + 4096:
            continue
        if packed.nbytes <= capabilities.binding_bytes:
            stage.replace({side.factor: element.cast(side.factor.dtype)})
        elif len(side.axes) == 1 and side.size > PANEL:
            return [each for half in _halves(stage, side.axes[0]) for each in lay_out(half, capabilities)]
    # One site may lie in another's index, so they go one at a time.
    while sites := [each for each in stage.reads() if _is_oversized(each.detail, capabilities)]:
        stage.replace({sites[0]: _load_from_parts(sites[0], capabilities)})
    return [stage]


def _has_open_sizes(site: Value) -> bool:
    return any(isinstance(node, Index) and (is_open(node.low) or is_open(node.high)) for node in walk(site))


def _pack(product: Product, side: Side, site: Value, capabilities: Capabilities) -> tuple[Packed, Value]:
    """The panels, and the load from them that stands for `site`."""
    width, batch = min(PANEL, -(-side.size // 4) * 4), product.batch_of(side)
    shape = (-(-side.size // width), *extents(batch), *extents(product.depth), width)
    panel, *inner, column = axes = variables(shape)
    place = assign((*batch, *product.depth), inner) | locate(side.axes, panel * width + column)
    position = substitute(ravel(site.arguments, site.detail.shape), place)
    # Software pays for every instruction that widens a weight; hardware pays for every byte.
    dtype = FLOAT32 if capabilities.software and site.dtype == np.float16 else site.dtype
    if capabilities.float16 and dtype == FLOAT32:
        dtype = np.float16
    packed, row = Packed(site.detail, shape, axes, position, dtype), ravel(side.axes, extents(side.axes))
    return packed, packed[(row // width, *batch, *product.depth, row % width)]


def _halves(stage: Stage, axis: Index) -> Iterator[Stage]:
    """Two stages that share out an axis, in whole panels."""
    middle = -(-axis.extent // (2 * PANEL)) * PANEL
    for start, stop in ((0, middle), (middle, axis.extent)):
        own = variable(stop - start)
        half = replace(stage, axes=tuple(own if each is axis else each for each in stage.axes))
        half.replace({axis: own + start})
        yield half


def _is_oversized(tensor: Tensor, capabilities: Capabilities) -> bool:
    return isinstance(tensor, Constant) and tensor.nbytes > capabilities.binding_bytes


def _load_from_parts(site: Value, capabilities: Capabilities) -> Value:
    """Each part has a binding of its own, and all are read, since a load out of range is harmless."""
    table, position = site.detail, ravel(site.arguments, site.detail.shape)
    length, value = capabilities.binding_bytes // table.dtype.itemsize, constant(0, table.dtype)
    for start in range(0, table.size, length):
        axis = variable(min(length, table.size - start))
        part = Packed(table, [axis.extent], (axis,), axis + start, table.dtype)
        value = where(position >= start, part[position - start], value)
    return value
