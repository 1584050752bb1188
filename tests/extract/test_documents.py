import io
import zipfile
from contextlib import closing
from email.message import EmailMessage

import pytest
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
        ("a.xlsx", workbook([["no", (7, "000")]]), "Sheet: Sheet1\nno | 007"),
        ("a.md", "één\r\ntwee".encode("utf-16"), "één\ntwee"),
    ],
    ids=lambda each: each if isinstance(each, str) and "." in each[-5:] else "",
)
def test_a_document_is_read_as_its_text(name, data, text):
    assert text_of(name, data).replace("\xa0", " ") == text.replace("\xa0", " ")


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
