"""A real server in this process, around a model that answers only when the test lets it."""

import contextlib
import gzip
import http.client
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trivium
from tests.graphs import parse
from trivium.graph.onnx.load import load
from trivium.serving import body, server
from trivium.serving.admission import Queue
from trivium.serving.endpoint import Endpoint
from trivium.serving.served import ServedModel
from trivium.serving.server import Server, listen


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def content(value, size=1, **parameters):
    tensor = {"name": "x", "shape": [size], "datatype": "FP32", "data": [value] * size}
    return json.dumps({"inputs": [tensor], "parameters": parameters}).encode()


class Gated:
    """Serves y = x + 1 as the model `m`."""

    def __init__(self, stack, max_requests, max_bytes, timeout):
        self.gate, self.seen, self.seconds, self._stack = threading.Event(), [], 0.0, stack
        self.repeats = 1
        self.gate.set()
        proto = parse("g (float[N] x) => (float[M] y) { y = trivium.custom.Gate(x) }")
        proto.opset_import.add(domain="trivium.custom", version=1)
        source = load(proto, (trivium.CustomOperator("Gate", function=self._compute),))
        self.graph = stack.enter_context(trivium.compile(source, budget=0, samples={"x": [0]}))
        self.model = ServedModel("m", source, Queue(max_requests, max_bytes, timeout), 1_000_000)
        listener = stack.enter_context(listen("127.0.0.1", 0))
        self.address = listener.getsockname()
        self.server = Server(Endpoint([self.model]), [self.model], listener)
        stack.callback(self.server.stop, 0)
        stack.callback(self.gate.set)
        self.gate.clear()

    def start(self):
        self.server.call(self.model.start, self.graph)
        return self

    def _compute(self, x):
        self.seen.append(float(x[0]))
        assert self.gate.wait(60)
        time.sleep(self.seconds)
        return (x + 1).repeat(self.repeats)

    def send(self, data=None, path="/v2/models/m/infer", headers=None):
        connection = self._stack.enter_context(
            contextlib.closing(http.client.HTTPConnection(*self.address, 60))
        )
        connection.request("GET" if data is None else "POST", path, data, headers or {})
        return connection

    def hold(self, *requests):
        """Send these, and wait until each is accepted."""
        connections = []
        for data in requests:
            before = len(self.model.queue)
            connections.append(self.send(data))
            until(lambda before=before: len(self.model.queue) > before)
        return connections

    def readiness(self):
        return answer(self.send(path="/v2/health/ready"))


def answer(connection):
    """The status, and the first output's first value or the error. A 503 must say when to come back."""
    response = connection.getresponse()
    document = json.loads(response.read())
    assert (response.status == 503) == (int(response.getheader("Retry-After", 0)) >= 1)
    return response.status, document["outputs"][0]["data"][0] if "outputs" in document else document.get(
        "error"
    )


@pytest.fixture
def gated():
    with contextlib.ExitStack() as stack:
        yield lambda requests=64, nbytes=10**8, timeout=None: Gated(stack, requests, nbytes, timeout)


def test_requests_beyond_the_limit_are_refused_at_once_and_readiness_says_so(gated):
    served = gated(requests=3).start()
    assert served.readiness() == (200, None)
    held = served.hold(*map(content, (1, 2, 3)))
    status, error = answer(served.send(content(4)))
    assert status == 503 and "limit of 3 requests" in error
    assert served.readiness() == (503, "model 'm' is not ready: its queue is full.")
    assert answer(served.send(path="/v2/health/live"))[0] == 200
    served.gate.set()
    assert list(map(answer, held)) == [(200, 2), (200, 3), (200, 4)]
    assert served.readiness() == (200, None)
    assert (len(served.model.queue), served.model.queue.nbytes) == (0, 0)


@pytest.mark.parametrize(
    "arguments",
    [
        {"data": content(2, 1000) + b" " * 20_000},
        {"data": [content(2), b" " * 20_000]},
        {"data": gzip.compress(content(2) + b" " * 20_000), "headers": {"Content-Encoding": "gzip"}},
        {"data": content(2, 2700).replace(b" ", b"")},
    ],
    ids=["declared", "chunked", "inflated", "decoded"],
)
def test_bytes_beyond_the_limit_are_refused_however_they_come(gated, arguments):
    served = gated(nbytes=10_000).start()
    (held,) = served.hold(content(1))
    status, error = answer(served.send(**arguments))
    assert status == 503 and "10,000 bytes" in error
    served.gate.set()
    assert answer(held) == (200, 2)
    assert answer(served.send(**arguments)) == (200, 3), "an empty queue has room for any request"


def test_the_work_of_clients_that_left_is_dropped(gated):
    served = gated().start()
    for connection in served.hold(*map(content, range(100, 140))):
        connection.close()
    until(lambda: not served.model.queue)
    started = len([each for each in served.seen if each >= 100])
    served.gate.set()
    assert answer(served.send(content(7))) == (200, 8)
    assert len([each for each in served.seen if each >= 100]) <= started + 2 < 40


@pytest.mark.parametrize(("timeout", "parameters"), [(0.05, {}), (None, {"timeout": 50_000})])
def test_a_request_past_its_deadline_is_told_and_dropped(gated, timeout, parameters):
    served = gated(timeout=timeout).start()
    for status, error in map(
        answer, [served.send(content(value, **parameters)) for value in range(100, 140)]
    ):
        assert status == 504 and "within its 0.05 s" in error
    served.gate.set()
    until(lambda: answer(served.send(content(7))) == (200, 8))
    assert len([each for each in served.seen if each >= 100]) < 40


def test_a_request_that_cannot_meet_its_deadline_is_refused_at_once(gated):
    served = gated().start()
    served.seconds = 0.02
    served.gate.set()
    assert [answer(served.send(content(1)))[0] for _ in range(10)] == [200] * 10
    served.gate.clear()
    served.hold(*map(content, range(20)))
    status, error = answer(served.send(content(1, timeout=300_000)))
    assert status == 503 and "it would wait about" in error
    assert served.readiness()[0] == 200


def test_a_body_that_stops_arriving_loses_its_place(gated, monkeypatch):
    monkeypatch.setattr(body, "_STALL_SECONDS", 0.05)
    served = gated().start()
    with socket.create_connection(served.address, 60) as connection:
        connection.sendall(b"POST /v2/models/m/infer HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{")
        assert connection.recv(100).startswith(b"HTTP/1.1 408")
    assert not served.model.queue


LARGE = 32_000_000
"""Bytes of an answer that the system's buffers cannot take whole."""


def unread(served):
    """A connection whose large answer has begun to arrive."""
    served.repeats = LARGE // 4
    served.gate.set()
    connection = served.send(content(1, binary_data_output=True))
    connection.sock.recv(1, socket.MSG_PEEK)
    return connection


def test_an_answer_keeps_its_place_until_it_has_been_read(gated):
    served = gated(nbytes=LARGE * 3 // 2).start()
    connection = unread(served)
    assert served.model.queue.nbytes >= LARGE
    status, error = answer(served.send(content(1)))
    assert status == 503 and "no room" in error, "there must be room for its answer too"
    assert connection.getresponse().read().endswith(np.full(LARGE // 4, 2, np.float32).tobytes())
    until(lambda: (len(served.model.queue), served.model.queue.nbytes) == (0, 0))


def test_a_deadline_does_not_cut_off_an_answer_that_is_under_way(gated):
    served = gated(timeout=1).start()
    connection = unread(served)
    time.sleep(1)
    assert len(connection.getresponse().read()) > LARGE


@pytest.mark.parametrize("ending", ["stalls", "leaves", "drain"])
def test_an_answer_that_is_not_read_is_not_counted_as_given(gated, monkeypatch, ending):
    monkeypatch.setattr(body, "_STALL_SECONDS", 0.2 if ending == "stalls" else 60)
    monkeypatch.setattr(server, "_FLUSH_SECONDS", 0.1)
    served = gated().start()
    connection = unread(served)
    if ending == "leaves":
        connection.close()
    elif ending == "drain":
        assert served.server.stop(0) == 1
    until(lambda: served.model.usage.fail.count == 1)
    assert not served.model.queue and not served.model.usage.success.count
    if ending != "leaves":
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            connection.getresponse().read()


def test_a_model_that_is_being_compiled_is_live_but_not_ready_and_requests_wait(gated):
    served = gated()
    served.gate.set()
    assert answer(served.send(path="/v2/health/live"))[0] == 200
    assert served.readiness() == (503, "model 'm' is not ready: it is being compiled.")
    (early,) = served.hold(content(1))
    served.start()
    assert answer(early) == (200, 2)


def test_a_model_whose_devices_keep_failing_is_not_ready(gated, monkeypatch):
    def fail(inputs):
        raise trivium.DeviceError("made-up device loss")

    served = gated().start()
    served.gate.set()
    with monkeypatch.context() as patch:
        patch.setattr(served.graph, "submit", fail)
        assert [answer(served.send(content(1))) for _ in range(3)] == [(503, "made-up device loss")] * 3
        assert "failed 3 requests in a row" in served.readiness()[1]
    assert answer(served.send(content(1))) == (200, 2)
    assert served.readiness()[0] == 200


@pytest.mark.parametrize("finishes", [True, False])
def test_a_drain_answers_every_request_that_it_had_accepted(gated, finishes):
    served, urgent = gated().start(), threading.Event()
    held = served.hold(*map(content, range(10)))
    with ThreadPoolExecutor(1) as pool:
        left = pool.submit(served.server.stop, 60, urgent.is_set)
        until(lambda: served.readiness() == (503, "model 'm' is not ready: the server is stopping."))
        assert answer(served.send(content(1))) == (503, "the server is stopping, and takes no more requests.")
        (served.gate if finishes else urgent).set()
        assert left.result() == (0 if finishes else 10)
    unanswered = (503, "the server stopped before it could answer. Send it again.")
    assert list(map(answer, held)) == [(200, value + 1) if finishes else unanswered for value in range(10)]
