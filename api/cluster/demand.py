"""What each worker asks of Ray, and why a cluster cannot give it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trivium.cluster.options import check_amount
from trivium.graph.errors import DataError, UnsupportedError
from trivium.reports import wording

_OWN_OPTION = {"CPU": "cpus", "GPU": "gpus", "memory": "memory"}


@dataclass(frozen=True)
class Demand:
    cpus: float = 1
    gpus: float = 0
    memory: float | None = None
    resources: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (
            isinstance(self.resources, Mapping) and all(isinstance(name, str) for name in self.resources)
        ):
            raise DataError(
                f"resources is {self.resources!r}; expected a mapping such as {{'intel_npu': 1}}."
            )
        if own := [name for name in _OWN_OPTION if name in self.resources]:
            raise DataError(f"resources names {own[0]!r}, which has its own option: {_OWN_OPTION[own[0]]}=.")
        check_amount("memory", 0 if self.memory is None else self.memory)
        named = {f"resources[{name!r}]": amount for name, amount in self.resources.items()}
        for name, amount in {"cpus": self.cpus, "gpus": self.gpus, **named}.items():
            check_amount(name, amount)
            if amount > 1 and amount % 1:
                raise DataError(f"{name} is {amount!r}, but above 1 Ray hands out only whole numbers.")

    @property
    def amounts(self) -> dict[str, float]:
        """By the names that Ray gives a node's resources."""
        every = {"CPU": self.cpus, "GPU": self.gpus, "memory": self.memory, **self.resources}
        return {name: float(amount) for name, amount in every.items() if amount}

    def actor_options(self) -> dict[str, Any]:
        custom = {name: float(amount) for name, amount in self.resources.items()}
        options = {"num_cpus": float(self.cpus), "num_gpus": float(self.gpus), "resources": custom}
        return options | ({"memory": int(self.memory)} if self.memory else {})

    def check_room(self, count: int, noun: str, nodes: Sequence[Mapping[str, float]]) -> None:
        """Raise `UnsupportedError` if these nodes could not hold so many workers even when idle."""
        amounts = self.amounts
        if not amounts:
            return
        room = sum(
            min(math.floor(node.get(name, 0) / amount + 1e-9) for name, amount in amounts.items())
            for node in nodes
        )
        if room < count:
            have = "; ".join(self.describe(node) for node in nodes[:8]) + "; …" * (len(nodes) > 8)
            raise UnsupportedError(
                f"{wording.count(count, noun)} of {self} each cannot be placed: the cluster has room for "
                f"{room}, on {wording.count(len(nodes), 'node')} ({have}). Ask for less, add nodes, "
                "or give timeout= to wait for an autoscaler."
            )

    def describe(self, resources: Mapping[str, float]) -> str:
        """How much there is of each resource that is asked for."""
        return ", ".join(
            f"{wording.size(amount) if name == 'memory' else format(amount, 'g')} {name}"
            for name in self.amounts
            for amount in [resources.get(name, 0)]
        )

    def __str__(self) -> str:
        return self.describe(self.amounts) or "no resources"
