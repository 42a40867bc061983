"""The routes."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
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
from tensorfold.api.wire import JsonResponse, error_response, read_json
from tensorfold.engine.intake import Intake
from tensorfold.engine.leader import Leader
from tensorfold.errors import TensorFoldError

Endpoint = Callable[[Request], Awaitable[Response]]


def build_app(leader: Leader, api_key: str | None) -> Starlette:
    def generating(prepare: Callable[[dict[str, Any], Intake, str], ReplyFormat]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            body = await read_json(request)
            reply = await asyncio.to_thread(prepare, body, leader.serving().intake, leader.model_name)
            return GenerationResponse(leader.inbox, reply)

        return endpoint

    def converting(convert: Callable[[dict[str, Any], Intake], dict[str, Any]]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            return JsonResponse(await asyncio.to_thread(convert, await read_json(request), leader.serving().intake))

        return endpoint

    def model_card() -> dict[str, Any]:
        card = {"id": leader.model_name, "object": "model", "created": leader.started_at, "owned_by": "tensorfold"}
        return {**card, "max_model_len": leader.serving().plan.window}

    async def models(request: Request) -> Response:
        return JsonResponse({"object": "list", "data": [model_card()]})

    async def model(request: Request) -> Response:
        return JsonResponse(model_card())  # whatever the name, as with requests

    async def health(request: Request) -> Response:
        leader.serving()
        return JsonResponse({"status": "ok"})

    async def status(request: Request) -> Response:
        return JsonResponse(leader.status())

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
