"""Lists of names, short enough for an error message."""

from __future__ import annotations

from collections.abc import Iterable


def some(names: Iterable[str], limit: int = 8) -> str:
    listed = list(names)
    text = ", ".join(repr(name) for name in listed[:limit])
    return text if len(listed) <= limit else f"{text} and {len(listed) - limit} more"
