"""A program that reads a PDF on standard input, and prints JSON with its `text` or a `problem`."""

import io
import json
import sys

from tensorfold.confinement import confine_this_process

MAX_PDF_BYTES = 16 << 20
MAX_PAGES = 300
MAX_CHARACTERS = 500_000
MAX_MEMORY_BYTES = 512 << 20
MAX_SECONDS = 30


class Unreadable(Exception):
    pass


def text_of(content: bytes) -> str:
    import pypdf  # here, so that the leader can import the limits without it

    reader, text = pypdf.PdfReader(io.BytesIO(content)), ""
    if reader.is_encrypted and not reader.decrypt(""):
        raise Unreadable("The PDF needs a password.")
    if len(reader.pages) > MAX_PAGES:
        raise Unreadable(f"The PDF has {len(reader.pages):,} pages, and the limit is {MAX_PAGES}.")
    for page in reader.pages:
        text += page.extract_text().strip() + "\n\n"
        if len(text) > MAX_CHARACTERS:
            raise Unreadable(f"The PDF has more than {MAX_CHARACTERS:,} characters of text.")
    if not text.strip():
        raise Unreadable("The PDF has no text. It may be a scan.")
    return text.strip().encode(errors="replace").decode()  # a font's table can yield half a surrogate pair


def main() -> None:
    confine_this_process(cpu_s=MAX_SECONDS, memory_bytes=MAX_MEMORY_BYTES, niceness=19)  # the ranks come first
    try:
        answer = {"text": text_of(sys.stdin.buffer.read())}
    except Unreadable as error:
        answer = {"problem": str(error)}
    except MemoryError:
        answer = {"problem": f"The PDF needs more than {MAX_MEMORY_BYTES >> 20} MiB of memory to read."}
    except Exception as error:  # a damaged file can raise anything
        answer = {"problem": f"The file is damaged, or is no PDF ({str(error)[:200]!a})."}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    main()
