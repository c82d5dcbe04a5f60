"""Numbers, names and tables as reports write them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

ABSENT = "-"
_WIDEST_COLUMN = 90
"""A longer cell pushes the rest of its own row aside, rather than the whole table."""

EMULATED = "Stand-ins run on the CPU: their times say nothing about real hardware."


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ABSENT
    for scale, unit in ((1, "s"), (1e-3, "ms")):
        if abs(seconds) >= 0.9995 * scale:
            return f"{_three_figures(seconds / scale)} {unit}"
    return f"{_three_figures(seconds * 1e6)} us"


def change(seconds: float) -> str:
    return f"{'-' if seconds < 0 else '+'}{duration(abs(seconds))}"


def size(nbytes: float) -> str:
    for scale, unit in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if nbytes >= 0.9995 * scale:
            return f"{_three_figures(nbytes / scale)} {unit}"
    return f"{nbytes:.0f} B"


def error(amount: float | None) -> str:
    return ABSENT if amount is None else f"{amount:.1e}" if amount else "0"


def spread(fraction: float | None) -> str:
    return ABSENT if fraction is None else f"{fraction:.1%}"


def share(fraction: float | None) -> str:
    """Never 0% or 100% for what is only nearly so."""
    if fraction is None:
        return ABSENT
    return "<1%" if 0 < fraction < 0.01 else ">99%" if 0.99 < fraction < 1 else f"{fraction:.0%}"


def rate(seconds: float) -> str:
    requests = 1 / max(seconds, 1e-9)
    return f"{requests:,.0f} requests a second" if requests >= 100 else f"{requests:.3g} requests a second"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def shape(sizes: tuple[int, ...]) -> str:
    return f"[{', '.join(map(str, sizes))}]"


def printable(text: str) -> str:
    """With control characters spelt out, so that a name in a model cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], right: Sequence[str] = ()) -> list[str]:
    """Aligned columns; those named in `right` are right-aligned, and one with nothing in it is left out."""
    body = [[printable(cell) for cell in row] for row in rows]
    columns = []
    for title, *cells in zip(header, *body, strict=True):
        if any(cell not in ("", ABSENT) for cell in cells):
            width = max(len(cell) for cell in (title, *cells) if len(cell) <= _WIDEST_COLUMN)
            columns.append([c.rjust(width) if title in right else c.ljust(width) for c in (title, *cells)])
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]


def _three_figures(value: float) -> str:
    return f"{value:.{0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2}f}"
