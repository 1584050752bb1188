import io
import zipfile
from contextlib import closing
from email.message import EmailMessage

import docx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from fpdf import FPDF
from PIL import Image

from tests.extract.files import Read, pdf, read_path, scanned_pdf, word, workbook
from wholeturn.extract.documents import Unreadable, sections
from wholeturn.extract.reader import DocumentReader


def text_of(name, data):
    return "\n".join(each.heading + each.content for each in sections(name, data, None))


def mail(body, **options):
    message = EmailMessage()
    message["From"], message["Subject"] = "Zoë <zoe@example.org>", "Rechnung für Mai"
    message.set_content(body, **options)
    return message


@pytest.mark.parametrize(
    "options",
    [
        {"cte": "base64"},
        {"cte": "quoted-printable", "charset": "iso-8859-15"},
        {"cte": "8bit"},
        {"subtype": "html", "cte": "base64"},
    ],
)
def test_a_mail_is_decoded(options):
    assert text_of("a.eml", mail("Total: 1234.50 €", **options).as_bytes()) == (
        "From: Zoë <zoe@example.org>\nSubject: Rechnung für Mai\nTotal: 1234.50 €"
    )


def test_a_mail_with_no_suffix_is_decoded_and_markup_is_not_taken_for_text():
    assert text_of("1700000000.host", mail("Total: 1234.50", cte="base64").as_bytes()).endswith("1234.50")
    assert text_of("a.txt", b"Note: MIME-Version: is a header") == "Note: MIME-Version: is a header"
    with pytest.raises(Unreadable, match="save it as"):
        text_of("a.rtf", rb"{\rtf1 Zo\'eb}")


def test_a_mail_with_something_before_its_headers_never_reaches_the_model_undecoded():
    data = mail("Total: 1234.50", cte="base64").as_bytes()
    assert text_of("a.eml", b"\r\n" + data).endswith("1234.50")
    for name, start in (("a.mbox", b"From ann@x.no Mon Jan  1 00:00:00 2024\n"), ("a.emlx", b"120\n")):
        with pytest.raises(Unreadable, match="save it as"):
            text_of(name, start + data)


def test_a_mail_s_attachments_are_read_or_named():
    message = mail("See the invoice.")
    message.add_alternative("<p>See the <b>invoice</b>.</p>", subtype="html")
    message.add_attachment(pdf("Total 99"), "application", "pdf", filename="invoice.pdf")
    message.add_attachment(b"\0\1\2", "application", "octet-stream", filename="data.bin")
    found = list(sections("a.eml", message.as_bytes(), None))
    assert [(each.name, each.content) for each in found if each.content][2:] == [
        ("body", "See the invoice."),
        ("invoice.pdf, page 1", "Total 99"),
    ]
    assert "'data.bin' is not of a kind" in found[-1].warning


@pytest.mark.parametrize(
    ("name", "data", "text"),
    [
        ("a.pdf", pdf("Dear Sir", "", "Total 1,234.50"), "Dear Sir\nTotal 1,234.50"),
        ("misnamed.txt", pdf("Dear Sir"), "Dear Sir"),
        ("a.docx", word("Zoë & Co", [["Lamp", "20"]], header="Acme"), "Acme\nZoë & Co\nLamp | 20"),
        ("a.html", b"<style>p{}</style><script>x()</script><p>Zo&euml;<br>5&nbsp;km</p>", "Zoë\n5\xa0km"),
        ("a.htm", '<meta charset="iso-8859-1"><p>Zoë €</p>'.encode("cp1252"), "Zoë €"),
        ("a.html", b"<table><tr><td>Tall lamp<td><td>12<sup>50</sup></table>", "Tall lamp | | 12^50"),
        ("page", b"<!DOCTYPE html><dl><dt>Room 4<dd><s>100</s>80</dl>", "Room 4\n~~100~~80"),
        (
            "a.html",
            b"To<input value=Ann><input type=hidden value=9><input type=radio checked>Yes"
            b"<select><option>S<option selected>M</select>",
            "To Ann [x] Yes M",
        ),
        ("a.xlsx", workbook([["no", (7, "000")]]), "Sheet: Sheet1\nno | 007"),
        ("a.md", "één\r\ntwee".encode("utf-16"), "één\ntwee"),
    ],
    ids=lambda each: each if isinstance(each, str) and "." in each[-5:] else "",
)
def test_a_document_is_read_as_its_text(name, data, text):
    assert text_of(name, data).replace("\xa0", " ") == text.replace("\xa0", " ")


@pytest.mark.parametrize(
    ("kind", "body", "text"),
    [
        ("text/plain; charset=us-ascii", "Köln".encode(), "Köln"),
        ("text/plain; charset=gb2312", "喆".encode("gbk"), "喆"),
        ("text/plain; charset=unknown-8bit; format=flowed; delsp=yes", b"ORD-12 \r\n34", "ORD-1234"),
        (
            "multipart/alternative; boundary=b",
            b"--b\n\nHi\n--b\nContent-Type: text/html\n\n<p></p>\n--b--",
            "Hi",
        ),
        ("message/rfc822\nContent-Transfer-Encoding: base64", b"U3ViamVjdDogaW4KCkhp", "Subject: in\nHi"),
    ],
)
def test_a_mail_that_bends_the_standards_is_read(kind, body, text):
    assert (
        text_of("a.eml", f"To: all:;, <\nContent-Type: {kind}\n\n".encode() + body) == f"To: all:;, <\n{text}"
    )


def test_a_damaged_attachment_is_named():
    message = mail("See the invoice.")
    message.add_attachment(b"%PDF-", "application", "pdf", filename="invoice.pdf")
    with pytest.raises(Unreadable, match=r"'invoice.pdf', which is damaged"):
        text_of("a.eml", message.as_bytes())


def test_a_pdf_is_read_as_it_looks():
    document = FPDF()
    document.set_font("helvetica")
    document.add_page()
    # Bold is made by drawing twice, and a form's values are drawn after all its labels.
    for x, y, text in [(20, 20, "Bill 15"), (20.1, 20, "Bill 15"), (20, 30, "To"), (20, 40, "Sum")]:
        document.text(x, y, text)
    document.text(60, 30.5, "Ann")
    document.text(60, 40.5, "12.50")
    document.add_page()
    with document.rotation(90, 100, 200):
        document.text(100, 200, "Sideways 1234.50")
    assert text_of("a.pdf", bytes(document.output())) == "Bill 15\nTo | Ann\nSum | 12.50\nSideways 1234.50"


def test_what_was_typed_into_a_pdf_is_read():
    form = b"""%PDF-1.4
    1 0 obj<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[4 0 R]>>>>endobj
    2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj
    3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 200 200]/Annots[4 0 R 5 0 R]>>endobj
    4 0 obj<</Subtype/Widget/FT/Tx/T(name)/V(Ann Lee)/Rect[9 9 99 29]>>endobj
    5 0 obj<</Subtype/FreeText/Contents(Paid 12.50)/Rect[9 39 99 59]>>endobj
    trailer<</Root 1 0 R>>"""
    assert text_of("a.pdf", form) == "name: Ann Lee\nPaid 12.50"


def test_a_word_file_is_read_as_it_looks():
    document = docx.Document()
    paragraph = document.add_paragraph()
    for xml in (
        "<w:r {}><w:t>AB</w:t><w:noBreakHyphen/><w:t>12</w:t></w:r>",
        "<w:del {}><w:r><w:delText>deleted</w:delText></w:r></w:del>",
        "<w:moveFrom {}><w:r><w:t>moved</w:t></w:r></w:moveFrom>",
    ):
        paragraph._p.append(parse_xml(xml.format(nsdecls("w"))))
    paragraph.add_run("50").font.superscript = True
    paragraph.add_run("100").font.strike = True
    paragraph.add_run("7").font.hidden = True
    paragraph.add_run("80").font.strike = False
    table = document.add_table(2, 2)
    table.cell(0, 0).merge(table.cell(1, 0)).text = "Lamp"
    table.cell(0, 1).text, table.cell(1, 1).text = "5", "7\neach"
    document.save(file := io.BytesIO())
    assert text_of("a.docx", file.getvalue()) == "AB-12^50~~100~~80\nLamp | 5\nLamp | 7 each"


def test_an_encoding_leaves_the_utf_8_files_of_a_folder_alone(tmp_path):
    for encoding in ("cp1252", "utf-16", "utf-8"):
        (tmp_path / f"{encoding}.txt").write_text("Köln €", encoding)
    assert [item.text for item in read_path(tmp_path, encoding="cp1252")] == ["Köln €"] * 3


def test_scans_become_images_page_by_page():
    (page,) = sections("a.pdf", scanned_pdf(), None)
    assert page.name == "page 1" and max(Image.open(io.BytesIO(page.content)).size) >= 1650
    sheet = Image.new("L", (8, 8))
    sheet.save(fax := io.BytesIO(), "TIFF", save_all=True, append_images=[sheet])
    assert [type(each.content) for each in sections("a.TIF", fax.getvalue(), None)] == [bytes, bytes]


def test_a_folder_is_read_in_order_and_a_bad_file_costs_only_itself(tmp_path):
    (tmp_path / "sub").mkdir()
    files = {
        "a.pdf": b"%PDF\xe2\xe3",
        "b.docx": b"PK",
        "c.txt": "Köln".encode("cp1252"),
        "sub/d.txt": b"two\r\n",
    }
    for name, data in (
        files | dict.fromkeys([".DS_Store", "Thumbs.db", "~$b.docx", "out.csv"], b"x")
    ).items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    damaged, torn, encoded, good, loop = read_path(tmp_path, ignored={tmp_path / "out.csv"})
    assert "damaged" in damaged.error and "damaged" in torn.error and "--encoding" in encoded.error
    assert good == Read("sub/d.txt", "two") and (loop.id, bool(loop.error)) == ("sub/loop", True)


@pytest.mark.parametrize(
    ("limits", "cause"), [({"memory_bytes": 300 << 20}, "too large|memory"), ({"time_limit_s": 1}, "1 s")]
)
def test_a_vast_file_meets_a_limit_and_the_next_is_read(tmp_path, limits, cause):
    with (
        zipfile.ZipFile(io.BytesIO(word("x"))) as small,
        zipfile.ZipFile(tmp_path / "a.docx", "w", 8) as vast,
    ):
        for name in small.namelist():
            many = b"<w:body>" + b"<w:p/>" * 3_000_000
            vast.writestr(name, small.read(name).replace(b"<w:body>", many))
    (tmp_path / "b.txt").write_text("fine")
    with closing(DocumentReader(None, **limits)) as reader:
        with pytest.raises(Unreadable, match=cause):
            reader.read(tmp_path / "a.docx")
        assert reader.read(tmp_path / "b.txt")[0].content == "fine"
