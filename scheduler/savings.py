"""Lets runs that are each too short to pay for tuning add up."""

from __future__ import annotations

from trivium.providers.interface import Store
from trivium.scheduler.traffic import TRAFFIC
from trivium.tuner import policy, record


class Savings:
    """Tuning time that a model's requests have earned and not used. It outlives the process, in the cache."""

    def __init__(self, store: Store, key: str | None) -> None:
        self._store, self._key = store, key
        self._inherited = record.read(store, key).savings
        self.served = self.spent = 0.0

    def advance(self) -> float:
        """No more than this process has served, since it is likely to last only about as long again."""
        return min(self._inherited, self.served)

    def save(self) -> None:
        earned = policy.TUNING_SHARE * min(self.served, TRAFFIC.seconds)
        left = min(max(self._inherited + earned - self.spent, 0.0), policy.MOST_ALLOWANCE)
        record.update(self._store, self._key, savings=left)
