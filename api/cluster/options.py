"""The context and compile options, checked by the caller's process and applied in a worker's."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from trivium import options
from trivium.compiled import Graph, scheduler_of
from trivium.context import Context, compile_with
from trivium.graph.custom import CustomOperator
from trivium.graph.errors import DataError
from trivium.graph.model import Model
from trivium.inputs import Inputs
from trivium.tuner.inventory import Inventory
from trivium.tuner.options import CompileOptions, ContextOptions
from trivium.tuner.pins import check_pins
from trivium.tuner.saved import check_model


class Keywords(options.DeviceKeywords, options.CompileKeywords, total=False):
    """The options of `trivium.compile` that can travel."""


@dataclass(frozen=True)
class Options:
    """Holds the contents of files and not their paths, since nodes share no disk."""

    context: ContextOptions
    compile: CompileOptions
    samples: tuple[Mapping[str, Any], ...] = ()
    custom_operators: tuple[CustomOperator, ...] = ()

    @classmethod
    def read(cls, keywords: Keywords) -> Options:
        if owned := [name for name in ("gpu_device", "adapter") if name in keywords]:
            raise DataError(f"{owned[0]} belongs to this process, and cannot go to a worker. Use gpus=1.")
        options.check_names(keywords, Keywords)
        # An inventory refuses names that could match no device on any machine.
        context = Inventory(options.context_options(keywords)).options
        samples, operators = tuple(options.samples_of(keywords)), options.custom_operators_of(keywords)
        return cls(context, options.compile_options(keywords), samples, operators)

    def checked(self, model: Model) -> Options:
        """With the samples as arrays. Raises what `compile` would, as far as that needs no device."""
        check_pins(model, self.compile.pin)
        if self.compile.plan is not None:
            check_model(self.compile.plan, model)
        if (goal := self.compile.goal) is not None:
            goal.check_model(model)
        inputs = Inputs({name: model.types[name] for name in model.inputs})
        samples = (dict(zip(model.inputs, inputs.check(each), strict=True)) for each in self.samples)
        return dataclasses.replace(self, samples=tuple(samples))

    def compiled(self, context: Context, model: Model) -> Graph:
        return compile_with(context, model, self.compile, self.samples)

    def serving(self, context: Context, model: Model) -> Graph:
        """Compiled, with a replica on each piece of hardware that helps, where there is more than one."""
        graph = self.compiled(context, model)
        if hardware_count(context) > 1:
            scheduler_of(graph).tune_replicas()
        return graph


def hardware_count(context: Context) -> int:
    return len({device.hardware for device in context.devices})


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not (isinstance(value, Integral) and int(value) >= 1):
        raise DataError(f"{name} is {value!r}; expected a whole number, 1 or more.")


def check_amount(name: str, value: object) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise DataError(f"{name} is {value!r}; expected a number, 0 or more.")
