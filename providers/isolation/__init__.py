"""Child processes for accelerators: for trials and questions, and under `isolate` for all their work."""

from typing import Any

from trivium.providers.isolation import trials
from trivium.providers.isolation.trials import Failure, ask, shutdown


def trial_compile(device: Any, model: Any, settings: Any, effort: Any, timeout: float) -> str | None:
    failure = trials.trial_compile(device, model, settings, effort, seconds=timeout)
    return failure and failure.reason


__all__ = ["Failure", "ask", "shutdown", "trial_compile"]
