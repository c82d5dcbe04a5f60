"""Cut a subgraph out of a model, sharing its weights."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from trivium.graph.model import Model, Operation
from trivium.graph.opsets import loadable_opsets


def extract(
    model: Model, operations: Iterable[Operation | str], outputs: Sequence[str] | None = None
) -> Model:
    """The model made of these operations, given as objects or names in any order.

    Its inputs are in order of first use. By default its outputs are the values that other operations or the
    model's caller need, in order of writing. The time taken depends on the subgraph's size alone.
    """
    names = {each if isinstance(each, str) else each.name for each in operations}
    chosen = tuple(model.operations[index] for index in sorted(model.positions[name] for name in names))
    written = dict.fromkeys(name for operation in chosen for name in operation.writes)
    if outputs is None:
        wanted = set(model.outputs)
        outputs = [
            name
            for name in written
            if name in wanted or any(reader.name not in names for reader in model.readers.get(name, ()))
        ]
    read = [name for operation in chosen for name in operation.reads]
    outside = dict.fromkeys(name for name in (*read, *outputs) if name not in written)
    return Model(
        operations=chosen,
        inputs=tuple(name for name in outside if name not in model.constants),
        outputs=tuple(outputs),
        types={name: model.types[name] for name in (*outside, *written)},
        constants={name: model.constants[name] for name in outside if name in model.constants},
        opsets=loadable_opsets(model.opsets, chosen, model.types),
        custom_operators=model.custom_operators,
        origins={each.name: model.origins[each.name] for each in chosen if each.name in model.origins},
        session_options=model.session_options,
    )
