"""A program that reads a PDF on standard input, and prints JSON with its `text`, a `problem`, or both."""

import io
import json
import math
import sys
from typing import TYPE_CHECKING, Any

from tensorfold.confinement import confine_this_process

if TYPE_CHECKING:
    import pypdf

MAX_PDF_BYTES = 16 << 20
MAX_PAGES = 300
MAX_CHARACTERS = 500_000
MAX_MEMORY_BYTES = 512 << 20
MAX_SECONDS = 30
_STAMP_CHARACTERS = 100  # scanners add a page number or their own name as text
_OUTLINED_TEXT_CURVES = 500  # a few lines of letters that are drawn as shapes


class Unreadable(Exception):
    pass


def read(content: bytes) -> dict[str, str | None]:
    import pypdf  # here, so that the leader can import the limits without it

    reader, text, scans, has_text = pypdf.PdfReader(io.BytesIO(content)), "", [], False
    if reader.is_encrypted and not reader.decrypt(""):
        raise Unreadable("The PDF needs a password.")
    if len(reader.pages) > MAX_PAGES:
        raise Unreadable(f"The PDF has {len(reader.pages):,} pages, and the limit is {MAX_PAGES}.")
    for number, page in enumerate(reader.pages, 1):
        page_text = page.extract_text().strip()
        has_text |= bool(page_text)
        if len(page_text) < _STAMP_CHARACTERS and _is_pictured(page, has_text=bool(page_text)):
            scans.append(number)
            page_text = f"[{_naming([number])}]\n{page_text}".strip()
        text += page_text + "\n\n"
        if len(text) > MAX_CHARACTERS:
            raise Unreadable(f"The PDF has more than {MAX_CHARACTERS:,} characters of text.")
    if not has_text:
        raise Unreadable("The PDF has no text. It may be a scan.")
    text = text.strip().encode(errors="replace").decode()  # a font's table can yield half a surrogate pair
    return {"text": text, "problem": _naming(scans) if scans else None}


def _is_pictured(page: "pypdf.PageObject", *, has_text: bool) -> bool:
    """Tells a scan from a page that is blank, or has a title and a logo."""
    scales: list[float] = []  # of areas, by each object that is being drawn, since forms nest
    image_area, curves = 0.0, 0

    def before(operator: bytes, operands: Any, matrix: Any, text_matrix: Any) -> None:
        nonlocal image_area, curves
        curves += operator == b"c"
        if operator in (b"Do", b"INLINE IMAGE"):
            scales.append(abs(matrix[0] * matrix[3] - matrix[1] * matrix[2]))
            image_area += math.prod(scales)  # an image is a unit square, and a form adds next to nothing

    def after(operator: bytes, *_: Any) -> None:
        if operator in (b"Do", b"INLINE IMAGE"):
            scales.pop()

    page.extract_text(visitor_operand_before=before, visitor_operand_after=after)
    page_area = abs(page.mediabox.width * page.mediabox.height)
    return image_area > page_area * (0.5 if has_text else 0.05) or curves >= _OUTLINED_TEXT_CURVES


def _naming(scans: list[int]) -> str:
    if len(scans) == 1:
        return f"Page {scans[0]} is a scan or a picture, which the model can't read."
    return f"Pages {', '.join(map(str, scans))} are scans or pictures, which the model can't read."


def main() -> None:
    confine_this_process(cpu_s=MAX_SECONDS, memory_bytes=MAX_MEMORY_BYTES, niceness=19)  # the ranks come first
    try:
        answer = read(sys.stdin.buffer.read())
    except Unreadable as error:
        answer = {"problem": str(error)}
    except MemoryError:
        answer = {"problem": f"The PDF needs more than {MAX_MEMORY_BYTES >> 20} MiB of memory to read."}
    except Exception as error:  # a damaged file can raise anything
        answer = {"problem": f"The file is damaged, or is no PDF ({str(error)[:200]!a})."}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    main()
