"""Receives request bodies and has threads work on them, so that a costly request waits only behind its like."""

import asyncio
import contextlib
import gzip
import io
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import zstandard
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from tensorfold.errors import QueueFullError, RequestError
from tensorfold.text.slow_work import NeedsQueue, SlowWork, allowing_only

MAX_BODY_BYTES = 32 << 20
MAX_HELD_BYTES = 128 << 20  # of all bodies that aren't small, from their first byte until they are tokenized
SMALL_BODY_BYTES = 32 << 10
HUGE_BODY_BYTES = 2 << 20
MAX_UPLOAD_S = 300
SLOW_UPLOAD_S = 10  # after which an upload may have to make way

ResultT = TypeVar("ResultT")

_DECOMPRESSORS: dict[str, Callable[[io.BytesIO], gzip.GzipFile | zstandard.ZstdDecompressionReader]] = {
    "gzip": lambda packed: gzip.GzipFile(fileobj=packed),
    "zstd": lambda packed: zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True),
}


class Bodies:
    def __init__(self) -> None:
        self._held_bytes = 0
        self._uploads: dict[asyncio.Timeout, tuple[float, bytearray]] = {}  # when each began, and what has arrived
        self._small, self._large, self._huge, self._compressed = _Queue(4), _Queue(2), _Queue(1), _Queue(1)
        self._slow = {SlowWork.PDF: _Queue(1), SlowWork.NEW_GRAMMAR: _Queue(2), SlowWork.SLOW_GRAMMAR: _Queue(1)}

    async def process(self, request: Request, work: Callable[[bytearray], ResultT]) -> ResultT:
        """`work` runs again each time that it meets another kind of slow work."""
        with self._holding() as hold:
            body = await self._receive(request, hold)
            is_huge = len(body) > HUGE_BODY_BYTES
            queue = self._huge if is_huge else self._large if len(body) > SMALL_BODY_BYTES else self._small
            allowed: set[SlowWork] = set()

            def attempt() -> ResultT | SlowWork:
                try:
                    with allowing_only(allowed):
                        return work(body)
                except NeedsQueue as need:  # whose traceback holds all that was decoded
                    return need.work

            result = await queue.run(request, attempt)
            while isinstance(result, SlowWork):
                allowed.add(result)
                result = await self._slow[result].run(request, attempt)
            return result

    async def _receive(self, request: Request, hold: Callable[[int], None]) -> bytearray:
        encoding = request.headers.get("content-encoding", "").lower().removeprefix("x-") or "identity"
        if encoding not in (*_DECOMPRESSORS, "identity"):
            advice = f"A body with Content-Encoding: {encoding} can't be read. Send it plain, or as gzip or zstd."
            raise HTTPException(415, advice, {"Accept-Encoding": ", ".join(_DECOMPRESSORS)})
        _require_size(int(request.headers.get("content-length", 0)))
        body, began_s, timeout = bytearray(), time.monotonic(), asyncio.timeout(MAX_UPLOAD_S)
        try:
            async with timeout:
                self._uploads[timeout] = began_s, body
                async for piece in request.stream():
                    hold(len(body) + len(piece))
                    body += piece
        except TimeoutError:
            waited_s = time.monotonic() - began_s
            raise HTTPException(408, f"The request body had not arrived after {waited_s:.0f} s.") from None
        finally:
            self._uploads.pop(timeout, None)
        if encoding != "identity":
            body = await self._compressed.run(request, partial(_decompressed, body, encoding))
            hold(len(body))
        return body

    @contextlib.contextmanager
    def _holding(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that is told the size of one body as it grows."""
        own_bytes = 0

        def hold(size_bytes: int) -> None:
            nonlocal own_bytes
            _require_size(size_bytes)
            if size_bytes > SMALL_BODY_BYTES:
                if self._held_bytes - own_bytes + size_bytes > MAX_HELD_BYTES:
                    self._end_slow_upload()
                    raise QueueFullError(f"{MAX_HELD_BYTES >> 20} MiB of requests wait to be read. Try again shortly.")
                self._held_bytes += size_bytes - own_bytes
                own_bytes = size_bytes

        try:
            yield hold
        finally:
            self._held_bytes -= own_bytes

    def _end_slow_upload(self) -> None:
        """The largest, so that a retry finds room."""
        sizes = {
            timeout: len(body)
            for timeout, (began_s, body) in self._uploads.items()
            if time.monotonic() - began_s >= SLOW_UPLOAD_S and len(body) > SMALL_BODY_BYTES and not timeout.expired()
        }
        if sizes:
            max(sizes, key=sizes.__getitem__).reschedule(0)


class _Queue:
    """Work waits for one of its threads in order of arrival, and is dropped if its client has left by then."""

    def __init__(self, threads: int) -> None:
        self._free, self._threads = asyncio.Semaphore(threads), ThreadPoolExecutor(threads, "tensorfold-intake")

    async def run(self, request: Request, work: Callable[[], ResultT]) -> ResultT:
        async with self._free:
            if await request.is_disconnected():
                raise ClientDisconnect
            return await asyncio.wrap_future(self._threads.submit(work))


def _require_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"The request body is larger than {MAX_BODY_BYTES >> 20} MiB.")


def _decompressed(packed: bytearray, encoding: str) -> bytearray:
    body = bytearray()
    try:
        with _DECOMPRESSORS[encoding](io.BytesIO(packed)) as reader:
            while piece := reader.read(1 << 20):
                _require_size(len(body) + len(piece))
                body += piece
    except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
        raise RequestError(f"The request body is not the {encoding} that its Content-Encoding says: {error}") from None
    return body
