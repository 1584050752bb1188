import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.extract.files import Read, read
from wholeturn.core.errors import SetupError
from wholeturn.extract.inputs import Inputs
from wholeturn.extract.layout import TableOptions

CLEAN = 'id,text\n1,Zoë; 5 km\n2,"two\nlines, ""quoted"""\n'
ITEMS = [Read("1", "Zoë; 5 km"), Read("2", 'two\nlines, "quoted"')]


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
        'text,id\nZoë; 5 km,1\n"two\nlines, ""quoted""",2\n',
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
    assert [one, *rest] == [Read("1", "one"), Read("3", "three"), Read("4", "four")]
    assert two.id == "2" and two.error.startswith("Line 3 ")


def test_one_column_keeps_its_commas_and_rows_are_counted_without_empty_ones(tmp_path):
    assert read(tmp_path, 'review\ngood, cheap\n\n"bad; late"\n') == [
        Read(1, "good, cheap"),
        Read(2, "bad; late"),
    ]


def test_a_first_line_that_may_be_no_header_is_pointed_out(tmp_path):
    table = TableOptions()
    assert read(tmp_path, "Ann is here\nBob is not\n", table=table) == [Read(1, "Bob is not")]
    assert "['Ann is here']" in next(iter(table.notes))


@pytest.mark.parametrize(
    ("table", "first"),
    [
        ("Ann,34\nBob,51\n", "column 1: Ann\ncolumn 2: 34"),
        ("A-1001,Lamp\nA-1002,Desk\n", "column 1: A-1001\ncolumn 2: Lamp"),
        ("Ann,ann@x.no\nBob,bob@y.it\n", "column 1: Ann\ncolumn 2: ann@x.no"),
        ("Ann lives in Oslo.\nBob moved away, sadly.\n", "Ann lives in Oslo."),
    ],
)
def test_a_table_with_no_header_does_not_lose_its_first_record(tmp_path, table, first):
    with pytest.raises(SetupError, match=r"line 1 may be a record.*--header-line 0"):
        read(tmp_path, table)
    items = read(tmp_path, table, table=TableOptions(header_line=0))
    assert len(items) == 2 and items[0] == Read(1, first)
    assert len(read(tmp_path, table, table=TableOptions(header_line=1))) == 1


def test_nor_does_one_of_plain_words_whose_first_label_recurs(tmp_path):
    with pytest.raises(SetupError, match="line 1 may be a record"):
        read(tmp_path, "Lovely lamp,good\nIt broke,bad\nWorks well,good\n")
    assert len(read(tmp_path, "review,label\nIt broke,bad\nreview,label\nWorks well,good\n")) == 2


@pytest.mark.parametrize("header", ["firm,2023,2024", "firm,2024-01-31,2024-02-29", "0,1,2"])
def test_years_dates_and_indexes_may_head_columns(tmp_path, header):
    assert len(read(tmp_path, f"{header}\nAcme,10,12\nBolt,7,9\n")) == 2


@pytest.mark.parametrize("text", ["Dear Sir,\n\nThank you, again.\nAnn", "Dear Sir\nHello", "a; b\nc; d"])
def test_a_text_file_is_a_document_unless_it_is_plainly_a_table(tmp_path, text):
    assert read(tmp_path, text, "letter.txt") == [Read("letter.txt", text)]
    assert read(tmp_path, "sku\tprice\nA\t9\n", "in.txt") == [Read(1, "sku: A\nprice: 9")]
    assert read(tmp_path, "review\ngood\n", "in.txt", columns=["review"]) == [Read(1, "good")]


def test_every_column_but_the_id_goes_with_its_name(tmp_path):
    assert read(tmp_path, "id,from,subject,text\n7,Ann,Hi,Lunch?\n") == [
        Read("7", "from: Ann\nsubject: Hi\ntext: Lunch?")
    ]
    table = "sku,title,body,price\nA,Kettle,,9\n"
    assert read(tmp_path, table, id_column="SKU") == [Read("A", "title: Kettle\nprice: 9")]
    assert read(tmp_path, table, columns=["price", "title"]) == [Read(1, "price: 9\ntitle: Kettle")]


ORDERS = "a1,Kettle,10.50\na2,Lamp,20.00\na3,Desk,1000.00\n"


@pytest.mark.parametrize(
    ("above", "below", "price"),
    [
        ("", "Total,,1030.50\n", "price"),
        ("", ",Grand total:,1030.50\n", "price"),
        ("", '\nSumme (3),,"1,030.50"\n', "price"),
        ("", ",,1030.5\n", "price"),
        ("", "Subtotal,,1030.50\nTotal,,1030.50\n\nSource: the shop,,\n", "price"),
        ("", "Total,,99\n", "price"),
        ("", "Total,3 items,\n", "price"),
        ("", "All,,1030.50\n", "price"),
        ("", ",Subtotal,1030.50\n,VAT 19%,195.80\n,To pay,1226.30\n\nPrinted by:,Ann,\n", "price"),
        ("", ",Average,343.50\n,Max,1000\n(3 rows)\n", "price"),
        ("", "id,item,price\n", "price"),
        ("--,----,-----\nID,Item,Price\n", "Σ,,1030.50\n", "price"),
        (",,EUR\n", "", "price (EUR)"),
        (",,$\n", "", "price ($)"),
        ("-,-,[kg]\n", "", "price (kg)"),
    ],
)
def test_totals_units_and_notes_are_no_records(tmp_path, above, below, price):
    table = TableOptions()
    items = read(tmp_path, f"id,item,price\n{above}{ORDERS}{below}", table=table)
    assert [item.id for item in items] == ["a1", "a2", "a3"] and table.notes
    assert items[0].text == f"item: Kettle\n{price}: 10.50"


def test_the_totals_of_groups_are_no_records(tmp_path):
    table = "region,item,n\nEast,a,5\nEast Total,,5\nWest,b,2\nWest,c,4\nWest Total,,6\nGrand Total,,11\n"
    assert [item.text[-1] for item in read(tmp_path, table)] == ["5", "2", "4"]


@pytest.mark.parametrize("second", ["name,city\nAnn,Oslo\n", "city,mayor,people\nOslo,Ann,700\n"])
def test_a_second_table_is_not_read_under_the_first_one_s_header(tmp_path, second):
    with pytest.raises(SetupError, match="line 5 may be the header of another table"):
        read(tmp_path, f"no,item,price\n1,Lamp,5\n2,Desk,7\n\n{second}")


@pytest.mark.parametrize(
    ("header", "rows", "first"),
    [
        ("id,price,\n,net,gross", "1,10,12\n2,20,24", "price net: 10\nprice gross: 12"),
        (",price,\nid,net,gross", "1,10,12\n2,20,24", "price net: 10\nprice gross: 12"),
        (",price,price\n,net,gross\nid,,", "1,10,12\n2,20,24", "price net: 10\nprice gross: 12"),
        ("id,sales,\n,2023,2024", "1,10,12\n2,20,24", "sales 2023: 10\nsales 2024: 12"),
        ("id,area,pulse\nunit,m2,bpm", "1,10,12\n2,20,24", "area (m2): 10\npulse bpm: 12"),
        (
            "Who,Home,\n,Road,Place",
            "Ann,Main St,Oslo\nBo,High St,Rome",
            "Who: Ann\nHome Road: Main St\nHome Place: Oslo",
        ),
        (
            "name,phone,phone",
            "Ann,555 1234,555 9876\nBo,555 1111,",
            "name: Ann\nphone: 555 1234\nphone (2): 555 9876",
        ),
    ],
)
def test_each_column_gets_one_name_of_its_own(tmp_path, header, rows, first):
    one, _ = read(tmp_path, f"{header}\n{rows}\n")
    assert (str(one.id), one.text) == ("1", first)


@pytest.mark.parametrize(
    "table",
    [
        "Konto;DE89 3704\nSaldo;1.200,00 EUR\n\nno;note;n\nA;one, two, three;5\nB;x;7\n",
        "Reviews\n\nno;note;n\nA;one, two, three;5\nB;four, five, six, seven;7\n",
        'Orders,,14.03.2025\nno,note,n\nA,"one, two, three",5\nB,x,7\n',
        'Report\nno, note, n\nA, "one, two, three", 5\nB, "x\ny", 7\n',
    ],
)
def test_titles_do_not_decide_the_separator_or_the_header(tmp_path, table):
    first, _ = read(tmp_path, table)
    assert first == Read(1, "no: A\nnote: one, two, three\nn: 5")


def test_a_cell_of_a_tsv_file_may_begin_with_a_quote(tmp_path):
    assert read(tmp_path, 'id\ttext\n1\t"Hi" she said\n', "in.tsv") == [Read("1", '"Hi" she said')]


@pytest.mark.parametrize(
    ("table", "line"),
    [
        ("item,price\nLamp,5\nDesk,7\nBed,9\nTotal,99\n", 5),
        ("item,price\nLamp,50\nDesk,7\nBed,9\nYhteensä,66\n", 5),
        (f"id,item,price\n{ORDERS}Yhteensä,,1030.50\n", 5),
        ("Kunde,Ort\nCustomer,City\nAnn,Oslo\nBob,Rome\nCy,Bern\n", 2),
        ("name,mail\nWho,How to reach\nAnn,a@x.no\nBob,b@x.it\nCy,c@x.ch\n", 2),
        (f"id,item,price\nNummer,Artikel,Preis\n{ORDERS}", 2),
        ("Name,Farbe\nName,Colour\nAnn,red\nBob,blue\nCy,red\n", 2),
        ("Q1,Q2\nWhat did you like?,What not?\nThe staff,The seats\nThe food,Nothing\nAll,Music\n", 2),
        ("name,role\nrequired,optional\nAnn,cook\nBob,nurse\nCy,pilot\n", 2),
        ("Reviews of May\nreview\nGood\nBad\nFine\n", 2),
        ("review\nGood\nBad\nFine\nSource: the shop\n", 5),
    ],
)
def test_a_row_that_may_be_no_record_stops_the_run_until_the_user_says(tmp_path, table, line):
    with pytest.raises(SetupError, match=f"line {line} may be.*--skip-line {line}"):
        read(tmp_path, table)
    assert len(read(tmp_path, table, table=TableOptions(skip_lines=[line]))) == 3
    assert len(read(tmp_path, table, table=TableOptions(keep_lines=[line]))) == 4


@pytest.mark.parametrize(
    "table",
    [
        "id,text\n1,Paid\n2,Unpaid\n3,Total is 12.50\n",
        "no,text\n1,Paid\n2,Unpaid\n3,Total\n",
        "film,stars\nAlien,1\nTotal Recall,5\nJaws,2\n",
        "firm,country,staff\nShell,UK,10\nTotal,France,20\nEni,Italy,5\n",
        "id,name,fee\na1,Ann,waived\na2,Bob,5\na3,Cy,7\n",
        "name,code\nAnn,none yet\nBob,A12\nCy,B7\n",
        "rating,votes\nGood,5\nAverage,3\nPoor,1\n",
        "review,shop\nGood,Acme\nBad,Bolt\nAverage,\n",
        "Reviews of May\n\nreview\nGood, cheap\nBad\nFine\n",
        "name,n\nAnn,100\nBob,200\nCy,300\n",
        "name,city,note\nAnn,,\nBob,Rome,\n\nCy Lee,,\n",
        "a,b,c\n1,1,1\n2,2,2\n3,3,3\n",
        "text,label\n#happy day,\nNote the date,\n* Fine,\n",
        "review\nGreat product\nBad\n#fine\n",
        "review\n\nGood\n\nBad\n\n# 1 in town\n",
        "name,email\nAnn,no email\nBob,b@x.no\nCy,c@x.no\n",
        "question,answer\nWhat is the question?,The answer is 42.\nWho?,Me.\nWhy?,Because.\n",
        "type\nquestion\npraise\nfeedback\n",
        "subject,type\nFeedback,question\nMy order,praise\nQuestion,feedback\n",
        "name,vip\nAnn,VIP\nBob,\nCy,VIP\n",
    ],
)
def test_a_record_that_only_looks_like_a_total_or_a_header_is_read(tmp_path, table):
    assert len(read(tmp_path, table)) == 3


def test_a_second_header_in_any_language_is_told_by_the_values_below_it(tmp_path):
    rows = "NO,kirja\nIT,lamppu\nCH,kirja\n" * 3
    with pytest.raises(SetupError, match="line 2 may be a second header"):
        read(tmp_path, f"Maa,Tuote\nRiik,Toode\n{rows}")
    assert len(read(tmp_path, f"Maa,Tuote\nSE,kello\n{rows}")) == 10


@pytest.mark.parametrize(
    ("table", "footer"),
    [
        ("review\nGood, cheap\nBad\n", "\nSource: the shop\n* Translated.\n"),
        ("Reviews, May\n\nreview\nGood, cheap\nBad\n", "\nExported on 1 May by Ann\n"),
        ("id,text\n1,Good\n2,Bad\n", "Prepared by Ann\n"),
        ("id,text\n1,Good\n2,Bad\n", "Count,2\n"),
        ("name,n\nAnn,5\nBob,9\n", "\n" + "A footnote of some length.\n" * 12),
        ("name,city,n\nAnn,Oslo,5\nBob,Rome,9\n", "\nSource: the census, table 12\nExported,2024-05-01\n"),
        ("day;shop;sum\n01.05.2024;Acme;-12,50\n02.05.2024;Bolt;7,00\n", "\nAlter Kontostand;47,06 EUR\n"),
    ],
)
def test_notes_under_a_table_are_no_records(tmp_path, table, footer):
    options = TableOptions()
    items = read(tmp_path, table + footer, table=options)
    assert len(items) == 2 and items == read(tmp_path, table)
    assert any("skipped" in note and "above it" not in note for note in options.notes)


def test_an_id_that_an_export_has_wrapped_for_excel_is_read_as_it_is_shown(tmp_path):
    assert read(tmp_path, 'id,text\n="007",=1+1\n') == [Read("007", "=1+1")]


RECORDS = [{"id": "007", "name": "Zoë", "km": 5}, {"id": "008", "name": "Bo", "km": 7}]
NAMED = [Read("007", "name: Zoë\nkm: 5"), Read("008", "name: Bo\nkm: 7")]


@pytest.mark.parametrize(
    "document",
    [
        RECORDS,
        {"count": 2, "results": RECORDS},
        {"data": {"rows": RECORDS}},
        {"took": 1, "hits": {"total": 2, "hits": RECORDS}},
        {"data": RECORDS, "links": [{"rel": "next"}]},
        {"range": "A1:C4", "values": [["Runs"], ["id", "name", "km"], ["007", "Zoë", 5], ["008", "Bo", 7]]},
        {"columns": ["name", "km"], "index": ["007", "008"], "data": [["Zoë", 5], ["Bo", 7]]},
        [list(RECORDS[0]), *(list(each.values()) for each in RECORDS)],
        {"columns": list(RECORDS[0]), "index": [0, 1], "data": [list(each.values()) for each in RECORDS]},
        {key: [each[key] for each in RECORDS] for key in RECORDS[0]},
        {key: {str(n): each[key] for n, each in enumerate(RECORDS)} for key in RECORDS[0]},
        {each["id"]: {"name": each["name"], "km": each["km"]} for each in RECORDS},
    ],
)
def test_json_reads_the_same_in_the_shapes_that_programs_give_it(tmp_path, document):
    assert read(tmp_path, json.dumps(document, indent=2).encode("utf-16"), "in.json") == NAMED


def test_one_record_is_not_taken_for_the_list_that_it_holds(tmp_path):
    order = '{"id": 5, "to": "Ann", "items": [{"n": 1}]}'
    assert read(tmp_path, order, "in.json") == [Read(5, 'to: Ann\nitems: [{"n": 1}]')]


def test_json_lines_by_another_name_and_parquet(tmp_path):
    assert read(tmp_path, "\n".join(map(json.dumps, RECORDS)), "in.json") == NAMED
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "made.parquet")
    assert read(tmp_path, (tmp_path / "made.parquet").read_bytes(), "in.parquet") == NAMED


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
    assert [good, bare, other] == [Read(123456789012345678, "a\u2028b"), Read(3, "bare"), Read(5, "[1]")]
    assert torn.error.startswith("Line 3 is not valid JSON") and listed.error.startswith("Line 5 is neither")


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ("a,b\n1,2\n", {"columns": ["body"]}, "no column 'body'"),
        ("id,id\n1,2\n", {}, "two columns named 'id'"),
        ("<table>", {"name": "in.xls"}, "as .xlsx"),
        ("PK", {"name": "in.xlsx"}, "not a zip file"),
        ('{"a": [{"x": 1}], "b": [{"x": 2}]}', {"name": "in.json"}, "any of"),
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
    options = TableOptions()
    items = read(tmp_path, table.replace(",", separator), table=options)
    assert len(items) == 3 and items[1] == Read(2, "sku: B\nkind: text\nstate: UT")
    assert any("above it is skipped" in note for note in options.notes) == bool(title)


@pytest.mark.parametrize("texts", [["good, cheap", "bad, late"], ["1,200 sold", "3,400 left"]])
def test_the_header_of_one_column_is_no_title(tmp_path, texts):
    assert [item.text for item in read(tmp_path, "\n\n".join(["review", *texts]))] == texts


def test_a_short_row_is_read_and_pointed_out(tmp_path):
    (tmp_path / "in.csv").write_text("id,text,note\n1,one,x\n2,two\n3,three\n")
    inputs = Inputs(tmp_path / "in.csv")
    assert [item.text for item in inputs] == ["text: one\nnote: x", "text: two", "text: three"]
    assert [note[:33] for note in inputs.table.notes] == ["Line 3 is the first with fewer ce"]


def test_nan_is_an_empty_cell(tmp_path):
    lines = '{"id": NaN, "text": "one"}\n\ufeff{"id": 2, "text": NaN}\n'
    assert read(tmp_path, lines, "in.jsonl") == [Read(None, "one"), Read(2, error="Line 2 has no text")]
