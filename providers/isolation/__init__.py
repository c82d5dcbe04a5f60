"""Child processes for accelerators: for trials and questions, and under `isolate` for all their work."""

from trivium.providers.isolation.trials import Failure, ask, shutdown, trial_compile

__all__ = ["Failure", "ask", "shutdown", "trial_compile"]
