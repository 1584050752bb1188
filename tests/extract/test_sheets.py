import io
from datetime import date, datetime, time

import openpyxl
import pytest

from tests.extract.files import Read, read, workbook
from wholeturn.core.errors import SetupError
from wholeturn.extract.sheets import shown

HEADER = ["id", "item", "price"]
ROWS = [[(7, "000"), "Kettle", (1234.5, "#,##0.00")], ["008", "Lamp", (20, "0.00")]]
ITEMS = [Read("007", "item: Kettle\nprice: 1234.50"), Read("008", "item: Lamp\nprice: 20.00")]


@pytest.mark.parametrize(
    "content",
    [
        workbook([HEADER, *ROWS]),
        workbook([HEADER, *ROWS], at=(3, 2)),
        workbook([["Orders, May"], [], ["Printed:", date(2025, 5, 1)], HEADER, [], *ROWS]),
        workbook([HEADER, *ROWS, ["Total", None, 1254.5], [], ["Source: the shop"]]),
        workbook([["Read me first"]], [], [["code", "means"], ["a", "b"]], [HEADER, *ROWS]),
        workbook([HEADER, ROWS[0], ["Lighting"], ROWS[1]], bold=[1, 3]),
    ],
    ids=["clean", "margins", "titles", "footer", "other sheets", "headings"],
)
def test_a_workbook_reads_the_same_however_it_was_laid_out(tmp_path, content):
    assert read(tmp_path, content, "in.xlsx") == ITEMS


@pytest.mark.parametrize(
    ("value", "form", "text"),
    [
        (7, "General", "7"),
        (0.1 + 0.2, "General", "0.3"),
        (123456789012345, "0.00E+00", "123456789012345"),
        (5551234, "000\\-0000", "555-1234"),
        (42, '"INV-"0000', "INV-0042"),
        (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
        (612345678, '0#" "##" "##" "##" "##', "06 12 34 56 78"),
        (2.5, 'General" kg"', "2.5 kg"),
        (datetime(2025, 4, 1), "mmm-yy", "2025-04"),
        (0.125, "0.0%", "12.5%"),
        (-1234.5, "#,##0.00 [$€-407];[Red](#,##0.00)", "-1234.50 €"),
        (2.675, "0.00", "2.68"),
        (1234567, "#,##0,", "1234567"),
        (datetime(2025, 4, 3), "mm-dd-yy", "2025-04-03"),
        (datetime(2025, 4, 3, 9, 30), "d/m/yy h:mm", "2025-04-03 09:30:00"),
        (time(9, 30), "h:mm", "09:30:00"),
        (True, "General", "TRUE"),
    ],
)
def test_a_cell_is_read_as_it_is_shown_and_has_one_reading(value, form, text):
    assert shown(value, form) == text


def test_formats_that_are_built_into_excel(tmp_path):
    content = workbook([["id", "text"], ["accounting", (1234.5, 44)], ["Japanese", (45730, 31)]])
    assert [item.text for item in read(tmp_path, content, "in.xlsx")] == ["$1234.50", "2025-03-14"]


def test_a_bold_second_row_is_a_part_of_the_header(tmp_path):
    content = workbook([["Who", "Home"], ["Kuka", "Koti"], ["Ann", "Oslo", "moved"]], bold=[1, 2])
    assert read(tmp_path, content, "in.xlsx") == [Read(1, "Who Kuka: Ann\nHome Koti: Oslo\ncolumn 3: moved")]


def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path):
    content = workbook([["id", "firm", "item"], ["a", "Acme", "Lamp"], ["b", None, "Desk"]], merged="B2:B3")
    assert read(tmp_path, content, "in.xlsx")[1] == Read("b", "firm: Acme\nitem: Desk")


def test_among_several_tables_the_user_chooses(tmp_path):
    content = workbook([HEADER, ["x", "y", "z"]], [HEADER, *ROWS])
    with pytest.raises(SetupError, match=r"Sheet1.*Sheet2.*--sheet"):
        read(tmp_path, content, "in.xlsx")
    assert read(tmp_path, content, "in.xlsx", sheet="Sheet2") == ITEMS


def test_a_formula_that_was_never_computed_is_not_an_empty_cell(tmp_path):
    book = openpyxl.Workbook()
    for row in (HEADER, ["a1", "Lamp", "=2*3"], ["a2", "Desk", None]):
        book.active.append(row)
    book.save(file := io.BytesIO())
    formula, empty = read(tmp_path, file.getvalue(), "in.xlsx")
    assert "Line 2 has a formula" in formula.error and empty == Read("a2", "item: Desk")
    formula, zero = read(tmp_path, workbook([HEADER, ["a1", "Lamp", "=2*3"], ["a2", "Desk", 0]]), "in.xlsx")
    assert "Line 2 has a formula" in formula.error and zero == Read("a2", "item: Desk\nprice: 0")
