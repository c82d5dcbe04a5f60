"""One model of a server: takes a request from its first byte to its answer. For one event loop."""

from __future__ import annotations

import asyncio
import functools
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from trivium.cluster.distributed import DistributedGraph
from trivium.graph.errors import DataError, DeviceError, UnsupportedError
from trivium.graph.model import Model, ValueType
from trivium.serving import body, messages
from trivium.serving.admission import Queue, Ticket
from trivium.serving.refusal import client_left

if TYPE_CHECKING:
    from trivium.compiled import Graph

logger = logging.getLogger(__name__)

_INLINE_BYTES = 1 << 16
"""Larger bodies are converted on a thread, so that health checks need not wait for them."""
_BINARY_SPEED = 64
"""Numbers are copied at least so many times as fast as they are written in JSON."""
_FAILURES, _FAILURE_SECONDS = 3, 5.0
"""After so many device failures in a row, a model is not ready for so long. Then traffic may try it again."""


@dataclass
class Tally:
    count: int = 0
    seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.seconds += seconds


@dataclass
class Usage:
    """What the protocol's statistics route tells, besides what the graph counts."""

    success: Tally = field(default_factory=Tally)
    fail: Tally = field(default_factory=Tally)
    decoding: Tally = field(default_factory=Tally)
    encoding: Tally = field(default_factory=Tally)
    latest: float = 0.0
    """When the latest request was answered, in seconds since the epoch."""


class ServedModel:
    def __init__(self, name: str, model: Model, queue: Queue, max_request_bytes: int) -> None:
        """Raises `UnsupportedError` if the protocol cannot carry the model's tensors."""
        self.name, self.queue, self.usage = name, queue, Usage()
        self.metadata = describe(name, model)
        self.graph: Graph | DistributedGraph | None = None
        self._max_bytes, self._compiled = max_request_bytes, asyncio.Event()
        self._datatypes = {each["name"]: each["datatype"] for each in self.metadata["inputs"]}
        self._outputs = [each["name"] for each in self.metadata["outputs"]]
        self._failures, self._failed = 0, 0.0
        if dropped := [each for each in model.outputs if each not in self._outputs]:
            logger.warning("the protocol cannot carry the outputs %s, so they are not served", dropped)

    @property
    def obstacle(self) -> str | None:
        """Why it is not ready."""
        if self.graph is None:
            return "it is being compiled"
        if isinstance(self.graph, DistributedGraph) and not self.graph._is_answering():
            return "none of its workers answers"
        if self._failures >= _FAILURES and time.monotonic() - self._failed < _FAILURE_SECONDS:
            return f"its devices have failed {self._failures:,} requests in a row"
        return self.queue.obstacle

    def start(self, graph: Graph | DistributedGraph) -> None:
        """Requests that came earlier have waited in the queue."""
        self.graph = graph
        self._compiled.set()

    async def infer(self, request: Request, send: Send) -> None:
        """Send the answer. An error may also come once part of it has been sent."""
        async with self.queue.admit(body.declared_size(request, self._max_bytes)) as ticket:
            inference = await self._read(request, ticket)
            # Once the body has been read, the only message left is that the client has gone.
            departure = asyncio.ensure_future(request.receive())
            departure.add_done_callback(lambda _: ticket.end(client_left()))
            try:
                response = await self._encode(inference, await self._run(inference))
                self.queue.hold_answer(ticket, len(response.body))
                await body.write(response, send)
            finally:
                departure.cancel()

    async def _read(self, request: Request, ticket: Ticket) -> messages.Inference:
        data = await body.read(request, self._max_bytes, functools.partial(self.queue.resize, ticket))
        header_length = request.headers.get(messages.HEADER_LENGTH)
        inference: messages.Inference = await _convert(
            self.usage.decoding, len(data), messages.decode, data, header_length, self._outputs
        )
        for name, array in inference.inputs.items():
            given = messages.DATATYPES[array.dtype]
            if (expected := self._datatypes.get(name, given)) != given:
                raise DataError(f"input {name!r} has datatype {given}; the model expects {expected}.")
        self.queue.resize(ticket, sum(array.nbytes for array in inference.inputs.values()))
        if inference.timeout is not None:
            self.queue.set_deadline(ticket, inference.timeout)
        return inference

    async def _run(self, inference: messages.Inference) -> dict[str, Any]:
        await self._compiled.wait()
        assert self.graph is not None
        try:
            answer: Future[dict[str, Any]] = self.graph.submit(inference.inputs)
            inference.inputs.clear()  # The graph has its own copy.
            values = await asyncio.wrap_future(answer)
        except DeviceError:
            self._failures, self._failed = self._failures + 1, time.monotonic()
            raise
        self._failures = 0
        return values

    async def _encode(self, inference: messages.Inference, values: dict[str, Any]) -> Response:
        size = sum(
            values[name].nbytes // (_BINARY_SPEED if binary and values[name].dtype != object else 1)
            for name, binary in inference.outputs.items()
        )
        content, length = await _convert(
            self.usage.encoding, size, messages.encode, self.name, inference, values
        )
        if length is None:
            return Response(content, media_type="application/json")
        return Response(content, 200, {messages.HEADER_LENGTH: str(length)}, "application/octet-stream")


def describe(name: str, model: Model) -> dict[str, Any]:
    """The model's metadata. Raises `UnsupportedError` if the protocol cannot carry its tensors."""
    inputs = {each: model.types[each] for each in model.inputs}
    outputs = {each: model.types[each] for each in model.outputs}
    outputs |= {each: model.declared[each] for each, type in outputs.items() if type == ValueType()}
    carried = {each: type for each, type in outputs.items() if type.dtype in messages.DATATYPES}
    unfit = {each: type for each, type in inputs.items() if type.dtype not in messages.DATATYPES}
    for each, type in (unfit or ({} if carried else outputs)).items():
        raise UnsupportedError(
            f"model {name!r} cannot be served: {each!r} is a {type}, which the Open Inference Protocol "
            "cannot carry. Export the model with plain tensors at its edges."
        )
    return {
        "name": name,
        "versions": ["1"],
        "platform": "onnx_onnxv1",
        "inputs": [_tensor_metadata(*item) for item in inputs.items()],
        "outputs": [_tensor_metadata(*item) for item in carried.items()],
    }


def _tensor_metadata(name: str, type: ValueType) -> dict[str, Any]:
    assert type.dtype is not None
    shape = [-1] if type.shape is None else [size if isinstance(size, int) else -1 for size in type.shape]
    return {"name": name, "datatype": messages.DATATYPES[type.dtype], "shape": shape}


async def _convert(tally: Tally, size: int, function: Callable[..., Any], *arguments: Any) -> Any:
    start = time.perf_counter()
    result = function(*arguments) if size <= _INLINE_BYTES else await asyncio.to_thread(function, *arguments)
    tally.add(time.perf_counter() - start)
    return result
