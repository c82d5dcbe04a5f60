"""The path of one request: find its route in the table, run it, and tell the tuning what it took."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from trivium.scheduler.latency import LatencyTuning
from trivium.scheduler.loading import Loader
from trivium.scheduler.route import Route
from trivium.scheduler.table import PlanTable
from trivium.tuner.budget import Budget

BudgetMaker = Callable[[], AbstractContextManager[Budget]]
"""Makes a budget for tuning that the caller has to wait for, and shows its progress."""


class Router:
    def __init__(self, table: PlanTable, loader: Loader, tuning: LatencyTuning, later: BudgetMaker) -> None:
        self._table, self._loader, self._tuning, self._later = table, loader, tuning, later
        self._only: Route | None = None
        """The route of every request, once a model with static shapes has its final plan."""

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        table, route = self._table, self._only
        if route is not None and route is table.general:
            table.latest = route
            return route.run(inputs)
        signature = table.signature(inputs)
        route = table.latest = (table.latest and table.find(signature)) or self.route_for(inputs)
        start = time.perf_counter()
        outputs = route.run(inputs)
        self._tuning.observe(route, signature, inputs, time.perf_counter() - start)
        if not (table.tuner.is_open or self._tuning.can_better(route)):
            self._only = route
        return outputs

    def route_for(self, inputs: Sequence[Any]) -> Route:
        """The route that these inputs take now. If there is none, the caller waits for one."""
        table = self._table
        if route := table.latest and table.find(table.signature(inputs)):
            return route
        with self._later() as budget:
            return self._loader.route_for(inputs, budget)
