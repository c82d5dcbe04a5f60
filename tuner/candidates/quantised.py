"""Under an accuracy goal: int8 for every layer, then for those that can bear it, and narrow weights alone."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

from trivium.graph.quantisation.layers import linears
from trivium.graph.quantisation.recipe import Layer, Quantisation
from trivium.providers.interface import Device, Precision
from trivium.runtime.plans import groups_of
from trivium.tuner import policy
from trivium.tuner.acceptance import Complexity
from trivium.tuner.budget import Step, Steps
from trivium.tuner.calibration import Calibration
from trivium.tuner.candidate import Candidate, Priority
from trivium.tuner.candidates.devices import is_hopeless
from trivium.tuner.candidates.precision import exact_base
from trivium.tuner.candidates.regions import Regions
from trivium.tuner.reasons import Outcome
from trivium.tuner.search import Proposals, Search

_BEST_GAIN = 4
"""No device computes int8 more than about so many times as fast as float32."""
_FEW_ROWS = 8
"""With no more rows than this, a product waits for its weights and not for its arithmetic."""


class Quantised:
    def __init__(self) -> None:
        self._calibration: Calibration | None = None
        self._with_meetings: list[Candidate] = []

    def whole(self, search: Search) -> Proposals:
        """On each device, with the rest in 16 bits and, if that misses the goal, in 32.

        Values that meet between the layers are rounded first, which is usually faster, and then left wide.
        """
        for base, device in _starts(search):
            calibration = yield from self._calibrate(search, base)
            operations = calibration.operations
            for precision in (*_narrow(device), None) if operations else ():
                if calibration.meetings:
                    recipe = calibration.recipe(set(operations), calibration.meetings)
                    if further := _with_recipe(search, base, device, precision, recipe, " and between them"):
                        self._with_meetings.append(further)
                        yield further
                candidate = self._candidate(search, base, device, precision, operations)
                if candidate is not None:
                    yield candidate
                if candidate is None or candidate.trial.outcome is not Outcome.WRONG:
                    break

    def in_part(self, search: Search) -> Proposals:
        """Where int8 throughout is the fastest plan of all, but misses the goal."""
        missed = [
            (each, subgraph)
            for each in search.candidates
            if each not in self._with_meetings
            for subgraph in each.plan.subgraphs
            if each.trial.outcome is Outcome.WRONG and subgraph.settings.quantisation and each.trial.measured
        ]
        fastest, subgraph = min(missed, key=lambda each: each[0].seconds, default=(None, None))
        base = exact_base(search)
        if not (fastest and subgraph and base) or fastest.seconds * policy.WORTH_A_HINT > search.fastest:
            return
        device, calibration = subgraph.device, (yield from self._calibrate(search, base))
        wide = [
            x for x in search.candidates if x.is_usable and x.trial.score and x.devices == fastest.devices
        ]
        rest = min(wide, key=lambda each: each.seconds, default=None)
        precision: Precision | None = rest and next(
            x.settings.precision for x in rest.plan.subgraphs if x.device == device
        )
        taken = rest.trial.score.share if rest and rest.trial.score else 0.0
        costs = search.costs.operations(base.specialised, device.id)
        regions, shares = _even_runs(calibration.operations, costs), dict[tuple[str, ...], float]()
        for region in regions:
            alone = self._candidate(search, base, device, precision, region)
            if alone is not None and search.spare > 0:
                activity = f"weighing each region's gain against its error in int8 on {device.label}"
                yield Step(activity, search.compile_seconds(base.specialised, [device]))
                program = search.compiler.program(base.specialised, alone.plan)
                share = search.verifier.share(base.specialised, program)
                del program  # Or else the next region's would hold the weights beside it.
                shares[region] = math.sqrt(max(0.0, share**2 - taken**2))
        chosen: list[tuple[str, ...]] = []
        for region in sorted(shares, key=lambda each: shares[each] ** 2 / sum(costs[name] for name in each)):
            if math.hypot(taken, shares[region], *(shares[each] for each in chosen)) <= 1:
                chosen.append(region)
        # All regions together are known to miss.
        del chosen[len(regions) - 1 :]
        while chosen and (mix := self._candidate(search, base, device, precision, sum(chosen, ()))):
            yield mix
            if mix.trial.outcome is not Outcome.WRONG:
                return
            del chosen[-1]

    def _calibrate(self, search: Search, base: Candidate) -> Steps[Calibration]:
        panel = search.verifier.panel
        assert panel is not None
        if self._calibration is None:
            feeds = panel.calibrating(base.specialised)
            yield Step(f"calibrating on {len(feeds)} samples", 2 * len(feeds) * base.seconds)
            self._calibration = Calibration(base.specialised.model, panel.reference, feeds)
        return self._calibration

    def _candidate(
        self,
        search: Search,
        base: Candidate,
        device: Device,
        precision: Precision | None,
        operations: Sequence[str],
    ) -> Candidate | None:
        assert self._calibration is not None
        return _with_recipe(search, base, device, precision, self._calibration.recipe(set(operations)))


def weights_alone(search: Search) -> Proposals:
    """For a model whose products have so few rows that reading the weights is what takes the time."""
    for base, device in _starts(search):
        types = base.specialised.sized.types
        layers = [each for each in linears(base.specialised.model) if not each.is_convolution]
        rows = (types[x.input].nbytes // (4 * x.channels) if x.input in types else math.inf for x in layers)
        few = [layer for layer, count in zip(layers, rows, strict=True) if count <= _FEW_ROWS]
        if 2 * sum(each.weights.nbytes for each in few) > base.specialised.model.weight_bytes:
            for bits in (4, 8):
                recipe = Quantisation(tuple(Layer(each.operation.name, bits) for each in few))
                if candidate := _with_recipe(search, base, device, None, recipe):
                    yield candidate


def _starts(search: Search) -> Iterator[tuple[Candidate, Device]]:
    """The plan to vary, with each device to try. The reference's integer kernels are seldom the fastest."""
    panel = search.verifier.panel
    for device in sorted(search.planner.engines, key=lambda each: each.role == "reference"):
        base = exact_base(search)
        if base is None or panel is None or not panel.can_judge(base.specialised) or search.spare == 0:
            return
        estimate = sum(search.costs.operations(base.specialised, device.id).values())
        if device in base.devices or not (device.emulated or is_hopeless(search, estimate / _BEST_GAIN)):
            yield base, device


def _narrow(device: Device) -> list[Precision]:
    return [each for each in device.precisions[1:2] if each != "f32"]


def _with_recipe(
    search: Search,
    base: Candidate,
    device: Device,
    precision: Precision | None,
    recipe: Quantisation,
    remark: str = "",
) -> Candidate | None:
    """The device with all that it takes. Each of its subgraphs has its own part of the recipe."""
    settings = dataclasses.replace(search.costs.settings, precision=precision, quantisation=recipe)
    label = f"{device.label} in {recipe}{remark}" + f", and {precision}" * bool(precision)
    regions, model, groups = Regions(search, base, device, settings, label), base.specialised.model, []
    for owner, own, names in groups_of(regions.plan(regions.movable)):
        if own.quantisation is not None:
            read = {value for name in names for value in model.by_name[name].reads}
            layers = tuple(each for each in recipe.layers if each.operation in names)
            part = Quantisation(layers, tuple(each for each in recipe.values if each.value in read))
            own = dataclasses.replace(own, quantisation=part if layers else None)
        groups.append((owner, own, names))
    if not any(own.quantisation for _, own, _ in groups):
        return None
    return Candidate(
        label,
        base.specialised,
        search.costs.price(base.specialised, groups),
        Complexity.SETTINGS if len(groups) == 1 else Complexity.SPLIT,
        priority=Priority.ESSENTIAL,
        lossy=True,
        timed_if_wrong=True,
    )


def _even_runs(operations: Sequence[str], costs: dict[str, float]) -> list[tuple[str, ...]]:
    """Layers in a row, of about equal cost. The first and the last are often sensitive, and stand alone."""
    total, reached, runs = sum(costs[name] for name in operations), 0.0, dict[int, tuple[str, ...]]()
    for at, name in enumerate(operations):
        number = -1 if at == 0 else -2 if at == len(operations) - 1 else int(policy.REGIONS * reached / total)
        runs[number], reached = (*runs.get(number, ()), name), reached + costs[name]
    return list(runs.values())
