"""Gives the devices that came near the lead another chance: with other settings, or on part of the model."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from trivium.partitioner.plan import Plan, Subgraph
from trivium.providers import registry
from trivium.providers.interface import Device, Settings
from trivium.tuner.accuracy import MARGIN, ROUNDING
from trivium.tuner.compiler import piece_of
from trivium.tuner.contest import Candidate, Contest
from trivium.tuner.costs import groups_of
from trivium.tuner.exchange import Exchange
from trivium.tuner.instance import Instance

_BRIEF_SECONDS = 0.01
"""One thread can beat several only where the work is so brief that waking them counts."""
_HEAVY_BYTES = 1 << 30
"""Beyond this, what other settings might gain is not worth holding the weights again."""
_WITHIN_REACH, _RESCUABLE = 1.4, 2.0
"""Other settings, or only a part of the model, will not help an engine that is so many times slower."""


@dataclasses.dataclass
class Raced:
    """The first plan that gave a device most of the model."""

    instance: Instance
    plan: Plan
    label: str
    error: float
    seconds: float
    """The least time with any settings."""

    @property
    def main(self) -> Subgraph:
        return max(self.plan.subgraphs, key=lambda subgraph: len(subgraph.operations))


_Offer = tuple[Raced, Settings] | None


class Variants:
    def __init__(
        self, contest: Contest, attempt: Callable[[str, Instance, Plan], float | None], *, exact: bool
    ) -> None:
        """`attempt` enters a labelled plan in the contest, and gives its time if it is right."""
        self._contest, self._costs, self._attempt, self._exact = contest, contest.costs, attempt, exact
        self.raced: dict[Device, Raced] = {}
        self._rounds: Iterator[tuple[_Offer, ...]] = iter(())

    def note(self, candidate: Candidate) -> None:
        """Take note of a candidate that has been timed."""
        if candidate.plain and candidate.plan.subgraphs:
            label, error = candidate.entry.label, candidate.difference.error
            raced = Raced(candidate.instance, candidate.plan, label, error, candidate.seconds)
            self.raced.setdefault(raced.main.device, raced)

    def try_likeliest(self) -> None:
        """The same placements with each engine's most promising other settings."""
        offers = [zip(itertools.repeat(each), self._other_settings(each)) for each in self._starts()]
        self._rounds = itertools.zip_longest(*offers)
        self._try_each(next(self._rounds, ()))

    def try_rest(self) -> None:
        self._try_each(itertools.chain.from_iterable(self._rounds))

    def _try_each(self, offers: Iterable[_Offer]) -> None:
        contest = self._contest
        for start, settings in filter(None, offers):
            if not contest.finalists or start.seconds > _WITHIN_REACH * contest.leader.seconds:
                continue
            groups = [
                (device, dataclasses.replace(settings, precision=settings.precision or own.precision), names)
                if device == start.main.device
                else (device, own, names)
                for device, own, names in groups_of(start.plan)
            ]
            label = f"{start.label}, {self._changes(settings)}"
            if obstacle := contest.obstacle(start.instance, start.plan.placement.values()):
                contest.skip(label, start.plan, obstacle)
                continue
            seconds = self._attempt(label, start.instance, self._costs.price(start.instance, groups))
            start.seconds = min(start.seconds, seconds or math.inf)

    def _starts(self) -> list[Raced]:
        base, tolerance = self._contest.base, self._contest.verifier.tolerance
        starts = [each for each in self._contenders(_WITHIN_REACH) if each.error <= tolerance]
        if base is not None and base.plan.subgraphs and all(each.plan is not base.plan for each in starts):
            starts.insert(0, Raced(base.instance, base.plan, base.entry.label, 0.0, base.seconds))
        return starts

    def _other_settings(self, raced: Raced) -> Iterator[Settings]:
        main, model = raced.main, raced.instance.model
        if any(each.settings.options for each in raced.plan.subgraphs) or model.weight_bytes > _HEAVY_BYTES:
            return
        # Finding which shortcuts fit takes about as much time and memory as applying them.
        if obstacle := self._contest.obstacle(raced.instance, raced.plan.placement.values()):
            self._contest.skip(f"{raced.label}, other settings", raced.plan, obstacle)
            return
        threads = main.settings.threads
        for variant in registry.provider(main.device.provider).variants(main.device, piece_of(model, main)):
            # A shortcut stands aside for a NaN or an infinity, so such a sample would not check it.
            if variant.options and not self._contest.verifier.is_finite:
                continue
            if variant.threads is None:
                yield dataclasses.replace(variant, threads=threads)
            elif variant.threads < (threads or math.inf) and raced.seconds <= _BRIEF_SECONDS:
                yield variant

    def _changes(self, settings: Settings) -> str:
        threads = [f"threads={settings.threads}"] * (settings.threads != self._costs.settings.threads)
        return ", ".join(threads + [key if on == "on" else f"{key}={on}" for key, on in settings.options])

    def try_tails(self) -> None:
        """A CPU engine whose rounding is near the tolerance may do well on the less sensitive parts."""
        contest, tolerance = self._contest, self._contest.verifier.tolerance
        for raced in self._contenders(_RESCUABLE):
            device = raced.main.device
            near = MARGIN * tolerance < raced.error < ROUNDING * tolerance
            if self._exact or device.kind != "cpu" or not near:
                continue
            others = (x for x in contest.finalists if not x.guest and device not in x.plan.placement.values())
            base = min(others, key=lambda each: each.seconds, default=None)
            if base is not None and (raced.error > tolerance or raced.seconds < base.seconds):
                self._rescue(base, raced)

    def _rescue(self, base: Candidate, raced: Raced) -> None:
        device, usual = raced.main.device, raced.main.settings
        if obstacle := self._contest.obstacle(base.instance, [device]):
            self._contest.skip(f"{device.label}, in part", base.plan, obstacle)
            return
        # There is one attempt, and fewer threads seldom win.
        settings = next(
            (each for each in self._other_settings(raced) if each.threads == usual.threads), usual
        )
        label = ", ".join(filter(None, (device.label, self._changes(settings))))
        Exchange(self._contest, base, device, settings).enter_tail(label)

    def _contenders(self, reach: float) -> list[Raced]:
        """The devices that took at most so many times the leader's time, fastest first."""
        limit = reach * self._contest.leader.seconds
        lost = self._contest.support.lost
        near = (each for d, each in self.raced.items() if each.seconds <= limit and d.id not in lost)
        return sorted(near, key=lambda each: each.seconds)
