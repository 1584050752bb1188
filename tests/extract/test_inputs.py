import pytest

from wholeturn.core.errors import SetupError
from wholeturn.extract.inputs import Inputs, Item

CLEAN = 'id,text\n1,Zoë; 5 km\n2,"two\nlines, ""quoted"""\n'
ITEMS = [Item("1", "Zoë; 5 km"), Item("2", 'two\nlines, "quoted"')]


def read(tmp_path, content, name="in.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(Inputs(tmp_path / name, **options))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        'id;text\n1;"Zoë; 5 km"\n2;"two\nlines, ""quoted"""\n',
        'id\ttext\n1\tZoë; 5 km\n2\t"two\nlines, ""quoted"""\n',
        'sep=|\nid|text\n1|Zoë; 5 km\n2|"two\nlines, ""quoted"""\n',
        '\n,\nid,text\n\n1,Zoë; 5 km\n,\n  \n2,"two\nlines, ""quoted"""\n,\n\n',
        "Orders, May\n\n" + CLEAN,
        ' ID , "Text",,\n 1 , "Zoë; 5 km",,\n2, "two\nlines, ""quoted""",,\n',
        'text,note,id\nZoë; 5 km,x,1\n"two\nlines, ""quoted""",,2\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == ITEMS


def test_another_encoding_is_named_as_the_cause_and_can_be_given(tmp_path):
    first, second = read(tmp_path, CLEAN.encode("cp1252"))
    assert "--encoding" in first.error and second == ITEMS[1]
    assert read(tmp_path, CLEAN.encode("cp1252"), encoding="cp1252") == ITEMS


@pytest.mark.parametrize("broken", ['2,"never closed', "2,a,b", "2,", "2", '2,"a"b', "2,\0"])
@pytest.mark.parametrize("after", ["3,three\n4,four\n", '3,"three"\n4,"four"\n'])
def test_a_broken_row_costs_only_itself(tmp_path, broken, after):
    one, two, *rest = read(tmp_path, f"id,text\n1,one\n{broken}\n{after}")
    assert [one, *rest] == [Item("1", "one"), Item("3", "three"), Item("4", "four")]
    assert two.id == "2" and two.error.startswith("Line 3 ")


def test_one_column_keeps_its_commas_and_rows_are_counted_without_empty_ones(tmp_path):
    assert read(tmp_path, 'review\ngood, cheap\n\n"bad; late"\n') == [
        Item(1, "good, cheap"),
        Item(2, "bad; late"),
    ]


def test_a_first_line_that_may_be_no_header_is_pointed_out(tmp_path):
    (tmp_path / "in.txt").write_text("Ann is here\nBob is not\n")
    inputs = Inputs(tmp_path / "in.txt")
    assert list(inputs) == [Item(1, "Bob is not")] and "['Ann is here']" in inputs.notes.pop()


def test_several_columns_go_with_their_names(tmp_path):
    table = "sku,title,body,price\nA,Kettle,,9\n"
    assert read(tmp_path, table, id_column="SKU") == [Item("A", "title: Kettle\nprice: 9")]
    assert read(tmp_path, table, columns=["price", "title"]) == [Item(1, "price: 9\ntitle: Kettle")]


def test_json_lines(tmp_path):
    lines = [
        '\ufeff{"id": 123456789012345678, "text": "a\u2028b"}',
        "",
        '{"id": 2, "te',
        '"bare"',
        "[1]",
        '{"n": [1]}',
    ]
    good, torn, bare, listed, other = read(tmp_path, "\r\n".join(lines), "in.jsonl")
    assert [good, bare, other] == [Item(123456789012345678, "a\u2028b"), Item(3, "bare"), Item(5, "[1]")]
    assert torn.error.startswith("Line 3 is not valid JSON") and listed.error.startswith("Line 5 is neither")


def test_a_folder(tmp_path):
    (tmp_path / "sub").mkdir()
    files = {
        "b.txt": b"two\r\n",
        "sub/a.PNG": b"...",
        "a.md": "één".encode("utf-16"),
        "c.pdf": b"%PDF\xe2\xe3",
    }
    for name, data in (files | {".DS_Store": b"x", "Thumbs.db": b"x", "out.jsonl": b"x"}).items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    items = list(Inputs(tmp_path, ignored={tmp_path / "out.jsonl"}))
    assert [item for item in items if not item.error] == [
        Item("a.md", "één"),
        Item("b.txt", "two"),
        Item("sub/a.PNG", tmp_path / "sub/a.PNG"),
    ]
    assert [item.id for item in items if item.error] == ["c.pdf", "sub/loop"]


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ("a,b\n1,2\n", {"columns": ["body"]}, "no column 'body'"),
        ("text,text\n1,2\n", {}, "two columns named 'text'"),
        ("PK", {"name": "in.xlsx"}, "Save a spreadsheet as CSV"),
        ("Größe,text\n".encode("cp1252"), {}, "--encoding"),
        (CLEAN, {"encoding": "no-such"}, "unknown encoding"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(tmp_path, content, options, words):
    with pytest.raises(SetupError, match=words):
        read(tmp_path, content, **options)


@pytest.mark.parametrize(
    "title", ["", "Orders\n\n", "Orders,,\n,,\n", "# Source: the shop, Oslo\n# Rows: 2\n"]
)
@pytest.mark.parametrize("separator", ",;")
def test_the_header_is_found_whatever_its_names_and_the_values_below_it(tmp_path, title, separator):
    table = title + "sku,kind,state\nA,photo,OR\nB,text,UT\nC,photo,ID\n"
    (tmp_path / "in.csv").write_text(table.replace(",", separator))
    inputs = Inputs(tmp_path / "in.csv")
    items = list(inputs)
    assert len(items) == 3 and items[1] == Item(2, "sku: B\nkind: text\nstate: UT")
    assert any("above it is skipped" in note for note in inputs.notes) == bool(title)


@pytest.mark.parametrize("texts", [["good, cheap", "bad, late"], ["1,200 sold", "3,400 left"]])
def test_the_header_of_one_column_is_no_title(tmp_path, texts):
    assert [item.content for item in read(tmp_path, "\n\n".join(["review", *texts]))] == texts


def test_scans_are_images_and_a_pdf_is_not_text_in_another_encoding(tmp_path):
    (tmp_path / "a.TIF").write_bytes(b"II*\0")
    (tmp_path / "b.pdf").write_bytes(b"%PDF\xe2\xe3")
    scan, pdf = Inputs(tmp_path, encoding="cp1252")
    assert scan == Item("a.TIF", tmp_path / "a.TIF") and "neither plain text nor" in pdf.error


def test_a_short_row_is_read_and_pointed_out(tmp_path):
    (tmp_path / "in.csv").write_text("id,text,note\n1,one,x\n2,two\n3,three\n")
    inputs = Inputs(tmp_path / "in.csv")
    assert [item.content for item in inputs] == ["one", "two", "three"]
    assert [note[:33] for note in inputs.notes] == ["Line 3 is the first with fewer ce"]


def test_nan_is_an_empty_cell(tmp_path):
    lines = '{"id": NaN, "text": "one"}\n\ufeff{"id": 2, "text": NaN}\n'
    assert read(tmp_path, lines, "in.jsonl") == [Item(None, "one"), Item(2, error="Line 2 has no text")]
