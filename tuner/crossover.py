"""Finds the size from which one plan is faster than another."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

from trivium.runtime.plans import devices_of, groups_of
from trivium.tuner import policy
from trivium.tuner.budget import Step, Steps
from trivium.tuner.planner import Planner
from trivium.tuner.report import TrustedPlan
from trivium.tuner.samples import Feed
from trivium.tuner.timing import one_at_a_time, paired
from trivium.tuner.workload import Constraints

_ACTIVITY = "finding the size from which an accelerator is faster"


@dataclasses.dataclass(frozen=True)
class Contender:
    plan: TrustedPlan
    serve: Callable[[Feed], object]
    """Answers a request, with any padding and cutting."""


def crossover(
    constraints: Constraints,
    light: Contender,
    heavy: Contender,
    works: Sequence[int],
    request: Callable[[int], Feed],
) -> Steps[int | None]:
    """The least work from which `heavy` is the faster, or `None` if it never is.

    `works` descend, and `request` makes the inputs for one, by its index. The two plans are timed at a few
    of them, by bisection. Between the last two, each one's time is taken to be linear in the work.
    """

    def lead(index: int) -> Steps[float]:
        """The seconds that `heavy` saves beyond the margin that it must win by."""
        feed = request(index)
        if constraints.options.profile is not None:
            yield Step(_ACTIVITY)
            seconds = [_predicted(constraints, each.plan, feed) for each in (light, heavy)]
        else:
            turns = [one_at_a_time(partial(each.serve, feed)) for each in (light, heavy)]
            rounds = policy.CROSSOVER_ROUNDS
            timings = yield from paired(turns, 0, _ACTIVITY, least_rounds=rounds, most_rounds=rounds)
            seconds = [timing.median for timing in timings]
        return (1 - policy.CROSSOVER_GAIN) * seconds[0] - seconds[1]

    won, lost = 0, len(works)
    leads = {0: (yield from lead(0))}
    if leads[0] <= 0:
        return None
    while lost - won > 1:
        middle = (won + lost) // 2
        leads[middle] = yield from lead(middle)
        won, lost = (middle, lost) if leads[middle] > 0 else (won, middle)
    if lost == len(works):
        return 0
    return works[won] - int((works[won] - works[lost]) * leads[won] / (leads[won] - leads[lost]))


def _predicted(constraints: Constraints, trusted: TrustedPlan, feed: Feed) -> float:
    """A plan for fixed shapes takes as long for any request that is padded to them."""
    specialised, plan = trusted.specialised, trusted.plan
    if specialised.fixed:
        return plan.predicted
    shapes = {name: feed[name].shape for name in specialised.sizes}
    specialised = dataclasses.replace(specialised, sizes=shapes)
    planner = Planner(constraints, specialised, only=list(devices_of(plan)))
    return planner.costs.price(specialised, groups_of(plan)).predicted
