"""Writes a 3×3 convolution as Winograd's F(m×m, 3×3), which for m = 4 has a quarter of the multiplications.

The image is cut into tiles of (m+2)×(m+2) pixels that overlap by two. Tiles and kernels are evaluated as
polynomials at a few points, where convolving is multiplying, and the products are interpolated back.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from trivium.graph.model import Model, Operation, ValueType
from trivium.graph.passes.shortcuts.sketch import Sketch, is_float32, sizes_of

_POINTS = (0, 1, -1, 0.5, -2)
"""Infinity is the last. Points near 1 in size keep the error to about 1e-6."""
_LEAST_CHANNELS = 32
_LEAST_TILES = 25
"""The transformed weights are (m+2)²/9 times as large, and with fewer tiles loading them takes longer."""
_MOST_BYTES = 32 << 20
"""The transforms gain only while the tiles stay in cache."""


def rewrite(model: Model) -> Model:
    sketch = Sketch(model)

    def replacement(operation: Operation) -> str | None:
        tile = _tile_size(model, operation)
        return None if tile is None else _convolve(sketch, operation, tile)

    return sketch.rewrite(replacement)


def _tile_size(model: Model, operation: Operation) -> int | None:
    if operation.op_type != "Conv" or not is_float32(model, operation.outputs[0]):
        return None
    attributes, weights = operation.attributes, model.constants.get(operation.inputs[1])
    result = sizes_of(model, operation.outputs[0])
    if weights is None or result is None or sizes_of(model, operation.inputs[0]) is None:
        return None
    steps = (*attributes.get("strides", ()), *attributes.get("dilations", ()), attributes.get("group", 1))
    if weights.shape[2:] != (3, 3) or set(steps) != {1} or min(weights.shape[:2]) < _LEAST_CHANNELS:
        return None
    if not all(name in model.constants for name in operation.inputs[2:] if name):
        return None
    for tile in (4, 3, 2):
        count = result[0] * math.ceil(result[2] / tile) * math.ceil(result[3] / tile)
        if count >= _LEAST_TILES:
            return tile if 4 * count * (tile + 2) ** 2 * max(weights.shape[:2]) <= _MOST_BYTES else None
    return None


def _convolve(sketch: Sketch, operation: Operation, tile: int) -> str | None:
    model = sketch.model
    image, weights = operation.inputs[0], model.constants[operation.inputs[1]]
    batch, channels, height, width = model.types[image].sizes
    _, filters, *result = model.types[operation.outputs[0]].sizes
    same = operation.attributes.get("auto_pad", "NOTSET").startswith("SAME")
    top, left = (1, 1) if same else operation.attributes.get("pads", (0, 0))[:2]
    down, across = (math.ceil(size / tile) for size in result)
    count, points = batch * down * across, (tile + 2) ** 2
    to_points, kernel_to_points, from_points = _transforms(tile)
    key = operation.inputs[1], tile
    # Beside the kernels, there are the two tables of indices and the bias for each tile.
    tables = 4 * count * (points + tile**2 + filters)
    if not (sketch.reserve(4 * (points - 9) * channels * filters, key) and sketch.reserve(tables)):
        return None

    def kernels() -> np.ndarray:
        flat = weights.transpose(2, 3, 1, 0).reshape(9, -1)
        return (kernel_to_points @ flat).reshape(points, channels, filters)

    # Pixels are rows of channels, and the padding is one more row, of zeros.
    y, x, number, row, column = np.ix_(*map(range, (tile + 2, tile + 2, batch, down, across)))
    y, x = y + tile * row - top, x + tile * column - left
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    sources = np.where(inside, (number * height + y) * width + x, batch * height * width)
    pixels = sketch.add("Reshape", sketch.add("Transpose", image, perm=[0, 2, 3, 1]), [-1, channels])
    pixels = sketch.add("Concat", pixels, np.zeros((1, channels), np.float32), axis=0)
    tiles = _rows(sketch, pixels, (batch * height * width + 1, channels), sources.reshape(points, count))

    values = sketch.add("MatMul", to_points, sketch.add("Reshape", tiles, [points, count * channels]))
    values = sketch.add("Reshape", values, [points, count, channels])
    values = sketch.add("MatMul", values, sketch.shared(key, kernels))
    values = sketch.add("MatMul", from_points, sketch.add("Reshape", values, [points, count * filters]))
    if len(operation.inputs) > 2 and operation.inputs[2]:
        values = sketch.add("Add", values, np.tile(model.constants[operation.inputs[2]], count))

    number, y, x = np.ix_(*map(range, (batch, *result)))
    targets = (y % tile * tile + x % tile) * count + (number * down + y // tile) * across + x // tile
    pixels = _rows(sketch, sketch.add("Reshape", values, [-1, filters]), (tile**2 * count, filters), targets)
    return sketch.add("Transpose", pixels, perm=[0, 3, 1, 2])


def _rows(sketch: Sketch, matrix: str, shape: tuple[int, int], indices: np.ndarray) -> str:
    # With the shape known, no engine need check the indices on each run.
    sketch.types[matrix] = ValueType(np.dtype(np.float32), shape)
    return sketch.add("Gather", matrix, indices.astype(np.int32))


@cache
def _transforms(tile: int) -> list[np.ndarray]:
    """The matrices for flattened tiles, kernels and products, by Toom and Cook's construction, transposed."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[: tile + 1], terms, increasing=True), np.eye(terms)[-1]])

    matrices = np.linalg.inv(evaluation(tile + 2)).T, evaluation(3), evaluation(tile).T
    return [np.kron(matrix, matrix).astype(np.float32) for matrix in matrices]
