"""One model's bounded queue: which requests are accepted, and for how long. For one event loop."""

from __future__ import annotations

import asyncio
import contextlib
import statistics
import time
from collections import deque
from collections.abc import AsyncIterator

from trivium.serving.refusal import Refusal, unavailable

_RECENT_ANSWERS, _LEAST_ANSWERS = 256, 8
"""The pace of answers is taken from so many, and is unknown below so many."""
_RECENT_SIZES = 15
"""A request takes room for the median of so many answers, which may be far larger than their requests."""
_DEADLINE_MARGIN = 0.75
"""A request is accepted if it is expected to take this share of its time. With a queue that is as long as
the deadline, most requests would expire as they ran, and their work would be lost."""
_OVERLOAD_SECONDS = 1.0
"""For how long a refusal counts against readiness, unless the queue has halved since."""


class Ticket:
    """An accepted request, from its first byte to the last of its answer."""

    def __init__(self, scope: asyncio.Timeout) -> None:
        self.arrival = time.monotonic()
        self.nbytes = 0
        self.refusal: Refusal | None = None
        self._scope = scope
        self._timers: list[asyncio.TimerHandle] = []
        self._is_open = True

    def end(self, refusal: Refusal) -> None:
        """Interrupt whatever the request waits for, which drops its work, and raise this in its place."""
        if self._is_open and self.refusal is None:
            self.refusal = refusal
            self._scope.reschedule(0)

    def end_after(self, seconds: float, refusal: Refusal) -> None:
        self._timers.append(asyncio.get_running_loop().call_later(seconds, self.end, refusal))

    def lift_deadlines(self) -> None:
        while self._timers:
            self._timers.pop().cancel()

    def close(self) -> None:
        self._is_open = False
        self.lift_deadlines()


class Queue:
    """Counts the requests that are being read, waiting, running or being sent. If empty, it takes any."""

    def __init__(self, max_requests: int, max_bytes: int, timeout: float | None = None) -> None:
        self.nbytes = 0
        self._max_requests, self._max_bytes, self._timeout = max_requests, max_bytes, timeout
        self._tickets: set[Ticket] = set()
        self._is_closed = False
        self._intervals: deque[float] = deque(maxlen=_RECENT_ANSWERS)
        """Seconds from one answer to the next, while there were requests."""
        self._answer_bytes: deque[int] = deque(maxlen=_RECENT_SIZES)
        self._progress = self._refused = float("-inf")
        self._held_when_refused = 0

    def __len__(self) -> int:
        return len(self._tickets)

    @property
    def obstacle(self) -> str | None:
        """Why more requests should not be sent here now."""
        if self._is_closed:
            return "the server is stopping"
        is_full = len(self) >= self._max_requests or self.nbytes > self._max_bytes
        is_refusing = time.monotonic() - self._refused < _OVERLOAD_SECONDS
        if is_full or (is_refusing and 2 * len(self) >= self._held_when_refused):
            return "its queue is full"
        return None

    @contextlib.asynccontextmanager
    async def admit(self, nbytes: int) -> AsyncIterator[Ticket]:
        """Hold a place for the length of the block, or raise `Refusal` at once."""
        if self._is_closed:
            raise unavailable("the server is stopping, and takes no more requests.")
        if len(self) >= self._max_requests:
            raise self._overloaded(f"the queue holds its limit of {self._max_requests:,} requests")
        scope = asyncio.timeout(None)
        ticket = Ticket(scope)
        if not self._tickets:
            self._progress = ticket.arrival
        self._tickets.add(ticket)
        try:
            async with scope:
                self.resize(ticket, max(nbytes, statistics.median_low(self._answer_bytes or [0])))
                if self._timeout is not None:
                    self.set_deadline(ticket, self._timeout)
                yield ticket
            now = time.monotonic()
            self._intervals.append(now - self._progress)
            self._progress = now
        except TimeoutError:
            if (cause := ticket.refusal) is None:
                raise
            # Raising the ticket's own would make a cycle, which keeps the request's tensors in memory.
            raise Refusal(cause.status, str(cause), cause.headers) from None
        finally:
            ticket.close()
            self._tickets.remove(ticket)
            self.nbytes -= ticket.nbytes

    def resize(self, ticket: Ticket, nbytes: int) -> None:
        """Note that the request holds at least so much memory now. Raises `Refusal` if there is no room."""
        if (growth := nbytes - ticket.nbytes) <= 0:
            return
        if self.nbytes + growth > self._max_bytes and self.nbytes > ticket.nbytes:
            raise self._overloaded(f"the queue has no room for it within its {self._max_bytes:,} bytes")
        ticket.nbytes = nbytes
        self.nbytes += growth

    def hold_answer(self, ticket: Ticket, nbytes: int) -> None:
        """The work is done, so the answer is neither refused nor late. It takes the request's place."""
        ticket.lift_deadlines()
        self._answer_bytes.append(nbytes)
        self.nbytes += nbytes - ticket.nbytes
        ticket.nbytes = nbytes

    def set_deadline(self, ticket: Ticket, seconds: float) -> None:
        """End the request so long after its arrival. Raises `Refusal` if it would not be answered by then."""
        if (wait := self._expected_wait()) > _DEADLINE_MARGIN * seconds:
            cause = f"it would wait about {wait:.3g} s, and has {seconds:g} s"
            # One impatient client says nothing about the server's readiness.
            raise self._overloaded(cause) if seconds == self._timeout else unavailable(f"{cause}.", wait)
        late = Refusal(504, f"the request was not answered within its {seconds:g} s, and was dropped.")
        ticket.end_after(ticket.arrival + seconds - time.monotonic(), late)

    def close(self) -> None:
        """Accept no more."""
        self._is_closed = True

    def end_all(self, refusal: Refusal) -> None:
        for ticket in self._tickets:
            ticket.end(refusal)

    def _expected_wait(self) -> float:
        """Seconds that the newest request will spend behind the others."""
        intervals = self._intervals
        if len(intervals) < _LEAST_ANSWERS:
            return 0.0
        # One long pause, such as a compile, says nothing about the pace.
        return (len(self) - 1) * (sum(intervals) - max(intervals)) / (len(intervals) - 1)

    def _overloaded(self, cause: str) -> Refusal:
        self._refused, self._held_when_refused = time.monotonic(), len(self._tickets)
        return unavailable(f"the server is overloaded: {cause}. Try again later.", self._expected_wait())
