"""A file as the text and images that a model is shown. `reader` runs this code under limits."""

import email
import email.policy
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from io import BytesIO
from itertools import chain
from pathlib import PurePath
from typing import Any

from PIL import Image

from wholeturn.images.decoding import page_numbers

IMAGES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_SCAN_PIXELS = 1650  # on the long side: 150 to the inch on a letter page
_STAMP_CHARS = 200  # a scanner may add this much text to a page that is an image
_MIME_HEADERS = re.compile(rb"(?i)(?:[\w-]+:.*\n(?:[ \t].*\n)*+)*?MIME-Version:")
_MARKED_UP = (b"{\\rtf", b"From - ", b"From MAILER-DAEMON")  # RTF and mailboxes, which only look like text
_HTML_CHARSET = re.compile(rb"""(?i)<meta[^>]+charset=["']?([\w-]+)""")


@dataclass(frozen=True, slots=True)
class Section:
    """A stretch of an input: a cell, a page or an attachment. Bytes are an image."""

    content: str | bytes
    name: str | None = None
    heading: str = ""  # stands before it in the prompt
    warning: str | None = None


class Unreadable(Exception):
    """A file cannot be read. The message says why, and what to do."""


def needs_extra(error: ImportError) -> str:
    return f"needs the package {error.name}: install wholeturn with its `files` extra"


def undecodable(encoding: str | None) -> str:
    return f"is not {encoding or 'UTF-8'} text: name its encoding, as in --encoding cp1252"


def encoding_of(start: bytes, encoding: str | None) -> str:
    """A byte-order mark outranks the option, as it does in browsers."""
    marked = json.detect_encoding(start[:4])  # UTF-8, unless the first bytes say UTF-16 or 32
    return encoding if marked == "utf-8" and encoding else marked


def sections(name: str, data: bytes, encoding: str | None) -> Iterator[Section]:
    suffix = PurePath(name).suffix.lower()
    if data.startswith(b"%PDF"):
        suffix = ".pdf"
    elif suffix not in _READERS and _MIME_HEADERS.match(data[:65536]):  # mail folders give no suffix
        suffix = ".eml"
    return _READERS.get(suffix, _image if suffix in IMAGES else _plain)(data, encoding)


def _plain(data: bytes, encoding: str | None) -> Iterator[Section]:
    encoding = encoding_of(data, encoding)
    # Fixed-width exports pad with NULs.
    if data.startswith(_MARKED_UP) or "\0" in data.decode(encoding, "replace").rstrip("\0"):
        raise Unreadable("is not of a kind that can be read: save it as PDF, .docx, .xlsx, .eml or text")
    yield Section(_tidy(data.decode(encoding).rstrip("\0")))


def _image(data: bytes, _: str | None) -> Iterator[Section]:
    if (
        not data.startswith((b"II", b"MM"))
        or len(pages := page_numbers(tiff := Image.open(BytesIO(data)))) == 1
    ):
        yield Section(data)
        return
    for number in pages:
        tiff.seek(number)
        tiff.save(page := BytesIO(), "TIFF", compression="tiff_lzw")
        yield Section(page.getvalue())


def _pdf(data: bytes, _: str | None) -> Iterator[Section]:
    import pdfplumber

    with pdfplumber.open(BytesIO(data)) as pdf:
        for page in pdf.pages:
            text = "\n".join([page.extract_text(), *_form_fields(page)]).strip()
            if _is_scan(page, text):
                image = page.to_image(72 * _SCAN_PIXELS / max(page.width, page.height), antialias=True)
                image.original.convert("RGB").save(scan := BytesIO(), "JPEG", quality=90)
                yield Section(scan.getvalue(), f"page {page.page_number}")
            elif text:
                yield Section(text, f"page {page.page_number}")
            page.close()


def _is_scan(page: Any, text: str) -> bool:
    """Whether only an image of the page would show what it says."""
    covered = sum(image["width"] * image["height"] for image in page.images) / page.width / page.height
    if not text:  # a logo alone does not count, and letters that are drawn as curves do
        return bool(covered > 0.1 or len(page.curves) > 100)
    unmapped = text.count("(cid:") * 20 > len(text)  # "(cid:" stands for a glyph that has no character
    return unmapped or bool(len(text) < _STAMP_CHARS and covered > 0.5)


def _form_fields(page: Any) -> Iterator[str]:
    """What was typed into a form. It is not among the page's own text."""
    from pdfminer.utils import decode_text

    for annotation in page.annots:
        field = annotation["data"].get("Parent") or {}
        field = (field if isinstance(field, dict) else {}) | annotation["data"]
        if isinstance(name := field.get("TU") or field.get("T"), bytes) and (value := field.get("V")):
            said = decode_text(value) if isinstance(value, bytes) else getattr(value, "name", value)
            yield f"{decode_text(name)}: {said}"


def _docx(data: bytes, _: str | None) -> Iterator[Section]:
    from docx2python import docx2python

    with docx2python(BytesIO(data), duplicate_merged_cells=False) as document:
        rows = (row for table in document.document for row in table)  # the header, body, footer and notes
        lines = (" | ".join(("\n" if len(row) == 1 else " ").join(cell) for cell in row) for row in rows)
        yield Section(_tidy(re.sub(r"----media/[^\n]*?----", "", "\n".join(lines))))


def _html(data: bytes, encoding: str | None) -> Iterator[Section]:
    if declared := _HTML_CHARSET.search(data[:4096]):
        encoding = declared[1].decode()
    yield Section(_html_text(data.decode(encoding_of(data, _as_browsers_read(encoding)))))


def _html_text(markup: str) -> str:
    from inscriptis import get_text

    return _tidy(get_text(markup))


def _xlsx(data: bytes, _: str | None) -> Iterator[Section]:
    from wholeturn.extract.sheets import workbook_text

    yield Section(workbook_text(data))


def _eml(data: bytes, encoding: str | None) -> Iterator[Section]:
    message = email.message_from_bytes(data.removeprefix(b"\xef\xbb\xbf"), policy=email.policy.default)
    if not message.keys():
        return _plain(data, encoding)
    return _mail_part(message, encoding)


def _mail_part(part: Any, encoding: str | None) -> Iterator[Section]:
    for header in ("From", "To", "Cc", "Date", "Subject"):
        if value := part[header]:
            yield Section(str(value), header, f"{header}: ")
    if part.is_multipart():
        inner = part.get_payload()
        if part.get_content_subtype() == "alternative":  # the last is the fullest
            inner = [each for each in inner if each.get_content_subtype() != "calendar"][-1:]
        yield from chain.from_iterable(_mail_part(each, encoding) for each in inner)
        return
    data, name, kind = part.get_payload(decode=True), part.get_filename(), part.get_content_type()
    encoding = _as_browsers_read(part.get_content_charset()) or encoding
    if kind in ("text/plain", "text/html") and not name:
        text = data.decode(encoding or "utf-8")
        yield Section(_html_text(text) if kind == "text/html" else _tidy(text), "body")
    elif part.get_content_maintype() != "image":
        yield from _attachment(name or kind, data, encoding)
    elif part.is_attachment():  # other images are logos and the like
        yield _left_out(name or kind, "is an image: to have it read, save it as a file")


def _attachment(name: str, data: bytes, encoding: str | None) -> Iterator[Section]:
    try:
        found = list(sections(name, data, encoding))
    except Unreadable as error:  # such as a signature or a calendar
        found = [_left_out(name, str(error))]
    yield Section("", heading=f"Attachment {name}:")
    yield from (replace(each, name=", ".join(filter(None, (name, each.name)))) for each in found)


def _left_out(name: str, reason: str) -> Section:
    return Section("", heading=f"[{name} was not read.]", warning=f"The attachment {name!r} {reason}.")


def _as_browsers_read(charset: str | None) -> str | None:
    """Files that claim ASCII or Latin-1 are often in Windows' superset of them."""
    return "cp1252" if charset and charset.lower() in ("us-ascii", "iso-8859-1", "latin1") else charset


def _tidy(text: str) -> str:
    return re.sub("\r\n?", "\n", text).strip()


_READERS: dict[str, Callable[[bytes, str | None], Iterator[Section]]] = {
    ".pdf": _pdf,
    ".docx": _docx,
    ".html": _html,
    ".htm": _html,
    ".xhtml": _html,
    ".xlsx": _xlsx,
    ".xlsm": _xlsx,
    ".eml": _eml,
}
