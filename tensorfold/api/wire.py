"""JSON in and out."""

import codecs
from typing import Any

import msgspec
from starlette.responses import Response

from tensorfold.api.errors import describe_error
from tensorfold.text.json_text import JsonReader


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)  # floats get every digit that they need to round-trip


def parse_object(body: bytearray) -> dict[str, Any]:
    if body.startswith(codecs.BOM_UTF8):
        del body[: len(codecs.BOM_UTF8)]
    return JsonReader("The request body").read_object(body)


def server_event(content: dict[str, Any], *, named: bool = False) -> bytes:
    """A named one takes its name from its `type`."""
    name = f"event: {content['type']}\n".encode() if named else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(content))


def error_response(error: Exception, path: str) -> Response:
    problem = describe_error(error)
    body = problem.anthropic_body() if path.startswith("/v1/messages") else problem.openai_body()
    headers = {"Retry-After": "1"} if problem.status in (429, 503) else getattr(error, "headers", None)
    return JsonResponse(body, problem.status, headers)
