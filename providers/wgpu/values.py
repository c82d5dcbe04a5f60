"""What is known of a model's values before it runs: their shapes, and the results of shape arithmetic."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from trivium.graph.model import Model
from trivium.graph.state.caches import Cache
from trivium.graph.symbolic import Lengths, Sizes, infer_sizes
from trivium.providers.wgpu import storage
from trivium.providers.wgpu.capabilities import Capabilities
from trivium.providers.wgpu.ir.node import Refusal
from trivium.providers.wgpu.ir.sizes import Assumptions
from trivium.providers.wgpu.ir.tensor import Constant, Measured, Tensor

_EXAMPLE_SIZES = (*range(32, 1025, 32), *range(31, 0, -1), *range(33, 300))
"""For a capability query, which has no request, in the order in which they are tried."""


@dataclass(frozen=True)
class Values:
    """`sizes` and `assumptions` are for a model whose inputs have open dimensions."""

    model: Model
    sizes: Sizes | None = None
    assumptions: Assumptions | None = None
    caches: Sequence[Cache] = ()
    """Those to append to in place."""

    @classmethod
    def typical(cls, model: Model) -> Values:
        """For made-up sizes that suit the model. If none are found, open sizes count as unknown."""
        if not has_open_inputs(model):
            return cls(model)
        sizes = infer_sizes(model)
        lengths = _example(sizes)
        return cls(model) if lengths is None else cls(model, sizes, Assumptions(lengths))

    def is_arithmetic(self, name: str) -> bool:
        """Whether the host works the value out from the inputs' shapes."""
        return self.sizes is not None and name in self.sizes.values

    def known(self, name: str) -> Tensor | None:
        """The tensor for a constant, or for a result of shape arithmetic."""
        if name in self.model.constants:
            return Constant(self.model.constants[name])
        if self.sizes is None or self.assumptions is None or name not in self.sizes.values:
            return None
        found, dtype = self.sizes.values[name], self.model.types[name].dtype
        return Measured.of([self.assumptions.size(each) for each in found.flat], dtype, found.shape)

    def shape(self, name: str, capabilities: Capabilities) -> tuple[int, ...]:
        """Raises `Refusal` unless the device can hold the value."""
        type = self.model.types[name]
        if type.container is not None:
            raise Refusal(f"a GPU buffer cannot hold a value of type {type}")
        if type.is_static:
            shape = type.sizes
        elif type.dtype is None or self.sizes is None or self.assumptions is None:
            raise Refusal(f"the shape of a {type} tensor is not known before running")
        elif name in self.sizes.unknown:
            raise Refusal(
                f"the shape of a {type} tensor is not known before running: {self.sizes.unknown[name]}"
            )
        else:
            shape = tuple(map(self.assumptions.size, self.sizes.shapes[name]))
        assert type.dtype is not None
        if not storage.is_storable(type.dtype):
            raise Refusal(f"WGSL has no type for {type}")
        count, most = math.prod(shape), capabilities.binding_bytes
        # Weights are spread over several bindings, as far as shaders can count.
        if count * type.dtype.itemsize > most and not (name in self.model.constants and count < 2**31):
            raise Refusal(f"a {type} tensor exceeds the device's binding size, {most} bytes")
        return shape

    def outline(self, name: str) -> Hashable:
        """Equal for computed values that lower alike."""
        if self.sizes is None:
            return self.model.types.get(name)
        arithmetic = self.sizes.values.get(name)
        known = None if arithmetic is None else tuple(arithmetic.flat)
        return self.model.types.get(name), self.sizes.shapes.get(name) or self.sizes.unknown.get(name), known


def has_open_inputs(model: Model) -> bool:
    return not all(model.types[name].is_static for name in model.inputs)


def _example(sizes: Sizes) -> Lengths | None:
    """Sizes that meet the model's conditions: while one is broken, a size is changed to get past it."""

    def progress(lengths: Lengths) -> int:
        broken = sizes.broken(sizes.input_shapes(lengths))
        return len(sizes.conditions) if broken is None else sizes.conditions.index(broken)

    lengths = {each: 64 + 32 * number if each.axis else 2 for number, each in enumerate(sizes.symbols)}
    while (reached := progress(lengths)) < len(sizes.conditions):
        changed = (lengths | {symbol: size} for size in _EXAMPLE_SIZES for symbol in sizes.symbols)
        lengths = next((each for each in changed if progress(each) > reached), None)
        if lengths is None:
            return None
    return lengths
