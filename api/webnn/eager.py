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
from typing import TYPE_CHECKING, Any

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

    __slots__ = ("checked", "depth", "habit", "number", "operands", "siblings", "variables")

    def __init__(self, number: int, checked: _Checked, operands: list[Storage]) -> None:
        self.number, self.checked = number, checked
        self.operands = operands
        """In the order of the call, not of the operator."""
        self.habit: _Habit | None = None
        """That of the graph in which it has run already, without all of its results being kept."""
        self.siblings: Sequence[weakref.ref[Storage]] = ()
        """Its results, if it has several."""
        self.variables = variables = []
        depth = 0
        for storage in operands:
            if not storage.constant:
                variables.append(storage)
                storage.uses += 1
                if (earlier := storage.deferred) and earlier.depth > depth:
                    depth = earlier.depth
        self.depth = depth + 1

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


@dataclass(frozen=True, eq=False, slots=True)
class _Checked:
    """A valid call, which holds for any tensors of the same types."""

    recipe: Recipe
    positions: tuple[int | None, ...]
    """Which of the call's tensors each operand is."""
    returns_list: bool


class Eager(Operators[Tensor]):
    """The builder's operators on tensors. Each returns at once; arrays are accepted in place of tensors.

    The base class gives the signatures. `_remembering` replaces each method, and has a builder do the checks.
    """

    def __init__(self, context: WebnnContext) -> None:
        self._context = context
        self._numbers = itertools.count()
        self._calls: dict[Hashable, _Checked] = {}
        self._habits: OrderedDict[tuple[Any, ...], _Habit] = OrderedDict()
        self._lock = threading.RLock()

    def _defer(self, checked: _Checked, operands: list[Storage]) -> Any:
        deferred = Deferred(next(self._numbers), checked, operands)
        if checked.returns_list:
            results = [Storage(descriptor, deferred) for descriptor in checked.recipe.outputs]
            deferred.siblings = [weakref.ref(storage) for storage in results]
            for position, storage in enumerate(results):
                storage.position = position
            made = [Tensor(self._context, storage) for storage in results]
        else:
            results = [Storage(checked.recipe.outputs[0], deferred)]
            made = Tensor(self._context, results[0])
        if deferred.depth >= _DEEPEST:
            self._compute(results)
        return made

    def _storage(self, value: Any, operator: str) -> Storage:
        if isinstance(value, Tensor):
            return storage_of(self._context, value, f"a tensor given to {operator}")
        if value is None or isinstance(value, Operand):
            raise TypeError(f"{operator}: {value!r} is neither a tensor nor an array.")
        return Storage.of(frozen_copy(f"an operand of {operator}", value))

    def _check(self, operator: str, operands: Sequence[Storage], call: Callable[..., Any]) -> _Checked:
        """Make the call on a builder, with an input in place of each tensor."""
        builder = GraphBuilder()
        inputs = [builder.input(str(index), *storage.descriptor) for index, storage in enumerate(operands)]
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
            given, checked = operation.operands, operation.checked
            operands = [None if at is None else operand(given[at]) for at in checked.positions]
            results[operation] = builder._record(checked.recipe, operands)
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
        structure.append(operation.checked)
        for storage in operation.operands:
            if storage.constant:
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

    def rehearse(
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        named: list[str],
        on_builder: Any,
        inputs: list[Operand],
    ) -> Any:
        given = len(inputs) - len(named)
        positional = list(arguments)
        positional[leading] = [inputs[:given]] if listed else inputs[:given]
        return on_builder(*positional, **options, **dict(zip(named, inputs[given:], strict=True)))

    @functools.wraps(method)
    def call(self: Eager, *arguments: Any, **options: Any) -> Any:
        tensors: Any = arguments[leading]
        if listed:
            arguments = arguments or (options.pop("inputs", None),)
            tensors = tuple(
                Call(GraphBuilder(), operator, options.get("label", "")).sequence("inputs", arguments[0])
            )
        named = []
        for name in names:
            if name in options and options[name] is not None:
                named.append(name)
                tensors += (options.pop(name),)
        try:
            # Unlike a tuple, a pickle takes lists and arrays, and tells 1 from 1.0 and 0.0 from -0.0.
            key: list[Hashable] = [operator, pickle.dumps((arguments[trailing], options, named))]
        except (pickle.PicklingError, TypeError, AttributeError):
            key = [object()]  # No valid option fails to pickle, and the check says what is wrong.
        if is_custom and arguments:
            key.append(id(arguments[0]))  # The cached recipe keeps the operator alive.
        context, operands = self._context, []
        context._check_alive()
        for tensor in tensors:
            storage = tensor._storage if type(tensor) is Tensor and tensor._context is context else None
            if storage is None:
                storage = self._storage(tensor, operator)
            operands.append(storage)
            key.append(storage.descriptor)
        checked = self._calls.get(signature := tuple(key))
        if checked is None:
            checked = self._check(operator, operands, functools.partial(rehearse, arguments, options, named))
            self._calls[signature] = checked
        return self._defer(checked, operands)

    return call


for _operator in (*LIMITS, "custom"):
    setattr(Eager, _operator, _remembering(_operator))
