"""A compiled model."""

from __future__ import annotations

import copy
import functools
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from trivium import progress
from trivium.graph.errors import DataError
from trivium.graph.model import ValueType
from trivium.graph.onnx.load import promote
from trivium.inputs import Inputs
from trivium.partitioner.plan import Plan
from trivium.runtime.exhaustion import out_of_memory
from trivium.scheduler.scheduler import Scheduler
from trivium.scheduler.statistics import Statistics
from trivium.tuner.budget import Budget
from trivium.tuner.options import CompileOptions
from trivium.tuner.tuner import Tuner

if TYPE_CHECKING:
    from concurrent.futures import Future

    from trivium.scheduler.ordered import Ordered
    from trivium.streams import Stream

_MOST_OVERRIDES = 8


class Graph:
    """A model with a trusted plan. Get one from `trivium.compile` or `Context.compile`.

    Where the model's shapes are open, each shape may have its own plan. `devices`, `plan` and the other
    reports then describe that of the latest call.
    """

    def __init__(self, tuner: Tuner, samples: Sequence[Mapping[str, Any]], budget: Budget) -> None:
        source = self._source = tuner.source
        self._inputs = Inputs({name: source.types[name] for name in source.inputs})
        self._output_names = source.outputs
        self._overridable = frozenset(source.overridable)
        later = functools.partial(progress.shown, tuner.constraints.options.budget)
        feeds = [self._feed(each) for each in samples]
        tuner.check_samples(feeds)
        self._scheduler: Scheduler | None = Scheduler(tuner, feeds, budget, later)
        self._overrides: dict[frozenset[str], Graph] = {}
        self._lock = threading.Lock()

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Map a dict of inputs to a dict of outputs, in the model's order. Safe from many threads.

        Inputs may be arrays of any layout, lists or DLPack tensors, and are never changed. The outputs
        are plain C-ordered arrays, and the caller's to keep.
        """
        if self._overridable and isinstance(inputs, Mapping) and not self._overridable.isdisjoint(inputs):
            return self._overriding(self._overridable.intersection(inputs)).run(inputs)
        try:
            outputs = (self._scheduler or scheduler_of(self)).run(self._inputs.check(inputs))
        except MemoryError as error:
            raise out_of_memory(error) from error
        return dict(zip(self._output_names, outputs, strict=True))

    def map(
        self,
        iterable: Iterable[Mapping[str, Any]],
        *,
        in_flight: int | None = None,
        return_exceptions: bool = False,
    ) -> Ordered[dict[str, Any]]:
        """Run many requests, on all the devices that help, and yield their outputs in order.

        The iterable may be endless, and may reuse its buffers. Closing the iterator cancels the requests
        that have not started.

        Args:
            in_flight: The most requests taken from the iterable and not yet yielded. By default, enough to
                keep the devices busy.
            return_exceptions: Yield a request's error in its place. By default it is raised there, and
                `next` goes on with the request after it.
        """
        from trivium.scheduler.ordered import Ordered

        def usual() -> int:
            # Through the graph, so that an iterator which outlives `close` holds no engine.
            return 1 if (scheduler := self._scheduler) is None else scheduler.in_flight()

        scheduler_of(self)
        return Ordered(self._submit, iterable, in_flight, usual, return_exceptions=return_exceptions)

    async def run_async(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """`run` without blocking the event loop. Requests that wait together are served as `map` serves them.

        Cancelling the task spares the work, unless that has started.
        """
        import asyncio

        return await asyncio.wrap_future(self._submit(inputs))

    def submit(self, inputs: Mapping[str, Any]) -> Future[dict[str, Any]]:
        """Start a request, and return its future at once. It is served as those of `run_async` are."""
        return self._submit(inputs)

    def stream(self, carry: Mapping[str, str] | None = None, *, last_position: bool = False) -> Stream:
        """Run step after step, with the outputs that come back as inputs staying on their device.

        Args:
            carry: The input that each such output feeds. By default it follows the exporters' names, such
                as `present.0.key` to `past_key_values.0.key`.
            last_position: Compute outputs of shape (batch, position, feature) for the last position alone.
        """
        from trivium.graph.state.stepping import Stepping
        from trivium.streams import Stream

        scheduler, stepping = scheduler_of(self), Stepping.of(self._source, carry, last_position)
        return Stream(self._source, scheduler.tuner.general, stepping, scheduler.stream(stepping))

    def tune(self) -> None:
        """Finish now the tuning that would otherwise go on in the background."""
        try:
            scheduler_of(self).tune()
        except MemoryError as error:
            raise out_of_memory(error) from error

    def statistics(self) -> Statistics:
        """The requests, their seconds and the share of the arithmetic so far, by plan and by device."""
        return scheduler_of(self).statistics()

    @property
    def inputs(self) -> dict[str, ValueType]:
        """Each input's `.dtype` and `.shape`. An open dimension is a name or `None`."""
        return dict(self._inputs.types)

    @property
    def outputs(self) -> dict[str, ValueType]:
        """Each output's `.dtype` and `.shape`, as far as they are known before running."""
        return {name: self._source.types[name] for name in self._output_names}

    @property
    def devices(self) -> list[str]:
        """The kinds of device in use now, in the order cpu, gpu, npu. After `map`, those of its replicas."""
        return list(scheduler_of(self).kinds()) or ["cpu"]

    @property
    def device_for_operations(self) -> dict[str, str]:
        """The kind of device that runs each operation. One that was folded away is in `explain()` only."""
        report = scheduler_of(self).report()
        model, placement = report.specialised.model, report.plan.placement
        return {model.origins.get(name, name): placement[name].kind for name in model.by_name}

    @property
    def plan(self) -> Plan:
        """The subgraphs and transfers in use now."""
        return scheduler_of(self).report().plan

    def explain(self, *, operations: bool = False) -> str:
        """What runs where and why: the race, the cuts, and each operation's device and reason.

        For a large model, long lists are summarised unless `operations` is set.
        """
        from trivium.reports import explanation, text

        return text.render(explanation.of_graph(scheduler_of(self)), operations=operations)

    def save_plan(self, path: str | os.PathLike[str]) -> None:
        """Write the plan in use now, for `compile(model, plan=path)`. If it is not tuned yet, it is first."""
        from trivium.partitioner import plan_file

        if not isinstance(path, str | os.PathLike):
            raise DataError(f"path is a {type(path).__name__}; expected where to write the plan.")
        if not scheduler_of(self).is_tuned:
            self.tune()
        plan_file.save(path, scheduler_of(self).saved_plan())

    def close(self) -> None:
        """Free the engines' memory now, without waiting for the last reference to go."""
        with self._lock:
            scheduler, self._scheduler = self._scheduler, None
        if scheduler is not None:
            scheduler.close()
        self._overrides.clear()

    def destroy(self) -> None:
        """WebNN's name for `close`. Work that is already dispatched still runs."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        scheduler = self._scheduler
        state = "closed" if scheduler is None else self.devices if scheduler.has_plan else "not tuned yet"
        return f"<trivium.Graph {list(self._inputs.types)} -> {list(self._output_names)}: {state}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Graph holds engines and cannot be pickled. Send the model, and compile it there.")

    def _feed(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The checked inputs, without any initialisers that they override."""
        if self._overridable and isinstance(inputs, Mapping):
            inputs = {name: value for name, value in inputs.items() if name not in self._overridable}
        return dict(zip(self._inputs.types, self._inputs.check(inputs), strict=True))

    def _submit(self, inputs: Mapping[str, Any], coming: int | None = None) -> Future[dict[str, Any]]:
        scheduler, names = scheduler_of(self), self._output_names
        try:
            if not self._takes_replicas(inputs):
                given = self._overridable.intersection(inputs) if isinstance(inputs, Mapping) else ()
                own = copy.deepcopy(self._feed(inputs) | {name: inputs[name] for name in given})
                return scheduler.submit_call(lambda: self.run(own))
            return scheduler.submit(
                self._inputs.check(inputs), lambda outputs: dict(zip(names, outputs, strict=True)), coming
            )
        except MemoryError as error:
            raise out_of_memory(error) from error

    def _takes_replicas(self, inputs: Mapping[str, Any]) -> bool:
        """Whether the request needs nothing but the scheduler's plans."""
        return not (self._overridable and isinstance(inputs, Mapping) and self._overridable & inputs.keys())

    def _overriding(self, names: frozenset[str]) -> Graph:
        """The model with these initialisers as inputs: folded into the usual plan, they cannot be changed."""
        with self._lock:
            if names not in self._overrides:
                usual = scheduler_of(self).tuner.constraints
                options = CompileOptions(usual.tolerance, usual.options.pin, budget=0)
                tuner = Tuner(promote(self._source, names), usual.inventory, options, usual.store)
                if len(self._overrides) >= _MOST_OVERRIDES:
                    del self._overrides[next(iter(self._overrides))]
                self._overrides[names] = Graph(tuner, (), Budget(0))
            return self._overrides[names]


def scheduler_of(graph: Graph) -> Scheduler:
    """For the other parts of Trivium, which need more of a graph than its users do."""
    if graph._scheduler is None:
        raise DataError("the graph is closed or destroyed. Compile the model again.")
    return graph._scheduler
