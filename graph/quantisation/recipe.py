"""How a subgraph is quantised, as plain data. Saved plans and profiles hold these records as they are."""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec


class Rounding(msgspec.Struct, frozen=True, omit_defaults=True):
    """A value becomes one of 256 steps of `scale`, of which step number `zero` stands for 0."""

    scale: Annotated[float, msgspec.Meta(ge=1e-36, le=1e36)]
    zero: Annotated[int, msgspec.Meta(ge=0, le=255)] = 0
    signed: bool = False
    """Whether the steps are best counted from -128. That changes no value, but may allow a faster kernel."""


class Layer(msgspec.Struct, frozen=True, omit_defaults=True):
    """A product or a convolution with constant weights. Each text is a float32 a channel, in base64."""

    operation: str
    bits: Literal[4, 8] = 8
    """Of its weights."""
    rounding: Rounding | None = None
    """Of its input, for this layer alone."""
    centre: str = ""
    """What is subtracted from the input ahead of `rounding`. The bias makes up for it."""
    spread: str = ""
    """What the input is then divided by. The weights make up for it."""
    mean: str = ""
    """The input's. The bias makes up for what rounding the weights does to that."""
    result: Rounding | None = None
    """Of what it writes, for a device that computes in integers only from steps to steps."""


class Rounded(msgspec.Struct, frozen=True):
    """A value that is rounded for all of its readers, so that an engine can keep it in 8 bits."""

    value: str
    rounding: Rounding


class Quantisation(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    layers: tuple[Layer, ...]
    values: tuple[Rounded, ...] = ()

    @property
    def rounds_inputs(self) -> bool:
        return bool(self.values) or any(layer.rounding for layer in self.layers)

    def __str__(self) -> str:
        bits = min((layer.bits for layer in self.layers), default=8)
        kind = "int8" if self.rounds_inputs else f"{bits}-bit weights"
        return f"{kind} for {len(self.layers)} layer{'s' * (len(self.layers) != 1)}"
