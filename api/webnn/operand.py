"""The values of a graph under construction, and the arithmetic symbols that they share with tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from trivium.webnn.descriptors import DataType, Descriptor, Shape, frozen_copy

if TYPE_CHECKING:
    from trivium.webnn.call import Recipe
    from trivium.webnn.storage import Storage


class Symbols(ABC):
    """`+ - * / @` and unary minus. A number or list on either side takes this value's data type."""

    __slots__ = ()
    __array_priority__ = 100  # So that `array * value` comes here, and numpy does not take the value apart.

    @property
    @abstractmethod
    def data_type(self) -> DataType: ...

    @abstractmethod
    def _apply(self, operator: str, *operands: Any) -> Self:
        """Call the operator on values of this kind and arrays."""

    def _other(self, other: Any) -> Any:
        if isinstance(other, Symbols):
            return other
        if not isinstance(other, int | float | list | tuple | np.number):
            return frozen_copy("the other operand", other)
        array = frozen_copy("the other operand", other, self.data_type)
        if array.dtype.kind != "f" and not np.array_equal(array, other):
            raise TypeError(f"{other!r} is not a value of {self.data_type}. Cast the operand first.")
        return array

    def __add__(self, other: Any) -> Self:
        return self._apply("add", self, self._other(other))

    def __radd__(self, other: Any) -> Self:
        return self._apply("add", self._other(other), self)

    def __sub__(self, other: Any) -> Self:
        return self._apply("sub", self, self._other(other))

    def __rsub__(self, other: Any) -> Self:
        return self._apply("sub", self._other(other), self)

    def __mul__(self, other: Any) -> Self:
        return self._apply("mul", self, self._other(other))

    def __rmul__(self, other: Any) -> Self:
        return self._apply("mul", self._other(other), self)

    def __truediv__(self, other: Any) -> Self:
        return self._apply("div", self, self._other(other))

    def __rtruediv__(self, other: Any) -> Self:
        return self._apply("div", self._other(other), self)

    def __matmul__(self, other: Any) -> Self:
        return self._apply("matmul", self, self._other(other))

    def __rmatmul__(self, other: Any) -> Self:
        return self._apply("matmul", self._other(other), self)

    def __neg__(self) -> Self:
        return self._apply("neg", self)


@dataclass(frozen=True, eq=False)
class Step:
    """One operation in a builder."""

    number: int
    """Its place among the builder's operations, from 1."""
    recipe: Recipe
    operands: tuple[Operand | None, ...]


class Operand(Symbols):
    """An input, a constant or an operation's result in a `GraphBuilder`. It has a type, and no data yet."""

    __slots__ = ("_builder", "_descriptor", "_position", "_source")

    def __init__(
        self,
        builder: Any,
        descriptor: Descriptor,
        source: str | np.ndarray | Storage | Step,
        position: int = 0,
    ) -> None:
        self._builder = builder
        self._descriptor = descriptor
        self._source = source
        """An input's name, a constant's data, or the step whose result at `position` this is."""
        self._position = position

    @property
    def shape(self) -> Shape:
        return self._descriptor.shape

    @property
    def data_type(self) -> DataType:
        return self._descriptor.data_type

    def __repr__(self) -> str:
        return f"<Operand {self._descriptor}>"

    def _apply(self, operator: str, *operands: Any) -> Self:
        builder = self._builder
        return getattr(builder, operator)(
            *(builder.constant(each) if isinstance(each, np.ndarray) else each for each in operands)
        )
