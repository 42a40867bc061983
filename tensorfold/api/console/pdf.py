"""Reads the PDFs that are attached in the console."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.requests import Request

from tensorfold.api.wire import read_body
from tensorfold.errors import QueueFullError, RequestError
from tensorfold.text.pdf import read_pdf
from tensorfold.text.pdf_worker import MAX_CHARACTERS, MAX_PAGES, MAX_PDF_BYTES

MAX_WAITING_FILES = 4
LIMITS = {"pdf_bytes": MAX_PDF_BYTES, "pdf_pages": MAX_PAGES, "characters": MAX_CHARACTERS}


class PdfReader:
    """Reads one file at a time."""

    def __init__(self) -> None:
        self._turn, self._waiting = asyncio.Lock(), 0

    async def text_of(self, request: Request) -> str | None:
        return (await self.read(request))["text"]

    async def read(self, request: Request) -> dict[str, str | None]:
        if self._waiting >= MAX_WAITING_FILES:
            raise QueueFullError("Other PDFs are being read. Try again shortly.")
        self._waiting += 1
        try:
            content = await read_body(request)
            if len(content) > MAX_PDF_BYTES:
                raise HTTPException(413, f"The PDF is larger than {MAX_PDF_BYTES >> 20} MiB.")
            async with self._turn:
                reading = await asyncio.to_thread(read_pdf, bytes(content))
        finally:
            self._waiting -= 1
        if reading.problem and not reading.text:
            raise RequestError(reading.problem)
        return {"text": reading.text, "warning": reading.problem}
