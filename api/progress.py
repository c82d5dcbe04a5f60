"""Shows on stderr how a long compile is going."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress as Bar

    from trivium.tuner.budget import Budget

_QUIET_SECONDS = 1.0


@contextmanager
def shown(seconds: float) -> Iterator[Budget]:
    """A budget whose progress appears once it has taken a second.

    A terminal gets a bar. `TRIVIUM_PROGRESS=1` gives other streams plain lines, and `0` silences both.
    """
    from trivium.tuner.budget import Budget

    wish = os.environ.get("TRIVIUM_PROGRESS")
    terminal = sys.stderr is not None and sys.stderr.isatty()
    bar: Bar | None = None
    latest = ""

    def report(spent: float, activity: str) -> None:
        nonlocal bar, latest
        if spent < _QUIET_SECONDS:
            return
        if not terminal:
            if activity != latest:
                print(f"[{spent:5.1f} s] {activity}", file=sys.stderr)
            latest = activity
            return
        total = budget.seconds if 0 < budget.seconds < float("inf") else None
        if bar is None:
            bar = _start_bar(total)
        bar.update(bar.task_ids[0], total=total, completed=spent, description=activity)

    budget = Budget(seconds, report if wish != "0" and (terminal or wish == "1") else None)
    try:
        yield budget
    finally:
        if bar is not None:
            bar.stop()


def _start_bar(total: float | None) -> Bar:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

    bar = Progress(
        SpinnerColumn(),
        BarColumn(bar_width=24),
        TextColumn("{task.completed:.0f} s" + (" of at most {task.total:.0f}" if total else "")),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
    )
    bar.add_task("", total=total)
    bar.start()
    return bar
