"""Keeps clients' connections from using up the descriptors that ranks need."""

import asyncio
import resource
from typing import Any

from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from tensorfold.api.wire import error_response
from tensorfold.errors import QueueFullError

MAX_CONNECTIONS = 4096
IDLE_CONNECTION_S = 75  # longer than clients keep theirs, so that they close first


def connection_limit() -> int:
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(MAX_CONNECTIONS, descriptors // 2)


class Connection(H11Protocol):
    """It is idle while the server waits for a request, or for the rest of one. At the limit the longest idle one goes.

    h11, since httptools drops the body of a request that offers an upgrade, and keeps headers of any size.
    """

    def __init__(self, *arguments: Any, idle: dict["Connection", asyncio.TimerHandle], **keywords: Any) -> None:
        """`idle` is shared by a server's connections, and has them in the order that they fell silent."""
        super().__init__(*arguments, **keywords)
        self._idle = idle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > connection_limit() and self._idle:
            next(iter(self._idle))._drop()
        if len(self.connections) > connection_limit():
            self.app = _refuse
        self._note_activity()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._note_activity()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._note_activity()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_timer()

    def _note_activity(self) -> None:
        self._stop_timer()
        is_answering = self.cycle is not None and not self.cycle.more_body and not self.cycle.response_complete
        if not is_answering and not self.transport.is_closing():
            self._idle[self] = self.loop.call_later(IDLE_CONNECTION_S, self._drop)

    def _drop(self) -> None:
        self._stop_timer()
        self.connections.discard(self)  # at once, since others may arrive before it has closed
        self.transport.close()  # which first sends what is left of a reply

    def _stop_timer(self) -> None:
        if timer := self._idle.pop(self, None):
            timer.cancel()


async def _refuse(scope: Scope, receive: Receive, send: Send) -> None:
    full = QueueFullError(f"All {connection_limit()} connections are in use. Try again shortly.")
    response = error_response(full, scope["path"])
    response.headers["Connection"] = "close"
    while (await receive()).get("more_body"):  # closing on unread data would reset the connection
        pass
    await response(scope, receive, send)
