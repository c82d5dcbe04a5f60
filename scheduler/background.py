"""Work that must not hold up a request, on a thread that ends before the interpreter does."""

from __future__ import annotations

import atexit
import logging
import threading
from collections.abc import Callable

from trivium.graph.errors import TriviumError

logger = logging.getLogger(__name__)

exiting = threading.Event()
"""Set when the interpreter exits. Long background work should watch it and stop early."""

_threads: set[threading.Thread] = set()


class Background:
    """Runs at most one job at a time."""

    def __init__(self) -> None:
        self._busy = threading.Lock()
        self._thread: threading.Thread | None = None

    @property
    def is_busy(self) -> bool:
        return self._busy.locked()

    def start(self, purpose: str, job: Callable[[], None]) -> None:
        """Start the job unless another is running."""
        if exiting.is_set() or not self._busy.acquire(blocking=False):
            return

        def work() -> None:
            try:
                job()
            except (TriviumError, MemoryError) as error:
                logger.info("gave up %s: %s", purpose, error)
            finally:
                _threads.discard(thread)
                self._busy.release()

        thread = threading.Thread(target=work, name=f"trivium: {purpose}", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            self._busy.release()
            logger.info("put off %s: %s", purpose, error)
            return
        self._thread = thread
        if thread.is_alive():
            _threads.add(thread)

    def wait(self) -> None:
        with self._busy:
            if self._thread is not None:
                self._thread.join()


def wait_for_all() -> None:
    for thread in _threads - {threading.current_thread()}:
        thread.join()


@atexit.register
def _finish() -> None:
    # A daemon thread that is inside an engine when the interpreter ends would crash the process.
    exiting.set()
    wait_for_all()
