"""A compiled model."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import msgspec

from trivium import progress
from trivium.graph.errors import DataError
from trivium.graph.model import Model, ValueType
from trivium.graph.onnx.load import promote
from trivium.inputs import Inputs
from trivium.partitioner import plan_file
from trivium.partitioner.plan import Plan
from trivium.providers.interface import Store
from trivium.scheduler.exhaustion import out_of_memory
from trivium.tuner.budget import Budget
from trivium.tuner.evidence import Outcome
from trivium.tuner.inventory import Inventory
from trivium.tuner.options import CompileOptions
from trivium.tuner.routing import Router
from trivium.tuner.tuner import Tuner

if TYPE_CHECKING:
    from concurrent.futures import Future

    from trivium.scheduler.ordered import Ordered
    from trivium.tuner.throughput import Throughput

_MOST_OVERRIDES = 8


class Graph:
    """A model with a trusted plan. Get one from `trivium.compile` or `Context.compile`.

    Where the model's shapes are open, each shape may have its own plan. `devices`, `plan` and the other
    reports then describe that of the latest call.
    """

    def __init__(
        self,
        inventory: Inventory,
        cache: Store,
        source: Model,
        options: CompileOptions,
        samples: Sequence[Mapping[str, Any]],
        budget: Budget,
    ) -> None:
        self._inventory, self._cache, self._source, self._options = inventory, cache, source, options
        self._inputs = Inputs({name: source.types[name] for name in source.inputs})
        self._output_names = source.outputs
        self._overridable = frozenset(source.overridable)
        feeds = [self._feed(each) for each in samples]
        tuner = Tuner(source, inventory, options, cache)
        self._open_router: Router | None = Router(
            tuner, feeds, budget, functools.partial(progress.shown, options.budget)
        )
        self._overrides: dict[frozenset[str], Graph] = {}
        self._lock = threading.Lock()
        self._throughput: Throughput | None = None

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Map a dict of inputs to a dict of outputs, in the model's order. Safe from many threads.

        Inputs may be arrays of any layout, lists or DLPack tensors, and are never changed. The outputs
        are plain C-ordered arrays, and the caller's to keep.
        """
        if self._overridable and isinstance(inputs, Mapping) and not self._overridable.isdisjoint(inputs):
            return self._overriding(self._overridable.intersection(inputs)).run(inputs)
        if (throughput := self._throughput) is not None:
            throughput.latest = None
        try:
            outputs = self._router.run(self._inputs.check(inputs))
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
            return 1 if (throughput := self._throughput) is None else throughput.in_flight()

        self._serving()
        return Ordered(self._submit, iterable, in_flight, usual, return_exceptions=return_exceptions)

    async def run_async(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """`run` without blocking the event loop. Requests that wait together are served as `map` serves them.

        Cancelling the task spares the work, unless that has started.
        """
        import asyncio

        return await asyncio.wrap_future(self._submit(inputs))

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
        lineup = self._throughput and self._throughput.latest
        return list(lineup.kinds if lineup else self.plan.kinds) or ["cpu"]

    @property
    def device_for_operations(self) -> dict[str, str]:
        """The kind of device that runs each operation. One that was folded away is in `explain()` only."""
        outcome = self._outcome()
        model, placement = outcome.instance.model, outcome.plan.placement
        return {model.origins.get(name, name): placement[name].kind for name in model.by_name}

    @property
    def plan(self) -> Plan:
        """The subgraphs and transfers in use now."""
        return self._outcome().plan

    def explain(self, *, operations: bool = False) -> str:
        """What runs where and why: the race, the cuts, and each operation's device and reason.

        For a large model, long lists are summarised unless `operations` is set.
        """
        from trivium.reports.text import explain

        return explain(self._outcome(), operations=operations)

    def save_plan(self, path: str | os.PathLike[str]) -> None:
        """Write the plan in use now, for `compile(model, plan=path)`."""
        if not isinstance(path, str | os.PathLike):
            raise DataError(f"path is a {type(path).__name__}; expected where to write the plan.")
        if self._router.latest is None:
            raise DataError("the graph has not been tuned yet. Run it once, or compile it with samples=.")
        plan_file.save(path, self._outcome().saved())

    def close(self) -> None:
        """Free the engines' memory now, without waiting for the last reference to go."""
        with self._lock:
            self._open_router = None
            throughput, self._throughput = self._throughput, None
        if throughput is not None:
            throughput.close()
        self._overrides.clear()

    def destroy(self) -> None:
        """WebNN's name for `close`. Work that is already dispatched still runs."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        router = self._open_router
        state = "closed" if router is None else "not tuned yet" if router.latest is None else self.devices
        return f"<trivium.Graph {list(self._inputs.types)} -> {list(self._output_names)}: {state}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Graph holds engines and cannot be pickled. Send the model, and compile it there.")

    @property
    def _router(self) -> Router:
        if self._open_router is None:
            raise DataError("the graph is closed or destroyed. Compile the model again.")
        return self._open_router

    def _feed(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The checked inputs, without any initialisers that they override."""
        if self._overridable and isinstance(inputs, Mapping):
            inputs = {name: value for name, value in inputs.items() if name not in self._overridable}
        return dict(zip(self._inputs.types, self._inputs.check(inputs), strict=True))

    def _outcome(self) -> Outcome:
        outcome = self._router.outcome()
        if not (notes := self._throughput and self._throughput.notes()):
            return outcome
        evidence = msgspec.structs.replace(outcome.evidence, notes=[*outcome.evidence.notes, *notes])
        return dataclasses.replace(outcome, evidence=evidence)

    def _serving(self) -> Throughput:
        if (throughput := self._throughput) is not None:
            return throughput
        from trivium.tuner.throughput import Throughput

        with self._lock:
            self._throughput = self._throughput or Throughput(self._router)
            return self._throughput

    def _submit(self, inputs: Mapping[str, Any], coming: int | None = None) -> Future[dict[str, Any]]:
        throughput, names = self._serving(), self._output_names
        try:
            if not self._takes_replicas(inputs):
                given = self._overridable.intersection(inputs) if isinstance(inputs, Mapping) else ()
                own = copy.deepcopy(self._feed(inputs) | {name: inputs[name] for name in given})
                return throughput.submit_call(lambda: self.run(own))
            return throughput.submit(
                self._inputs.check(inputs), lambda outputs: dict(zip(names, outputs, strict=True)), coming
            )
        except MemoryError as error:
            raise out_of_memory(error) from error

    def _takes_replicas(self, inputs: Mapping[str, Any]) -> bool:
        """Whether the request needs nothing but the router's plans."""
        return not (self._overridable and isinstance(inputs, Mapping) and self._overridable & inputs.keys())

    def _overriding(self, names: frozenset[str]) -> Graph:
        """The model with these initialisers as inputs: folded into the usual plan, they cannot be changed."""
        with self._lock:
            if names not in self._overrides:
                tolerance = self._router.tuner.terms.tolerance
                options = CompileOptions(tolerance, self._options.pin, budget=0)
                if len(self._overrides) >= _MOST_OVERRIDES:
                    del self._overrides[next(iter(self._overrides))]
                self._overrides[names] = Graph(
                    self._inventory, self._cache, promote(self._source, names), options, (), Budget(0)
                )
            return self._overrides[names]
