"""Tensors of the intermediate form, and the primitives that define them.

Defining a tensor computes and stores nothing. Fusion decides later which tensors get a buffer.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from trivium.graph.fingerprint import array_digest
from trivium.providers.wgpu.ir.indices import Index, IndexLike, index, ravel, unravel, variable
from trivium.providers.wgpu.ir.node import Value, constant, load, loads, reduction, walk, where
from trivium.providers.wgpu.ir.sizes import (
    at_most,
    broadcast_shapes,
    divides,
    example,
    is_open,
    same,
    same_shape,
    whole,
)
from trivium.providers.wgpu.ir.substitution import assign, substitute

if TYPE_CHECKING:
    from trivium.providers.wgpu.shader import Shader

Indices = tuple[Index, ...]

LONGEST_REDUCTION = 16384
"""Longer reductions go in stages: for parallelism, for accuracy, and to stay under lavapipe's loop limit."""

_serials = itertools.count()


class Tensor:
    """An array, whose sizes may be open. `tensor[i, j]` or `tensor[indices]` is the value of one element."""

    def __init__(self, shape: Sequence[int], dtype: Any) -> None:
        self.shape = tuple(map(whole, shape))
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.size = math.prod(self.shape)
        self.serial = next(_serials)
        """Above that of every tensor that it reads."""
        self.operation = ""
        """The name of the operation that it was lowered from."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def reads(self) -> list[Tensor]:
        """The tensors that its definition loads from."""
        return []

    def __getitem__(self, indices: IndexLike | Sequence[IndexLike]) -> Value:
        indices = indices if isinstance(indices, Sequence) else (indices,)
        if len(indices) != self.rank:
            raise IndexError(f"{len(indices)} indices for a tensor of shape {self.shape}")
        if self.size == 0:
            return constant(0, self.dtype)
        pairs = zip(indices, self.shape, strict=True)
        return self._element(tuple(index(0 if same(size, 1) else each) for each, size in pairs))

    def _element(self, indices: Indices) -> Value:
        return load(self, indices)


class Source(Tensor):
    """A buffer that is bound at run time."""


class Constant(Tensor):
    """An array known at compile time."""

    def __init__(self, array: np.ndarray) -> None:
        super().__init__(array.shape, array.dtype)
        self.array = array

    @property
    def identity(self) -> object:
        """Equal for constants with the same bytes."""
        return array_digest(self.array), self.dtype

    def _element(self, indices: Indices) -> Value:
        return constant(self.array.reshape(()), self.dtype) if self.size == 1 else load(self, indices)


class Measured(Tensor):
    """The result of shape arithmetic: an array of objects, some of which are open sizes."""

    def __init__(self, array: np.ndarray, dtype: Any) -> None:
        super().__init__(array.shape, dtype)
        self.array = array

    @classmethod
    def of(cls, items: Sequence[Any], dtype: Any, shape: Sequence[int] | None = None) -> Tensor:
        """These numbers or open sizes, by default as a vector. If none is open, it is a `Constant`."""
        array = np.fromiter(items, object, len(items)).reshape(-1 if shape is None else shape)
        return cls(array, dtype) if any(map(is_open, items)) else Constant(array.astype(dtype))

    def _element(self, indices: Indices) -> Value:
        position, (first, *rest) = ravel(indices, self.shape), self.array.flat
        value = constant(first, self.dtype)
        for number, each in enumerate(rest, 1):
            value = where(position.equals(number), constant(each, self.dtype), value)
        return value


class Computed(Tensor):
    """A tensor whose element at `axes` is `value`."""

    def __init__(self, shape: Sequence[int], axes: Indices, value: Value) -> None:
        super().__init__(shape, value.dtype)
        self.axes, self.value = axes, value
        self.is_view = value.operator == "constant" or (
            value.operator == "load" and all(node.operator != "data" for node in walk(value))
        )
        """A view only moves elements about, so reading it reads what is behind it."""
        self.softmax_of: tuple[Tensor, int] | None = None
        """The scores and the axis, if this is their softmax."""

    def reads(self) -> list[Tensor]:
        return [each.detail for each in loads(self.value)]

    def at(self, indices: Sequence[IndexLike]) -> Value:
        """The definition of one element."""
        return substitute(self.value, assign(self.axes, indices))

    def _element(self, indices: Indices) -> Value:
        return self.at(indices) if self.is_view else load(self, indices)


@dataclass(frozen=True, eq=False)
class Write:
    """For all values of `axes`, in any order, `value` goes to the element `indices`."""

    axes: Indices
    indices: Indices
    value: Value


class Assembled(Tensor):
    """A tensor filled by one write after another."""

    def __init__(self, shape: Sequence[int], dtype: Any, writes: Sequence[Write]) -> None:
        super().__init__(shape, dtype)
        self.writes = tuple(writes)

    def reads(self) -> list[Tensor]:
        return [each.detail for write in self.writes for each in loads(write.value, *write.indices)]


class Procedure:
    """A kernel written statement by statement. Nothing is fused into it but views of its inputs."""

    def __init__(self, name: str, inputs: Sequence[Tensor], body: Callable[..., None]) -> None:
        self.name, self.inputs, self.body = name, tuple(inputs), body
        self.outputs: tuple[Tensor, ...] = ()


class Produced(Tensor):
    """An output of a procedure."""

    def __init__(self, shape: Sequence[int], dtype: Any, procedure: Procedure) -> None:
        super().__init__(shape, dtype)
        self.procedure = procedure

    def reads(self) -> list[Tensor]:
        elements = (tensor[variables(tensor.shape)] for tensor in self.procedure.inputs)
        return [each.detail for each in loads(*elements)]


def variables(shape: Sequence[int]) -> Indices:
    return tuple(variable(size) for size in shape)


def compute(shape: Sequence[int], element: Callable[[Indices], Value]) -> Computed:
    """The tensor whose element at `i` is `element(i)`, which is called once, at once."""
    axes = variables(shape)
    return Computed(shape, axes, element(axes))


def reduce(
    shape: Sequence[int],
    extents: Sequence[int],
    operator: str,
    identity: Any,
    term: Callable[[Indices, Indices], Value],
) -> Tensor:
    """The tensor whose element at `i` joins `term(i, r)` for every `r` within `extents`.

    The scalar operator must be associative and commutative. A float32 sum of products, such as a matmul, a
    convolution or an einsum, is recognised and gets the tiled kernels.
    """
    axes, inner = variables(shape), variables(extents)
    value = term(axes, inner)
    start, count = constant(identity, value.dtype), math.prod(extents)
    if at_most(count, 1) or not count:
        return Computed(shape, axes, value if count else start)
    # Stages are right for any count, so they serve an open one that may well pass the limit.
    if (not is_open(count) or 2 * example(count) <= LONGEST_REDUCTION) and count <= LONGEST_REDUCTION:
        bound = [axis for axis in inner if axis.variables]
        return Computed(shape, axes, reduction(operator, bound, value, start))
    length = next((size for size in range(4096, 511, -1) if divides(size, count)), 2048)
    parts = -(-count // length)

    def part(i: Indices, r: Indices) -> Value:
        position = i[-1] * length + r[0]
        places = assign((*axes, *inner), (*i[:-1], *unravel(position, extents)))
        return where(position < count, substitute(value, places), start)

    partial = reduce((*shape, parts), (length,), operator, identity, part)
    return reduce(shape, (parts,), operator, identity, lambda i, r: partial[(*i, *r)])


def assemble(
    shape: Sequence[int],
    dtype: Any,
    *parts: tuple[Sequence[int], Callable[[Indices], tuple[Sequence[IndexLike], Value]]],
) -> Tensor:
    """A tensor written in parts, in order, which together must cover it: a concatenation or a scatter.

    A part is a shape to run over, and a function from its indices to the target's indices and the value.
    """
    writes = []
    for extents, part in parts:
        if math.prod(extents):
            axes = variables(extents)
            indices, value = part(axes)
            writes.append(Write(axes, tuple(index(each) for each in indices), value))
    return Assembled(shape, dtype, writes)


def procedure(
    name: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[tuple[Sequence[int], Any]],
    body: Callable[[Shader, Sequence[Tensor]], None],
) -> tuple[Tensor, ...]:
    """The outputs, each a shape and a dtype, of a kernel that `body(shader, outputs)` writes.

    It is for what is sequential, such as a scan. The body may load from `inputs` and from its own outputs.
    """
    kernel = Procedure(name, inputs, body)
    kernel.outputs = tuple(Produced(shape, dtype, kernel) for shape, dtype in outputs)
    return kernel.outputs


def full(shape: Sequence[int], number: Any, dtype: Any) -> Tensor:
    return compute(shape, lambda _: constant(number, dtype))


def broadcast_load(tensor: Tensor, indices: Sequence[IndexLike]) -> Value:
    """The element that numpy's broadcasting puts at these indices of a larger shape."""
    return tensor[tuple(indices[len(indices) - tensor.rank :])]


def elementwise(function: Callable[..., Value], *tensors: Tensor) -> Tensor:
    """`function` of the tensors' elements, with numpy's broadcasting."""
    shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
    return compute(shape, lambda i: function(*(broadcast_load(tensor, i) for tensor in tensors)))


def cast(tensor: Tensor, dtype: Any) -> Tensor:
    return tensor if tensor.dtype == dtype else elementwise(lambda x: x.cast(dtype), tensor)


def reshape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    if same_shape(shape, tensor.shape):
        return tensor
    return compute(shape, lambda i: tensor[unravel(ravel(i, shape), tensor.shape)])


def transpose(tensor: Tensor, order: Sequence[int]) -> Tensor:
    order = list(order)
    shape = [tensor.shape[axis] for axis in order]
    return compute(shape, lambda i: tensor[[i[order.index(axis)] for axis in range(tensor.rank)]])


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """Each input is written by its own kernel, often its producer's, so their number is not limited."""
    starts = [0, *itertools.accumulate(tensor.shape[axis] for tensor in tensors)]
    shape = list(tensors[0].shape)
    shape[axis] = starts[-1]
    axis %= len(shape)

    def part(tensor: Tensor, start: int) -> Any:
        return tensor.shape, lambda i: ((*i[:axis], i[axis] + start, *i[axis + 1 :]), tensor[i])

    return assemble(shape, tensors[0].dtype, *map(part, tensors, starts))


def reduce_axes(tensor: Tensor, axes: Sequence[int], operator: str, identity: Any) -> Tensor:
    """A reduction over some axes, which stay with size 1."""
    axes = sorted(axis % tensor.rank for axis in axes)
    shape = [1 if axis in axes else size for axis, size in enumerate(tensor.shape)]

    def term(i: Indices, r: Indices) -> Value:
        return tensor[[r[axes.index(axis)] if axis in axes else i[axis] for axis in range(tensor.rank)]]

    return reduce(shape, [tensor.shape[axis] for axis in axes], operator, identity, term)
