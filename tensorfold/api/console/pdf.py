"""Gets a PDF's text from a process of its own, so that no file can stall the streams or fill the leader's memory."""

import asyncio
import json
import subprocess
import sys

from starlette.exceptions import HTTPException
from starlette.requests import Request

from tensorfold.api.console import pdf_worker
from tensorfold.api.wire import read_body
from tensorfold.errors import QueueFullError, RequestError

MAX_WAITING_FILES = 4


class PdfReader:
    """Reads one file at a time."""

    def __init__(self) -> None:
        self._turn, self._waiting = asyncio.Lock(), 0

    async def text_of(self, request: Request) -> str:
        if self._waiting >= MAX_WAITING_FILES:
            raise QueueFullError("Other PDFs are being read. Try again shortly.")
        self._waiting += 1
        try:
            content = await read_body(request)
            if len(content) > pdf_worker.MAX_PDF_BYTES:
                raise HTTPException(413, f"The PDF is larger than {pdf_worker.MAX_PDF_BYTES >> 20} MiB.")
            async with self._turn:
                return await asyncio.to_thread(extract_text, bytes(content))
        finally:
            self._waiting -= 1


def extract_text(content: bytes) -> str:
    command = sys.executable, "-P", "-m", pdf_worker.__name__
    try:
        worker = subprocess.run(command, input=content, capture_output=True, timeout=pdf_worker.MAX_SECONDS, check=True)
    except (subprocess.TimeoutExpired, subprocess.CalledProcessError):
        limits = f"{pdf_worker.MAX_SECONDS} s and {pdf_worker.MAX_MEMORY_BYTES >> 20} MiB of memory"
        raise RequestError(f"The PDF can't be read within {limits}.") from None
    answer: dict[str, str] = json.loads(worker.stdout)
    if "problem" in answer:
        raise RequestError(answer["problem"])
    return answer["text"]
