"""Sends what native libraries print to the log, and not to the user's terminal."""

from __future__ import annotations

import logging
import os
import tempfile
import threading
from collections.abc import Generator
from contextlib import contextmanager

logger = logging.getLogger(__name__)

_lock = threading.RLock()


@contextmanager
def captured_stderr() -> Generator[None]:
    """Redirects the whole process's standard error, so keep the block short."""
    with _lock, tempfile.TemporaryFile() as file:
        try:
            original = os.dup(2)
        except OSError:  # There is no standard error, as under pythonw.
            yield
            return
        os.dup2(file.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            file.seek(0)
            if text := file.read().decode(errors="replace").strip():
                logger.debug("a native library printed: %s", text)
