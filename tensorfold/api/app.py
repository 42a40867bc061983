"""The routes."""

import secrets

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tensorfold.api.inference import inference_routes
from tensorfold.api.wire import JsonResponse, error_response
from tensorfold.engine.leader import Leader
from tensorfold.engine.status import status_of
from tensorfold.errors import TensorFoldError


def build_app(leader: Leader, api_key: str | None) -> Starlette:
    async def health(request: Request) -> Response:
        leader.require_health()
        return JsonResponse({"status": "ok"})

    async def status(request: Request) -> Response:
        return JsonResponse(status_of(leader))

    async def metrics(request: Request) -> Response:
        return Response(leader.metrics.render(), media_type="text/plain; version=0.0.4")

    async def on_error(request: Request, error: Exception) -> Response:
        return error_response(error, request.url.path)

    return Starlette(
        routes=[
            *inference_routes(lambda: leader),
            Route("/health", health),
            Route("/status", status),
            Route("/metrics", metrics),
        ],
        middleware=[Middleware(_RequireKey, api_key)] if api_key else [],
        exception_handlers=dict.fromkeys((TensorFoldError, HTTPException, ClientDisconnect, Exception), on_error),
    )


class _RequireKey:
    """Guards every route but /health, which load balancers ask without credentials."""

    def __init__(self, app: ASGIApp, api_key: str) -> None:
        self._app, self._api_key = app, api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, offered = Headers(scope=scope).get("authorization", "").partition(" ")
        has_key = scheme.lower() == "bearer" and secrets.compare_digest(
            offered.strip().encode("latin-1"), self._api_key
        )
        if has_key or scope["path"] == "/health":
            return await self._app(scope, receive, send)
        refusal = HTTPException(401, "Send the API key as `Authorization: Bearer KEY`.", {"WWW-Authenticate": "Bearer"})
        await error_response(refusal, scope["path"])(scope, receive, send)
