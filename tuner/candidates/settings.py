"""The devices that came near the lead, with their engines' other settings and shortcuts."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator

from trivium.providers import registry
from trivium.providers.interface import Settings
from trivium.runtime.compiler import piece_of
from trivium.runtime.plans import groups_of
from trivium.tuner import policy
from trivium.tuner.acceptance import Complexity
from trivium.tuner.candidate import Candidate
from trivium.tuner.candidates.devices import main_subgraph, timed_devices
from trivium.tuner.search import Proposals, Search

_Offer = tuple[Candidate, Settings] | None


class EngineSettings:
    """Each engine's most promising settings are tried early, and its others only if there is time."""

    def __init__(self) -> None:
        self._ranks: Iterator[tuple[_Offer, ...]] | None = None
        """Every engine's first offer, then every engine's second, and so on."""
        self._least: dict[Candidate, float] = {}
        """The least time of each starting point, with any settings."""

    def likeliest(self, search: Search) -> Proposals:
        yield from self._propose(search, next(self._offers(search), ()))

    def others(self, search: Search) -> Proposals:
        yield from self._propose(search, itertools.chain.from_iterable(self._offers(search)))

    def _offers(self, search: Search) -> Iterator[tuple[_Offer, ...]]:
        if self._ranks is None:
            offers = [zip(itertools.repeat(each), other_settings(search, each)) for each in _starts(search)]
            self._ranks = itertools.zip_longest(*offers)
        return self._ranks

    def _propose(self, search: Search, offers: Iterable[_Offer]) -> Proposals:
        for start, settings in filter(None, offers):
            least = self._least.get(start, start.seconds)
            if not search.finalists or least > policy.SETTINGS_REACH * search.fastest:
                continue
            main = main_subgraph(start.plan).device
            groups = [
                (device, _at_precision_of(own, settings) if device == main else own, names)
                for device, own, names in groups_of(start.plan)
            ]
            label, plan = (
                f"{start.label}, {changes(search, settings)}",
                search.costs.price(start.specialised, groups),
            )
            complexity = max(start.complexity, Complexity.SETTINGS)
            yield (candidate := Candidate(label, start.specialised, plan, complexity, lossy=True))
            self._least[start] = min(least, candidate.seconds)


def _at_precision_of(start: Settings, settings: Settings) -> Settings:
    precision = settings.precision or start.precision
    return dataclasses.replace(settings, precision=precision, quantisation=start.quantisation)


def other_settings(search: Search, start: Candidate) -> Iterator[Settings]:
    """What the engine of its main subgraph offers, most promising first."""
    main, model = main_subgraph(start.plan), start.specialised.model
    if (
        any(each.settings.options for each in start.plan.subgraphs)
        or model.weight_bytes > policy.MOST_VARIED_BYTES
    ):
        return
    # Finding which shortcuts fit takes about as much time and memory as applying them.
    if obstacle := search.obstacle(start.specialised, start.devices):
        unknown = Candidate(
            f"{start.label}, other settings", start.specialised, start.plan, Complexity.SETTINGS
        )
        search.skip(unknown, *obstacle)
        return
    threads = main.settings.threads
    for variant in registry.provider(main.device.provider).variants(main.device, piece_of(model, main)):
        # A shortcut stands aside for a NaN or an infinity, so such a sample would not check it.
        if variant.options and not search.verifier.is_finite:
            continue
        if variant.threads is None:
            yield dataclasses.replace(variant, threads=threads)
        elif variant.threads < (threads or math.inf) and start.seconds <= policy.ONE_THREAD_SECONDS:
            yield variant


def changes(search: Search, settings: Settings) -> str:
    threads = [f"threads={settings.threads}"] * (settings.threads != search.costs.settings.threads)
    return ", ".join(threads + [key if on == "on" else f"{key}={on}" for key, on in settings.options])


def within_reach(search: Search, reach: float) -> list[Candidate]:
    """The devices that took at most so many times the least time, fastest first."""
    near = (each for each in timed_devices(search).values() if each.seconds <= reach * search.fastest)
    return sorted(near, key=lambda each: each.seconds)


def _starts(search: Search) -> list[Candidate]:
    starts = [
        each for each in within_reach(search, policy.SETTINGS_REACH) if each.error <= search.goal.tolerance
    ]
    base = search.base
    return [base, *starts] if base is not None and base.plan.subgraphs and base not in starts else starts
