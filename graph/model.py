"""The immutable, name-based form of an ONNX graph that every layer shares."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnx.helper
import onnx.numpy_helper

if TYPE_CHECKING:
    from trivium.graph.custom import CustomOperator

Dimension = int | str | None
"""A size, the name of an open size, or an unknown size."""


@dataclass(frozen=True)
class ValueType:
    """What is known about a value before running. Strings have dtype `object`."""

    dtype: np.dtype[Any] | None = None
    shape: tuple[Dimension, ...] | None = None
    container: bytes | None = None
    """The serialised `TypeProto` of a sequence, optional or map, which have no dtype or shape."""

    @classmethod
    def of(cls, array: np.ndarray) -> ValueType:
        return cls(array.dtype, array.shape)

    @property
    def is_static(self) -> bool:
        """Whether this is a tensor with a known dtype and every size known."""
        return (
            self.dtype is not None
            and self.shape is not None
            and all(isinstance(size, int) for size in self.shape)
        )

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape of a static type."""
        if not self.is_static:
            raise ValueError(f"{self} is not static")
        return self.shape  # pyright: ignore[reportReturnType]

    @property
    def nbytes(self) -> int:
        """The size in bytes, counting each open dimension as 1."""
        itemsize = 4 if self.dtype is None else self.dtype.itemsize
        return itemsize * math.prod(size for size in self.shape or () if isinstance(size, int))

    def __str__(self) -> str:
        if self.container is not None:
            return str(onnx.TypeProto.FromString(self.container).WhichOneof("value")).removesuffix("_type")
        name = "?" if self.dtype is None else "string" if self.dtype == object else self.dtype.name
        if self.shape is None:
            return f"{name}[...]"
        return f"{name}[{', '.join('?' if size is None else str(size) for size in self.shape)}]"


@dataclass(frozen=True, eq=False)
class Operation:
    """One ONNX node. `If`, `Loop` and `Scan` are single operations."""

    name: str
    """Unique in the model, and the same on every load."""
    op_type: str
    inputs: tuple[str, ...]
    """Value names by position; an omitted optional input or output is the empty string."""
    outputs: tuple[str, ...]
    attribute_protos: tuple[onnx.AttributeProto, ...] = field(default=(), repr=False)
    domain: str = ""
    captures: tuple[str, ...] = ()
    """Values of the enclosing graph that this operation's bodies read."""

    @classmethod
    def make(
        cls, name: str, op_type: str, inputs: Sequence[str], outputs: Sequence[str], /, **attributes: Any
    ) -> Operation:
        """An operation of the standard domain, with attributes given as Python values."""
        protos = tuple(
            onnx.helper.make_attribute(
                key, onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            )
            for key, value in attributes.items()
        )
        return cls(name, op_type, tuple(inputs), tuple(outputs), protos)

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Every value that this operation needs, once each."""
        return tuple(dict.fromkeys(name for name in (*self.inputs, *self.captures) if name))

    @cached_property
    def writes(self) -> tuple[str, ...]:
        return tuple(name for name in self.outputs if name)

    @cached_property
    def attributes(self) -> Mapping[str, Any]:
        """The attributes that are set, as numbers, `str`, arrays, `GraphProto`s or lists of those."""
        return {proto.name: _plain(onnx.helper.get_attribute_value(proto)) for proto in self.attribute_protos}

    def to_proto(self) -> onnx.NodeProto:
        return onnx.NodeProto(
            name=self.name,
            op_type=self.op_type,
            domain=self.domain,
            input=self.inputs,
            output=self.outputs,
            attribute=self.attribute_protos,
        )


@dataclass(frozen=True)
class Carried:
    """State: an input that an output of the step before feeds. With no such output, it stays as given."""

    input: str
    output: str | None


@dataclass(frozen=True)
class Metadata:
    """What a model file says about itself. None of it affects results."""

    producer_name: str = ""
    producer_version: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Model:
    """A graph with its weights. A subgraph is a `Model` too, and shares its parent's arrays."""

    operations: tuple[Operation, ...]
    """In an order in which they can run. There are no `Constant` nodes and no local functions."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """May name an input or a constant, and may repeat a name."""
    types: Mapping[str, ValueType] = field(repr=False)
    """Has an entry for every input, constant and operation output."""
    constants: Mapping[str, np.ndarray] = field(repr=False)
    """Read-only, and possibly memory-mapped at an unaligned address, or a strided view of another array."""
    opsets: Mapping[str, int]
    """Version by domain; the standard domain is the empty string."""
    custom_operators: Mapping[tuple[str, str], CustomOperator] = field(default_factory=dict, repr=False)
    """Keyed by domain and operator type."""
    overridable: tuple[str, ...] = ()
    """Constants that the file also lists as inputs, so that a caller may feed them. Folding empties this."""
    declared: Mapping[str, ValueType] = field(default_factory=dict, repr=False)
    """The file's own types for inputs, overridable constants and outputs. Output shapes may be wrong."""
    metadata: Metadata = field(default_factory=Metadata, repr=False)
    origins: Mapping[str, str] = field(default_factory=dict, repr=False)
    """For each operation that stands for part of another, as after a rewrite, the name of that other."""
    session_options: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """What the caller set for onnxruntime, which holds for each of its sessions on any part of the model."""
    carried: tuple[Carried, ...] = field(default=(), repr=False)
    """Set in the model of a stream, whose plans keep this state where it is used. A subgraph has none."""

    @cached_property
    def by_name(self) -> Mapping[str, Operation]:
        return {operation.name: operation for operation in self.operations}

    @cached_property
    def positions(self) -> Mapping[str, int]:
        """Each operation's index in `operations`, by name."""
        return {operation.name: index for index, operation in enumerate(self.operations)}

    @cached_property
    def producers(self) -> Mapping[str, Operation]:
        return {name: operation for operation in self.operations for name in operation.writes}

    @cached_property
    def readers(self) -> Mapping[str, Sequence[Operation]]:
        """The operations that read each value, in order. A value that none reads has no entry."""
        readers: dict[str, list[Operation]] = {}
        for operation in self.operations:
            for name in operation.reads:
                readers.setdefault(name, []).append(operation)
        return readers

    @cached_property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self.constants.values())


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value
