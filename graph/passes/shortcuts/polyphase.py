"""Writes a strided transposed convolution as a plain one, whose channels are the phases of the result.

Engines have direct kernels for plain convolutions, but scatter a transposed one through a large matrix.
"""

from __future__ import annotations

import math

import numpy as np

from trivium.graph.builder import Operand
from trivium.graph.model import Model, Operation, ValueType
from trivium.graph.passes.shortcuts.sketch import Sketch, is_float32

_END = 2**31 - 1


def rewrite(model: Model) -> Model:
    sketch = Sketch(model)
    return sketch.rewrite(lambda each: _convolve(sketch, each) if _applies(model, each) else None)


def _applies(model: Model, operation: Operation) -> bool:
    attributes = operation.attributes
    return (
        operation.op_type == "ConvTranspose"
        and is_float32(model, operation.outputs[0])
        and all(name in model.constants for name in operation.inputs[1:] if name)
        and model.constants[operation.inputs[1]].ndim in (3, 4)
        and len(set(attributes.get("strides", ()))) == 1
        and attributes["strides"][0] > 1
        and {*attributes.get("dilations", ()), attributes.get("group", 1)} == {1}
        and attributes.get("auto_pad", "NOTSET") == "NOTSET"
        and "output_shape" not in attributes
    )


def _convolve(sketch: Sketch, operation: Operation) -> str | None:
    constants, attributes = sketch.model.constants, operation.attributes
    weights, stride = constants[operation.inputs[1]], attributes["strides"][0]
    channels, filters, *kernel = weights.shape
    rank = len(kernel)
    taps = [math.ceil(size / stride) for size in kernel]
    added = [stride * count - size for count, size in zip(taps, kernel, strict=True)]
    pads, extra = attributes.get("pads", [0] * 2 * rank), attributes.get("output_padding", [0] * rank)
    surplus = [added[axis] + pads[rank + axis] - extra[axis] for axis in range(rank)]
    key, nbytes = (operation.inputs[1], stride), 4 * channels * filters * math.prod(taps) * stride**rank
    if min(*surplus, *pads) < 0 or not nbytes or not sketch.reserve(nbytes - weights.nbytes, key):
        return None

    def kernels() -> np.ndarray:
        """Output stride·q + phase sums input q − tap times weight stride·tap + phase."""
        split = np.pad(weights, [(0, 0), (0, 0), *((0, count) for count in added)])
        split = split.reshape(channels, filters, *(size for count in taps for size in (count, stride)))
        tap_axes, phase_axes = range(2, split.ndim, 2), range(3, split.ndim, 2)
        split = np.flip(split, tuple(tap_axes)).transpose(*phase_axes, 1, 0, *tap_axes)
        return np.ascontiguousarray(split).reshape(-1, channels, *taps)

    operands: list[Operand] = [sketch.shared(key, kernels)]
    operands += [np.tile(constants[name], stride**rank) for name in operation.inputs[2:] if name]
    phases = sketch.add("Conv", operation.inputs[0], *operands, pads=[count - 1 for count in taps] * 2)

    if rank == 2:
        whole = sketch.add("DepthToSpace", phases, blocksize=stride)
    else:
        sketch.types[phases] = ValueType(weights.dtype, (None, stride * filters, None))
        whole = sketch.add("Reshape", sketch.add("Transpose", phases, perm=[0, 2, 1]), [0, -1, filters])
        whole = sketch.add("Transpose", whole, perm=[0, 2, 1])
    ends = [-count or _END for count in surplus]
    return sketch.add("Slice", whole, pads[:rank], ends, range(2, 2 + rank))
