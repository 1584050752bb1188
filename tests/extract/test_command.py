import csv
import json
import signal
import sys

import pytest

from tests.support.commands import running
from tests.support.echo import SCHEMA, echo_service
from tests.support.server import serving
from wholeturn.api import HttpOptions
from wholeturn.cli import main
from wholeturn.library import asking

TEXTS = ["plain", "=1+1", 'a "quote", and Zoë', "-5"]


@pytest.fixture(scope="module")
def url():
    with serving(echo_service(), HttpOptions(api_keys=("secret",))) as url:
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
    return [json.loads(line) for line in (folder / "out.jsonl").read_text("utf-8").splitlines()]


def test_each_input_gets_a_row_with_a_value_or_an_error_of_its_own(url, folder, capsys):
    write_inputs(folder, ["one", None, "word " * 9000, "four"])
    assert main(words(url)) == 1
    one, empty, long, four = rows(folder)
    assert one == {
        "id": "r\n0",
        "value": {"said": "one", "id": 3},
        "closure": None,
        "overruled": [],
        "confidence": one["confidence"],
        "error": None,
    }
    assert 0 < one["confidence"]["/said"] < 1 and four["value"]["said"] == "four"
    assert [row["error"]["code"] for row in (empty, long)] == ["bad_input", "context_length_exceeded"]
    assert main(words(url)) == 1 and capsys.readouterr().err.count("4 rows, 2 of them with an error") == 2


def test_a_cut_answer_says_so(url, folder):
    write_inputs(folder, ["word " * 100])
    assert main(words(url, "--max-tokens", "24")) == 0
    assert rows(folder)[0]["closure"]["cut"] == ["/said"]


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
    service = echo_service()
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
