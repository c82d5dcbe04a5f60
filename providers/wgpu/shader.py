"""Writes WGSL: turns nodes into statements, once each, and declares the buffers that they touch."""

from __future__ import annotations

import functools
import itertools
import math
from collections import ChainMap
from collections.abc import Collection, Generator, Iterable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from trivium.providers.wgpu import scalars, storage
from trivium.providers.wgpu.ir.indices import Index, IndexLike, index, ravel, unravel, variable
from trivium.providers.wgpu.ir.node import (
    FLOAT32,
    UINT32,
    Node,
    Refusal,
    Value,
    apply,
    loads,
    named,
    reduction,
    walk,
)
from trivium.providers.wgpu.ir.sizes import at_most, divides, is_open, same
from trivium.providers.wgpu.ir.substitution import assign, substitute
from trivium.providers.wgpu.ir.tensor import Constant, Source, Tensor

MOST_WORKGROUPS = 65535
"""In one dimension of a dispatch. Every adapter allows this many."""
MOST_ITERATIONS = 65000
"""Of all loops in one invocation. Past 65,535, lavapipe leaves loops early and reports nothing."""
LONGEST_UNROLLED = 32
FIRST_WORKGROUP = "const first_workgroup = {}u;"
"""The line that changes when a long kernel is run in pieces."""
_SUBGROUP_BUILTINS = ("subgroup_id", "subgroup_invocation_id", "num_subgroups")


@dataclass(frozen=True, eq=False)
class Kernel:
    """One dispatch. Group 0 binds `tensors` in order."""

    name: str
    text: str
    tensors: tuple[Tensor, ...]
    workgroups: tuple[int, int, int]
    operation: str = ""
    """The operation that its time is reported under."""
    sizes: tuple[float, ...] = ()
    """The open sizes and scalar weights that it reads from a uniform buffer, bound after the tensors."""
    workgroup_bytes: int = 0
    work: int = 0
    """How many statements all its lanes run."""
    trusted: bool = False
    """Whether every index is proved to be in range and every loop to end, so that wgpu need not check."""


def is_writable(tensor: Tensor) -> bool:
    """Intermediates share a buffer, which one dispatch cannot bind as both `read` and `read_write`."""
    return not isinstance(tensor, Source | Constant)


class Shader:
    """A compute shader under construction. Call `threads` or `workgroups` first, and `finish` last."""

    def __init__(self, name: str, *, float16: bool = False, subgroups: bool = False) -> None:
        """The options are the optional features that it uses."""
        self.name = name
        self._float16, self._subgroups = float16, subgroups
        self._workgroup_bytes = 0
        self._sizes: dict[tuple[float, str], str] = {}
        self._lines: list[str] = []
        self._declarations: list[str] = []
        self._known: ChainMap[Any, str] = ChainMap()
        self._names = itertools.count()
        self._bindings: dict[Tensor, str] = {}
        self._vectorized: set[Tensor] = set()
        self._size, self._grid = 1, (1, 1, 1)
        self._repeats, self._iterations, self._statements = 1, 0, 0

    def workgroups(self, shape: Sequence[int], size: int) -> tuple[tuple[Index, ...], Index]:
        """Launch a workgroup of `size` lanes for each element of a shape; give its indices and the lane."""
        count = math.prod(shape)
        rows = (count - 1) // MOST_WORKGROUPS + 1 if count else 1
        columns = -(-count // rows)
        self._size, self._grid = size, (columns, rows, 1)
        self._declarations.append(FIRST_WORKGROUP.format(0))
        if same(rows, 1):
            self.line("let number = first_workgroup + group.x;")
        else:
            self.line(f"let number = first_workgroup + group.y * {self.number(columns)} + group.x;")
            self.line(f"if (number >= {self.number(count)}) {{ return; }}")
        number = self.declare_index("number", count)
        return tuple(self.pin(each) for each in unravel(number, shape)), self.declare_index("lane", size)

    def threads(self, shape: Sequence[int], size: int = 64) -> tuple[Index, ...]:
        """Launch an invocation for each element of a shape, and give its indices."""
        count = math.prod(shape)
        (group,), lane = self.workgroups([-(-count // size)], size)
        self.leave_unless(group * size + lane < count)
        return unravel(self.declare_index(self.text(group * size + lane), count), shape)

    def number(self, size: int) -> str:
        """A `u32` for a size, open or not. A negative one wraps around."""
        return self._uniform(size) if is_open(size) else f"{size % 2**32}u"

    def _uniform(self, number: float, role: str = "size") -> str:
        """Roles are kept apart, so that the text does not depend on which numbers happen to be equal."""
        return self._sizes.setdefault((number, role), f"size{len(self._sizes)}")

    def leave_unless(self, condition: Value) -> None:
        if condition.operator != "constant":
            self.line(f"if (!{self.text(condition)}) {{ return; }}")

    def declare_index(self, text: str, extent: int) -> Index:
        """The index for a `u32` that is known to be in `range(extent)`."""
        result = variable(extent)
        if result.variables:
            self._known[result] = text
        return result

    def pin(self, number: Index) -> Index:
        """Compute an index here, and hide how from the simplifier."""
        if not number.variables or number.operator == "variable":
            return number
        return self.declare_index(self.text(number - number.low), number.high - number.low + 1) + number.low

    def line(self, statement: str) -> None:
        self._statements += self._repeats
        self._lines.append("  " * len(self._known.maps) + statement)

    @contextmanager
    def block(self, header: str) -> Generator[None]:
        self.line(f"{header} {{")
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
        self.line("}")

    @contextmanager
    def when(self, condition: Value) -> Generator[None]:
        if condition.operator == "constant" and condition.number:
            yield
        else:
            with self.block(f"if ({self.text(condition)})"):
                yield

    @contextmanager
    def loop(self, extent: int, *, rolled: bool = False) -> Generator[Index]:
        """With `rolled` the bound has `group.z`, always 0, added, so that drivers cannot unroll the loop."""
        if same(extent, 1):
            yield index(0)
            return
        name, repeats = self._fresh("k"), self._repeats
        self._iterations += repeats * (extent + 1)
        self._repeats *= extent
        bound = self.number(extent) + " + group.z" * rolled
        with self.block(f"for (var {name} = 0u; {name} < {bound}; {name}++)"):
            yield self.declare_index(name, extent)
        self._repeats = repeats

    @contextmanager
    def loops(self, extents: Sequence[int]) -> Generator[tuple[Index, ...]]:
        if not extents:
            yield ()
            return
        with self.loop(extents[0]) as first, self.loops(extents[1:]) as rest:
            yield (first, *rest)

    def variable(self, initial: Value) -> Variable:
        name = self._fresh("a")
        self.line(f"var {name}: {storage.register(initial.dtype)} = {self.text(initial)};")
        return Variable(self, name, initial.dtype)

    def declare(self, text: str, *, mutable: bool = False) -> str:
        """A name for some WGSL of any type, as it is at this point."""
        name = self._fresh("a" if mutable else "v")
        self.line(f"{'var' if mutable else 'let'} {name} = {text};")
        return name

    def let(self, text: str, dtype: Any) -> Value:
        """The value of some WGSL, as it is at this point."""
        return named(self.declare(text), dtype)

    def workgroup_array(self, element: str, length: int) -> WorkgroupArray:
        """`element` is a WGSL scalar or vector type."""
        name = self._fresh("tile")
        self._declarations.append(f"var<workgroup> {name}: array<{element}, {length}>;")
        components = int(element[3]) if element.startswith("vec") else 1
        self._workgroup_bytes += length * components * (2 if "f16" in element else 4)
        return WorkgroupArray(self, name, length)

    def subscript(self, position: Index, length: int) -> str:
        """WGSL for a position in an array, clamped unless its range proves that it lies inside."""
        text = self.text(position)
        return text if position.is_below(length) else f"min({text}, {self.number(max(length - 1, 0))})"

    def read(self, tensor: Tensor, indices: Sequence[IndexLike]) -> Value:
        """An element, as it is at this point, of a tensor that this shader also writes."""
        position = self.subscript(ravel(indices, tensor.shape), tensor.size)
        text = storage.load(tensor.dtype, self.buffer(tensor), position, is_writable(tensor))
        return self.let(text, tensor.dtype)

    def store(self, tensor: Tensor, indices: Sequence[IndexLike], value: Value) -> None:
        position, text = self.subscript(ravel(indices, tensor.shape), tensor.size), self.text(value)
        self.line(storage.store(tensor.dtype, self.buffer(tensor), position, text))

    def store_four(self, tensor: Tensor, first: Sequence[IndexLike], values: Sequence[Value]) -> None:
        """Store an aligned run of a float32 tensor. All of a shader's stores to it must be of this kind."""
        self._vectorized.add(tensor)
        position = self.subscript(ravel(first, tensor.shape) // 4, tensor.size // 4)
        self.line(f"{self.buffer(tensor)}[{position}] = vec4({', '.join(map(self.text, values))});")

    def buffer(self, tensor: Tensor) -> str:
        """The name of a stored tensor's array."""
        return self._bindings.setdefault(tensor, f"buffer{len(self._bindings)}")

    def vectorize(self, *values: Value) -> None:
        """Bind as `vec4` each tensor that these values, not yet written, read in whole fours."""
        self._vectorized.update(each for each in self.read_in_fours(*values) if each not in self._bindings)

    def read_in_fours(self, *values: Value) -> list[Tensor]:
        """The tensors that `vectorize` would take."""
        positions: dict[Tensor, set[Index]] = {}
        for each in loads(*values):
            positions.setdefault(each.detail, set()).add(ravel(each.arguments, each.detail.shape))
        dtypes = (FLOAT32, UINT32, np.float16) if self._float16 else (FLOAT32, UINT32)
        return [
            tensor
            for tensor, used in positions.items()
            if tensor.dtype in dtypes and divides(4, tensor.size) and are_whole_fours(used)
        ]

    def hoist(self, *nodes: Node) -> None:
        """Compute now, before a loop, whatever parts of these nodes have all their variables known."""
        for node in walk(*nodes):
            if node.operator != "sum" and all(each in self._known for each in node.variables):
                self.text(node)

    def text(self, node: Any) -> str:
        """WGSL for a node: a `u32` for an index. Statements that it needs are written first."""
        text = self._known.get(node)
        if text is None:
            text = self._index(node) if isinstance(node, Index) else self._value(node)
            self._known[node] = text
        return text

    def _index(self, node: Index) -> str:
        # Negative indices wrap around, which leaves sums right and makes `within` one comparison.
        if node.operator == "sum" and not node.arguments:
            return self.number(node.offset)
        if is_open(node.offset):
            return f"({self.text(node - node.offset)} + {self._uniform(node.offset, 'offset')})"
        if not same(node.offset, 0):
            return f"({self.text(node - node.offset)} {' '.join(self._signed(node.offset))})"
        first = self.text(node.arguments[0])
        match node.operator:
            case "sum":
                signed = ((self.text(atom), *self._signed(factor)) for atom, factor in node.terms.items())
                terms = [f"{sign} {atom} * {factor}".removesuffix(" * 1u") for atom, sign, factor in signed]
                text = " ".join(terms)[2:] if terms[0][0] == "+" else " ".join(["0u", *terms])
            case "divide":
                text = f"{first} / {self.number(node.detail)}"
            case "modulo":
                text = f"{first} % {self.number(node.detail)}"
            case _:
                text = f"u32(clamp(i32({first}), 0i, i32({self.number(node.high)})))"
        name = self._fresh("n")
        self.line(f"let {name} = {text};")
        return name

    def _signed(self, size: int) -> tuple[str, str]:
        return ("-", self.number(-size)) if at_most(size, -1) else ("+", self.number(size))

    def _value(self, node: Value) -> str:
        match node.operator:
            case "constant" if self._sizes and _is_learned(node):
                # Layers that differ only in such numbers then have one text, and so one pipeline.
                return f"bitcast<f32>({self._uniform(float(node.number))})"
            case "constant":
                return storage.literal(node.dtype, node.number)
            case "size":
                return f"bitcast<{storage.register(node.dtype)}>({self.number(node.detail)})"
            case "named":
                return node.detail
            case "reduce":
                return self.text(self._reduce(node))
            case "load" if node.detail in self._vectorized:
                return self._component(node.detail, ravel(node.arguments, node.detail.shape))
            case "load":
                return self.read(node.detail, node.arguments).detail
            case "add" if node.dtype == FLOAT32:
                # Rounding a product before adding a constant would make the same error in every row.
                for product, other in (node.arguments, node.arguments[::-1]):
                    if product.operator == "mul" and product.variables and product not in self._known:
                        texts = ", ".join(self.text(each) for each in (*product.arguments, other))
                        return self.let(f"fma({texts})", FLOAT32).detail
        arguments = [self.text(argument) for argument in node.arguments]
        if all(argument.operator == "constant" for argument in node.arguments):
            # WGSL rejects a constant expression that overflows or divides by zero.
            arguments[0] = self.variable(node.arguments[0]).name
        match node.operator:
            case "position":
                text = f"i32({arguments[0]})"
            case "within":
                text = f"{arguments[0]} < {self.number(node.detail)}"
            case "dot_bytes":
                text = f"dot4I8Packed({arguments[0]}, {arguments[1]})"
            case "cast":
                text = scalars.cast(arguments[0], node.arguments[0].dtype, node.dtype)
            case _:
                text = scalars.apply(node.operator, [each.dtype for each in node.arguments], arguments)
        return self.let(text, node.dtype).detail

    def _component(self, tensor: Tensor, position: Index) -> str:
        key, part = (tensor, position // 4), position % 4
        if key not in self._known:
            vector = f"{self.buffer(tensor)}[{self.subscript(key[1], tensor.size // 4)}]"
            self._known[key] = self.declare(f"vec4<f32>({vector})" if tensor.dtype == np.float16 else vector)
        return self._known[key] + (f"[{self.text(part)}]" if part.variables else f".{'xyzw'[part.low]}")

    def _array_type(self, tensor: Tensor) -> str:
        if tensor not in self._vectorized:
            return storage.array_type(tensor.dtype, is_writable(tensor))
        return f"array<vec4<{'f16' if tensor.dtype == np.float16 else storage.register(tensor.dtype)}>>"

    def _reduce(self, node: Value) -> Value:
        """A sequential reduction, whose last axes are unrolled as far as they are short."""
        (operator, axes), (term, identity) = node.detail, node.arguments
        extents = [axis.extent for axis in axes]
        self.hoist(term)
        if at_most(math.prod(extents), LONGEST_UNROLLED):
            places = itertools.product(*map(range, extents))
            terms = [substitute(term, assign(axes, place)) for place in places]
            return functools.reduce(lambda left, right: apply(operator, left, right), terms)
        total = self.variable(identity)
        if len(axes) > 1:
            # Each level has a sum of its own, which keeps the rounding error of a long sum small.
            with self.loop(extents[0]) as position:
                rest = reduction(operator, axes[1:], substitute(term, {axes[0]: position}), identity)
                total.set(apply(operator, total.get(), rest))
            return total.get()
        length = extents[0] if at_most(extents[0], 2 * LONGEST_UNROLLED) else _block_length(extents[0])
        with self.loop(-(-extents[0] // length), rolled=True) as block:
            part = self.variable(identity)
            with self.loop(length, rolled=True) as step, self.when(block * length + step < extents[0]):
                part.set(apply(operator, part.get(), substitute(term, {axes[0]: block * length + step})))
            total.set(apply(operator, total.get(), part.get()))
        return total.get()

    def _fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._names)}"

    def finish(self) -> Kernel:
        if self._iterations > MOST_ITERATIONS:
            raise Refusal(f"it needs {self._iterations} steps in sequence, and some drivers stop at 65535")
        head = [
            f"@group(0) @binding({slot}) var<storage, {'read_write' if is_writable(tensor) else 'read'}> "
            f"{name}: {self._array_type(tensor)};"
            for slot, (tensor, name) in enumerate(self._bindings.items())
        ]
        if self._sizes:
            vectors = f"array<vec4<u32>, {-(-len(self._sizes) // 4)}>"
            head.append(f"@group(0) @binding({len(head)}) var<uniform> sizes: {vectors};")
        sizes = [
            f"  let {name} = sizes[{n // 4}].{'xyzw'[n % 4]};" for n, name in enumerate(self._sizes.values())
        ]
        body = "\n".join([*sizes, *self._lines])
        parameters = ["@builtin(workgroup_id) group: vec3<u32>", "@builtin(local_invocation_index) lane: u32"]
        if self._subgroups:
            parameters += [f"@builtin({name}) {name}: u32" for name in _SUBGROUP_BUILTINS]
        entry = f"@compute @workgroup_size({self._size})\nfn main({', '.join(parameters)}) {{"
        enabled = ["enable f16;"] if self._float16 else []
        text = "\n".join([*enabled, *head, *self._declarations, scalars.prelude(body), entry, body, "}\n"])
        return Kernel(
            self.name,
            text,
            tuple(self._bindings),
            self._grid,
            sizes=tuple(number for number, _ in self._sizes),
            workgroup_bytes=self._workgroup_bytes,
            work=self._statements * self._size * math.prod(self._grid),
        )


def are_whole_fours(positions: Collection[Index]) -> bool:
    """Whether these distinct positions make up aligned runs of four."""
    aligned = not any((position % 4).variables for position in positions)
    return aligned and len({position // 4 for position in positions}) * 4 == len(positions)


def _is_learned(constant: Value) -> bool:
    """Whether it has the many digits of a weight. Round numbers stay in the text, for drivers to fold."""
    is_float = constant.dtype == FLOAT32 and bool(np.isfinite(constant.number))
    return is_float and bool(constant.number.view(np.uint32) & 0xFFF)


def _block_length(count: int) -> int:
    """About the square root, and a divisor if one is near."""
    if is_open(count):
        return 16
    root = math.isqrt(count)
    return next((length for length in range(root, 2 * root) if count % length == 0), root)


@dataclass(frozen=True)
class WorkgroupArray:
    """`array[position]` is the WGSL that reads or assigns an element."""

    shader: Shader
    name: str
    length: int

    def __getitem__(self, position: Index) -> str:
        return f"{self.name}[{self.shader.subscript(position, self.length)}]"


@dataclass(frozen=True)
class Variable:
    """A mutable scalar."""

    shader: Shader
    name: str
    dtype: Any

    def get(self) -> Value:
        return self.shader.let(self.name, self.dtype)

    def set(self, value: Value) -> None:
        self.shader.line(f"{self.name} = {self.shader.text(value)};")

    def add_products(self, pairs: Iterable[tuple[Value, Value]], scale: Value | None = None) -> None:
        """Add products to this float32, after multiplying it by `scale`.

        They are summed among themselves first, so that only one rounding is as coarse as the total's.
        """
        (first, second), *rest = ((self.shader.text(a), self.shader.text(b)) for a, b in pairs)
        text = f"{first} * {second}"
        for left, right in rest:
            text = f"fma({left}, {right}, {text})"
        if scale is not None:
            text = f"fma({self.name}, {self.shader.text(scale)}, {text})"
        else:
            text = f"{self.name} + {text}" if rest else f"fma({first}, {second}, {self.name})"
        self.shader.line(f"{self.name} = {text};")
