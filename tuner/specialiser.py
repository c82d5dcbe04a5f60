"""One model as written, folded, and specialised for the sizes of a workload."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from trivium.graph.model import Model
from trivium.graph.passes.fold import fold, shape_inputs
from trivium.runtime.frame import Residence
from trivium.runtime.specialised import Shapes, SpecialisedModel, folded_for
from trivium.tuner.footprint import check_growth
from trivium.tuner.workload import Workload


class Specialiser:
    def __init__(self, source: Model) -> None:
        self.source = source
        self.general = fold(source)
        """The model for any shapes."""
        check_growth(self.general)
        self.shape_inputs = shape_inputs(self.general)
        """The inputs whose values fix shapes."""
        types = source.types
        self.open_inputs = tuple(
            n for n in source.inputs if types[n].container is None and not types[n].is_static
        )

    @property
    def is_open(self) -> bool:
        """Whether shapes can differ between calls."""
        return bool(self.open_inputs or self.shape_inputs)

    def specialise(self, sizes: Shapes, values: Mapping[str, np.ndarray] | None) -> SpecialisedModel:
        """The model for exactly these sizes and values or, without `values`, for any."""
        if values is None or not self.is_open:
            return SpecialisedModel(self.source, self.general, sizes)
        shapes = {name: sizes[name] for name in self.open_inputs if name not in values}
        model = fold(self.general, shapes, values) if values else folded_for(self.general, sizes)
        return SpecialisedModel(self.source, model, sizes, True, values)

    def specialise_for(self, workload: Workload) -> SpecialisedModel:
        sizes, values, residence = self.particulars(workload)
        return dataclasses.replace(
            self.specialise(sizes, values if workload.fixed else None), residence=residence
        )

    def particulars(self, workload: Workload) -> tuple[Shapes, dict[str, np.ndarray], Residence]:
        """The sizes, the values that become constants, and where the other inputs and the outputs live."""
        feed, types = workload.feeds[0], self.source.types
        sizes = {name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray)}
        if not feed and not self.is_open:
            sizes = {name: types[name].sizes for name in self.source.inputs if types[name].is_static}
        values = {name: feed[name].copy() for name in self.shape_inputs} if workload.fixed else {}
        residence = Residence(
            tuple((name, home.space) for name, home in workload.input_homes.items() if name not in values),
            tuple((name, home.space) for name, home in workload.output_homes.items()),
        )
        return sizes, values, residence
