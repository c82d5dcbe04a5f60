"""Finds the operations that the `pin` option names."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from trivium.graph.errors import DataError
from trivium.graph.model import Model, Operation
from trivium.tuner.inventory import check_selector


def check_pins(model: Model, pin: Mapping[str, str]) -> None:
    """A pin that matches nothing is a mistake that would otherwise pass unseen."""
    for pattern, selector in pin.items():
        check_selector(f"pin[{pattern!r}]", selector)
        if not any(_specificity(pattern, op.name, op.op_type) for op in model.operations):
            known = {text for operation in model.operations for text in (operation.name, operation.op_type)}
            close = difflib.get_close_matches(pattern, sorted(known), n=3)
            advice = f"Did you mean {' or '.join(map(repr, close))}?" if close else "explain() lists them."
            raise DataError(f"pin {pattern!r} matches no operation's name or type. {advice}")


def pin_for(operation: Operation, pin: Mapping[str, str]) -> str | None:
    """The most specific pattern that matches: a name, then the longest glob, then a type, then `*`."""
    ranked = [(_specificity(pattern, operation.name, operation.op_type), pattern) for pattern in pin]
    return max(((rank, pattern) for rank, pattern in ranked if rank), default=(None, None))[1]


def _specificity(pattern: str, name: str, op_type: str) -> tuple[int, int] | None:
    if pattern == name or re.fullmatch(re.escape(pattern) + r"/\d+", name):
        return 3, 0
    literal = len(re.sub(r"\[.*?]|[*?]", "", pattern))
    if fnmatchcase(name, pattern):
        return (2, literal) if pattern.strip("*") else (0, 0)
    return (1, 0) if pattern == op_type else None
