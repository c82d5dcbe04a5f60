"""How a candidate is timed: one request at a time for latency, or many in flight for throughput."""

from __future__ import annotations

import itertools
import math
import statistics
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Protocol

from trivium.partitioner.plan import Subgraph
from trivium.runtime.plans import hardware_shares, streams, width
from trivium.runtime.program import Program
from trivium.tuner import policy
from trivium.tuner.budget import Step, Steps
from trivium.tuner.candidate import Candidate
from trivium.tuner.costs import Costs
from trivium.tuner.samples import Feed
from trivium.tuner.timing import Turn, one_at_a_time


class Objective(Protocol):
    def turn(self, candidate: Candidate) -> Turn:
        """Its turn in a round of timing."""
        ...

    def learn(self, candidate: Candidate) -> Steps[None]:
        """Draw what can be drawn from its time, for the candidates that are yet to be proposed."""
        ...


class Latency:
    def __init__(self, feed: Feed, costs: Costs) -> None:
        self._feed, self._costs = feed, costs

    def turn(self, candidate: Candidate) -> Turn:
        program = _program(candidate)
        return one_at_a_time(program.rehearsal(inputs_for(program, self._feed)))

    def learn(self, candidate: Candidate) -> Steps[None]:
        """Share its time among its subgraphs, by tracing a few requests."""
        plan, program = candidate.plan, _program(candidate)
        if candidate.is_in_use:
            return
        if len(plan.subgraphs) == 1 and not plan.transfers:
            self._costs.learn(candidate.specialised, plan.subgraphs[0], candidate.seconds)
            return
        count = 3 if 3 * candidate.seconds < policy.SHORT_SECONDS else 1
        yield Step(f"timing {candidate.label}", count * candidate.seconds, timed=True)
        traces = [program.trace(inputs_for(program, self._feed)) for _ in range(count)]
        yield Step(f"timing {candidate.label}")
        times = [statistics.median(span.seconds for span in spans) for spans in zip(*traces, strict=True)]
        scale = 1.0 if plan.overlap else candidate.seconds / (sum(times) or 1.0)
        for span, seconds in zip(traces[0], times, strict=True):
            if isinstance(span.work, Subgraph):
                self._costs.learn(candidate.specialised, span.work, scale * seconds)


class Throughput:
    """A candidate's time is that from one answer to the next, with each of its replicas kept busy."""

    def __init__(self, traffic: Sequence[Feed], *, mixed: bool) -> None:
        """Requests of `mixed` shapes differ in cost, so each replica gets all of them equally often."""
        self._traffic, self._cycle = traffic, len(traffic) if mixed else 1
        self._paces: weakref.WeakKeyDictionary[Program, float] = weakref.WeakKeyDictionary()

    def turn(self, candidate: Candidate) -> Turn:
        programs = [_program(each) for each in candidate.members]

        def turn() -> float:
            for cold in (each for each in programs if each not in self._paces):
                self._saturate({cold: width(cold.plan)})
            self._saturate(self._counts(programs))
            return 1 / sum(1 / self._paces[each] for each in programs)

        return turn

    def learn(self, candidate: Candidate) -> Steps[None]:
        """The cost model is about one request at a time, of which these times say nothing."""
        yield from ()

    def _counts(self, programs: Sequence[Program]) -> dict[Program, int]:
        """Requests that keep all replicas busy for about as long, and leave no stream idle at the end."""
        # A plan on several devices takes a while to fill and to drain, which a longer turn makes up for.
        # Any plan needs all of its requests in flight, since they may slow each other down.
        least = [width(p.plan) * (4 if len(hardware_shares(p.plan)) > 1 else 1) for p in programs]
        seconds = max(n * self._paces[each] for n, each in zip(least, programs, strict=True))
        seconds, counts = max(seconds, policy.THROUGHPUT_TURN_SECONDS), {}
        for program in programs:
            unit = math.lcm(streams(program.plan), self._cycle)
            counts[program] = unit * math.ceil(seconds / self._paces[program] / unit)
        return counts

    def _saturate(self, counts: dict[Program, int]) -> None:
        """Give each program so many requests, all programs at once, and note the pace of each."""

        def answer(program: Program, feed: Feed) -> float:
            program.run(inputs_for(program, feed))
            return time.perf_counter()

        with ExitStack() as stack:
            start, ends = time.perf_counter(), {}
            for program, count in counts.items():
                pool = stack.enter_context(ThreadPoolExecutor(width(program.plan), "trivium: timing"))
                feeds = itertools.islice(itertools.cycle(self._traffic), count)
                ends[program] = pool.map(answer, itertools.repeat(program), feeds)
            for program, count in counts.items():
                self._paces[program] = (max(ends[program]) - start) / count


def inputs_for(program: Program, feed: Feed) -> list[Any]:
    return [feed[name] for name in program.model.inputs]


def _program(candidate: Candidate) -> Program:
    assert candidate.program is not None
    return candidate.program
