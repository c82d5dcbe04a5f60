"""A model as a Ray Serve application."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack

from trivium.cluster.allotment import Allotment
from trivium.cluster.demand import Demand
from trivium.cluster.options import Keywords, Options, check_count
from trivium.cluster.runtime import require
from trivium.cluster.shipping import SharedModel, anchored, opened
from trivium.serving.limits import MAX_BATCH, MAX_REQUEST_BYTES, PACKAGES, check_name, name_of

if TYPE_CHECKING:
    from ray.serve import Application
    from starlette.requests import Request
    from starlette.responses import Response

    from trivium.context import ModelSource


def deployment(
    model: ModelSource | SharedModel,
    *,
    name: str | None = None,
    replicas: int = 1,
    cpus: float | None = None,
    gpus: float = 0,
    resources: Mapping[str, float] | None = None,
    max_request_bytes: int = MAX_REQUEST_BYTES,
    serve_options: Mapping[str, Any] | None = None,
    **options: Unpack[Keywords],
) -> Application:
    """An application for `ray.serve.run`, which answers the Open Inference Protocol and `handle.run`.

    Args:
        model: It is opened on each replica: where those lack the file, pass `trivium.cluster.share(model)`.
        name: The model's name in routes. By default that of its file, or `model`.
        cpus: With `gpus` and `resources`, what Ray reserves for each replica, as in `trivium.distribute`.
        max_request_bytes: The largest HTTP request.
        serve_options: Further options of the Serve deployment, such as `autoscaling_config`.
        options: Those of `trivium.compile`, except `gpu_device`. Here `max_batch` is 16 by default.
    """
    require("trivium.cluster.deployment", "ray", *PACKAGES)
    from ray import serve

    check_count("replicas", replicas)
    check_count("max_request_bytes", max_request_bytes)
    options.setdefault("max_batch", MAX_BATCH)
    name, chosen = check_name(name_of(model) if name is None else name), Options.read(options)
    cpus = (chosen.context.threads or 1) if cpus is None else cpus
    settings: dict[str, Any] = {
        "name": name,
        "ray_actor_options": Demand(cpus, gpus, None, {} if resources is None else resources).actor_options(),
        # One batch gathers while another runs. Serve's default would never let a batch fill.
        "max_ongoing_requests": max(2 * chosen.compile.max_batch, 4),
        **(serve_options or {}),
    }
    if "autoscaling_config" not in settings:
        settings.setdefault("num_replicas", replicas)
    replica: Any = serve.deployment(**settings)(Replica)
    return replica.bind(anchored(model), chosen, name, max_request_bytes)


class Replica:
    def __init__(self, model: ModelSource | SharedModel, options: Options, name: str, max_bytes: int) -> None:
        from trivium.serving.admission import Queue
        from trivium.serving.endpoint import Endpoint
        from trivium.serving.served import ServedModel

        source = opened(model, options.custom_operators)
        # Serve keeps the queue, and sends a replica only `max_ongoing_requests` at a time.
        served = ServedModel(name, source, Queue(sys.maxsize, sys.maxsize), max_bytes)
        self._graph = options.serving(Allotment.current().context(options.context), source)
        served.start(self._graph)
        self._endpoint = Endpoint([served])

    async def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """As `Graph.run`."""
        return await self._graph.run_async(inputs)

    async def explain(self) -> str:
        """This replica's plan, and what it has batched."""
        return await asyncio.to_thread(self._graph.explain)

    async def __call__(self, request: Request) -> Response:
        return self._endpoint.as_response()
