"""`trivium serve` on loopback: against a plain handler, in overload, and on simulated devices.

The clients run in this process, on the same cores as the server.
"""

import asyncio
import contextlib
import itertools
import json
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import psutil
import throughput

import harness
import peers
import suite

CLIENTS = 32
SENTENCES = 512
HEADER_LENGTH = "Inference-Header-Content-Length"
DATATYPES = {"int64": "INT64", "float32": "FP32"}
SPEEDS = {"slow": 0.030, "middle": 0.010, "fast": 0.005}
"""Seconds for each of the simulated model's two products."""


def encoded(model, feed):
    """An HTTP request in the protocol's binary form."""
    inputs = [
        {
            "name": name,
            "shape": value.shape,
            "datatype": DATATYPES[value.dtype.name],
            "parameters": {"binary_data_size": value.nbytes},
        }
        for name, value in feed.items()
    ]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body = b"".join([head, *(value.tobytes() for value in feed.values())])
    lines = f"Host: localhost\r\n{HEADER_LENGTH}: {len(head)}\r\nContent-Length: {len(body)}\r\n"
    return f"POST /v2/models/{model}/infer HTTP/1.1\r\n{lines}\r\n".encode() + body


class Client:
    """Keeps its connections, and counts what becomes of its requests."""

    def __init__(self, port, cases):
        """Each case is a request and its one right output."""
        self.port, self.cases, self.outcomes = port, itertools.cycle(cases), Counter()
        self.answers = []
        """The time and the latency of each right answer."""
        self._idle = []

    async def ask(self, case=None):
        (request, expected), start = case or next(self.cases), time.perf_counter()
        reader, writer = (
            self._idle.pop() if self._idle else await asyncio.open_connection("127.0.0.1", self.port)
        )
        writer.write(request)
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().strip().split("\r\n")
        headers = dict(line.split(": ", 1) for line in lines)
        body = await reader.readexactly(int(headers["content-length"]))
        end, status = time.perf_counter(), first.split()[1]
        self._idle.append((reader, writer))
        if status == "200":
            output = np.frombuffer(body[int(headers[HEADER_LENGTH.lower()]) :], np.float32)
            outcome = "right" if harness.error([output], [expected.ravel()]) <= 1e-4 else "wrong"
        else:
            outcome = "refused" if status == "503" and "retry-after" in headers else status
        self.outcomes[outcome] += 1
        if outcome == "right":
            self.answers.append((end, end - start))
        return end - start

    async def in_turn(self, clients, seconds):
        """Each client sends when it has its answer. Gives the answers a second, and their 99th percentile."""
        start = time.perf_counter() + min(1.0, seconds / 4)
        end = start + seconds

        async def client():
            while time.perf_counter() < end:
                await self.ask()

        await asyncio.gather(*(client() for _ in range(clients)))
        latencies = self.between(start, end)
        return len(latencies) / seconds, float(np.percentile(latencies, 99))

    def between(self, start, end):
        return [latency for at, latency in self.answers if start <= at < end]

    @property
    def faults(self):
        return self.outcomes.total() - self.outcomes["right"] - self.outcomes["refused"]

    def close(self):
        while self._idle:
            self._idle.pop()[1].close()


@contextlib.contextmanager
def started(*arguments):
    """A Python process that serves, and its port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, *map(str, arguments), "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            while not is_ready(port):
                assert process.poll() is None, "the server has ended"
                time.sleep(0.2)
            yield psutil.Process(process.pid), port
        finally:
            process.send_signal(signal.SIGTERM)


def get(port, path):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://127.0.0.1:{port}{path}"
    ) as reply:
        return reply.read()


def batch_sizes(port):
    (statistics,) = json.loads(get(port, "/v2/models/stats"))["model_stats"]
    return {each["batch_size"]: each["compute_infer"]["count"] for each in statistics["batch_stats"]}


def is_ready(port):
    try:
        get(port, "/v2/health/ready")
    except urllib.error.URLError:
        return False
    return True


def serve_plainly(path, style, port):
    """What one would write without Trivium. It checks nothing, and speaks just enough of the protocol."""
    import uvicorn
    from starlette.applications import Starlette
    from starlette.concurrency import run_in_threadpool
    from starlette.responses import Response
    from starlette.routing import Route

    run = peers.plain_onnxruntime(path)

    async def infer(request):
        body, feed = await request.body(), {}
        offset = int(request.headers[HEADER_LENGTH])
        for each in json.loads(body[:offset])["inputs"]:
            end = offset + each["parameters"]["binary_data_size"]
            feed[each["name"]], offset = np.frombuffer(body[offset:end], np.int64).reshape(each["shape"]), end
        (output,) = await run_in_threadpool(run, feed) if style == "threads" else run(feed)
        head = json.dumps({"outputs": [{"shape": output.shape}]}).encode()
        return Response(head + output.tobytes(), headers={HEADER_LENGTH: str(len(head))})

    routes = [
        Route("/v2/models/{name}/infer", infer, methods=["POST"]),
        Route("/v2/health/ready", Response()),
    ]
    uvicorn.run(Starlette(routes=routes), port=port, log_level="warning", timeout_keep_alive=600)


def serve_simulated(arguments):
    from trivium.cli import main

    with contextlib.ExitStack() as stack:
        names = throughput.simulate(stack, **SPEEDS)
        sys.exit(main(["serve", *arguments, "--devices", ",".join(names)]))


async def against_plain(report, ours, cases, arguments):
    styles = {"threads": "a handler on Starlette's threads", "loop": "a handler on the event loop"}
    with contextlib.ExitStack() as stack:
        clients = {"trivium": ours}
        for style in styles:
            _, port = stack.enter_context(started(__file__, "plain", suite.SUITE["minilm"].path, style))
            clients[style] = stack.enter_context(contextlib.closing(Client(port, cases)))
        rates, tails = ({who: [] for who in clients} for _ in range(2))
        for number in range(arguments.rounds):
            for who in np.roll(list(clients), number).tolist():
                await asyncio.sleep(harness.PAUSE)
                clients[who].cases = itertools.cycle(cases)
                rate, tail = await clients[who].in_turn(CLIENTS, arguments.seconds)
                rates[who].append(rate)
                tails[who].append(tail)
    for style, peer in styles.items():
        note = " against ".join(f"{statistics.median(rates[who]):.0f}/s" for who in ("trivium", style))
        report.add(
            f"requests a second / {peer}",
            harness.ratio(rates["trivium"], rates[style]),
            at_least=1.3,
            note=note,
        )
        note = " against ".join(f"{statistics.median(tails[who]) * 1e3:.0f} ms" for who in ("trivium", style))
        report.add(
            f"99th percentile / {peer}", harness.ratio(tails["trivium"], tails[style]), at_most=1, note=note
        )
    missing = sum(each.outcomes.total() - each.outcomes["right"] for each in clients.values())
    report.add("requests without a right answer", missing, unit="", at_most=0)


async def overload(report, client, server, cases, seconds):
    capacity, _ = await client.in_turn(4 * CLIENTS, 8)
    usual = statistics.median([await client.ask(cases[0]) for _ in range(20)])
    client.outcomes.clear()
    start, sent, memory = time.perf_counter(), 0, []
    async with asyncio.TaskGroup() as requests:
        while (elapsed := time.perf_counter() - start) < seconds:
            for _ in range(int(3 * capacity * elapsed) - sent):
                requests.create_task(client.ask())
                sent += 1
            if len(memory) <= elapsed:
                memory.append(harness.resident(server))
            await asyncio.sleep(0.005)
        end, normal = time.perf_counter(), 0
        while normal < 3:
            asked, refused = time.perf_counter(), client.outcomes["refused"]
            is_normal = await client.ask(cases[0]) <= 2 * usual and client.outcomes["refused"] == refused
            normal = normal + 1 if is_normal else 0
    answered, quarter = len(client.between(start, end)) / (end - start), len(memory) // 4
    note = f"{sent / seconds:.0f}/s sent, {answered:.0f}/s answered; capacity {capacity:.0f}/s"
    report.add("overload: answers / capacity", 100 * answered / capacity, unit="%", at_least=90, note=note)
    early, late = max(memory[quarter : 2 * quarter]), max(memory[-quarter:])
    note = f"{memory[0] / 1e6:,.0f} MB at first, then {early / 1e6:,.0f} and {late / 1e6:,.0f}"
    report.add("overload: memory, last quarter / second", late / early, at_most=1.05, note=note)
    note = ", ".join(f"{count:,} {outcome}" for outcome, count in client.outcomes.items())
    report.add("overload: neither right nor refused", client.faults, unit="", at_most=0, note=note)
    report.add("overload: latency within twice the usual after", asked - end, unit="s", at_most=2)


async def minilm(report, arguments):
    path, feeds = suite.SUITE["minilm"].path, suite.sentences(SENTENCES)
    reference = peers.plain_onnxruntime(path)
    cases = [(encoded("minilm", feed), reference(feed)[0]) for feed in feeds]
    del reference
    with (
        started("-m", "trivium", "serve", path, "--budget", arguments.budget) as (server, port),
        contextlib.closing(Client(port, cases)) as client,
    ):
        await client.ask()
        await client.in_turn(CLIENTS, arguments.warm_up)
        if "plain" in arguments.only:
            await against_plain(report, client, cases, arguments)
            harness.progress(f"  runs by batch size: {batch_sizes(port)}")
        if "overload" in arguments.only:
            await overload(report, client, server, cases, arguments.overload)


async def simulated(report, count, arguments):
    model, feed = throughput.products("a = MatMul(x, v) y = MatMul(a, w)")
    (expected,) = peers.plain_onnxruntime(model.SerializeToString())(feed)
    summed = sum(1 / (2 * seconds) for seconds in SPEEDS.values())
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            onnx.save(model, Path(folder, f"m{number}.onnx"))
        cases = [(encoded(f"m{number}", feed), expected) for number in range(count)]
        with (
            started(__file__, "simulated", folder, "--budget", arguments.budget) as (_, port),
            contextlib.closing(Client(port, cases)) as client,
        ):
            await client.in_turn(CLIENTS, arguments.warm_up)
            rates = [(await client.in_turn(CLIENTS, arguments.seconds))[0] for _ in range(arguments.rounds)]
    name, share = f"{count} model{'s' * (count > 1)}", harness.median(rates, 100 / summed)
    report.add(
        f"{name} / summed throughput, speeds 1:3:6", share, unit="%", at_least=90, note=throughput.SIMULATED
    )
    report.add(
        f"{name}: requests without a right answer",
        client.faults + client.outcomes["refused"],
        unit="",
        at_most=0,
    )


def main():
    parts = ["plain", "overload", "simulated"]
    parser = harness.parser(__doc__, models=False)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--budget", type=float, default=30, help="seconds for each kind of tuning")
    parser.add_argument("--warm-up", type=float, default=5, help="seconds of traffic before any timing")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4, help="for one server's turn")
    parser.add_argument("--overload", type=float, default=60, help="seconds at three times the capacity")
    arguments = parser.parse_args()
    report = harness.Report("Serving on loopback", arguments.json)
    with harness.empty_cache():
        if {"plain", "overload"} & set(arguments.only):
            asyncio.run(minilm(report, arguments))
        for count in (1, 3) if "simulated" in arguments.only else ():
            asyncio.run(simulated(report, count, arguments))
    report.finish()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["plain", path, style, "--port", port]:
            serve_plainly(path, style, int(port))
        case ["simulated", *rest]:
            serve_simulated(rest)
        case _:
            main()
