"""Tries a compile in a child process, so that an engine's abort or hang costs that candidate only."""

from trivium.providers.isolation.supervisor import shutdown, trial_compile

__all__ = ["shutdown", "trial_compile"]
