"""A file as the text and images that a model is shown. `reader` runs this code under limits."""

import base64
import codecs
import email
import email.headerregistry
import email.policy
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from io import BytesIO
from itertools import chain, pairwise
from pathlib import PurePath
from typing import Any
from zipfile import ZipFile

from PIL import Image

from wholeturn.images.decoding import page_numbers

IMAGES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff")
UNDECODED = re.compile("[\udc80-\udcff\0]")  # what `surrogateescape` leaves of a bad byte, and binary data
_MAIL_HEADERS = ("From", "To", "Cc", "Date", "Subject")
_MIME_HEADERS = rb"(?:[\w-]+:.*\n(?:[ \t].*\n)*+)*?MIME-Version:"
# How a file begins, for one whose name says nothing, as in a mail folder.
_STARTS = {".eml": rb"(?i)\s*" + _MIME_HEADERS, ".html": rb"(?i)\s*<(?:!doctype )?html"}
# RTF, mailboxes and Apple's mails only look like text.
_ENCODED_TEXT = re.compile(rb"\{\\rtf|From \S+ +\w{3} \w{3} |\d+ *\n" + _MIME_HEADERS)
_SNIFFED_BYTES = 65536
_HTML_CHARSET = re.compile(rb"""(?i)<meta[^>]+charset=["']?([\w-]+)""")
_ON = rb'(?: w:val="(?:1|true)")?/>'
_TO_TEXT = rb"(?:<[^>]*/>)*</w:rPr><w:t(?: [^>]*)?>"  # from a property of a run to its text
# docx2python 3.7 reads a text box twice and moved text at its old place, drops a non-breaking hyphen, and
# gives raised, struck and hidden text like any other, which runs one number into the next.
_DOCX_MENDS = {
    rb"(?s)<(mc:Fallback|w:moveFrom)(?: [^>]*[^/])?>.*?</\1>": b"",
    rb"<w:noBreakHyphen/>": b"<w:t>-</w:t>",
    rb'"superscript"/>%b(?=\d)' % _TO_TEXT: rb"\g<0>^",
    rb"(<w:d?strike%b%b)([^<]+)" % (_ON, _TO_TEXT): rb"\1~~\2~~",
    rb"(<w:vanish%b%b)[^<]+" % (_ON, _TO_TEXT): rb"\1",
}
# Text that claims one of these charsets is often in Windows' superset of it, as browsers know.
_SUPERSETS = {
    "ascii": "cp1252",
    "iso8859-1": "cp1252",
    "gb2312": "gb18030",
    "euc_kr": "cp949",
    "shift_jis": "cp932",
}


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


def reason(error: Exception, encoding: str | None) -> str:
    """What a parser's error says of its file. Each parser has its own types."""
    match error:
        case Unreadable():
            return str(error)
        case ImportError():
            return needs_extra(error)
        case UnicodeDecodeError():
            return undecodable(encoding)
        case MemoryError():
            return "takes too much memory to read: split it"
    return f"is damaged, too large, or locked with a password ({type(error).__name__}: {error!s:.200})"


def encoding_of(start: bytes, encoding: str | None) -> str:
    """A byte-order mark outranks the option, as it does in browsers."""
    marked = json.detect_encoding(start[:4])  # UTF-8, unless the first bytes say UTF-16 or 32
    return encoding if marked == "utf-8" and encoding else marked


def _decoded(data: bytes, encoding: str | None) -> str:
    """`encoding` is for text that is not UTF-8, since a folder holds both, and mails mislabel theirs."""
    if not data.isascii():
        with suppress(UnicodeDecodeError):
            return data.decode("utf-8-sig")
    name = codecs.lookup(encoding_of(data, encoding)).name
    return data.decode(_SUPERSETS.get(name, name))


def sections(name: str, data: bytes, encoding: str | None) -> Iterator[Section]:
    suffix = PurePath(name).suffix.lower()
    if data.startswith(b"%PDF"):
        suffix = ".pdf"
    elif suffix not in _READERS:
        suffix = next(
            (kind for kind, start in _STARTS.items() if re.match(start, data[:_SNIFFED_BYTES])), suffix
        )
    return _READERS.get(suffix, _image if suffix in IMAGES else _plain)(data, encoding)


def _plain(data: bytes, encoding: str | None) -> Iterator[Section]:
    unpadded = data.decode(encoding_of(data, encoding), "replace").rstrip("\0")  # as fixed-width exports are
    if "\0" in unpadded or _ENCODED_TEXT.match(data[:_SNIFFED_BYTES]):
        raise Unreadable("is not of a kind that can be read: save it as PDF, .docx, .xlsx, .eml or text")
    yield Section(_tidy(_decoded(data, encoding).rstrip("\0")))


def _image(data: bytes, _: str | None) -> Iterator[Section]:
    is_tiff = data.startswith((b"II", b"MM"))
    if not is_tiff or len(pages := page_numbers(tiff := Image.open(BytesIO(data)))) == 1:
        yield Section(data)
        return
    for number in pages:
        tiff.seek(number)
        tiff.save(page := BytesIO(), "TIFF", compression="tiff_lzw")
        yield Section(page.getvalue())


def _pdf(data: bytes, _: str | None) -> Iterator[Section]:
    from wholeturn.extract.pdf import pages

    return (Section(content, f"page {number}") for number, content in enumerate(pages(data), 1) if content)


def _docx(data: bytes, _: str | None) -> Iterator[Section]:
    from docx2python import docx2python

    with docx2python(_mended_docx(data)) as document:
        rows = (row for table in document.document for row in table)  # the header, body, footer and notes
        text = "\n".join("\n".join(row[0]) if len(row) == 1 else _table_row(row) for row in rows)
    yield Section(_tidy(re.sub(r'----media/[^\n]*?----|<a href="[^"]*">|</a>', "", text)))


def _mended_docx(data: bytes) -> BytesIO:
    with ZipFile(BytesIO(data)) as given, ZipFile(file := BytesIO(), "w") as mended:
        for name in given.namelist():
            xml = given.read(name) if name.endswith((".xml", ".rels")) else b""
            for pattern, replacement in _DOCX_MENDS.items():
                xml = re.sub(pattern, replacement, xml)
            mended.writestr(name, xml)
    return file


def _table_row(row: list[list[str]]) -> str:
    """A merged cell comes once for each column. A long one is given only once."""
    cells = [" ".join(" ".join(paragraphs).split()) for paragraphs in row]
    return " | ".join(
        "" if cell == left and len(cell) > 20 else cell for left, cell in pairwise(["", *cells])
    )


def _html(data: bytes, encoding: str | None) -> Iterator[Section]:
    declared = _HTML_CHARSET.search(data[:4096])
    encoding = _declared(declared[1].decode() if declared else None, encoding)
    yield Section(_html_text(_decoded(data, encoding)))


def _html_text(markup: str) -> str:
    from wholeturn.extract.html import visible_text

    return _tidy(visible_text(markup))


def _xlsx(data: bytes, _: str | None) -> Iterator[Section]:
    from wholeturn.extract.sheets import workbook_text

    yield Section(workbook_text(data))


def _eml(data: bytes, encoding: str | None) -> Iterator[Section]:
    # These are read as plain text, since Python's parsers fail on a malformed address or date.
    headers = email.headerregistry.HeaderRegistry()
    for name in _MAIL_HEADERS:
        headers.map_to_type(name, email.headerregistry.UnstructuredHeader)  # type: ignore[arg-type]
    policy = email.policy.default.clone(header_factory=headers)
    message = email.message_from_bytes(data.removeprefix(codecs.BOM_UTF8).lstrip(), policy=policy)
    if not message.keys():
        return _plain(data, encoding)
    return _mail_part(message, encoding)


def _mail_part(part: Any, encoding: str | None) -> Iterator[Section]:
    for header in _MAIL_HEADERS:
        if value := part[header]:
            yield Section(str(value), header, f"{header}: ")
    if not part.is_multipart():
        yield from _mail_content(part, encoding)
    elif part.get_content_subtype() == "alternative":  # the last is the fullest, unless it is empty
        forms = (each for each in part.get_payload()[::-1] if each.get_content_subtype() != "calendar")
        read = (list(_mail_part(each, encoding)) for each in forms)
        yield from next((found for found in read if any(each.content for each in found)), ())
    elif part.get_content_maintype() == "message" and part["Content-Transfer-Encoding"] == "base64":
        yield from _eml(base64.b64decode(part.get_payload(0).get_payload()), encoding)
    else:
        yield from chain.from_iterable(_mail_part(each, encoding) for each in part.get_payload())


def _mail_content(part: Any, encoding: str | None) -> Iterator[Section]:
    data, name, kind = part.get_payload(decode=True), part.get_filename(), part.get_content_type()
    encoding = _declared(part.get_content_charset(), encoding)
    if kind in ("text/plain", "text/html") and not name:
        text = _decoded(data, encoding)
        if part.get_param("delsp", "").lower() == "yes":  # a space ends each line that was broken to fit
            text = re.sub(" \r?\n", "", text)
        yield Section(_html_text(text) if kind == "text/html" else _tidy(text), "body")
    elif part.get_content_maintype() != "image":
        yield from _attachment(name or kind, data, encoding)
    elif part.is_attachment() or not part["Content-ID"]:  # other images are logos and the like
        yield _left_out(name or kind, "is an image: to have it read, save it as a file")


def _attachment(name: str, data: bytes, encoding: str | None) -> Iterator[Section]:
    try:
        found = list(sections(name, data, encoding))
    except Unreadable as error:  # such as a signature or a calendar
        found = [_left_out(name, str(error))]
    except Exception as error:  # the mail's answer may well stand in it
        raise Unreadable(f"has the attachment {name!r}, which {reason(error, encoding)}") from error
    yield Section("", heading=f"Attachment {name}:")
    yield from (replace(each, name=", ".join(filter(None, (name, each.name)))) for each in found)


def _left_out(name: str, why: str) -> Section:
    return Section("", heading=f"[{name} was not read.]", warning=f"The attachment {name!r} {why}.")


def _declared(charset: str | None, encoding: str | None) -> str | None:
    """The charset that a file declares. UTF-8 is tried anyway, so that claim leaves the option in force."""
    with suppress(LookupError):
        if charset and not codecs.lookup(charset).name.startswith(("utf-8", "utf-16")):
            return charset
    return encoding


def _tidy(text: str) -> str:
    return re.sub("\r\n?", "\n", text).strip()


_READERS: dict[str, Callable[[bytes, str | None], Iterator[Section]]] = {
    ".pdf": _pdf,
    ".docx": _docx,
    ".docm": _docx,
    ".html": _html,
    ".htm": _html,
    ".xhtml": _html,
    ".xlsx": _xlsx,
    ".xlsm": _xlsx,
    ".eml": _eml,
}
