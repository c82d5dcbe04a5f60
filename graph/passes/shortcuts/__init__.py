"""Rewrites that compute a model's results with less work, or in an order that suits a CPU's caches.

Each maps a model to one with the same inputs and outputs, or returns it as it is where it does not apply.
On finite values the results are the same to within rounding. None is sure to be faster: the tuner races them.
"""

from __future__ import annotations

import importlib
from collections.abc import Collection

from trivium.graph.model import Model

NAMES = ("unmasked", "narrow", "tiles", "pointwise", "winograd", "polyphase")
"""The modules here that have a `rewrite`, in the order in which they apply. Saved plans hold these names."""
ALWAYS_EQUAL = frozenset({"narrow", "tiles", "pointwise"})
"""Under the others, a NaN or an infinity may spread differently."""
VERSION = 1
"""Raise it when a rewrite changes, so that models compiled with the old one leave the cache."""

_OLDEST_OPSET = 11


def apply(model: Model, names: Collection[str]) -> tuple[Model, tuple[str, ...]]:
    """The model with these shortcuts, and the names of those that changed it."""
    taken = []
    for name in NAMES:
        if name in names and model.opsets.get("", 0) >= _OLDEST_OPSET:
            model, before = importlib.import_module(f"{__name__}.{name}").rewrite(model), model
            taken += [name] * (model is not before)
    return model, tuple(taken)
