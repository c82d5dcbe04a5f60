"""Where a command's results go: text for people, or one JSON document, on standard output."""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from trivium.graph.errors import DataError
from trivium.reports.wording import printable

_STYLES = (
    (r"(?m)^[A-Z].{0,58}[^.\n]$", "bold"),
    (r"\(emulated\)", "yellow"),
    (r"(?m)(?<=  )(won|passed)$", "green"),
    (r"(?<=  )(rejected|failed|differs)\b", "red"),
)


@dataclass
class Output:
    json: Annotated[bool, typer.Option("--json", help="Print one JSON document instead of text.")] = False

    def __post_init__(self) -> None:
        self._stream = sys.stdout

    def write(self, text: str = "") -> None:
        """Text for people. Names in it must be printable already."""
        if not self.json:
            self._print(text, styled=self._stream is not None and self._stream.isatty())

    def section(self, title: str, lines: Iterable[str]) -> None:
        self.write("\n".join([title, *(f"  {printable(line)}" for line in lines)]))

    def document(self, value: object) -> None:
        """The result for programs. JSON has no NaN or infinity, so those are null."""
        if self.json:
            import msgspec

            self._print(json.dumps(_finite(msgspec.to_builtins(value)), indent=2), styled=False)

    def _print(self, text: str, *, styled: bool) -> None:
        if self._stream is None:
            return
        try:
            if styled:
                from rich.console import Console
                from rich.text import Text

                marked = Text(text)
                for pattern, style in _STYLES:
                    marked.highlight_regex(pattern, style)
                Console(file=self._stream, soft_wrap=True).print(marked)
            else:
                print(text, file=self._stream, flush=True)
        except OSError as error:
            # Otherwise the interpreter would fail again, with a traceback, as it flushes the stream at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            raise DataError(f"cannot write to standard output: {error.strerror}.") from error


def notice(message: str) -> None:
    """A remark that is not part of the result."""
    print(printable(message), file=sys.stderr, flush=True)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
