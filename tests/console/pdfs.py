"""Small PDFs, made in memory."""

import io

from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject


def _names(**entries):
    return DictionaryObject({NameObject(f"/{name}"): value for name, value in entries.items()})


def pdf_of(*page_texts, password=None):
    writer = PdfWriter()
    font = _names(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in page_texts:
        page, content = writer.add_blank_page(200, 200), DecodedStreamObject()
        content.set_data(f"BT /F 12 Tf 10 100 Td ({text}) Tj ET".encode())
        page[NameObject("/Resources")] = _names(Font=_names(F=font))
        page.replace_contents(content)
    if password is not None:
        writer.encrypt(password, "owner")
    writer.write(file := io.BytesIO())
    return file.getvalue()
