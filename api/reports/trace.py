"""Traced requests in the Trace Event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from trivium.partitioner.plan import Plan, Subgraph
from trivium.providers.interface import HOST
from trivium.reports.wording import count
from trivium.runtime.frame import Span

_GAP = 1.05
"""Requests are laid end to end, this far apart."""


def render(plan: Plan, requests: Sequence[Sequence[Span]]) -> str:
    """One track for the requests, one for each device, and one for each memory space's copies."""
    stand_ins = {each.device.space for each in plan.subgraphs if each.device.emulated}
    indices = {each.operations[0]: index for index, each in enumerate(plan.subgraphs)}
    tracks: dict[str, int] = {}
    events: list[dict[str, Any]] = []

    def add(track: str, category: str, name: str, start: float, seconds: float, **details: object) -> None:
        thread = tracks.setdefault(track, len(tracks) + 1)
        times = {"ts": round(start * 1e6, 3), "dur": round(seconds * 1e6, 3)}
        events.append({"ph": "X", "pid": 1, "tid": thread, "cat": category, "name": name, **times})
        events[-1]["args"] = details

    origin = 0.0
    for number, spans in enumerate(requests):
        length = max((span.start + span.seconds for span in spans), default=0.0)
        add("requests", "request", f"request {number}", origin, length)
        for span in spans:
            work, when = span.work, (origin + span.start, span.seconds)
            if isinstance(work, Subgraph):
                first, last = work.operations[0], work.operations[-1]
                name = f"subgraph {indices[first]}: {count(len(work.operations), 'operation')}"
                details = {"first": first, "last": last, "predicted_us": work.predicted * 1e6}
                add(work.device.label, "subgraph", name, *when, **details)
            else:
                verb, space = ("upload", work.target) if work.source == HOST else ("download", work.source)
                track = f"{space}{' (emulated)' * (space in stand_ins)} copies"
                add(track, "transfer", f"{verb} {work.tensor}", *when, bytes=work.nbytes)
        origin += _GAP * length
    names = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "trivium"}}]
    for track, thread in tracks.items():
        names.append({"ph": "M", "pid": 1, "tid": thread, "name": "thread_name", "args": {"name": track}})
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": names + events})
