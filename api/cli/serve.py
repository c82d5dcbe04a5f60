"""`trivium serve`: a model behind the Open Inference Protocol's REST routes."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Annotated, Any

from trivium.cli.flags import CompileFlags, ContextFlags, InputFlags, ModelPath, option
from trivium.cli.job import Job
from trivium.cli.output import Output
from trivium.context import inventory_of
from trivium.graph.errors import DataError
from trivium.options import compile_options
from trivium.serving.limits import MAX_BATCH, MAX_REQUEST_BYTES, check_name, name_of
from trivium.tuner.samples import make_up
from trivium.tuner.verify.accuracy import tolerance_for

_SERVER, _CLUSTER = "Server", "On Ray (in this process if neither is given)"
_GRACE_SECONDS = 20
"""How long requests in flight may take to finish once the server is told to stop."""


def serve(
    model: ModelPath,
    inputs: InputFlags,
    context: ContextFlags,
    tuning: CompileFlags,
    output: Output,
    host: Annotated[
        str, option("--host", value="ADDRESS", help="Where to listen. Nothing checks clients.", panel=_SERVER)
    ] = "127.0.0.1",
    port: Annotated[int, option("--port", value="N", help="0 takes any free port.", panel=_SERVER)] = 8000,
    name: Annotated[
        str | None,
        option("--name", value="NAME", help="The model's name; by default its file's.", panel=_SERVER),
    ] = None,
    max_batch: Annotated[
        int, option("--max-batch", value="ROWS", help="The most rows to merge requests into.", panel=_SERVER)
    ] = MAX_BATCH,
    max_request_bytes: Annotated[
        int, option("--max-request-bytes", value="N", help="The largest request.", panel=_SERVER)
    ] = MAX_REQUEST_BYTES,
    replicas: Annotated[
        int | None, option("--replicas", value="N", help="Workers with the whole model.", panel=_CLUSTER)
    ] = None,
    stages: Annotated[
        int | None, option("--stages", value="N", help="Workers with one part each.", panel=_CLUSTER)
    ] = None,
    gpus: Annotated[
        float, option("--gpus", value="N", help="GPUs to reserve for each worker.", panel=_CLUSTER)
    ] = 0,
) -> None:
    """Serve a model over HTTP, with the Open Inference Protocol."""
    from trivium.cluster.options import check_count
    from trivium.cluster.runtime import require

    require("trivium serve", "starlette", "uvicorn")
    from trivium.serving.batching import Batcher
    from trivium.serving.endpoint import Endpoint, describe

    name = check_name(name_of(model) if name is None else name)
    check_count("--max-batch", max_batch)
    check_count("--max-request-bytes", max_request_bytes)
    if gpus and replicas is None and stages is None:
        raise DataError(
            "--gpus reserves GPUs for Ray's workers, and without --replicas or --stages there are none. "
            "Add --replicas 1 or, to use this machine's GPU in this process, drop it and give --prefer gpu."
        )
    job = Job(context.create(), model, inputs, quiet=True)
    describe(name, job.source)
    chosen = inventory_of(job.context).options
    keywords = tuning.keywords()
    keywords["samples"] = job.given or (make_up(job.source, job.shapes) if inputs.shapes else None)
    tolerance = tolerance_for(job.source, chosen, compile_options(keywords))

    # Listening comes first, so that a port in use is reported before any time goes into tuning.
    with _listen(host, port) as listener, _on_signals(signal.default_int_handler):
        if replicas is None and stages is None:
            graph, parallel = job.context.compile(job.source, **keywords), 1
        else:
            from trivium.cluster.distributed import distribute

            for each in ("devices", "prefer", "power_preference", "emulate", "threads"):
                keywords[each] = getattr(chosen, each)
            graph = distribute(job.source, replicas=replicas, stages=stages, gpus=gpus, **keywords)
            parallel = 2 * (replicas or stages or 1)
        with graph:
            batcher = Batcher(graph, max_batch, tolerance, parallel)
            address, port = listener.getsockname()[:2]
            url = f"http://{f'[{address}]' if ':' in address else address}:{port}"

            def announce() -> None:
                output.write(f"Serving {name} at {url}/v2/models/{name}. Press Ctrl-C to stop.")
                output.document({"url": url, "model": name, "devices": graph.devices})

            _run(Endpoint(name, job.source, batcher.run, max_request_bytes), listener, announce)
    output.write(f"Stopped: {batcher}.")


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise DataError(f"--port is {port}; expected 0 to 65535.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise DataError(
            f"cannot listen on {host}:{port}: {cause}. Choose another --port or --host."
        ) from error


def _run(application: Any, listener: socket.socket, announce: Callable[[], None]) -> None:
    import uvicorn

    # Without this, a small response can wait 40 ms for the client's acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(
        uvicorn.Config(
            application,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
    )
    # Once it has stopped, uvicorn raises the signal again for the handler before its own.
    with _on_signals(server.handle_exit):
        announce()
        server.run([listener])


@contextlib.contextmanager
def _on_signals(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
