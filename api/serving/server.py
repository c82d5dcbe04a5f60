"""Runs HTTP on a thread of its own, so that the main one is free to compile and to take signals."""

from __future__ import annotations

import asyncio
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from trivium.graph.errors import DataError
from trivium.serving.refusal import unavailable
from trivium.serving.served import ServedModel

_FLUSH_SECONDS = 3
"""How long clients get to read the last responses."""
_POLL_SECONDS = 0.02
_KEEP_ALIVE_SECONDS = 75
"""Longer than the minute for which load balancers keep an idle connection. If the server closed it first,
a request that was on its way would be lost."""


def listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise DataError(f"--port is {port}; expected 0 to 65535.")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise DataError(
            f"cannot listen on {host}:{port}: {cause}. Choose another --port or --host."
        ) from error
    # Without this, a small response can wait 40 ms for the client's acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server:
    """Answers from its creation until `stop`."""

    def __init__(self, application: ASGIApp, models: Sequence[ServedModel], listener: socket.socket) -> None:
        address, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        self._models = models
        config = uvicorn.Config(
            application,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_FLUSH_SECONDS,
        )
        self._uvicorn = uvicorn.Server(config)
        self._loop = (config.get_loop_factory() or asyncio.new_event_loop)()
        self._thread = threading.Thread(
            target=self._serve, args=(listener,), name="trivium: HTTP", daemon=True
        )
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a function on the event loop, which owns the models, and wait for its result."""

        async def called() -> Any:
            return function(*arguments)

        return asyncio.run_coroutine_threadsafe(called(), self._loop).result()

    def stop(self, seconds: float, is_urgent: Callable[[], bool] = lambda: False) -> int:
        """Refuse new requests, and give the others so long to finish. Returns how many did not.

        The port stays open meanwhile, so that readiness and new requests are told why.
        """
        if not self.is_alive:
            return self._accepted()
        for model in self._models:
            self.call(model.queue.close)
        end = time.monotonic() + seconds
        while self._accepted() and time.monotonic() < end and not is_urgent():
            time.sleep(_POLL_SECONDS)
        left = self.call(self._end_all)
        self._uvicorn.should_exit = True
        self._thread.join()
        return left

    def _serve(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._uvicorn.serve([listener]))

    def _accepted(self) -> int:
        return sum(len(model.queue) for model in self._models)

    def _end_all(self) -> int:
        for model in self._models:
            model.queue.end_all(unavailable("the server stopped before it could answer. Send it again."))
        return self._accepted()
