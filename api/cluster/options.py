"""The context and compile options, checked by the caller's process and applied in a worker's."""

from __future__ import annotations

import dataclasses
import math
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from trivium.context import Context, create_context
from trivium.graph.custom import CustomOperator
from trivium.graph.errors import DataError
from trivium.graph.model import Model
from trivium.inputs import Inputs
from trivium.partitioner import plan_file
from trivium.profiles.profile import Profile
from trivium.tuner.options import DEFAULT_BUDGET, CompileOptions, ContextOptions, PowerPreference
from trivium.tuner.pins import check_pins
from trivium.tuner.saved import check_model

if TYPE_CHECKING:
    from trivium.compiled import Graph
    from trivium.context import FilePath, Samples


class _ContextKeywords(TypedDict, total=False):
    devices: Sequence[str] | str | None
    prefer: str | None
    power_preference: PowerPreference
    accelerated: bool
    emulate: bool | None
    threads: int | None


class Keywords(_ContextKeywords, total=False):
    """The options of `trivium.compile` that can travel."""

    samples: Samples
    tolerance: float | None
    pin: Mapping[str, str] | None
    budget: float
    profile: FilePath | None
    plan: FilePath | None
    custom_operators: Iterable[CustomOperator]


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
        if unknown := sorted(keywords.keys() - Keywords.__optional_keys__):
            raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
        chosen: dict[str, Any] = {
            k: v for k, v in keywords.items() if k in _ContextKeywords.__optional_keys__
        }
        pin, profile, plan = keywords.get("pin"), keywords.get("profile"), keywords.get("plan")
        samples = keywords.get("samples")
        if not (samples is None or isinstance(samples, Iterable)):
            raise DataError(f"samples is a {type(samples).__name__}; expected a list of input dicts.")
        return cls(
            create_context(**chosen)._inventory.options,
            CompileOptions(
                keywords.get("tolerance"),
                {} if pin is None else pin,
                keywords.get("budget", DEFAULT_BUDGET),
                None if profile is None else Profile.load(_path("profile", profile)),
                None if plan is None else plan_file.load(_path("plan", plan)),
            ),
            () if samples is None else (samples,) if isinstance(samples, Mapping) else tuple(samples),
            tuple(keywords.get("custom_operators", ())),
        )

    def checked(self, model: Model) -> Options:
        """With the samples as arrays. Raises what `compile` would, as far as that needs no device."""
        check_pins(model, self.compile.pin)
        if self.compile.plan is not None:
            check_model(self.compile.plan, model)
        inputs = Inputs({name: model.types[name] for name in model.inputs})
        samples = (dict(zip(model.inputs, inputs.check(each), strict=True)) for each in self.samples)
        return dataclasses.replace(self, samples=tuple(samples))

    def compiled(self, context: Context, model: Model) -> Graph:
        options = self.compile
        with tempfile.TemporaryDirectory(prefix="trivium-") as folder:
            profile, plan = Path(folder, "profile.json"), Path(folder, "plan.json")
            if options.profile is not None:
                profile.write_text(options.profile.dumps(), encoding="utf-8")
            if options.plan is not None:
                plan_file.save(plan, options.plan)
            return context.compile(
                model,
                samples=self.samples,
                tolerance=options.tolerance,
                pin=options.pin,
                budget=options.budget,
                profile=None if options.profile is None else profile,
                plan=None if options.plan is None else plan,
            )


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not (isinstance(value, Integral) and int(value) >= 1):
        raise DataError(f"{name} is {value!r}; expected a whole number, 1 or more.")


def check_amount(name: str, value: object) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise DataError(f"{name} is {value!r}; expected a number, 0 or more.")


def _path(option: str, value: object) -> FilePath:
    if not isinstance(value, str | os.PathLike):
        raise DataError(f"{option} is a {type(value).__name__}; expected the path of a saved {option}.")
    return value
