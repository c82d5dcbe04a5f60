"""Ranks the sizes of workgroup tiles for a product, by a model of the time that each takes."""

from __future__ import annotations

import math
from dataclasses import replace

from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.fusion import Stage
from trivium.providers.wgpu.ir.sizes import at_most, divides
from trivium.providers.wgpu.kernels.product import Product, typical
from trivium.providers.wgpu.kernels.tiles import WorkgroupTiles, longest_axis, orient

TILES = (
    WorkgroupTiles(128, 128, 8, 8, 8),
    WorkgroupTiles(128, 64, 16, 8, 8),
    WorkgroupTiles(64, 64, 16, 8, 4),
    WorkgroupTiles(64, 64, 16),
    WorkgroupTiles(32, 32, 16),
    WorkgroupTiles(32, 64, 32, slices=2),
    WorkgroupTiles(32, 32, 32, slices=4),
    WorkgroupTiles(16, 32, 64, slices=8),
    WorkgroupTiles(16, 16, 64, slices=8),
)


def candidates(stage: Stage, product: Product, capabilities: Capabilities) -> list[WorkgroupTiles]:
    left, right = orient(stage, product)
    longest = longest_axis(product).extent
    costs: dict[WorkgroupTiles, float] = {}
    for tiles in TILES:
        if tiles.workgroup_bytes > capabilities.workgroup_bytes:
            continue
        groups = (
            typical(product.batch)
            * math.ceil(typical(left.axes) / tiles.rows)
            * math.ceil(typical(right.axes) / tiles.columns)
        )
        for parts in (1, 2, 4, 8, 16):
            fits = 4 * parts * typical(stage.axes) <= capabilities.binding_bytes
            if parts == 1 or (
                fits and groups < 128 and divides(parts, longest) and at_most(16 * parts, longest)
            ):
                blocks = math.ceil(typical(product.depth) / parts / tiles.depth)
                each = tiles.depth * (tiles.rows * tiles.columns + 40 * (tiles.rows + tiles.columns)) / 128
                waves = math.ceil(groups * parts / 132)
                costs[replace(tiles, parts=parts)] = blocks * max(waves * each, 700) + 5000 * (parts > 1)
    return sorted(costs, key=costs.__getitem__)
