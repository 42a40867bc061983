"""JSON in and out, with errors in OpenAI's shape."""

from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tensorfold.errors import QueueFullError, RequestError, TensorFoldError, UnavailableError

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
    level: list[Any] = [content]
    for _ in range(MAX_JSON_DEPTH):
        items = (item for holder in level for item in (holder.values() if isinstance(holder, dict) else holder))
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return content
    raise too_deep


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    """An HTTP status, and the body that goes with it."""
    message, field, code = str(error), None, None
    if isinstance(error, RequestError):
        status, field, code = 400, error.field, error.code
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
        code = "invalid_api_key" if status == 401 else None
    elif isinstance(error, UnavailableError):
        status = 429 if isinstance(error, QueueFullError) else 503
    else:
        status = 500
        message = message if isinstance(error, TensorFoldError) else "The server hit a bug. Its log has the details."
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": field, "code": code}}


def error_response(error: Exception, path: str) -> Response:
    status, body = describe_error(error)
    headers = {"Retry-After": "1"} if status in (429, 503) else getattr(error, "headers", None)
    return JsonResponse(body, status, headers)
