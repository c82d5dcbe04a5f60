"""Turns a stream of requests into a stream of results: in order, with a bounded number in flight."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from numbers import Integral
from operator import length_hint
from typing import Any, Self, TypeVar

from trivium.graph.errors import DataError

T = TypeVar("T")

_SLOW_SOURCE_SECONDS = 0.002
"""How long reading ahead may hold back a result that is ready."""


class Ordered(Iterator[T]):
    """The results of requests, in their order. Use it from one thread at a time.

    The source is read only inside `next`, on the caller's thread. A request's error is raised in its place,
    or yielded there with `return_exceptions`, and `next` then goes on with the request after it. The source's
    own error is always raised, after the results that precede it. Closing or dropping the iterator cancels
    the requests that have not started.
    """

    def __init__(
        self,
        submit: Callable[[Any, int], Future[T]],
        requests: Iterable[Any],
        in_flight: int | None,
        usual_in_flight: Callable[[], int],
        *,
        return_exceptions: bool = False,
    ) -> None:
        """`submit` takes a request, and how many more are known to follow. It must copy what it keeps, since
        the source may reuse its buffers. What it raises counts as that request's error.

        `usual_in_flight` is the bound where the caller gave none. It may change as the stream goes on.
        """
        self._pending: deque[Future[T]] = deque()
        if in_flight is not None and not (isinstance(in_flight, Integral) and in_flight >= 1):
            raise DataError(f"in_flight is {in_flight!r}; expected a whole number, 1 or more.")
        if isinstance(requests, Mapping | str | bytes) or not (
            isinstance(requests, Iterable) or hasattr(requests, "__getitem__")
        ):
            raise DataError(
                f"map got a {type(requests).__name__}; expected an iterable of input dicts. "
                "For one request, use run."
            )
        self._source: Iterator[Any] | None = iter(requests)
        self._source_error: Exception | None = None
        self._submit, self._return_exceptions = submit, return_exceptions
        self._bound = usual_in_flight if in_flight is None else lambda: in_flight

    def __next__(self) -> T:
        self._read_ahead()
        if not self._pending:
            error, self._source_error = self._source_error, None
            raise StopIteration if error is None else error
        # The request stays in line while it is awaited, so that an interrupt does not lose it.
        error = self._pending[0].exception()
        future = self._pending.popleft()
        if self._return_exceptions and isinstance(error, Exception):
            return error  # pyright: ignore[reportReturnType] - the caller asked for errors among the results
        return future.result()

    def close(self) -> None:
        """Read no more, and cancel the requests that have not started."""
        self._source = self._source_error = None
        while self._pending:
            self._pending.pop().cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def _read_ahead(self) -> None:
        pending, deadline = self._pending, time.perf_counter() + _SLOW_SOURCE_SECONDS
        while self._source is not None and self._source_error is None and len(pending) < self._bound():
            try:
                request = next(self._source)
            except StopIteration:
                self._source = None
            except Exception as error:
                self._source_error = error
            else:
                pending.append(self._start(request, length_hint(self._source)))
                if time.perf_counter() > deadline and pending[0].done():
                    return

    def _start(self, request: Any, remaining: int) -> Future[T]:
        try:
            return self._submit(request, remaining)
        except Exception as error:
            failed: Future[T] = Future()
            failed.set_exception(error)
            return failed
