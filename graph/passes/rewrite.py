"""Replace an operation with an equivalent form, made of operators that more devices support."""

from __future__ import annotations

import logging
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from onnx.shape_inference import InferenceError

from trivium.graph.errors import ModelError
from trivium.graph.model import Model, Operation, ValueType
from trivium.graph.onnx.types import merge
from trivium.graph.operators import is_random
from trivium.graph.opsets import OLDEST, loadable_opsets
from trivium.graph.passes import decoder_forms
from trivium.graph.passes.fold import fold
from trivium.graph.passes.forms import Draft, Inapplicable, Rule, require, rules

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Form:
    """Operations that compute what one does, to within rounding, and that write the same values."""

    name: str
    """Short, stable, and unique among the operation's forms, so that a plan can record it."""
    model: Model = field(repr=False)
    """The form alone, for asking a provider whether it is supported."""

    @property
    def operations(self) -> tuple[Operation, ...]:
        return self.model.operations


def equivalent_forms(model: Model, operation: Operation) -> Sequence[Form]:
    """The operation's forms, best first. More apply once shapes are static."""
    offered = {**decoder_forms.RULES.get((operation.domain, operation.op_type), {}), **rules(operation)}
    forms = (write_form(model, operation, name, rule) for name, rule in offered.items())
    return [form for form in forms if form]


def write_form(model: Model, operation: Operation, name: str, rule: Rule) -> Form | None:
    """The form that a rule gives, if it applies."""
    is_custom = (operation.domain, operation.op_type) in model.custom_operators
    if is_custom or is_random(operation, model) or model.opsets.get("", 0) < OLDEST:
        return None
    try:
        return Form(name, _write(model, operation, rule))
    except Inapplicable:
        return None
    except (ModelError, ValueError, TypeError, IndexError, InferenceError) as error:
        # The form's operators do not take these types in this opset, or the operation is malformed.
        logger.debug("%s has no %s form: %r", operation.name, name, error)
        return None


def with_rules(model: Model, chosen: Mapping[str, Rule]) -> Model:
    """The model with each named operation in the form that its rule gives, where that applies."""
    forms = {
        name: write_form(model, model.by_name[name], rule.__name__, rule) for name, rule in chosen.items()
    }
    return apply(model, {name: form for name, form in forms.items() if form})


def apply(model: Model, forms: Mapping[str, Form]) -> Model:
    """The model with the named operations replaced by forms that `equivalent_forms` gave for them."""
    if not forms:
        return model
    replacements = {model.by_name[name]: form.model for name, form in forms.items()}
    types, constants, origins = dict(model.types), dict(model.constants), dict(model.origins)
    operations: list[Operation] = []
    for operation in model.operations:
        part = replacements.get(operation)
        if part is None:
            operations.append(operation)
            continue
        operations += part.operations
        types.update(part.types)
        constants.update(part.constants)
        origin = origins.pop(operation.name, operation.name)
        origins.update((each.name, origin) for each in part.operations)
    used = {name for each in operations for name in (*each.reads, *each.writes)}
    used.update(model.inputs, model.outputs)
    return replace(
        model,
        operations=tuple(operations),
        types={name: type for name, type in types.items() if name in used},
        constants={name: array for name, array in constants.items() if name in used},
        opsets=loadable_opsets(model.opsets, operations, types),
        overridable=(),
        origins=origins,
    )


def _write(model: Model, operation: Operation, rule: Rule) -> Model:
    draft = Draft(model, operation)
    results = rule(draft)
    results = [results] if isinstance(results, str) else list(results)
    results += [""] * (len(operation.outputs) - len(results))
    written = {name for each in draft.operations for name in each.writes}
    names: dict[str, str] = {}
    for result, output in zip(results, operation.outputs, strict=False):
        if output:
            require(result)
            if result not in written or result in names:
                result = draft.add("Identity", result)
            names[result] = output
    own = [*draft.constants, *(name for each in draft.operations for name in each.writes)]
    require(not any(name in operation.reads for name in own))
    for index, name in enumerate(own):
        names.setdefault(name, _unused(f"{operation.name}:{index}", model.types))

    def renamed(values: Sequence[str]) -> tuple[str, ...]:
        return tuple(names.get(name, name) for name in values)

    constants: dict[str, np.ndarray] = {names[name]: array for name, array in draft.constants.items()}
    constants.update((name, model.constants[name]) for name in operation.reads if name in model.constants)
    inputs = tuple(name for name in operation.reads if name not in constants)
    types = {name: model.types[name] for name in inputs}
    types.update((name, ValueType.of(array)) for name, array in constants.items())
    operations = [
        replace(each, inputs=renamed(each.inputs), outputs=renamed(each.outputs)) for each in draft.operations
    ]
    part = fold(Model(tuple(operations), inputs, operation.writes, types, constants, model.opsets))
    for name in operation.writes:
        require(_agree(part.types[name], model.types[name]))
    return replace(
        part,
        operations=tuple(
            replace(each, name=_unused(f"{operation.name}/{index}", model.by_name))
            for index, each in enumerate(part.operations)
        ),
        types={
            **part.types,
            **{name: merge(model.types[name], part.types[name]) for name in operation.writes},
        },
    )


def _agree(new: ValueType, old: ValueType) -> bool:
    return new.dtype == old.dtype and not (new.is_static and old.is_static and new.shape != old.shape)


def _unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name
