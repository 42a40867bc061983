"""Reads the PDFs that are attached in the console."""

from starlette.exceptions import HTTPException
from starlette.requests import Request

from tensorfold.api.bodies import Bodies
from tensorfold.errors import QueueFullError, RequestError
from tensorfold.text.pdf import Reading, read_pdf
from tensorfold.text.pdf_worker import MAX_CHARACTERS, MAX_PAGES, MAX_PDF_BYTES

MAX_WAITING_FILES = 4
LIMITS = {"pdf_bytes": MAX_PDF_BYTES, "pdf_pages": MAX_PAGES, "characters": MAX_CHARACTERS}


class PdfReader:
    def __init__(self, bodies: Bodies) -> None:
        self._bodies, self._waiting = bodies, 0

    async def read(self, request: Request) -> dict[str, str | None]:
        if self._waiting >= MAX_WAITING_FILES:
            raise QueueFullError("Other PDFs are being read. Try again shortly.")
        self._waiting += 1
        try:
            reading = await self._bodies.process(request, _read)
        finally:
            self._waiting -= 1
        if reading.problem and not reading.text:
            raise RequestError(reading.problem)
        return {"text": reading.text, "warning": reading.problem}


def _read(content: bytearray) -> Reading:
    if len(content) > MAX_PDF_BYTES:
        raise HTTPException(413, f"The PDF is larger than {MAX_PDF_BYTES >> 20} MiB.")
    return read_pdf(bytes(content))
