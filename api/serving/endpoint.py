"""The Open Inference Protocol's REST routes for one model, under any ASGI server or Ray Serve."""

from __future__ import annotations

import asyncio
import json
import logging
import re
import zlib
from collections.abc import Awaitable, Callable, Mapping
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trivium.graph.errors import DataError, DeviceError, TriviumError, UnsupportedError
from trivium.graph.model import Model, ValueType
from trivium.runtime.exhaustion import out_of_memory
from trivium.serving import messages

logger = logging.getLogger(__name__)

_MODEL_ROUTE = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(/ready|/infer)?")
_STATUS = ((DataError, 400), (UnsupportedError, 422), (DeviceError, 503), (TriviumError, 500))
_INLINE_BYTES = 1 << 16
"""Larger bodies are converted on a thread, so that health checks need not wait for them."""


class _Refusal(Exception):
    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


def describe(name: str, model: Model) -> dict[str, Any]:
    """The model's metadata. Raises `UnsupportedError` if the protocol cannot carry its tensors."""
    inputs = {each: model.types[each] for each in model.inputs}
    outputs = {each: model.types[each] for each in model.outputs}
    outputs |= {each: model.declared[each] for each, type in outputs.items() if type == ValueType()}
    carried = {each: type for each, type in outputs.items() if type.dtype in messages.DATATYPES}
    unfit = {each: type for each, type in inputs.items() if type.dtype not in messages.DATATYPES}
    for each, type in (unfit or ({} if carried else outputs)).items():
        raise UnsupportedError(
            f"the model cannot be served: {each!r} is a {type}, which the Open Inference Protocol cannot "
            "carry. Export the model with plain tensors at its edges."
        )
    return {
        "name": name,
        "versions": ["1"],
        "platform": "onnx_onnxv1",
        "inputs": [_tensor_metadata(*item) for item in inputs.items()],
        "outputs": [_tensor_metadata(*item) for item in carried.items()],
    }


class Endpoint:
    """An ASGI application. Every failure is answered with `{"error": cause}`."""

    def __init__(
        self, name: str, model: Model, run: Callable[[Mapping[str, Any]], Awaitable[Any]], max_bytes: int
    ) -> None:
        self._name, self._run, self._max_bytes = name, run, max_bytes
        self._metadata = describe(name, model)
        self._datatypes = {each["name"]: each["datatype"] for each in self._metadata["inputs"]}
        self._outputs = [each["name"] for each in self._metadata["outputs"]]
        if dropped := [each for each in model.outputs if each not in self._outputs]:
            logger.warning("the protocol cannot carry the outputs %s, so they are not served", dropped)
        server = {"name": "trivium", "version": _version(), "extensions": ["binary_tensor_data"]}
        self._documents = {
            "/v2": server,
            "/v2/health/live": {"live": True},
            "/v2/health/ready": {"ready": True},
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            response = await self.respond(Request(scope, receive))
            await response(scope, receive, send)

    async def respond(self, request: Request) -> Response:
        try:
            return await self._route(request)
        except _Refusal as refusal:
            return _json({"error": str(refusal)}, refusal.status, refusal.headers)
        except TriviumError as error:
            return _json(
                {"error": str(error)}, next(code for kind, code in _STATUS if isinstance(error, kind))
            )
        except MemoryError as error:
            return _json({"error": str(out_of_memory(error))}, 503)
        except Exception as error:
            logger.exception("a request failed")
            return _json({"error": f"the server failed with {type(error).__name__}. See its log."}, 500)

    async def _route(self, request: Request) -> Response:
        path = request.scope["path"].removeprefix(request.scope.get("root_path", "").rstrip("/")).rstrip("/")
        document, action = self._documents.get(path), None
        if document is None:
            if (match := _MODEL_ROUTE.fullmatch(path)) is None:
                raise _Refusal(404, f"there is no route {path or '/'}. Try /v2/models/{self._name}.")
            name, number, action = match.groups()
            if name != self._name:
                raise _Refusal(404, f"there is no model {name!r}. This server has {self._name!r}.")
            if number not in (None, "1"):
                raise _Refusal(404, f"model {name!r} has no version {number!r}. Its only version is '1'.")
            document = self._metadata if action is None else {"name": name, "ready": True}
        methods = ("POST",) if action == "/infer" else ("GET", "HEAD")
        if request.method not in methods:
            raise _Refusal(405, f"{path} takes {methods[0]}, not {request.method}.", {"Allow": methods[0]})
        return await self._infer(request) if action == "/infer" else _json(document)

    async def _infer(self, request: Request) -> Response:
        body = await self._read(request)
        header_length = request.headers.get(messages.HEADER_LENGTH)
        inference = await _convert(len(body), messages.decode, body, header_length, self._outputs)
        for name, array in inference.inputs.items():
            given = messages.DATATYPES[array.dtype]
            if (expected := self._datatypes.get(name, given)) != given:
                raise DataError(f"input {name!r} has datatype {given}; the model expects {expected}.")
        values = await self._run(inference.inputs)
        size = sum(values[name].nbytes for name in inference.outputs)
        content, length = await _convert(size, messages.encode, self._name, inference, values)
        if length is None:
            return Response(content, media_type="application/json")
        return Response(content, 200, {messages.HEADER_LENGTH: str(length)}, "application/octet-stream")

    async def _read(self, request: Request) -> bytes:
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise _Refusal(415, f"the body's encoding is {encoding!r}; expected gzip, deflate or none.")
        if (declared := request.headers.get("content-length", "")).isdecimal():
            self._check_size(int(declared))
        chunks, size = [], 0
        try:
            async for chunk in request.stream():
                size += len(chunk)
                self._check_size(size)
                chunks.append(chunk)
        except ClientDisconnect as error:
            raise DataError("the client left before it had sent the whole body.") from error
        body = b"".join(chunks)
        return body if encoding == "identity" else await asyncio.to_thread(self._inflate, body, encoding)

    def _inflate(self, body: bytes, encoding: str) -> bytes:
        inflater = zlib.decompressobj(zlib.MAX_WBITS | (16 if encoding == "gzip" else 0))
        try:
            inflated = inflater.decompress(body, self._max_bytes + 1)
        except zlib.error as error:
            raise DataError(f"the body is not valid {encoding}: {error}.") from error
        self._check_size(len(inflated))
        if not inflater.eof:
            raise DataError(f"the body is not valid {encoding}: it ends too soon.")
        return inflated

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise _Refusal(
                413,
                f"the request is larger than this server's limit of {self._max_bytes:,} bytes. "
                "Send fewer rows, or binary data in place of JSON, or raise the limit.",
            )


async def _convert(size: int, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments) if size <= _INLINE_BYTES else await asyncio.to_thread(function, *arguments)


def _json(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(value), status, headers, "application/json")


def _tensor_metadata(name: str, type: ValueType) -> dict[str, Any]:
    assert type.dtype is not None
    shape = [-1] if type.shape is None else [size if isinstance(size, int) else -1 for size in type.shape]
    return {"name": name, "datatype": messages.DATATYPES[type.dtype], "shape": shape}


def _version() -> str:
    try:
        return version("trivium")
    except PackageNotFoundError:  # As on a node that got the package through Ray's `py_modules`.
        return "unknown"
