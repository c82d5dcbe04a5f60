"""Operation-by-operation use: calls are recorded, and a read runs what it needs as one cached graph."""

from __future__ import annotations

import bisect
import functools
import inspect
import itertools
import pickle
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from trivium.webnn.builder import GraphBuilder, Operand
from trivium.webnn.call import Call, Recipe
from trivium.webnn.descriptors import frozen_copy
from trivium.webnn.dispatcher import remembered
from trivium.webnn.limits import LIMITS
from trivium.webnn.operators import Operators
from trivium.webnn.storage import Storage
from trivium.webnn.tensor import Tensor, storage_of

if TYPE_CHECKING:
    from trivium.webnn.built import BuiltGraph
    from trivium.webnn.context import WebnnContext

MOST_STRUCTURES = 64
_MOST_VARIANTS = 4
_MOST_CALLS = 8192
_DEEPEST = 1000
"""A chain this long runs without waiting for a read, so that an unread loop cannot grow without end."""

_Place = tuple[int, int]
"""An operation's index in its graph, and the position of one of its results."""


class Deferred:
    """A recorded operation. It lives for as long as one of its results has not been kept."""

    habit: _Habit | None = None
    """That of the graph in which it has run already, without all of its results being kept."""
    siblings: Sequence[weakref.ref[Storage]] = ()
    """Its results, if it has several."""

    def __init__(self, number: int, recipe: Recipe, operands: list[Storage | None]) -> None:
        self.number, self.recipe, self.operands = number, recipe, operands
        self.depth = 1
        self.variables = [storage for storage in operands if storage and not storage.constant]
        for storage in self.variables:
            storage.uses += 1
            if (earlier := storage.deferred) and earlier.depth >= self.depth:
                self.depth = earlier.depth + 1

    def __del__(self) -> None:
        for storage in self.variables:
            storage.uses -= 1


@dataclass
class _Habit:
    """What is remembered about one structure of operations."""

    graphs: OrderedDict[Hashable, BuiltGraph] = field(default_factory=OrderedDict)
    """By the results that they keep."""
    keeps_all: bool = False
    """Whether to keep each intermediate that can still be read, and not only the one being read.

    Keeping them prevents fusion, so it starts only once one has had to be computed a second time, as
    happens in a loop that carries state.
    """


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
        self._habits: OrderedDict[tuple[Any, ...], _Habit] = OrderedDict()
        self._lock = threading.RLock()

    def _admit(self, call: Call[Tensor], name: str, operand: Any) -> None:
        storage_of(self._context, operand, f"{call}: {name}")

    def _record(self, recipe: Recipe, operands: Sequence[Tensor | None]) -> list[Tensor]:
        deferred = Deferred(next(self._numbers), recipe, [tensor and tensor._storage for tensor in operands])
        results = list(map(Storage, recipe.outputs))
        if len(results) > 1:
            deferred.siblings = list(map(weakref.ref, results))
            for position, storage in enumerate(results):
                storage.position = position
        tensors = []
        for storage in results:
            storage.deferred = deferred
            tensors.append(Tensor(self._context, storage))
        if deferred.depth >= _DEEPEST:
            self._compute(results)
        return tensors

    def _tensor(self, value: Any, operator: str) -> Tensor:
        if isinstance(value, Tensor):
            storage_of(self._context, value, f"a tensor given to {operator}")
            return value
        if value is None or isinstance(value, Operand):
            raise TypeError(f"{operator}: {value!r} is neither a tensor nor an array.")
        return Tensor(self._context, Storage.of(frozen_copy(f"an operand of {operator}", value)))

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
            wanted = [storage for storage in wanted if storage.deferred]
            if not wanted:
                return
            operations, results = _behind(wanted)
            structure, inputs = _describe(operations)
            habit = remembered(self._habits, structure, _Habit, MOST_STRUCTURES)
            earlier = [operation.habit for operation in operations if operation.habit]
            for each in earlier:
                each.keeps_all = True
            outputs = _to_keep(operations, results if earlier or habit.keeps_all else wanted)
            places = tuple(outputs.values())
            graph = remembered(
                habit.graphs, places, lambda: self._build(operations, inputs, places), _MOST_VARIANTS
            )
            self._context._submit(
                graph,
                {f"input_{index}": storage for index, storage in enumerate(inputs)},
                {f"output_{index}": storage for index, storage in enumerate(outputs)},
                wait=wait,
            )
            for operation in operations:
                operation.habit = habit
            for storage in outputs:
                storage.deferred = None

    def _build(
        self, operations: Sequence[Deferred], inputs: list[Storage], outputs: Sequence[_Place]
    ) -> BuiltGraph:
        builder = GraphBuilder(self._context)
        leaves = {
            each: builder.input(f"input_{index}", *each.descriptor) for index, each in enumerate(inputs)
        }
        results: dict[Deferred, list[Operand]] = {}

        def operand(storage: Storage) -> Operand:
            if storage.deferred:
                return results[storage.deferred][storage.position]
            return leaves.setdefault(storage, Operand(builder, storage.descriptor, storage))

        for operation in operations:
            operands = [each and operand(each) for each in operation.operands]
            results[operation] = builder._record(operation.recipe, operands)
        kept = [results[operations[index]][position] for index, position in outputs]
        return builder.build({f"output_{index}": each for index, each in enumerate(kept)})

    def _forget(self, constant: Storage) -> None:
        """Drop the graphs that hold this constant."""
        with self._lock:
            for structure in [structure for structure in self._habits if constant in structure]:
                self._habits.pop(structure).graphs.clear()


def _behind(wanted: Sequence[Storage]) -> tuple[list[Deferred], list[Storage]]:
    """The operations that must run first, in the order of the calls, and the results on the way."""
    found: dict[int, Deferred] = {}
    results = list(wanted)
    for storage in results:
        if (operation := storage.deferred) and operation.number not in found:
            found[operation.number] = operation
            results += operation.variables
    return [found[number] for number in sorted(found)], results


def _describe(operations: Sequence[Deferred]) -> tuple[tuple[Any, ...], list[Storage]]:
    """A key that is equal for equal graphs, and the values that this one reads."""
    structure: list[Any] = []
    indices: dict[Deferred, int] = {}
    inputs: dict[Storage, int] = {}
    for index, operation in enumerate(operations):
        indices[operation] = index
        structure.append(operation.recipe)
        for storage in operation.operands:
            if storage is None or storage.constant:
                structure.append(storage)
            elif storage.deferred:
                structure.append((indices[storage.deferred], storage.position))
            else:
                structure.append(inputs.setdefault(storage, len(inputs)))
    return tuple(structure), list(inputs)


def _to_keep(operations: Sequence[Deferred], candidates: Sequence[Storage]) -> dict[Storage, _Place]:
    """Those of the candidates and their siblings that a tensor or another operation still refers to."""
    places: dict[Storage, _Place] = {}
    numbers = [operation.number for operation in operations]
    inside: Counter[Storage] = Counter()
    for candidate in candidates:
        if operation := candidate.deferred:
            for storage in [sibling() for sibling in operation.siblings] or [candidate]:
                if storage and storage.deferred:
                    if not (storage.held or inside):
                        inside.update(each for operation in operations for each in operation.variables)
                    if storage.held or storage.uses > inside[storage]:
                        places[storage] = bisect.bisect_left(numbers, operation.number), storage.position
    return dict(sorted(places.items(), key=lambda item: item[1]))


def _signature(values: Any) -> Hashable:
    """Equal only for options that mean the same, which 1 and 1.0, or 0.0 and -0.0, do not.

    Pickling tells them apart and takes lists and arrays, in a third of the time of a loop in Python.
    """
    try:
        return pickle.dumps(values)
    except (pickle.PicklingError, TypeError, AttributeError):
        return object()  # No valid option fails to pickle, and the check that follows says what is wrong.


def _remembering(operator: str) -> Callable[..., Any]:
    """The operator, checked once for each combination of types and options.

    Checking takes several times as long as recording, and a loop makes the same calls again and again.
    """
    method = getattr(Operators, operator)
    limits = LIMITS.get(operator, {})
    parameters = list(inspect.signature(method).parameters)[1:]
    names = [name for name in parameters if name in limits]
    count = sum(1 for _ in itertools.takewhile(limits.__contains__, parameters))
    is_custom, listed = operator == "custom", operator == "concat"
    leading, trailing = (slice(1, None), slice(0)) if is_custom else (slice(count), slice(count, None))

    @functools.wraps(method)
    def call(self: Eager, *arguments: Any, **options: Any) -> Any:
        if listed and not arguments:
            arguments = (options.pop("inputs", None),)
        tensors = [*arguments[leading]]
        if listed:
            tensors = Call(self, operator, options.get("label", "")).sequence("inputs", tensors[0])
        given, named = len(tensors), []
        if options:
            for name in names:
                if options.get(name) is not None:
                    named.append(name)
                    tensors.append(options.pop(name))
        key = [operator, given, _signature((arguments[trailing], options)), *named]
        if is_custom:
            key.append(id(arguments[0]) if arguments else None)  # The cached recipe keeps the operator alive.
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
                positional[leading] = [inputs[:given]] if listed else inputs[:given]
                return on_builder(*positional, **options | dict(zip(named, inputs[given:], strict=True)))

            checked = self._calls[signature] = self._check(operator, tensors, rehearse)
        recipe, positions, returns_list = checked
        made = self._record(recipe, [None if at is None else tensors[at] for at in positions])
        return made if returns_list else made[0]

    return call


for _operator in (*LIMITS, "custom"):
    setattr(Eager, _operator, _remembering(_operator))
