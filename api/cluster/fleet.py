"""Owns a distributed model's actors, and the thread whose event loop talks to them."""

from __future__ import annotations

import asyncio
import atexit
import os
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from typing import TypeVar

from trivium.cluster.demand import Demand
from trivium.cluster.member import SHUT_DOWN, Member
from trivium.cluster.runtime import session
from trivium.graph.errors import DataError, DeviceError, TriviumError

T = TypeVar("T")

_CLOSED = "the distributed graph is closed. Distribute the model again."
_CHECK_SECONDS = 1.0


class Fleet:
    def __init__(self) -> None:
        self.members: list[Member] = []
        self._ending: TriviumError | None = None
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="trivium-fleet", daemon=True)
        self._thread.start()
        # Handlers run last in, first out, so this one runs while Ray is still there.
        atexit.register(self.close)

    @property
    def is_open(self) -> bool:
        return self._ending is None

    def start(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        """Run a coroutine on the loop. Safe from any thread."""
        if os.getpid() != self._pid:
            raise DeviceError(
                "a distributed graph cannot be used after a fork. Use it in the parent process."
            )
        with self._lock:
            self._check_open()
            return asyncio.run_coroutine_threadsafe(self._guarded(work), self._loop)

    def wait(self, work: Callable[[], Awaitable[T]]) -> T:
        future = self.start(work)
        try:
            return future.result()
        finally:
            future.cancel()  # After an interrupt, nobody wants the result.

    async def enlist(
        self, names: Iterable[str], demand: Demand, timeout: float, max_batch: int
    ) -> list[Member]:
        for name in names:
            self.members.append(Member(name, demand, timeout, self.members, max_batch))
        await together(member.place() for member in self.members)
        return self.members

    def close(self) -> None:
        """Fail what is in flight, and free the actors."""
        self._end(DataError(_CLOSED))
        if threading.current_thread() is not self._thread:  # The garbage collector may call from there.
            self._thread.join()

    def _end(self, reason: TriviumError) -> None:
        with self._lock:
            if self._ending is None:
                self._ending = reason
                self._loop.call_soon_threadsafe(self._stop.set)
        atexit.unregister(self.close)

    def _check_open(self) -> None:
        if self._ending is not None:
            raise type(self._ending)(*self._ending.args)

    async def _guarded(self, work: Callable[[], Awaitable[T]]) -> T:
        try:
            return await work()
        except asyncio.CancelledError:
            self._check_open()
            raise

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._live())

    async def _live(self) -> None:
        connection, stopping = session(), asyncio.ensure_future(self._stop.wait())
        while not stopping.done():
            await asyncio.wait([stopping], timeout=_CHECK_SECONDS)
            if session() != connection:
                self._end(DeviceError(SHUT_DOWN))
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        for member in self.members:
            member.stop()
            member.job = None


async def together(work: Iterable[Awaitable[T]]) -> list[T]:
    """The results of all, or the first error, which cancels the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
