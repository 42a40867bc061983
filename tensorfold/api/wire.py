"""JSON in and out, with errors in OpenAI's shape."""

from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tensorfold.errors import QueueFullError, RequestError, TensorFoldError, UnavailableError

MAX_BODY_BYTES = 32 << 20


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)  # floats get every digit that they need to round-trip


async def read_body(request: Request) -> bytearray:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The request body is larger than {MAX_BODY_BYTES >> 20} MiB.")
    return body


def parse_object(body: bytearray) -> dict[str, Any]:
    try:
        content = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"The request body is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise RequestError("The request body must be a JSON object.")
    return content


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


def error_response(error: Exception) -> Response:
    status, body = describe_error(error)
    headers = {"Retry-After": "1"} if status in (429, 503) else getattr(error, "headers", None)
    return JsonResponse(body, status, headers)
