"""The routes that clients of a model use."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from tensorfold.api.chat import prepare_chat
from tensorfold.api.completions import prepare_completion
from tensorfold.api.replying import GenerationResponse, ReplyFormat
from tensorfold.api.tokens import detokenize, tokenize
from tensorfold.api.wire import JsonResponse, parse_object, read_body
from tensorfold.engine.intake import Intake
from tensorfold.engine.leader import Leader
from tensorfold.errors import QueueFullError

LARGE_BODY_BYTES = 256 << 10
MAX_WAITING_BYTES = 256 << 20

Endpoint = Callable[[Request], Awaitable[Response]]


def inference_routes(current_leader: Callable[[], Leader]) -> list[Route]:
    large_bodies = _LargeBodies()

    def posted(answer: Callable[[dict[str, Any], Intake, Leader], Response]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            body, leader = await read_body(request), current_leader()
            intake = leader.serving().intake
            async with large_bodies.turn(request, len(body)):
                return await asyncio.to_thread(lambda: answer(parse_object(body), intake, leader))  # it may tokenize

        return endpoint

    def generating(prepare: Callable[[dict[str, Any], Intake, str], ReplyFormat]) -> Endpoint:
        return posted(
            lambda body, intake, leader: GenerationResponse(leader.inbox, prepare(body, intake, leader.model_name))
        )

    def converting(convert: Callable[[dict[str, Any], Intake], dict[str, Any]]) -> Endpoint:
        return posted(lambda body, intake, leader: JsonResponse(convert(body, intake)))

    def model_card() -> dict[str, Any]:
        leader = current_leader()
        card = {"id": leader.model_name, "object": "model", "created": leader.started_at, "owned_by": "tensorfold"}
        return {**card, "max_model_len": leader.serving().plan.context}

    async def models(request: Request) -> Response:
        return JsonResponse({"object": "list", "data": [model_card()]})

    async def model(request: Request) -> Response:
        return JsonResponse(model_card())  # whatever the name, as with requests

    return [
        Route("/v1/chat/completions", generating(prepare_chat), methods=["POST"]),
        Route("/v1/completions", generating(prepare_completion), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/tokenize", converting(tokenize), methods=["POST"]),
        Route("/detokenize", converting(detokenize), methods=["POST"]),
    ]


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
