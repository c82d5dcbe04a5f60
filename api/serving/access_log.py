"""Writes a line of JSON for each request."""

from __future__ import annotations

import json
import logging
import logging.handlers
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

from starlette.types import ASGIApp, Message, Receive, Scope, Send


class AccessLog:
    """Wraps an ASGI application. JSON keeps whatever a client sends on one line, and as text."""

    def __init__(self, application: ASGIApp, path: Path) -> None:
        """The path `-` is standard error. A file is appended to, and opened again once it is rotated."""
        self._application = application
        self._handler = (
            logging.StreamHandler(sys.stderr)
            if str(path) == "-"
            else logging.handlers.WatchedFileHandler(path)
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status, nbytes = time.perf_counter(), None, 0

        async def watched(message: Message) -> None:
            nonlocal status, nbytes
            status, nbytes = message.get("status", status), nbytes + len(message.get("body", b""))
            await send(message)

        try:
            await self._application(scope, receive, watched)
        finally:
            entry = {
                "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
                "client": scope["client"][0] if scope.get("client") else None,
                "method": scope["method"],
                "path": scope["path"],
                "status": status,
                "bytes": nbytes,
                "seconds": round(time.perf_counter() - start, 6),
            }
            self._handler.handle(logging.makeLogRecord({"msg": json.dumps(entry)}))

    def close(self) -> None:
        self._handler.close()
