"""JSON in and out."""

from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tensorfold.api.errors import describe_error
from tensorfold.errors import RequestError
from tensorfold.text.nesting import nests_deeper_than

MAX_BODY_BYTES = 32 << 20
MAX_JSON_DEPTH = 128


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)  # floats get every digit that they need to round-trip


async def read_body(request: Request) -> bytearray:
    too_large = HTTPException(413, f"The request body is larger than {MAX_BODY_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return body


def parse_object(body: bytearray) -> dict[str, Any]:
    too_deep = RequestError(f"The request body nests deeper than {MAX_JSON_DEPTH} levels.")
    try:
        content = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"The request body is not valid JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(content, dict):
        raise RequestError("The request body must be a JSON object.")
    if nests_deeper_than(content, MAX_JSON_DEPTH):
        raise too_deep
    return content


def server_event(content: dict[str, Any], *, named: bool = False) -> bytes:
    """A named one takes its name from its `type`."""
    name = f"event: {content['type']}\n".encode() if named else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(content))


def error_response(error: Exception, path: str) -> Response:
    problem = describe_error(error)
    body = problem.anthropic_body() if path.startswith("/v1/messages") else problem.openai_body()
    headers = {"Retry-After": "1"} if problem.status in (429, 503) else getattr(error, "headers", None)
    return JsonResponse(body, problem.status, headers)
