"""Lists the variants that can run a stage, the untuned default first."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.fusion import Stage
from trivium.providers.wgpu.ir.node import FLOAT32
from trivium.providers.wgpu.ir.sizes import assume_near
from trivium.providers.wgpu.kernels import attention, cooperative, registers, tile_choice
from trivium.providers.wgpu.kernels.attention import StreamedAttention
from trivium.providers.wgpu.kernels.cooperative import Cooperative
from trivium.providers.wgpu.kernels.elements import Elements, Neighbours, split_axes
from trivium.providers.wgpu.kernels.product import Product, typical
from trivium.providers.wgpu.kernels.registers import SIMD_LANES, RegisterTiles
from trivium.providers.wgpu.kernels.tiles import WorkgroupTiles
from trivium.providers.wgpu.shader import Kernel

_SMALLEST_TILED = 1 << 14
"""Multiply-adds. Below this no tile repays the time that it takes to compile."""
_NEAR = 4
"""A variant that was chosen for an open size serves sizes up to so many times larger or smaller."""
_MANY_THREADS = 1 << 15
"""So many invocations keep a GPU busy without sharing work."""


class Variant(Protocol):
    """A frozen dataclass, whose `repr` names it in the cache."""

    def build(self, stage: Stage, capabilities: Capabilities) -> list[Kernel]: ...


@dataclass(frozen=True)
class StoredAttention:
    def build(self, stage: Stage, capabilities: Capabilities) -> list[Kernel]:
        stages = attention.stored_stages(stage, capabilities)
        return [k for each in stages for k in candidates(each, capabilities)[0].build(each, capabilities)]


def candidates(stage: Stage, capabilities: Capabilities, uses: int = 1) -> list[Variant]:
    """`uses` is how many stages will share the kernel, and so its compile time."""
    assume_near(stage.size, _NEAR**3)
    if (product := attention.find(stage)) is not None:
        assume_near(product.sides[0].size, _NEAR)
        return _attention(product, capabilities)
    product = Product.find(stage)
    for side in product.sides if product else ():
        assume_near(side.size, _NEAR)
    if capabilities.software:
        general: list[Variant] = [_sequential(stage)]
        if product is None:
            return [*(Neighbours(n, SIMD_LANES) for n in (4, 2) if Neighbours.suits(stage)), *general]
        tiled = registers.candidates(stage, product, capabilities, uses)[:6]
        return (
            [*general, *tiled] if typical(stage.axes) * typical(product.depth) < _SMALLEST_TILED else [*tiled]
        )
    shared = cooperative.candidates(stage, capabilities)
    rows = split_axes(stage)[0]
    busy = typical(rows) >= _MANY_THREADS and (stage.rows is None or rows[-1] is stage.axes[-1])
    general = [Elements(), *shared, Elements(256)] if busy else [*shared, Elements(), Elements(256)]
    if product is None:
        return general
    narrow, wide = sorted((0, 1), key=lambda side: typical(product.sides[side].axes))
    if product.sides[narrow].size > 4:
        return [*tile_choice.candidates(stage, product, capabilities)[:8]]
    # Matrix times vector, or a depthwise convolution.
    if product.node.dtype != FLOAT32:
        return general
    return [*general, RegisterTiles(wide, 4, typical(product.sides[narrow].axes), 64)]


def catalogue(capabilities: Capabilities) -> dict[str, list[Variant]]:
    """By the kind of stage, every form of kernel that a device may be given, for checking the device."""
    tiles = [each for each in tile_choice.TILES if each.workgroup_bytes <= capabilities.workgroup_bytes]
    in_registers = [RegisterTiles(0, 3, 8), RegisterTiles(1, 4, 2, 64)]
    subgroups = [Cooperative(1, lanes, subgroups=True) for lanes in (32, 128) if capabilities.subgroups]
    return {
        "product": [*tiles, WorkgroupTiles(32, 32, parts=4), *in_registers, Cooperative(4, 16), Elements()],
        "rows": [*subgroups, Cooperative(1, 256), Cooperative(32, 8), Elements(), Elements(SIMD_LANES, 3)],
        "attention": [StreamedAttention(1, 4, 64), StreamedAttention(2, 4, SIMD_LANES), StoredAttention()],
    }


def named(name: str, stage: Stage, capabilities: Capabilities) -> list[Variant]:
    """The variant of the catalogue that has this `repr`, if it is for this kind of stage."""
    kind = "attention" if attention.find(stage) else "product" if Product.find(stage) else "rows"
    offered = catalogue(capabilities)[kind] if kind != "rows" or stage.rows is not None else []
    return [variant for variant in offered if repr(variant) == name]


def _sequential(stage: Stage) -> Elements:
    rows, along = split_axes(stage)
    work = typical(along) + sum(typical(node.detail[1]) for node in stage.reductions())
    return Elements(SIMD_LANES, max(min(256 // work, 64, typical(rows) // (8 * SIMD_LANES)), 1))


def _attention(product: Product, capabilities: Capabilities) -> list[Variant]:
    streamed = attention.candidates(product, capabilities)
    queries = typical(product.sides[0].axes)
    scores = typical(product.batch) * queries * typical(product.depth)
    # A GPU needs many queries to be filled by one invocation each, and tiles hide the scores' traffic well.
    wins = queries >= SIMD_LANES and scores >= (1 << 12 if capabilities.software else 1 << 24)
    return [*streamed, StoredAttention()] if wins else [StoredAttention(), *streamed]
