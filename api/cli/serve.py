"""`trivium serve`: models behind the Open Inference Protocol's REST routes."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trivium.cli.flags import CompileFlags, ContextFlags, InputFlags, option
from trivium.cli.job import Job
from trivium.cli.output import Output, notice
from trivium.cluster.options import check_amount, check_count
from trivium.compiled import Graph, scheduler_of
from trivium.context import inventory_of
from trivium.graph.errors import DataError, DeviceError
from trivium.reports import wording
from trivium.serving import limits
from trivium.tuner.samples import make_up

if TYPE_CHECKING:
    from trivium.cluster.distributed import DistributedGraph
    from trivium.serving.served import ServedModel
    from trivium.serving.server import Server

_SERVER, _LIMITS, _CLUSTER = "Server", "Limits", "On Ray (in this process if neither is given)"
_POLL_SECONDS = 0.05
_CLOSE_SECONDS = 5.0
"""How long the end of the process waits for an engine that still computes a dropped request."""


def _limit(flag: str, value: str, help: str) -> Any:
    return option(flag, value=value, help=help, panel=_LIMITS)


@dataclass(frozen=True)
class LimitFlags:
    max_batch: Annotated[int, _limit("--max-batch", "ROWS", "The most rows to merge requests into.")] = (
        limits.MAX_BATCH
    )
    latency_target: Annotated[
        float | None, _limit("--latency-target", "SECONDS", "Keep batches small enough to answer in this.")
    ] = None
    max_request_bytes: Annotated[int, _limit("--max-request-bytes", "N", "The largest request.")] = (
        limits.MAX_REQUEST_BYTES
    )
    max_queue: Annotated[int, _limit("--max-queue", "N", "The most requests held for each model.")] = (
        limits.MAX_QUEUE
    )
    max_queue_bytes: Annotated[int, _limit("--max-queue-bytes", "N", "The most held for all models.")] = (
        limits.MAX_QUEUE_BYTES
    )
    timeout: Annotated[
        float | None, _limit("--timeout", "SECONDS", "Refuse or drop a request that would take longer.")
    ] = None
    drain: Annotated[float, _limit("--drain", "SECONDS", "Time for accepted requests after SIGTERM.")] = (
        limits.DRAIN_SECONDS
    )

    def __post_init__(self) -> None:
        for name in ("max_batch", "max_request_bytes", "max_queue", "max_queue_bytes"):
            check_count(f"--{name.replace('_', '-')}", getattr(self, name))
        check_amount("--drain", self.drain)
        for flag, seconds in (("--latency-target", self.latency_target), ("--timeout", self.timeout)):
            if seconds is not None and not 0 < seconds < float("inf"):
                raise DataError(f"{flag} is {seconds:g}; expected a number of seconds above 0.")


@dataclass(frozen=True)
class ClusterFlags:
    replicas: Annotated[
        int | None, option("--replicas", value="N", help="Workers with the whole model.", panel=_CLUSTER)
    ] = None
    stages: Annotated[
        int | None, option("--stages", value="N", help="Workers with one part each.", panel=_CLUSTER)
    ] = None
    gpus: Annotated[
        float, option("--gpus", value="N", help="GPUs to reserve for each worker.", panel=_CLUSTER)
    ] = 0

    def __post_init__(self) -> None:
        if self.gpus and not self.uses_ray:
            raise DataError(
                "--gpus reserves GPUs for Ray's workers, and without --replicas or --stages there are none. "
                "Add --replicas 1 or, to use this machine's GPU in this process, drop it and give "
                "--prefer gpu."
            )

    @property
    def uses_ray(self) -> bool:
        return self.replicas is not None or self.stages is not None


def serve(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help="Files of .onnx, folders of them, or hf://owner/repo/file.",
            show_default=False,
        ),
    ],
    inputs: InputFlags,
    context: ContextFlags,
    tuning: CompileFlags,
    output: Output,
    limit: LimitFlags,
    cluster: ClusterFlags,
    host: Annotated[
        str, option("--host", value="ADDRESS", help="Where to listen. Nothing checks clients.", panel=_SERVER)
    ] = "127.0.0.1",
    port: Annotated[int, option("--port", value="N", help="0 takes any free port.", panel=_SERVER)] = 8000,
    names: Annotated[
        list[str] | None,
        option("--name", value="NAME", help="A name for each model; by default its file's.", panel=_SERVER),
    ] = None,
    access_log: Annotated[
        Path | None,
        option("--access-log", value="FILE", help="Log each request here; - is stderr.", panel=_SERVER),
    ] = None,
) -> None:
    """Serve models over HTTP, with the Open Inference Protocol."""
    from trivium.cluster.runtime import require

    require("trivium serve", *limits.PACKAGES, extra="serve")
    from trivium.serving.access_log import AccessLog
    from trivium.serving.admission import Queue
    from trivium.serving.endpoint import Endpoint
    from trivium.serving.repository import divide_memory, find_models
    from trivium.serving.served import ServedModel
    from trivium.serving.server import Server, listen

    found = find_models(paths, names or ())
    if len(found) > 1 and (inputs.has_files or inputs.shapes or tuning.plan or tuning.profile or tuning.pin):
        raise DataError(
            f"--inputs, --input, --shape, --pin, --plan and --profile describe one model, and there are "
            f"{len(found)}. Drop them, or give that model a server of its own."
        )
    shared = context.create(isolate=True)
    jobs = {name: Job(shared, path, inputs, quiet=True) for name, path in found.items()}
    if not cluster.uses_ray:
        for name, own in divide_memory(shared, {name: job.source for name, job in jobs.items()}).items():
            jobs[name].context = own
    models = [
        ServedModel(
            name,
            job.source,
            Queue(limit.max_queue, limit.max_queue_bytes // len(jobs), limit.timeout),
            limit.max_request_bytes,
        )
        for name, job in jobs.items()
    ]
    with contextlib.ExitStack() as stack:
        application = Endpoint(models)
        if access_log is not None:
            application = stack.enter_context(contextlib.closing(AccessLog(application, access_log)))
        # Listening comes first, so that a port in use is reported before any time goes into tuning.
        server = Server(application, models, stack.enter_context(listen(host, port)))
        try:
            with _on_signals(signal.default_int_handler):
                for model in models:
                    job = jobs[model.name]
                    keywords = tuning.keywords() | {
                        "samples": job.given or (make_up(job.source, job.shapes) if inputs.shapes else None),
                        "max_batch": limit.max_batch,
                        "latency_target": limit.latency_target,
                    }
                    graph = stack.enter_context(_compile(job, keywords, cluster))
                    server.call(model.start, graph)
        except BaseException:
            server.stop(0)
            raise
        left = _run(server, models, limit.drain, output)
        answered = sum(model.usage.success.count for model in models)
        output.write(f"Stopped after answering {wording.count(answered, 'request')}.")
        if left:
            notice(
                f"trivium: error: the drain ended before {wording.count(left, 'request')} could be answered."
            )
        with _exit_if_slow(1 if left else 0):
            stack.close()
    if left:
        raise typer.Exit(1)


def _compile(job: Job, keywords: dict[str, Any], cluster: ClusterFlags) -> Graph | DistributedGraph:
    if not cluster.uses_ray:
        graph = job.context.compile(job.source, **keywords)
        scheduler_of(graph).tune_replicas()
        return graph
    from trivium.cluster.distributed import distribute

    chosen = inventory_of(job.context).options
    for each in ("devices", "prefer", "power_preference", "emulate", "threads", "isolate", "memory_limit"):
        keywords[each] = getattr(chosen, each)
    return distribute(job.source, **dataclasses.asdict(cluster), **keywords)


def _run(server: Server, models: Sequence[ServedModel], drain: float, output: Output) -> int:
    """Serve until a signal comes, and drain until a second one. Returns how many requests were left."""
    signals: list[int] = []
    with _on_signals(lambda number, _: signals.append(number)):
        try:
            _announce(server.url, models, output)
            while not signals:
                if not server.is_alive:
                    raise DeviceError("the HTTP server has failed. Its error is above.")
                time.sleep(_POLL_SECONDS)
            notice(f"Stopping: accepted requests get {drain:g} s to finish. Press Ctrl-C to end them now.")
        finally:
            left = server.stop(drain, lambda: len(signals) > 1)
    return left


def _announce(url: str, models: Sequence[ServedModel], output: Output) -> None:
    lines = [f"Serving {model.name} at {url}/v2/models/{model.name}." for model in models]
    output.write("\n".join(lines) + " Press Ctrl-C to stop.")
    devices = {model.name: model.graph and model.graph.devices for model in models}
    first = models[0].name
    output.document({"url": url, "model": first, "devices": devices[first], "models": devices})


@contextlib.contextmanager
def _exit_if_slow(status: int) -> Iterator[None]:
    """A run cannot be interrupted, and a hung engine must not keep the process past its stated limit."""
    timer = threading.Timer(_CLOSE_SECONDS, os._exit, [status])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextlib.contextmanager
def _on_signals(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
