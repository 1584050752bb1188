"""A PDF's pages as text, or as images where they are scans. PDFium is the library that Chrome reads with."""

import ctypes
import re
from collections.abc import Callable, Iterator
from io import BytesIO
from typing import Any

import pypdfium2
from pypdfium2 import raw

_SCAN_PIXELS = 1650  # on the long side: 150 to the inch on a letter page
_STAMP_CHARS = 200  # a scanner may add this much text to a page that is an image
_LABEL_CHARS = 40  # a longer line is running text, which may have another column beside it
_SAME_LINE_POINTS = 3


def pages(data: bytes) -> Iterator[str | bytes]:
    with pypdfium2.PdfDocument(data) as document:
        document.init_forms()
        for page in document:
            characters = page.get_textpage()
            text = "\n".join([*_lines(characters), *_typed_in(page)]).strip()
            yield _image(page) if _is_scan(page, characters, text) else text
            page.close()


def _lines(characters: Any) -> Iterator[str]:
    """In the order in which they were drawn, which keeps columns of prose apart.

    Short lines at one height are joined, since a form's labels and its values are often drawn separately.
    """
    lines: list[list[tuple[float, str]]] = []
    by_height: dict[int, list[tuple[float, str]]] = {}
    for found in re.finditer(r"\S[^\r\n]*", characters.get_text_range()):
        index = raw.FPDFText_GetCharIndexFromTextIndex(characters, found.start())
        x, y = ctypes.c_double(), ctypes.c_double()
        raw.FPDFText_GetCharOrigin(characters, index, x, y)
        line = [(x.value, found[0].strip().replace("\ufffe", "-"))]  # PDFium's mark for a line's last hyphen
        if len(found[0]) <= _LABEL_CHARS and not raw.FPDFText_GetCharAngle(characters, index):
            height = round(y.value)
            near = range(height - _SAME_LINE_POINTS, height + _SAME_LINE_POINTS + 1)
            if beside := next(filter(None, map(by_height.get, near)), None):
                beside += line
                continue
            by_height[height] = line
        lines.append(line)
    return (" | ".join(text for _, text in sorted(line)) for line in lines)


def _typed_in(page: Any) -> Iterator[str]:
    """What was typed into a form's fields, or onto the page. It is not among the page's own text."""
    for number in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, number)
        field = page.formenv, annotation
        if raw.FPDFAnnot_GetSubtype(annotation) == raw.FPDF_ANNOT_FREETEXT:
            yield _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
        elif page.formenv and (value := _string(raw.FPDFAnnot_GetFormFieldValue, *field)):
            label = _string(raw.FPDFAnnot_GetFormFieldAlternateName, *field)
            yield f"{label or _string(raw.FPDFAnnot_GetFormFieldName, *field)}: {value}"
        raw.FPDFPage_CloseAnnot(annotation)


def _string(get: Callable[..., int], *arguments: Any) -> str:
    """PDFium gives a string's size when it is asked with no buffer."""
    size = get(*arguments, None, 0)
    get(*arguments, buffer := (ctypes.c_ushort * (size // 2))(), size)
    return bytes(buffer).decode("utf-16-le", "replace").rstrip("\0")


def _is_scan(page: Any, characters: Any, text: str) -> bool:
    """Whether only an image of the page would show what it says."""
    count = characters.count_chars()
    if sum(raw.FPDFText_HasUnicodeMapError(characters, at) == 1 for at in range(count)) > count / 4:
        return True  # its font does not say which characters its glyphs are
    if len(text) >= _STAMP_CHARS:
        return False
    boxes = (image.get_bounds() for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
    covered = float(area / page.get_width() / page.get_height())
    if text:
        return covered > 0.5
    # A logo alone does not count, and letters that are drawn as curves do.
    return covered > 0.1 or sum(1 for _ in page.get_objects([raw.FPDF_PAGEOBJ_PATH])) > 100


def _image(page: Any) -> bytes:
    image = page.render(_SCAN_PIXELS / max(page.get_size())).to_pil()
    image.convert("RGB").save(file := BytesIO(), "JPEG", quality=90)
    return file.getvalue()
