"""Operation-by-operation use: calls are recorded, and a read runs what it needs as one cached graph."""

from __future__ import annotations

import functools
import inspect
import itertools
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trivium.webnn.builder import GraphBuilder, Operand
from trivium.webnn.call import Call, Recipe
from trivium.webnn.descriptors import Descriptor, as_data_type, frozen_copy
from trivium.webnn.limits import LIMITS
from trivium.webnn.operators import Operators
from trivium.webnn.storage import Storage
from trivium.webnn.tensor import Tensor, storage_of

if TYPE_CHECKING:
    from trivium.webnn.built import BuiltGraph
    from trivium.webnn.context import WebnnContext

MOST_GRAPHS = 64
_MOST_CALLS = 8192
_DEEPEST = 1000
"""A chain this long runs without waiting for a read, so that an unread loop cannot grow without end."""

_PLAIN = {int, str, type(None)}


class Deferred:
    """An operation that has been recorded and has not run."""

    __slots__ = ("depth", "number", "operands", "recipe", "results")

    def __init__(self, number: int, depth: int, recipe: Recipe, operands: list[Storage | None]) -> None:
        self.number, self.depth, self.recipe, self.operands = number, depth, recipe, operands
        self.results = [Storage(descriptor) for descriptor in recipe.outputs]


class _Checked(NamedTuple):
    """A valid call, which holds for any tensors of the same types."""

    recipe: Recipe
    positions: tuple[int | None, ...]
    """Which of the call's tensors each operand is."""
    returns_list: bool


class Eager(Operators[Tensor]):
    """The builder's operators on tensors. Each returns at once; arrays are accepted in place of tensors."""

    def __init__(self, context: WebnnContext) -> None:
        self._context = context
        self._numbers = itertools.count()
        self._calls: dict[Hashable, _Checked] = {}
        self._graphs: OrderedDict[tuple[Any, ...], BuiltGraph] = OrderedDict()
        self._lock = threading.RLock()

    def _admit(self, call: Call[Tensor], name: str, operand: Any) -> None:
        storage_of(self._context, operand, f"{call}: {name}")

    def _record(self, recipe: Recipe, operands: Sequence[Tensor | None]) -> list[Tensor]:
        storages = [tensor and tensor._storage for tensor in operands]
        depth = 0
        for storage in storages:
            if storage:
                storage.uses += 1
                if (earlier := storage.deferred) and earlier.depth > depth:
                    depth = earlier.depth
        deferred = Deferred(next(self._numbers), depth + 1, recipe, storages)
        tensors = []
        for storage in deferred.results:
            storage.deferred = deferred
            tensors.append(Tensor(self._context, storage))
        if depth >= _DEEPEST:
            self._compute(deferred.results)
        return tensors

    def _tensor(self, value: Any, operator: str) -> Tensor:
        if isinstance(value, Tensor):
            storage_of(self._context, value, f"a tensor given to {operator}")
            return value
        if value is None or isinstance(value, Operand):
            raise TypeError(f"{operator}: {value!r} is neither a tensor nor an array.")
        array = frozen_copy(f"an operand of {operator}", value)
        return Tensor(self._context, Storage(Descriptor(array.shape, as_data_type(array.dtype)), array))

    def _check(self, operator: str, tensors: Sequence[Tensor], call: Callable[..., Any]) -> _Checked:
        """Make the call on a builder, with an input in place of each tensor."""
        builder = GraphBuilder()
        inputs = [builder.input(str(index), *tensor._descriptor) for index, tensor in enumerate(tensors)]
        made = call(getattr(builder, operator), inputs)
        step = (made[0] if isinstance(made, list) else made)._source
        positions = tuple(operand and int(operand._source) for operand in step.operands)
        if len(self._calls) >= _MOST_CALLS:
            self._calls.clear()
        return _Checked(step.recipe, positions, isinstance(made, list))

    def _compute(self, wanted: Sequence[Storage], *, wait: bool = False) -> None:
        """Dispatch all that these values wait for."""
        with self._lock:
            operations = _behind(wanted)
            if not operations:
                return
            structure, inputs, outputs = _describe(operations)
            graph = self._graphs.get(structure)
            if graph is None:
                graph = self._graphs[structure] = self._build(operations, inputs, outputs)
                if len(self._graphs) > MOST_GRAPHS:
                    self._graphs.popitem(last=False)
            self._graphs.move_to_end(structure)
            self._context._submit(
                graph,
                {f"input_{index}": storage for index, storage in enumerate(inputs)},
                {f"output_{index}": storage for index, storage in enumerate(outputs)},
                wait=wait,
            )
            for operation in operations:
                for storage in operation.operands:
                    if storage:
                        storage.uses -= 1
                for storage in operation.results:
                    storage.deferred = None

    def _build(
        self, operations: Sequence[Deferred], inputs: list[Storage], outputs: list[Storage]
    ) -> BuiltGraph:
        builder = GraphBuilder(self._context)
        operands = {
            each: builder.input(f"input_{index}", *each.descriptor) for index, each in enumerate(inputs)
        }
        for operation in operations:
            for storage in operation.operands:
                if storage and storage not in operands:
                    operands[storage] = Operand(builder, storage.descriptor, storage)
            made = builder._record(operation.recipe, [each and operands[each] for each in operation.operands])
            operands.update(zip(operation.results, made, strict=True))
        return builder.build({f"output_{index}": operands[each] for index, each in enumerate(outputs)})

    def _forget(self, constant: Storage | None = None) -> None:
        """Drop the graphs that hold this constant, or all of them."""
        with self._lock:
            for structure in list(self._graphs):
                if constant is None or constant in structure:
                    del self._graphs[structure]


def _behind(wanted: Sequence[Storage]) -> list[Deferred]:
    """The operations that must run first, in the order of the calls."""
    found: dict[int, Deferred] = {}
    waiting: list[Storage | None] = list(wanted)
    while waiting:
        storage = waiting.pop()
        if storage and (operation := storage.deferred) and operation.number not in found:
            found[operation.number] = operation
            waiting += operation.operands
    return [found[number] for number in sorted(found)]


def _describe(operations: Sequence[Deferred]) -> tuple[tuple[Any, ...], list[Storage], list[Storage]]:
    """A key that is equal for equal graphs, the values that they read, and those that outlive them.

    An intermediate that a tensor or a later operation still refers to is an output too. Otherwise a loop
    that carries state would compute its whole history again at every read.
    """
    structure: list[Any] = []
    numbers: dict[Storage, int] = {}
    reads: list[Storage] = []
    inputs: list[Storage] = []
    for operation in operations:
        structure.append(operation.recipe)
        for storage in operation.operands:
            if storage is None or storage.constant:
                structure.append(storage)
                continue
            if storage not in numbers:
                numbers[storage] = len(numbers)
                inputs.append(storage)
            structure.append(numbers[storage])
            reads.append(storage)
        for storage in operation.results:
            numbers[storage] = len(numbers)
    inside = Counter(reads)
    results = (storage for operation in operations for storage in operation.results)
    outputs = [storage for storage in results if storage.held or storage.uses > inside.get(storage, 0)]
    return (*structure, "outputs", *(numbers[storage] for storage in outputs)), inputs, outputs


def _signature(value: Any) -> Hashable:
    """Equal only for options that mean the same, which 1, 1.0 and True, or 0.0 and -0.0, do not."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is list or kind is tuple:
        return kind, *[item if type(item) is int else _signature(item) for item in value]
    if isinstance(value, float):
        return float, value.hex()
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype.str, value.shape, value.tobytes()
    return kind, value if isinstance(value, Hashable) else object()


def _remembering(operator: str) -> Callable[..., Any]:
    """The operator, checked once for each combination of types and options.

    Checking takes several times as long as recording, and a loop makes the same calls again and again.
    """
    method = getattr(Operators, operator)
    operand_names = LIMITS.get(operator, {})
    parameters = list(inspect.signature(method).parameters)[1:]
    leading = slice(0, sum(1 for _ in itertools.takewhile(operand_names.__contains__, parameters)))
    if operator == "custom":
        leading = slice(1, None)
    listed = operator == "concat"

    @functools.wraps(method)
    def call(self: Eager, *arguments: Any, **options: Any) -> Any:
        if listed and not arguments and "inputs" in options:
            arguments = (options.pop("inputs"),)
        given = arguments[leading]
        if listed:
            given = Call(self, operator, options.get("label", "")).sequence(
                "inputs", given[0] if given else None
            )
        rest = arguments[: leading.start] if leading.start else arguments[leading.stop :]
        key = [operator, len(given), *map(_signature, rest)]
        named = []
        for name, value in options.items():
            if name in operand_names and value is not None:
                named.append(name)
                key.append((name,))
            else:
                key.append((name, value if type(value) in _PLAIN else _signature(value)))
        tensors = [*given, *[options[name] for name in named]] if named else list(given)
        context = self._context
        context._check_alive()
        for index, tensor in enumerate(tensors):
            if type(tensor) is not Tensor or tensor._context is not context or tensor._storage is None:
                tensor = tensors[index] = self._tensor(tensor, operator)
            key.append(tensor._descriptor)
        checked = self._calls.get(signature := tuple(key))
        if checked is None:

            def rehearse(on_builder: Callable[..., Any], inputs: list[Operand]) -> Any:
                positional = list(arguments)
                positional[leading] = [inputs[: len(given)]] if listed else inputs[: len(given)]
                return on_builder(
                    *positional, **options | dict(zip(named, inputs[len(given) :], strict=True))
                )

            checked = self._calls[signature] = self._check(operator, tensors, rehearse)
        recipe, positions, returns_list = checked
        made = self._record(recipe, [None if at is None else tensors[at] for at in positions])
        return made if returns_list else made[0]

    return call


for _operator in (*LIMITS, "custom"):
    setattr(Eager, _operator, _remembering(_operator))
