"""A compiled model."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Self

from trivium import progress
from trivium.graph.errors import DataError
from trivium.graph.load import promote
from trivium.graph.model import Model, ValueType
from trivium.inputs import Inputs
from trivium.partitioner import plan_file
from trivium.partitioner.plan import Plan
from trivium.providers.interface import Store
from trivium.tuner.budget import Budget
from trivium.tuner.evidence import Outcome
from trivium.tuner.inventory import Inventory
from trivium.tuner.options import CompileOptions
from trivium.tuner.routing import Router
from trivium.tuner.tuner import Tuner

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
        feeds = [dict(zip(source.inputs, self._inputs.check(each), strict=True)) for each in samples]
        tuner = Tuner(source, inventory, options, cache)
        self._open_router: Router | None = Router(
            tuner, feeds, budget, functools.partial(progress.shown, options.budget)
        )
        self._overridable = frozenset(source.overridable)
        self._overrides: dict[frozenset[str], Graph] = {}
        self._lock = threading.Lock()

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Map a dict of inputs to a dict of outputs, in the model's order. Safe from many threads.

        Inputs may be arrays of any layout, lists or DLPack tensors, and are never changed. The outputs
        are plain C-ordered arrays, and the caller's to keep.
        """
        if self._overridable and isinstance(inputs, Mapping) and not self._overridable.isdisjoint(inputs):
            return self._overriding(self._overridable.intersection(inputs)).run(inputs)
        outputs = self._router.run(self._inputs.check(inputs))
        return dict(zip(self._output_names, outputs, strict=True))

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
        """The kinds of device in use now, in the order cpu, gpu, npu."""
        return list(self.plan.kinds) or ["cpu"]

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
        if self._router.latest is None:
            raise DataError("the graph has not been tuned yet. Run it once, or compile it with samples=.")
        plan_file.save(path, self._outcome().saved())

    def close(self) -> None:
        """Free the engines' memory now, without waiting for the last reference to go."""
        self._open_router = None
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

    def _outcome(self) -> Outcome:
        return self._router.outcome()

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
