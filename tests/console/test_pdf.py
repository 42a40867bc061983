import pytest

from tensorfold.api.console import pdf_worker
from tensorfold.api.console.pdf import extract_text
from tensorfold.errors import RequestError
from tests.console.pdfs import pdf_of


def test_pages_come_in_order_even_from_a_file_that_is_locked_against_editing():
    assert extract_text(pdf_of("One", "Two", password="")) == "One\n\nTwo"


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: b"plain text", "is no PDF"),
        (lambda: pdf_of(""), "has no text"),
        (lambda: pdf_of("One", password="secret"), "needs a password"),
        (lambda: pdf_of(*["a"] * 301), "301 pages, and the limit is 300"),
        (lambda: pdf_of("a" * 500_001), "more than 500,000 characters"),
    ],
)
def test_a_file_that_cant_be_read_is_refused_with_the_reason(make, reason):
    with pytest.raises(RequestError, match=reason):
        extract_text(make())


def reader_that_runs(code, folder, monkeypatch):
    (folder / "pypdf.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(folder))


def test_a_reader_that_wants_too_much_memory_is_denied_it(tmp_path, monkeypatch):
    reader_that_runs("bytes(600 << 20)", tmp_path, monkeypatch)
    with pytest.raises(RequestError, match="more than 512 MiB of memory"):
        extract_text(pdf_of("One"))


def test_a_reader_that_never_ends_is_stopped(tmp_path, monkeypatch):
    reader_that_runs("import signal; signal.pause()", tmp_path, monkeypatch)
    monkeypatch.setattr(pdf_worker, "MAX_SECONDS", 0.2)
    with pytest.raises(RequestError, match="can't be read within"):
        extract_text(pdf_of("One"))
