"""The routes."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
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
from tensorfold.errors import TensorFoldError

LARGE_BODY_BYTES = 256 << 10

Endpoint = Callable[[Request], Awaitable[Response]]


def build_app(leader: Leader, api_key: str | None) -> Starlette:
    # Tokenizing is kept off the event loop. Large bodies take turns, so that small ones never queue behind them.
    large_bodies = ThreadPoolExecutor(1)

    def posted(answer: Callable[[dict[str, Any], Intake], Response]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            body, intake = await read_body(request), leader.serving().intake
            executor = large_bodies if len(body) > LARGE_BODY_BYTES else None
            return await asyncio.get_running_loop().run_in_executor(
                executor, lambda: answer(parse_object(body), intake)
            )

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
