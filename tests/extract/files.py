"""Files as people have them, made on the spot, and a way to read one as `extract` does."""

import io
from contextlib import closing
from typing import NamedTuple

import docx
import xlsxwriter
from fpdf import FPDF
from PIL import Image

from wholeturn.extract.inputs import Inputs
from wholeturn.extract.reader import DocumentReader


class Read(NamedTuple):
    id: object
    text: str = ""
    error: str | None = None


def read(folder, content, name="in.csv", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_path(folder / name, **options)


def read_path(path, **options):
    with closing(DocumentReader(options.get("encoding"))) as reader:
        items = [item.loaded(reader) for item in Inputs(path, **options)]
    return [Read(item.id, item.text, item.error) for item in items]


def pdf(*pages):
    document = FPDF()
    document.set_font("helvetica")
    for text in pages:
        document.add_page()
        document.multi_cell(0, 8, text)
    return bytes(document.output())


def scanned_pdf():
    Image.new("RGB", (200, 280), "white").save(file := io.BytesIO(), "PDF")
    return file.getvalue()


def word(paragraph, table=(), header=""):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = header
    document.add_paragraph(paragraph)
    made = document.add_table(len(table), len(table[0])) if table else None
    for row, texts in enumerate(table):
        for column, text in enumerate(texts):
            made.cell(row, column).text = text
    document.save(file := io.BytesIO())
    return file.getvalue()


def workbook(*sheets, at=(0, 0), merged=None, bold=()):
    """A sheet is a list of rows. A cell is a value, or a value and its number format."""
    with xlsxwriter.Workbook(file := io.BytesIO(), {"default_date_format": "dd/mm/yy"}) as book:
        for rows in sheets:
            sheet = book.add_worksheet()
            if merged:
                sheet.merge_range(merged, "")
            for row, cells in enumerate(rows, at[0]):
                sheet.set_row(row, None, book.add_format({"bold": row + 1 in bold}))
                for column, cell in enumerate(cells, at[1]):
                    value, *form = cell if isinstance(cell, tuple) else [cell]
                    sheet.write(row, column, value, *(book.add_format({"num_format": each}) for each in form))
    return file.getvalue()
