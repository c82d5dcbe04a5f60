"""Reads a request's body within the server's limits."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Callable

from starlette.requests import ClientDisconnect, Request

from trivium.graph.errors import DataError
from trivium.serving.refusal import Refusal, client_left

_STALL_SECONDS = 30.0
"""A client that stops sending would otherwise keep its place in the queue for ever."""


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
