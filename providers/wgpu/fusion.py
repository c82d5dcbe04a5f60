"""Decides which tensors get a buffer, and folds all others into the kernels that read them.

Tensors are visited from the outputs backwards. One is inlined into its only reader if that repeats no work.
Three cases go further: a matmul or convolution takes the elementwise work after it as its epilogue;
reductions along one row join the kernel that uses them, which covers softmax and every normalisation, whole
or decomposed; and a softmax between two matmuls becomes attention.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trivium.providers.wgpu.ir.indices import Index, combine, ravel
from trivium.providers.wgpu.ir.node import FLOAT32, Value, apply, constant, loads, reduction, walk
from trivium.providers.wgpu.ir.sizes import at_most, example, same, same_shape
from trivium.providers.wgpu.ir.substitution import substitute
from trivium.providers.wgpu.ir.tensor import Assembled, Computed, Indices, Procedure, Produced, Tensor
from trivium.providers.wgpu.shader import Shader

_MOST_NODES = 240
"""In one kernel's expression. It bounds recursion and the driver's compile time."""
_WIDEST_HEAD = 128
"""Attention keeps a row of queries and of results in registers."""


@dataclass(eq=False)
class Stage:
    """One fused kernel: for all values of `axes`, `value` goes to `target[indices]`."""

    target: Tensor
    axes: Indices
    indices: Indices
    value: Value
    operation: str
    """The operation that its time is reported under."""
    rows: frozenset[Index] | None = None
    """The axes that its reductions depend on, if each result is used all along a row."""

    @property
    def size(self) -> int:
        return count(self.axes)

    def reads(self) -> list[Value]:
        return loads(self.value, *self.indices)

    def reductions(self) -> list[Value]:
        """Inner ones first."""
        return [node for node in walk(self.value) if node.operator == "reduce"]

    def store(self, shader: Shader, replacements: Mapping[Any, Any]) -> None:
        """Write the element that the replacements, of the axes and of finished reductions, pick."""
        shader.store(self.target, self.place(replacements), substitute(self.value, replacements))

    def place(self, replacements: Mapping[Any, Any]) -> Indices:
        """The indices in the target of the element that the replacements pick."""
        return tuple(substitute(each, replacements) for each in self.indices)

    def replace(self, replacements: Mapping[Any, Any]) -> None:
        self.value = substitute(self.value, replacements)
        self.indices = tuple(substitute(each, replacements) for each in self.indices)


def count(axes: Iterable[Index]) -> int:
    return math.prod(axis.extent for axis in axes)


def is_contraction(node: Value) -> bool:
    """Whether this sums products, of floats or of packed bytes, and results share a factor."""
    if node.operator != "reduce" or node.detail[0] != "add":
        return False
    term = node.arguments[0]
    if term.operator != "dot_bytes" and (term.operator != "mul" or node.dtype != FLOAT32):
        return False
    left, right = (factor.variables - set(node.detail[1]) for factor in term.arguments)
    return left != right and all(factor.variables & set(node.detail[1]) for factor in term.arguments)


def is_attention(node: Value) -> bool:
    """The term of such a reduction is `weigh(score, value)`, and the result is `softmax(score) . value`."""
    return node.operator == "reduce" and node.detail[0] in ("attend", "attend_or_zero")


def fuse(outputs: Collection[Tensor], bindings: int, *, enabled: bool = True) -> list[Stage | Procedure]:
    """The kernels that fill the outputs, in order, each binding at most `bindings` buffers if it can."""
    steps: list[tuple[int, Stage | Procedure]] = []
    readers: dict[Tensor, dict[Stage | Procedure, None]] = {}
    pending: list[tuple[int, Tensor]] = []
    started: set[Procedure] = set()

    def note(tensors: Iterable[Tensor], reader: Stage | Procedure | None) -> None:
        for tensor in tensors:
            if tensor not in readers:
                heapq.heappush(pending, (-tensor.serial, tensor))
            readers.setdefault(tensor, {}).update({} if reader is None else {reader: None})

    note(outputs, None)
    while pending:
        tensor = heapq.heappop(pending)[1]
        stages: list[Stage] = []
        if isinstance(tensor, Produced) and tensor.procedure not in started:
            started.add(tensor.procedure)
            steps.append((tensor.serial, tensor.procedure))
            note(tensor.reads(), tensor.procedure)
        elif isinstance(tensor, Assembled):
            stages = [Stage(tensor, w.axes, w.indices, w.value, tensor.operation) for w in tensor.writes]
        elif isinstance(tensor, Computed) and tensor.size:
            users = [user for user in readers[tensor] if isinstance(user, Stage)]
            free = enabled and tensor not in outputs and len(users) == len(readers[tensor])
            if free and (
                all(_inline(tensor, user, bindings) for user in users)
                if _is_trivial(tensor)
                else len(users) == 1 and _absorb(tensor, users[0], bindings)
            ):
                for user in users:
                    note((each.detail for each in user.reads()), user)
                continue
            stages = [Stage(tensor, tensor.axes, tensor.axes, tensor.value, tensor.operation)]
        for stage in stages:
            steps.append((tensor.serial, stage))
            note((each.detail for each in stage.reads()), stage)
    return [step for _, step in sorted(steps, key=lambda pair: pair[0])]


def _is_trivial(tensor: Computed) -> bool:
    """Whether it only widens another tensor, which is cheaper to repeat than to store."""
    value = tensor.value
    return (
        value.operator == "cast"
        and value.arguments[0].operator == "load"
        and value.arguments[0].dtype.itemsize < value.dtype.itemsize
        and len(loads(value)) == 1
    )


def _inline(tensor: Computed, stage: Stage, bindings: int) -> bool:
    reads = stage.reads()
    buffers = {each.detail for each in reads}.union(tensor.reads()) - {tensor}
    if not _is_trivial(tensor) and (
        len(buffers) >= bindings or len(walk(stage.value)) + len(walk(tensor.value)) > _MOST_NODES
    ):
        return False
    # One site may lie in another's index, as in x[x[i]], so they go one at a time, innermost first.
    while site := [each for each in stage.reads() if each.detail is tensor][:1]:
        stage.replace({site[0]: tensor.at(site[0].arguments)})
    return True


def _absorb(tensor: Computed, stage: Stage, bindings: int) -> bool:
    """Inline a tensor into its only reader, if that pays."""
    sites = [each for each in stage.reads() if each.detail is tensor]
    if not sites:
        return True
    site, reductions = sites[0], stage.reductions()
    reduces = any(node.operator == "reduce" for node in walk(tensor.value))
    if reduces and site in loads(*stage.indices):
        return False
    if len(sites) > 1:
        again = stage.rows is not None and not reduces and _reads_statistic(tensor)
        return again and _inline(tensor, stage, bindings)
    if reductions and is_attention(reductions[-1]):
        return _absorb_into_attention(tensor, stage, site, bindings)
    if len(reductions) == 1 and _start_attention(tensor, stage, site, reductions[0]):
        return True
    if is_contraction(tensor.value):
        return not reductions and _take_as_epilogue(tensor, stage, site, bindings)
    rows, length = site.variables, _row_length(tensor)
    if (
        not at_most(length, 1)
        and rows < set(stage.axes)
        and (stage.rows == rows or (stage.rows is None and not reductions))
        and same(count(rows), tensor.size)
        and same(tensor.size * length, stage.size)
    ):
        if fused := _inline(tensor, stage, bindings):
            stage.rows = rows
        return fused
    inside = [node for node in reductions if site in walk(node)]
    if (reduces and reductions) or any(is_contraction(node) for node in inside):
        return False
    evaluations = stage.size * count(axis for node in inside for axis in node.detail[1])
    if stage.rows is not None:
        evaluations = count(stage.rows | rows)
    if not at_most(evaluations, tensor.size) or not _inline(tensor, stage, bindings):
        return False
    if reduces:
        stage.operation = tensor.operation
    return True


def _row_length(tensor: Tensor, depth: int = 8) -> int:
    """How many terms the reduction has that this tensor is, or is an elementwise function of; else 0."""
    if not isinstance(tensor, Computed) or not depth or is_contraction(tensor.value):
        return 0
    if tensor.value.operator == "reduce":
        return count(tensor.value.detail[1])
    lengths = (_row_length(each, depth - 1) for each in tensor.reads() if same(each.size, tensor.size))
    return max(lengths, key=example, default=0)


def _reads_statistic(tensor: Computed) -> bool:
    others = (each for each in tensor.reads() if not same(each.size, tensor.size))
    return any(same(tensor.size, each.size * _row_length(each)) for each in others)


def _take_as_epilogue(tensor: Computed, stage: Stage, site: Value, bindings: int) -> bool:
    """Make the stage run over the contraction's own axes, whatever reshapes and transposes lie between."""
    if not same(stage.size, tensor.size) or loads(*stage.indices):
        return False
    inverse = _invert(ravel(site.arguments, tensor.shape), stage.axes, ravel(tensor.axes, tensor.shape))
    buffers = {each.detail for each in stage.reads()}.union(tensor.reads()) - {tensor}
    if inverse is None or len(buffers) >= bindings:
        return False
    stage.replace({site: tensor.value, **inverse})
    stage.axes, stage.operation = tensor.axes, tensor.operation
    return True


def _invert(position: Index, axes: Sequence[Index], result: Index) -> dict[Index, Index] | None:
    """Each axis in terms of `result`, if `position` only reorders the digits of the axes."""
    digits: dict[Index, list[tuple[int, int, Index]]] = {axis: [] for axis in axes if axis.variables}
    weight, remaining = 1, dict(position.terms)
    while remaining:
        atom = next((each for each, factor in remaining.items() if same(factor, weight)), None)
        if atom is None:
            return None
        factor = remaining.pop(atom)
        inner = atom.arguments[0] if atom.operator == "modulo" else atom
        axis, unit = (inner.arguments[0], inner.detail) if inner.operator == "divide" else (inner, 1)
        if axis not in digits:
            return None
        digits[axis].append((unit, atom.extent, result // factor % atom.extent))
        weight *= atom.extent
    for axis, parts in digits.items():
        parts.sort(key=lambda part: example(part[0]))
        units = [1, *(unit * extent for unit, extent, _ in parts)]
        if not same_shape(units, [*(unit for unit, _, _ in parts), axis.extent]):
            return None
    if not same(position.offset, 0):
        return None
    return {axis: combine((digit, unit) for unit, _, digit in parts) for axis, parts in digits.items()}


def _start_attention(tensor: Computed, stage: Stage, site: Value, product: Value) -> bool:
    """Turn `sum(softmax(scores) * values)` into one reduction."""
    if not is_contraction(product) or site not in product.arguments[0].arguments:
        return False
    weights = _before_nan_to_zero(tensor) or tensor
    operator = "attend" if weights is tensor else "attend_or_zero"
    if (
        not isinstance(weights, Computed)
        or weights.softmax_of is None
        or not same_shape(weights.shape, tensor.shape)
    ):
        return False
    scores, axis = weights.softmax_of
    keys = product.detail[1]
    others = [each for n, each in enumerate(site.arguments) if n != axis]
    if keys != (site.arguments[axis],) or not same(keys[0].extent, scores.shape[axis]):
        return False
    width = count(product.variables - site.variables)
    if any(keys[0] in each.variables for each in others) or not at_most(width, _WIDEST_HEAD):
        return False
    values = next(factor for factor in product.arguments[0].arguments if factor is not site)
    term = apply("weigh", scores[site.arguments], values)
    stage.replace({product: reduction(operator, keys, term, product.arguments[1])})
    return True


def _before_nan_to_zero(tensor: Computed) -> Tensor | None:
    """`x`, if the tensor is `where(is_nan(x), 0, x)`: PyTorch's way to give zeros for a wholly masked row."""
    if tensor.value.operator != "where":
        return None
    test, zero, kept = tensor.value.arguments
    if test.operator == "load" and isinstance(test.detail, Computed):
        test = test.detail.at(test.arguments)
    matches = test.operator == "is_nan" and test.arguments == (kept,) and zero is constant(0, FLOAT32)
    return kept.detail if matches and kept.operator == "load" and kept.arguments == tensor.axes else None


def _absorb_into_attention(tensor: Computed, stage: Stage, site: Value, bindings: int) -> bool:
    *inner, outer = stage.reductions()
    score = outer.arguments[0].arguments[0]
    if site not in walk(outer):
        plain = all(node.operator != "reduce" for node in walk(tensor.value))
        return plain and at_most(stage.size, tensor.size) and _inline(tensor, stage, bindings)
    if (
        site not in walk(score)
        or not at_most(count(score.variables), tensor.size)
        or any(site in walk(n) for n in inner)
    ):
        return False
    if any(node.operator == "reduce" for node in walk(tensor.value)) and (
        inner or not is_contraction(tensor.value) or not at_most(count(tensor.value.detail[1]), _WIDEST_HEAD)
    ):
        return False
    return _inline(tensor, stage, bindings)
