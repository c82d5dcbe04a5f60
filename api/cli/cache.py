"""`trivium cache`: show or clear what is remembered between runs."""

from __future__ import annotations

import enum
from typing import Annotated

import typer

from trivium.cli.output import Output
from trivium.profiles.cache import Cache
from trivium.reports import wording


class Action(enum.StrEnum):
    show = "show"
    clear = "clear"


def cache(
    output: Output,
    action: Annotated[Action, typer.Argument(help="What to do.")] = Action.show,
    clear: Annotated[bool, typer.Option("--clear", help="The same as `cache clear`.")] = False,
) -> None:
    """Show or clear the cache of plans, profiles, verdicts and compiled blobs."""
    store = Cache()
    usage = store.usage()
    entries, nbytes = (sum(each[part] for each in usage.values()) for part in range(2))
    clearing = clear or action is Action.clear
    place = wording.printable(str(store.path))
    if clearing:
        store.clear()
        output.write(f"Removed {wording.size(nbytes)} in {wording.count(entries, 'file')} from {place}.")
    else:
        header = "kind", "entries", "size"
        rows = [(kind, f"{number:,}", wording.size(size)) for kind, (number, size) in usage.items()]
        total = f"{wording.size(nbytes)} of at most {wording.size(store.limit)}" if entries else "empty"
        output.section("Cache", [f"{place}: {total}", *wording.table(header, rows, header[1:])])
    output.document(
        {
            "path": str(store.path),
            "limit": store.limit,
            "cleared": clearing,
            "entries": entries,
            "nbytes": nbytes,
            "kinds": {kind: {"entries": number, "nbytes": size} for kind, (number, size) in usage.items()},
        }
    )
