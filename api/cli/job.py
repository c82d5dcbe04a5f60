"""A model with its inputs and its context: where every command that takes a model begins."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from trivium.cli.feeds import choose_shapes, read_inputs, read_samples
from trivium.cli.flags import CompileFlags, InputFlags
from trivium.cli.output import notice
from trivium.compiled import Graph, scheduler_of
from trivium.context import Context, tuner_for
from trivium.graph.errors import DataError
from trivium.graph.model import Model
from trivium.graph.onnx.load import load, promote
from trivium.graph.passes.fold import fold
from trivium.inputs import Inputs
from trivium.partitioner import plan_file
from trivium.reports import wording
from trivium.runtime.frame import Span
from trivium.tuner.options import CompileOptions
from trivium.tuner.samples import Feed, UnfitSamples, make_up
from trivium.tuner.tuner import Tuner

if TYPE_CHECKING:
    from trivium.reports.explanation import Explanation

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Compiled:
    """A graph that is tuned for one feed."""

    graph: Graph
    feed: Feed

    def run(self) -> dict[str, Any]:
        return self.graph.run(self.feed)

    def trace(self) -> list[Span]:
        return scheduler_of(self.graph).trace(list(self.feed.values()))

    def explanation(self, *, traced: bool = False) -> Explanation:
        """With `traced`, each step has a measured time."""
        from trivium.reports.explanation import of_graph

        return of_graph(scheduler_of(self.graph), self.typical_trace() if traced else ())

    def typical_trace(self) -> list[Span]:
        """Of a few traced runs, the one of median length."""
        self.trace()
        traces = [self.trace()]
        while len(traces) < 9 and sum(map(_length, traces)) < 0.5:
            traces.append(self.trace())
        middle = statistics.median_low(map(_length, traces))
        return next(spans for spans in traces if _length(spans) == middle)


class Job:
    def __init__(
        self, context: Context, model: str | Model, flags: InputFlags, *, quiet: bool = False
    ) -> None:
        """With `quiet`, it is for the caller to say that inputs are made up."""
        self.context, self._flags, self._quiet = context, flags, quiet
        self.source = load(model) if isinstance(model, str) else model
        self.given: Feed | None = None
        samples = read_samples(self.source, flags.samples) if flags.samples else []
        if flags.has_files:
            values = read_inputs(self.source, flags) or next(iter(samples), {})
            if overridden := values.keys() & self.source.overridable:
                self.source = promote(self.source, frozenset(overridden))
            types = {name: self.source.types[name] for name in self.source.inputs}
            self.given = dict(zip(types, Inputs(types).check(values), strict=True))
        inputs = Inputs({name: self.source.types[name] for name in self.source.inputs})
        self.samples: list[Feed] = [dict(zip(inputs.types, inputs.check(x), strict=True)) for x in samples]
        self.shapes = choose_shapes(self.source, flags)

    @property
    def is_made_up(self) -> bool:
        return self.given is None and bool(self.source.inputs)

    def compile(self, flags: CompileFlags, *, any_shape: bool = False, background: bool = False) -> Compiled:
        """With `any_shape`, a cached plan for open shapes will do, so that a new length is not tuned for."""
        keywords, fixed = flags.keywords(), {}
        keywords["background"] = background
        if flags.plan is not None and self.given is None and not self._flags.shapes:
            fixed = self._follow_plan(plan_file.load(flags.plan))

        def work(feed: Feed) -> Compiled:
            feed = {**feed, **fixed}
            # With nothing to choose, the plan is the one that a plain `trivium.compile` finds in the cache.
            static = all(self.source.types[name].is_static for name in feed)
            chosen = self.given is not None if static else not any_shape
            # An accuracy goal is tuned on samples alone, or else is found in the cache.
            samples = self.samples or ([feed] if chosen and not flags.accuracy else None)
            graph = self.context.compile(self.source, samples=samples, **keywords)
            scheduler_of(graph).prepare(list(feed.values()))
            return Compiled(graph, feed)

        return self.attempt(work)

    def tuner(self, options: CompileOptions) -> Tuner:
        return tuner_for(self.context, self.source, options)

    def attempt(self, work: Callable[[Feed], _Result]) -> _Result:
        """Do the work on the given inputs, or on made-up ones that the model accepts."""
        if self.given is not None:
            return work(self.given)
        if self.is_made_up and not self._quiet:
            shapes = [f"{name} {wording.shape(shape)}" for name, shape in self.shapes.items()]
            listed = ", ".join(shapes[:6]) + f" and {len(shapes) - 6} more" * (len(shapes) > 6)
            notice(f"No inputs were given, so they are made up: {listed}.")
        failure = None
        for seed in range(2):
            try:
                return work(make_up(self.source, self.shapes, seed))
            except UnfitSamples as error:
                failure = failure or error
            except DataError as error:
                if self._takes_shapes():
                    raise
                failure = error
                break
        raise DataError(
            f"made-up inputs will not do: {str(failure).rstrip('.')}. "
            "Give real ones with --inputs, or other sizes with --shape."
        ) from failure

    def _takes_shapes(self) -> bool:
        try:
            fold(self.source, self.shapes)
        except DataError:
            return False
        return True

    def _follow_plan(self, plan: plan_file.SavedPlan) -> Feed:
        """Make up inputs of the shapes that the plan is for. Returns those whose values it fixes."""
        self.shapes |= {n: tuple(shape) for n, shape in (plan.shapes or {}).items() if n in self.shapes}
        fixed = {name: value for name, value in plan.values.items() if name in self.shapes}
        return dict(zip(fixed, Inputs({n: self.source.types[n] for n in fixed}).check(fixed), strict=True))


def _length(spans: list[Span]) -> float:
    return max((span.start + span.seconds for span in spans), default=0.0)
