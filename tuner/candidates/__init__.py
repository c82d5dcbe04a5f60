"""The kinds of candidate, one to a file, and the order in which a search tries them.

A proposer is a generator that takes the `Search`. It yields candidates, and a `Step` before any long work of
its own. To add a kind, write its file, and list its proposer here.
"""

from __future__ import annotations

from trivium.tuner.candidates import (
    devices,
    inexact,
    pipeline,
    precision,
    quantised,
    replicas,
    settings,
    splits,
    tails,
)
from trivium.tuner.planner import Planner
from trivium.tuner.search import Proposer


def for_latency(planner: Planner) -> dict[str, Proposer]:
    """The most promising first, since the budget may end at any point."""
    engine_settings, in_int8 = settings.EngineSettings(), quantised.Quantised()
    proposers: dict[str, Proposer] = {
        "int8": in_int8.whole,
        "precision": precision.whole,
        "devices": devices.each_device,
        "inexact": inexact.plain_session,
        "narrow weights": quantised.weights_alone,
        "int8 in part": in_int8.in_part,
        "precision in part": precision.in_part,
        "operation times": splits.operation_times,
        "splits": splits.cheapest,
        "tails": tails.accurate_tails,
        "likeliest settings": engine_settings.likeliest,
        "overlap": splits.overlapped,
        "precision hints": precision.hints,
        "other settings": engine_settings.others,
    }
    if all(device.kind == "cpu" for device in planner.engines):
        # Between CPU engines, settings gain more often than cuts do, and are quicker to try. A profile is
        # there to hold the operations' times, so it takes those before the settings.
        for name in ("splits",) if planner.thorough else ("operation times", "splits"):
            proposers[name] = proposers.pop(name)
    return proposers


def for_throughput() -> dict[str, Proposer]:
    return {"replicas": replicas.replicas, "pipeline": pipeline.pipeline}
