from tensorfold.text.pdf_worker import MAX_CHARACTERS, MAX_PAGES, MAX_PDF_BYTES

__all__ = ["MAX_CHARACTERS", "MAX_PAGES", "MAX_PDF_BYTES"]
