"""The Open Inference Protocol's REST routes for a set of models, under any ASGI server or Ray Serve."""

from __future__ import annotations

import functools
import json
import logging
import time
from collections.abc import Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trivium.serving import metrics
from trivium.serving.refusal import Refusal, refusal_for
from trivium.serving.served import ServedModel

logger = logging.getLogger(__name__)

_MODEL_PATHS = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"
_LISTED_NAMES = 8


class Endpoint:
    """An ASGI application. Every failure is answered with `{"error": cause}`."""

    def __init__(self, models: Sequence[ServedModel]) -> None:
        self._models = {model.name: model for model in models}
        self._metrics = metrics.Metrics(models)
        self._description = {
            "name": "trivium",
            "version": _version(),
            "extensions": ["binary_tensor_data", "statistics"],
        }
        routes = [
            *(Route(f"{path}/infer", self._infer, methods=["POST"]) for path in _MODEL_PATHS),
            *(Route(f"{path}/ready", self._model_ready) for path in _MODEL_PATHS),
            *(Route(f"{path}/stats", self._statistics) for path in _MODEL_PATHS),
            *([] if "stats" in self._models else [Route("/v2/models/stats", self._statistics)]),
            *(Route(path, self._metadata) for path in _MODEL_PATHS),
            Route("/v2/repository/index", self._index, methods=["POST"]),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/v2", self._server),
            Route("/metrics", self._prometheus),
        ]
        self._application = Starlette(
            routes=routes,
            exception_handlers={HTTPException: self._no_route, Refusal: _refuse, Exception: _refuse},
        )
        self._application.router.redirect_slashes = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._application({**scope, "path": scope["path"].rstrip("/") or "/"}, receive, send)

    def as_response(self) -> Response:
        """For a handler that is given a request and must return a response. Sending it serves the request."""
        return _Delegated(self)

    async def _infer(self, request: Request) -> Response:
        return _Delegated(functools.partial(self._answer, self._model(request)))

    async def _answer(self, model: ServedModel, scope: Scope, receive: Receive, send: Send) -> None:
        start, has_begun, is_whole, status = time.perf_counter(), False, False, 200

        async def watched(message: Message) -> None:
            nonlocal has_begun, is_whole
            await send(message)
            has_begun, is_whole = True, "body" in message and not message.get("more_body")

        request = Request(scope, receive)
        try:
            await model.infer(request, watched)
        except Exception as error:
            if not has_begun:
                response = await _refuse(request, error)
                status = response.status_code
                await response(scope, receive, send)
            elif not is_whole:  # The HTTP server closes the connection, which tells the client.
                status = refusal_for(error).status
                logger.info("an answer of model %r was cut off: %s", model.name, error)
        self._metrics.record(model, status, time.perf_counter() - start)

    async def _metadata(self, request: Request) -> Response:
        return _json(self._model(request).metadata)

    async def _model_ready(self, request: Request) -> Response:
        model = self._model(request)
        return _readiness([model], {"name": model.name})

    async def _ready(self, request: Request) -> Response:
        return _readiness(list(self._models.values()), {})

    async def _live(self, request: Request) -> Response:
        return _json({"live": True})

    async def _server(self, request: Request) -> Response:
        return _json(self._description)

    async def _index(self, request: Request) -> Response:
        obstacles = {name: model.obstacle for name, model in self._models.items()}
        return _json(
            [
                {
                    "name": name,
                    "version": "1",
                    "state": "UNAVAILABLE" if why else "READY",
                    "reason": why or "",
                }
                for name, why in obstacles.items()
            ]
        )

    async def _statistics(self, request: Request) -> Response:
        models = [self._model(request)] if request.path_params else self._models.values()
        return _json({"model_stats": [await metrics.protocol_statistics(model) for model in models]})

    async def _prometheus(self, request: Request) -> Response:
        return Response(await self._metrics.text(), headers={"Content-Type": metrics.CONTENT_TYPE})

    async def _no_route(self, request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        path = request.scope["path"]
        if error.status_code == 405:
            allowed = "POST" if "POST" in (error.headers or {})["Allow"] else "GET"
            return _json({"error": f"{path} takes {allowed}, not {request.method}."}, 405, error.headers)
        return _json({"error": f"there is no route {path}. Try /v2/models/{next(iter(self._models))}."}, 404)

    def _model(self, request: Request) -> ServedModel:
        name, number = request.path_params["name"], request.path_params.get("version", "1")
        if name not in self._models:
            known = ", ".join(map(repr, list(self._models)[:_LISTED_NAMES]))
            more = " and more" * (len(self._models) > _LISTED_NAMES)
            raise Refusal(404, f"there is no model {name!r}. This server has {known}{more}.")
        if number != "1":
            raise Refusal(404, f"model {name!r} has no version {number!r}. Its only version is '1'.")
        return self._models[name]


class _Delegated(Response):
    def __init__(self, application: ASGIApp) -> None:
        super().__init__()
        self._application = application

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._application(scope, receive, send)


def _readiness(models: Sequence[ServedModel], fields: Mapping[str, object]) -> Response:
    for model in models:
        if obstacle := model.obstacle:
            error = f"model {model.name!r} is not ready: {obstacle}."
            return _json({**fields, "ready": False, "error": error}, 503, {"Retry-After": "1"})
    return _json({**fields, "ready": True})


async def _refuse(request: Request, error: Exception) -> Response:
    refusal = refusal_for(error)
    return _json({"error": str(refusal)}, refusal.status, refusal.headers)


def _json(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(value, allow_nan=False), status, headers, "application/json")


def _version() -> str:
    try:
        return version("trivium")
    except PackageNotFoundError:  # As on a node that got the package through Ray's `py_modules`.
        return "unknown"
