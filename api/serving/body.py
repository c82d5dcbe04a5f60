"""Reads a request's body and writes a response's, within the server's limits."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Callable

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Send

from trivium.graph.errors import DataError
from trivium.serving.refusal import CLIENT_LEFT, Refusal, client_left

_STALL_SECONDS = 30.0
"""A client that stops sending or reading would otherwise keep its place in the queue for ever."""
_PIECE_BYTES = 1 << 18
"""The HTTP server keeps whatever it is given until the client reads it, where no limit counts it."""


def declared_size(request: Request, limit: int) -> int:
    """The size that the headers give, or 0. Raises `Refusal` if they rule the body out."""
    if (encoding := _encoding(request)) not in ("identity", "gzip", "deflate"):
        raise Refusal(415, f"the body's encoding is {encoding!r}; expected gzip, deflate or none.")
    declared = request.headers.get("content-length", "")
    return _checked(int(declared) if declared.isdecimal() else 0, limit)


async def read(request: Request, limit: int, claim: Callable[[int], None]) -> bytes:
    """The body, decompressed. `claim` is told of its size as that grows, and may raise `Refusal`."""
    chunks, size = [], 0
    try:
        async with asyncio.timeout(_STALL_SECONDS) as stall:
            async for chunk in request.stream():
                size += len(chunk)
                claim(_checked(size, limit))
                chunks.append(chunk)
                stall.reschedule(asyncio.get_running_loop().time() + _STALL_SECONDS)
    except ClientDisconnect:
        raise client_left() from None
    except TimeoutError:
        message = f"the body stopped arriving after {size:,} bytes, for {_STALL_SECONDS:g} s."
        raise Refusal(408, message, {"Connection": "close"}) from None
    body = b"".join(chunks)
    if (encoding := _encoding(request)) != "identity":
        body = await asyncio.to_thread(_inflate, body, encoding, limit)
        claim(len(body))
    return body


async def write(response: Response, send: Send) -> None:
    """Returns once all but the last piece has left. Raises `Refusal` if the client stops reading."""
    content, sent = response.body, 0
    try:
        async with asyncio.timeout(_STALL_SECONDS) as stall:
            await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
            while len(content) - sent > _PIECE_BYTES:
                piece = content[sent : sent + _PIECE_BYTES]
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                sent += _PIECE_BYTES
                stall.reschedule(asyncio.get_running_loop().time() + _STALL_SECONDS)
                await asyncio.sleep(0)  # Or else a client that has gone would not be noticed.
            await send({"type": "http.response.body", "body": content[sent:]})
    except TimeoutError:
        message = f"the client stopped reading after {sent:,} bytes, for {_STALL_SECONDS:g} s."
        raise Refusal(CLIENT_LEFT, message) from None


def _encoding(request: Request) -> str:
    return request.headers.get("content-encoding", "identity").lower()


def _inflate(body: bytes, encoding: str, limit: int) -> bytes:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | (16 if encoding == "gzip" else 0))
    try:
        inflated = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise DataError(f"the body is not valid {encoding}: {error}.") from error
    _checked(len(inflated), limit)
    if not inflater.eof:
        raise DataError(f"the body is not valid {encoding}: it ends too soon.")
    return inflated


def _checked(size: int, limit: int) -> int:
    if size > limit:
        raise Refusal(
            413,
            f"the request is larger than this server's limit of {limit:,} bytes. "
            "Send fewer rows, or binary data in place of JSON, or raise the limit.",
        )
    return size
