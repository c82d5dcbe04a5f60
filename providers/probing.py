"""Finds the operations that an engine rejects, by trying one of each kind and halving on failure."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence

import xxhash

from trivium.graph.model import Model, Operation, ValueType

_MOST_REMEMBERED = 50_000


def isolate(model: Model, operations: Sequence[Operation]) -> Model:
    """A model of just these operations, in which each has an effect on the outputs."""
    written = dict.fromkeys(name for operation in operations for name in operation.writes)
    read = dict.fromkeys(name for operation in operations for name in operation.reads)
    return Model(
        operations=tuple(operations),
        inputs=tuple(name for name in read if name not in written and name not in model.constants),
        outputs=tuple(name for name in written if name not in read),
        types={name: model.types[name] for name in (*read, *written)},
        constants={name: model.constants[name] for name in read if name in model.constants},
        opsets=model.opsets,
    )


class Prober:
    """Asks an engine once about each kind of operation: operator, attributes, types and ranks."""

    def __init__(self, attempt: Callable[[Model], str | None]) -> None:
        """`attempt` gives the engine a model, and returns its complaint if it has one."""
        self._attempt = attempt
        # Refusals are not remembered: one may be due to a single model's shapes or constants.
        self._accepted: set[Hashable] = set()

    def refusals(self, model: Model, operations: Iterable[Operation]) -> dict[str, str]:
        opsets = tuple(sorted(model.opsets.items()))
        kinds: dict[Hashable, list[Operation]] = {}
        for operation in operations:
            kind = (opsets, _kind(model, operation))
            if kind not in self._accepted:
                kinds.setdefault(kind, []).append(operation)
        complaints = self._search(model, [members[0] for members in kinds.values()]) if kinds else {}
        if len(self._accepted) > _MOST_REMEMBERED:
            self._accepted.clear()
        refused: dict[str, str] = {}
        for kind, members in kinds.items():
            if complaint := complaints.get(members[0].name):
                refused.update((member.name, complaint) for member in members)
            else:
                self._accepted.add(kind)
        return refused

    def _search(self, model: Model, operations: Sequence[Operation]) -> dict[str, str]:
        complaint = self._attempt(isolate(model, operations))
        if complaint is None:
            return {}
        if len(operations) == 1:
            return {operations[0].name: complaint}
        half = len(operations) // 2
        return self._search(model, operations[:half]) | self._search(model, operations[half:])


def _kind(model: Model, operation: Operation) -> Hashable:
    def outline(name: str) -> Hashable:
        if not name:
            return None
        value: ValueType = model.types[name]
        rank = None if value.shape is None else len(value.shape)
        return (getattr(value.dtype, "type", None), rank, value.container, name in model.constants)

    attributes = b"".join(proto.SerializeToString() for proto in operation.attribute_protos)
    return (
        operation.domain,
        operation.op_type,
        attributes if len(attributes) < 256 else xxhash.xxh3_128_digest(attributes),
        tuple(map(outline, (*operation.inputs, *operation.captures))),
        tuple(map(outline, operation.outputs)),
    )
