"""A specialised model: folded for some input shapes, and perhaps with operations rewritten."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from trivium.graph.errors import DataError
from trivium.graph.model import Carried, Model, Operation
from trivium.graph.passes import rewrite
from trivium.graph.passes.extract import extract
from trivium.graph.passes.fold import fold
from trivium.runtime.frame import Residence

Shapes = Mapping[str, tuple[int, ...]]

_latest_folds: weakref.WeakKeyDictionary[Model, tuple[Shapes, Model]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class SpecialisedModel:
    source: Model
    """The model as it was loaded."""
    model: Model
    sizes: Shapes
    """The input shapes at which costs are reckoned."""
    fixed: bool = False
    """Whether `model` is folded for exactly those shapes, and not for the declared ones."""
    values: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Inputs that became constants."""
    rewrites: Mapping[str, str] = field(default_factory=dict)
    """The name of the equivalent form that replaced an operation."""
    residence: Residence = field(default_factory=Residence)
    folded: bool = True

    @cached_property
    def sized(self) -> Model:
        """The model with as many shapes known as `sizes` allows."""
        # The model as it was loaded leaves out the inputs that nothing reads.
        sizes = {name: shape for name, shape in self.sizes.items() if name in self.model.inputs}
        if self.fixed or all(self.model.types[name].shape == shape for name, shape in sizes.items()):
            return self.model
        return folded_for(self.model, sizes)

    @cached_property
    def uncuttable(self) -> frozenset[str]:
        """Values of unknown type, which no engine could take as an input."""
        types = self.model.types
        return frozenset(
            name
            for name in self.model.producers
            if types[name].dtype is None and types[name].container is None
        )

    @cached_property
    def movable(self) -> list[Carried]:
        """The state that a device could hold: a tensor that one buffer fits before and after each step."""
        model = self.model

        def is_movable(carried: Carried) -> bool:
            if carried.input not in model.readers or carried.input in model.outputs:
                return False
            if carried.output is None:
                return True
            before, after = model.types[carried.input], model.types[carried.output]
            is_alike = before == after or not (before.is_static or after.is_static)
            return is_alike and carried.output in model.producers

        return list(filter(is_movable, self.source.carried))

    def takes(self, feed: Mapping[str, Any]) -> bool:
        """Whether these inputs, which suit the loaded model, suit this form of it."""
        return not self.fixed or (
            all(feed[name].shape == shape for name, shape in self.sizes.items())
            and all(np.array_equal(feed[name], value) for name, value in self.values.items())
        )

    def origin(self, name: str) -> Operation:
        """The operation of the loaded model that this one is, or was rewritten from."""
        return self.source.by_name.get(self.model.origins.get(name, name)) or self.model.by_name[name]

    def rewritten(self, rewrites: Mapping[str, str]) -> SpecialisedModel:
        forms = {}
        for name, form_name in rewrites.items():
            operation = self.model.by_name.get(name)
            offered = () if operation is None else rewrite.equivalent_forms(self.model, operation)
            form = next((form for form in offered if form.name == form_name), None)
            if form is None:
                raise DataError(
                    f"field 'rewrites.{name}' is {form_name!r}, which is no form of that operation."
                )
            forms[name] = form
        if not forms:
            return self
        return dataclasses.replace(self, model=rewrite.apply(self.model, forms), rewrites=dict(rewrites))

    def opened(self) -> SpecialisedModel:
        """The model for any shapes, with its costs reckoned at the same sizes."""
        return SpecialisedModel(self.source, fold(self.source), self.sizes)

    def unfolded(self) -> SpecialisedModel:
        """The model exactly as the reference runs it."""
        model = needed_for(self.source, self.source.outputs)
        return SpecialisedModel(self.source, model, self.sizes, residence=self.residence, folded=False)


def folded_for(model: Model, sizes: Shapes) -> Model:
    """Tuning asks for the same sizes several times in a row, so the latest answer is kept."""
    latest = _latest_folds.get(model)
    if latest is None or latest[0] != sizes:
        latest = _latest_folds[model] = dict(sizes), fold(model, sizes)
    return latest[1]


def needed_for(model: Model, outputs: Iterable[str], among: Iterable[str] | None = None) -> Model:
    """The part of the model, or of these operations, that computes these values."""
    wanted = list(dict.fromkeys(outputs))
    names, live = set(wanted), []
    allowed = model.by_name.keys() if among is None else set(among)
    for operation in reversed(model.operations):
        if operation.name in allowed and names.intersection(operation.writes):
            live.append(operation.name)
            names.update(operation.reads)
    return extract(model, live[::-1], wanted)
