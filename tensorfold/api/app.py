"""The routes."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tensorfold.api.chat import prepare_chat
from tensorfold.api.completions import prepare_completion
from tensorfold.api.replying import GenerationResponse, ReplyFormat
from tensorfold.api.tokens import detokenize, tokenize
from tensorfold.api.wire import JsonResponse, error_response, parse_object, read_body
from tensorfold.engine.intake import Intake
from tensorfold.engine.leader import Leader
from tensorfold.engine.status import status_of
from tensorfold.errors import QueueFullError, TensorFoldError

LARGE_BODY_BYTES = 256 << 10
MAX_WAITING_BYTES = 256 << 20

Endpoint = Callable[[Request], Awaitable[Response]]


def build_app(leader: Leader, api_key: str | None) -> Starlette:
    large_bodies = _LargeBodies()

    def posted(answer: Callable[[dict[str, Any], Intake], Response]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            body, intake = await read_body(request), leader.serving().intake
            async with large_bodies.turn(request, len(body)):
                return await asyncio.to_thread(lambda: answer(parse_object(body), intake))  # it may tokenize

        return endpoint

    def generating(prepare: Callable[[dict[str, Any], Intake, str], ReplyFormat]) -> Endpoint:
        return posted(lambda body, intake: GenerationResponse(leader.inbox, prepare(body, intake, leader.model_name)))

    def converting(convert: Callable[[dict[str, Any], Intake], dict[str, Any]]) -> Endpoint:
        return posted(lambda body, intake: JsonResponse(convert(body, intake)))

    def model_card() -> dict[str, Any]:
        card = {"id": leader.model_name, "object": "model", "created": leader.started_at, "owned_by": "tensorfold"}
        return {**card, "max_model_len": leader.serving().plan.context}

    async def models(request: Request) -> Response:
        return JsonResponse({"object": "list", "data": [model_card()]})

    async def model(request: Request) -> Response:
        return JsonResponse(model_card())  # whatever the name, as with requests

    async def health(request: Request) -> Response:
        leader.require_health()
        return JsonResponse({"status": "ok"})

    async def status(request: Request) -> Response:
        return JsonResponse(status_of(leader))

    async def metrics(request: Request) -> Response:
        return Response(leader.metrics.render(), media_type="text/plain; version=0.0.4")

    async def on_error(request: Request, error: Exception) -> Response:
        return error_response(error)

    return Starlette(
        routes=[
            Route("/v1/chat/completions", generating(prepare_chat), methods=["POST"]),
            Route("/v1/completions", generating(prepare_completion), methods=["POST"]),
            Route("/v1/models", models),
            Route("/v1/models/{name:path}", model),
            Route("/tokenize", converting(tokenize), methods=["POST"]),
            Route("/detokenize", converting(detokenize), methods=["POST"]),
            Route("/health", health),
            Route("/status", status),
            Route("/metrics", metrics),
        ],
        middleware=[Middleware(_RequireKey, api_key)] if api_key else [],
        exception_handlers=dict.fromkeys((TensorFoldError, HTTPException, ClientDisconnect, Exception), on_error),
    )


class _LargeBodies:
    """They take turns at being tokenized, so that small ones never queue behind them."""

    def __init__(self) -> None:
        self._lock, self._waiting_bytes = asyncio.Lock(), 0

    @contextlib.asynccontextmanager
    async def turn(self, request: Request, size_bytes: int) -> AsyncIterator[None]:
        if size_bytes <= LARGE_BODY_BYTES:
            yield
            return
        if self._waiting_bytes + size_bytes > MAX_WAITING_BYTES:
            raise QueueFullError(f"{MAX_WAITING_BYTES >> 20} MiB of requests wait to be read. Try again shortly.")
        self._waiting_bytes += size_bytes
        try:
            async with self._lock:
                if await request.is_disconnected():
                    raise ClientDisconnect
                yield
        finally:
            self._waiting_bytes -= size_bytes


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
        await error_response(refusal)(scope, receive, send)
