"""The `trivium` command: finds the subcommand, and turns every foreseeable failure into one message."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

from trivium.graph.errors import TriviumError
from trivium.reports.wording import printable

_FAILED, _INTERRUPTED = 1, 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    try:
        with _conventions():
            from trivium.cli.commands import dispatch

            status = dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except TriviumError as error:
        status = _fail(str(error))
    except MemoryError:
        status = _fail("out of memory. Close other programs, or use smaller inputs.")
    except OSError as error:
        subject = "" if error.filename is None else f" on {error.filename!r}"
        status = _fail(f"the system reports{subject}: {error.strerror or error}.")
    if status == _INTERRUPTED:
        _tell("interrupted.")
    return status


@contextlib.contextmanager
def _conventions() -> Iterator[None]:
    """Progress is on, a warning is one line, and no name is too exotic for the terminal's encoding."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    unset = "TRIVIUM_PROGRESS" not in os.environ
    os.environ.setdefault("TRIVIUM_PROGRESS", "1")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *place, **more: _tell(f"warning: {message}")
            yield
    finally:
        if unset:
            del os.environ["TRIVIUM_PROGRESS"]


def _fail(message: str) -> int:
    _tell(f"error: {message}")
    return _FAILED


def _tell(message: str) -> None:
    with contextlib.suppress(OSError):  # with standard error gone too, only the exit status can tell
        print("trivium:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr, flush=True)
