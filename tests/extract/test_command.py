import csv
import io
import json
import shutil
import signal
import sys
from pathlib import Path

import pytest
from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from tests.api.fake import FakeService
from tests.extract.files import pdf, scanned_pdf
from tests.support.commands import running
from tests.support.echo import SCHEMA, echo_service
from tests.support.models import smolvlm
from tests.support.scripted import Script, scripted_service
from tests.support.server import serving
from wholeturn.api import HttpOptions
from wholeturn.cli import main
from wholeturn.core.errors import ValueConflict
from wholeturn.core.events import Failed
from wholeturn.extract import running as extracting
from wholeturn.extract.rows import Outcome, SheetRows, TooLongForCell
from wholeturn.library import Result, asking

OUTPUTS = ["out.jsonl", "out.csv", "out.xlsx"]
TEXTS = ["plain", "=1+1", 'a "quote", and Zoë', "-5"]


@pytest.fixture(scope="module")
def service():
    return echo_service()


@pytest.fixture(scope="module")
def url(service):
    with serving(service, HttpOptions(api_keys=("secret",))) as url:
        yield url


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    write_inputs(tmp_path, TEXTS)
    return tmp_path


def write_inputs(folder, texts):
    lines = (json.dumps({"id": f"r\n{number}", "text": text}) + "\n" for number, text in enumerate(texts))
    (folder / "in.jsonl").write_text("".join(lines))


def words(url, *more, output="out.jsonl"):
    return ["extract", "in.jsonl", "--schema", "schema.json", "--server", url, "--output", output, *more]


def rows(folder):
    return table_of(folder / "out.jsonl")


def test_each_input_gets_a_row_with_a_value_or_an_error_of_its_own(url, folder, capsys):
    write_inputs(folder, ["one", None, "word " * 9000, "four"])
    assert main(words(url)) == 1
    one, empty, long, four = rows(folder)
    assert one == {
        "id": "r\n0",
        "value": {"said": "one", "id": 3},
        "closure": None,
        "overruled": [],
        "corrections": [],
        "confidence": one["confidence"],
        "sources": {"/said": {"in": "text", "start": 0, "end": 3, "context": "[one]"}, "/id": None},
        "error": None,
    }
    assert 0 < one["confidence"]["/said"] < 1 and four["value"]["said"] == "four"
    assert [row["error"]["code"] for row in (empty, long)] == ["bad_input", "context_length_exceeded"]
    assert main(words(url)) == 1 and capsys.readouterr().err.count("4 rows, 2 of them with an error") == 2


def table_of(file):
    """The rows of any output, as mappings."""
    if file.suffix == ".jsonl":
        return [json.loads(line) for line in file.read_text("utf-8").splitlines()]
    if file.suffix == ".csv":
        return list(csv.DictReader(io.StringIO(file.read_bytes().decode("utf-8-sig"), newline="")))
    header, *below = load_workbook(file).active.values
    return [dict(zip(header, row, strict=True)) for row in below]


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_cut_row_is_an_error_and_only_such_rows_are_done_again(url, service, folder, capsys, name):
    write_inputs(folder, ["one", "word " * 40, "three"])
    assert main(words(url, "--max-tokens", "24", output=name)) == 1
    assert "3 rows, 1 of them with an error: 1 cut. Raise --max-tokens" in capsys.readouterr().err
    one, cut, three = table_of(folder / name)
    assert "answer_cut" in str(cut["error"]) and "/said" in str(cut["closure"])
    assert not (cut["value"] or cut.get("said") or cut["confidence"])

    service.engine.jobs.clear()
    assert main(words(url, output=name)) == 0 and len(service.engine.jobs) == 1
    assert table_of(folder / name)[::2] == [one, three] and "word word" in str(
        table_of(folder / name)[1]["value"]
    )
    assert sorted(file.name for file in folder.glob("*out*")) == [name, f"{name}.job"]


def test_a_declined_row_is_an_error_that_names_the_value(folder, capsys):
    conflict = ValueConflict("/id", 250, "must be at most 100")
    service = FakeService([Failed(conflict)])
    with serving(service) as url:
        assert main(words(url)) == 1 and "4 declined" in capsys.readouterr().err
    assert rows(folder)[0]["error"] == {
        "code": "value_conflict",
        "message": str(conflict),
        **conflict.details,
    }
    assert service.requests[0].policy["on_conflict"] == "error"


def test_the_schema_may_be_widened_for_a_declined_row(url, service, folder, capsys):
    def run(**rule):
        properties = SCHEMA["properties"] | {"said": {"type": "string", **rule}}
        (folder / "schema.json").write_text(json.dumps(SCHEMA | {"properties": properties}))
        service.engine.jobs.clear()
        return main(words(url))

    write_inputs(folder, ["ORD-123456", "ORD-77123456"])
    assert run(pattern="^ORD-[0-9]{6}$") == 1 and rows(folder)[1]["error"]["code"] == "value_conflict"
    assert run(pattern="^ORD-[0-9]{8}$") == 2 and "another schema" in capsys.readouterr().err
    assert run(pattern="^ORD-[0-9]+$") == 0 and len(service.engine.jobs) == 1
    assert [row["value"]["said"] for row in rows(folder)] == ["ORD-123456", "ORD-77123456"]
    assert run() == 2


def test_following_an_error_s_advice_redoes_only_the_rows_that_failed(url, service, folder):
    table = "id,text\n1,Zoë\n".encode() + "2,Köln\n3,a,b\n".encode("cp1252")
    (folder / "in.csv").write_bytes(table)
    command = ["extract", "in.csv", *words(url)[2:]]
    assert main(command) == 1
    service.engine.jobs.clear()
    assert main([*command, "--encoding", "cp1252"]) == 1
    (folder / "in.csv").write_bytes(table.replace(b"a,b", b'"a,b"\n4,new'))
    assert main([*command, "--encoding", "cp1252"]) == 0 and len(service.engine.jobs) == 3
    assert [row["value"]["said"] for row in rows(folder)] == ["Zoë", "Köln", "a,b", "new"]


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_redo_that_is_stopped_loses_no_row(url, folder, monkeypatch, name):
    write_inputs(folder, ["word " * 40, "two", "more " * 40, "four"])
    main(words(url, "--max-tokens", "24", output=name))
    outcome = extracting._outcome

    def interrupted(item, result):
        if "more" in item.text:
            raise KeyboardInterrupt
        return outcome(item, result)

    with monkeypatch.context() as patched:
        patched.setattr(extracting, "_outcome", interrupted)
        assert main(words(url, output=name)) == 130
    assert [row["id"][-1] for row in table_of(folder / name) if not row["error"]] == ["0", "1", "3"]
    assert main(words(url, output=name)) == 0 and len(table_of(folder / name)) == 4


def test_a_workbook_holds_text_as_text_and_a_finished_one_is_left_to_its_user(url, folder):
    texts = ["=1+1", "007", "#N/A", "<r>a</r>", "a\x01_x0041_", "1-2"]
    write_inputs(folder, texts)
    assert main(words(url, output="out.xlsx")) == 0
    workbook = load_workbook(folder / "out.xlsx")
    cells = workbook.active["B"][1:]
    assert [(unescape(cell.value), cell.data_type) for cell in cells] == [(text, "s") for text in texts]
    first = table_of(folder / "out.xlsx")[1]
    assert (first["value.id"], first["unsupported"], first["sources"]) == (3, "/id", "/said (text): [007]")

    cells[0].value = "checked"
    workbook.save(folder / "out.xlsx")
    assert main(words(url, output="out.xlsx")) == 0
    assert table_of(folder / "out.xlsx")[0]["said"] == "checked"


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx"])
def test_an_output_that_a_spreadsheet_has_saved_goes_on_and_that_version_is_kept(url, service, folder, name):
    write_inputs(folder, ["one", "word " * 40])
    main(words(url, "--max-tokens", "24", output=name))
    if name == "out.csv":
        (folder / name).write_bytes((folder / name).read_bytes().replace(b'","', b'";"'))
    else:
        (workbook := load_workbook(folder / name)).active["Z1"] = "checked"
        workbook.save(folder / name)
    saved = (folder / name).read_bytes()
    service.engine.jobs.clear()
    assert main(words(url, output=name)) == 0 and len(service.engine.jobs) == 1
    assert [row["said"][:4] for row in table_of(folder / name)] == ["one", "word"]
    assert [file.read_bytes() for file in folder.glob("out.saved-*")] == [saved]


def test_a_workbook_never_rounds_a_long_number_or_cuts_a_long_text():
    def cells(value):
        return json.loads(SheetRows(["a"]).spell(Outcome(1, Result(_value=({"a": value},)))))

    assert cells(1234567890123456789)[1] == "1234567890123456789"
    with pytest.raises(TooLongForCell):
        cells("x" * 40_000)


def test_a_scan_is_refused_by_name_and_costs_only_its_row(url, folder):
    (folder / "in").mkdir()
    (folder / "in/a.pdf").write_bytes(scanned_pdf())
    (folder / "in/b.pdf").write_bytes(pdf("Dear Sir", "Yours, Ann"))
    assert main(["extract", "in", *words(url, output="in/out.jsonl")[2:]]) == 1
    scan, letter = rows(folder / "in")
    assert "a.pdf is a scan (page 1" in scan["error"]["message"]
    assert letter["sources"]["/said"] == {"in": "page 2", "start": 0, "end": 10, "context": "[Yours, Ann]"}


def test_a_model_that_sees_is_shown_a_scan(folder):
    (folder / "a.pdf").write_bytes(scanned_pdf())
    service = scripted_service(Script('{"said": "blank", "id": 1}'), smolvlm())
    with serving(service) as url:
        assert main(["extract", "a.pdf", *words(url)[2:]]) == 0
    assert len(service.engine.jobs[0].images) == 1 and rows(folder)[0]["sources"] == {
        "/said": None,
        "/id": None,
    }


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_an_output_of_version_1_goes_on_and_its_failed_rows_are_redone(url, service, folder, name):
    """That release wrote four of the five rows: a good one, an unreadable one, a cut one and a good one."""
    shutil.copytree(Path(__file__).with_name("version_1"), folder, dirs_exist_ok=True)
    command = ["extract", "mails.csv", *words(url, "--encoding", "cp1252", output=name)[2:]]
    before, table = table_of(folder / name), (folder / "mails.csv").read_bytes()
    (folder / "mails.csv").write_bytes(table.replace(b"five", b"other"))
    assert main(command) == 2 and table_of(folder / name) == before

    (folder / "mails.csv").write_bytes(table)
    service.engine.jobs.clear()
    assert main(command) == main(command) == 0 and len(service.engine.jobs) == 3
    after = table_of(folder / name)
    assert (after[0], after[3], len(after)) == (before[0], before[3], 5) and "Köln" in str(after[1]["value"])


def test_cells_stay_text(url, folder):
    assert main(words(url, output="out.csv")) == 0
    with (folder / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    assert [row["said"] for row in table] == ["plain", "'=1+1", TEXTS[2], "'-5"]
    assert [json.loads(row["value"])["said"] for row in table] == TEXTS
    assert table[2]["least_sure"] == "/said" and 0 < float(table[2]["confidence"]) < 0.1
    assert (table[0]["id"], table[0]["value.id"], table[0]["error"]) == ("r\n0", "5", "")


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_it_goes_on_from_wherever_the_output_was_torn(url, folder, name):
    main(words(url, output=name))
    whole = (folder / name).read_bytes()
    after_line_ends = [at + 1 for at, byte in enumerate(whole) if byte == 10]
    for size in {0, 2, len(whole) - 1, *range(40, len(whole), 131), *after_line_ends}:
        (folder / name).write_bytes(whole[:size])
        assert main(words(url, output=name)) == 0
        assert (folder / name).read_bytes() == whole


@pytest.mark.parametrize("change", ["schema", "input", "prompt", "rows", "job"])
def test_other_results_are_never_overwritten(url, folder, capsys, change):
    main(words(url))
    output, more = folder / "out.jsonl", ["--system", "Be brief"] * (change == "prompt")
    if change == "schema":
        (folder / "schema.json").write_text(json.dumps(SCHEMA | {"required": ["said"]}))
    if change == "input":
        write_inputs(folder, [*TEXTS[:3], "other"])
    if change == "rows":
        output.write_bytes(b"".join(output.read_bytes().splitlines(keepends=True)[1:]))
    if change == "job":
        (folder / "out.jsonl.job").unlink()
    before = output.read_bytes()
    assert main(words(url, *more)) == 2
    cause = {"rows": "see row 1", "job": "no out.jsonl.job"}.get(change, f"another {change}.")
    assert cause in capsys.readouterr().err and output.read_bytes() == before


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--max-tokens", "2"], "max_tokens"),
        (["--api-key", "wrong"], "API key"),
        (["--model", "other"], "no model 'other'"),
        (["--schema", "missing.py:Thing"], "cannot be imported"),
        (["--schema", "in.jsonl"], "--schema in.jsonl"),
    ],
)
def test_a_wrong_option_costs_no_row(url, folder, capsys, more, cause):
    assert main(words(url, *more)) == 2 and cause in capsys.readouterr().err
    assert main(words(url)) == 0 and len(rows(folder)) == 4


def test_a_pydantic_class_and_its_validators(url, folder):
    (folder / "models.py").write_text(
        "from __future__ import annotations\n"
        "from typing import Annotated\n"
        "from pydantic import AfterValidator, BaseModel\n"
        "def loud(text):\n"
        "    assert text != 'plain', 'too plain'\n"
        "    return text.upper()\n"
        "class Record(BaseModel):\n"
        "    said: Annotated[str, AfterValidator(loud)]\n"
        "    id: int\n"
    )
    assert main(words(url, "--schema", "models.py:Record")) == 0
    assert rows(folder)[0]["value"]["said"].startswith("ANSWER AGAIN")
    (folder / "out.jsonl").unlink()
    assert main(words(url, "--schema", "models:Record", "--retries", "0")) == 1
    assert "too plain" in rows(folder)[0]["error"]["message"]


def test_a_server_that_stays_down_leaves_the_rest_for_later(folder, monkeypatch, capsys):
    monkeypatch.setattr(asking, "_RETRY_FOR_S", 0.2)
    service = echo_service(queue_timeout_s=0.2)
    with serving(service) as url:
        service.engine.healthy = False
        assert main(words(url)) == 2 and rows(folder) == []
        service.engine.healthy = True
        assert main(words(url)) == 0 and len(rows(folder)) == 4
    assert "same command again" in capsys.readouterr().err


def test_no_row_is_lost_or_doubled_by_a_kill_or_ctrl_c_and_only_one_may_write(url, folder, capsys):
    texts = [f"row {number}" for number in range(300)]
    write_inputs(folder, texts)
    output = folder / "out.jsonl"
    output.touch()
    for ending, status in {signal.SIGKILL: -9, signal.SIGINT: 130}.items():
        size = output.stat().st_size
        with running(sys.executable, "-m", "wholeturn", *words(url, "--concurrency", "2")) as command:
            command.wait_for(lambda size=size: output.stat().st_size > size)
            command.process.send_signal(signal.SIGSTOP)
            assert main(words(url)) == 2 and "another extraction" in capsys.readouterr().err
            command.process.send_signal(ending)
            command.process.send_signal(signal.SIGCONT)
            assert command.process.wait(60) == status and "Traceback" not in command.log
    assert main(words(url)) == 0
    assert [row["value"]["said"] for row in rows(folder)] == texts


def test_a_class_gets_a_column_for_each_field_as_it_is_dumped(url, folder):
    (folder / "nested.py").write_text(
        "from pydantic import BaseModel, Field\n"
        "class Record(BaseModel):\n"
        "    words: str = Field(validation_alias='said')\n"
        "    id: int\n"
        "    parts: list['Record'] = []\n"
    )
    assert main(words(url, "--schema", "nested.py:Record", output="out.csv")) == 0
    with (folder / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        first = next(csv.DictReader(file))
    assert (first["words"], first["value.id"], first["parts"]) == ("plain", "5", "[]")
