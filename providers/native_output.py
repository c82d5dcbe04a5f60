"""Sends what native libraries print to the log, and not to the user's terminal."""

from __future__ import annotations

import logging
import os
import re
import tempfile
import threading
from collections.abc import Generator
from contextlib import contextmanager, suppress

from trivium.providers.forks import in_engine

logger = logging.getLogger(__name__)

# What Dawn, Mesa, the Vulkan loader and onnxruntime say when they start.
_CHATTER = re.compile(
    rb"(?:Warning: max\w+ artificially reduced |error: XDG_RUNTIME_DIR |libEGL warning: |MESA[-\w]*: "
    rb"|WARNING: (?:lavapipe|\[Loader Message\]|radv) |(?:\x1b\S+)? ?[\d:. -]*\[W:onnxruntime:Default, ).*\n?"
)
_lock = threading.RLock()


@contextmanager
def captured_stderr() -> Generator[None]:
    """Redirects the whole process's standard error, so keep the block short.

    Where other threads may have written too, only lines known to be a library's are kept back. The rest
    reach standard error when the block ends.
    """
    # A child forked inside the block would write to the temporary file for the rest of its life.
    with in_engine, _lock, tempfile.TemporaryFile() as file:
        try:
            original = os.dup(2)
        except OSError:  # There is no standard error, as under pythonw.
            yield
            return
        is_alone = threading.active_count() == 1
        os.dup2(file.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            file.seek(0)
            captured = file.read()
            if not is_alone:
                _pass_on(_CHATTER.sub(b"", captured))
                captured = b"".join(_CHATTER.findall(captured))
            if text := captured.decode(errors="replace").strip():
                logger.debug("a native library printed: %s", text)


def _pass_on(text: bytes) -> None:
    # The writer would have met a closed pipe itself; it is no fault of the library that was being started.
    with suppress(BrokenPipeError), open(2, "wb", closefd=False) as stderr:
        stderr.write(text)
