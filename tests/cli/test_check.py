import json
import subprocess
import sys

import pytest

from tests.support.models import SMOLLM2
from wholeturn.cli import main

SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^é[0-9]$"},
        "tags": {"type": "array", "items": {"type": "string", "format": "colour"}, "uniqueItems": True},
    },
    "required": ["code"],
    "requried": ["tags"],
}
TOOL = {"type": "function", "function": {"name": "label", "parameters": SCHEMA}}
SHORTEST = '{"code": "é0"}'


@pytest.fixture
def check(tmp_path, capsys):
    def run(content, *flags, name="input.json", encoding="utf-8"):
        path = tmp_path / name
        path.write_bytes(
            (content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)).encode(
                encoding
            )
        )
        status = main(["check", str(path), *flags])
        output = capsys.readouterr().out
        return status, json.loads(output) if "--json" in flags else output

    return run


def test_it_says_how_each_unusual_keyword_is_enforced(check):
    status, output = check(SCHEMA)
    assert status == 0
    assert output.splitlines()[1:] == [
        "  schema",
        "    requried at #: not enforced (not a keyword of JSON Schema)",
        "    pattern at #/properties/code: by the grammar",
        "    uniqueItems at #/properties/tags: by the validator, with rewind",
        "    format at #/properties/tags/items: not enforced ('colour' is not a standard format)",
        f"    shortest: {SHORTEST}",
    ]


@pytest.mark.parametrize(
    "document",
    [
        [TOOL],
        TOOL,
        {"tools": [{"name": "label", "inputSchema": SCHEMA}]},
        {"name": "label", "input_schema": SCHEMA},
        {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "tools": [TOOL]},
        {"prompt": "Hi", "guided_json": SCHEMA},
        {"type": "json_schema", "json_schema": {"name": "label", "schema": SCHEMA}},
        {"jsonrpc": "2.0", "id": 1, "result": {"tools": [{"name": "label", "inputSchema": SCHEMA}]}},
        {"type": "json_schema", "name": "label", "schema": SCHEMA},
        {"name": "label", "strict": True, "schema": SCHEMA},
    ],
)
def test_a_schema_is_found_in_every_wrapping(check, document):
    status, report = check(document, "--json")
    assert (status, [part["shortest"] for part in report["parts"]]) == (0, [SHORTEST])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(check, encoding):
    assert check(SCHEMA, encoding=encoding) == check(SCHEMA)


def test_a_required_key_that_is_spelled_differently_in_properties_is_pointed_out(check):
    status, output = check({"properties": {"é": {"type": "integer"}}, "required": ["e\u0301"]})
    assert status == 0 and r"`properties` does not list 'e\u0301'" in output


def test_yaml_words_stay_words(check):
    text = "required: [on]\ntype: object\nproperties:\n  on:\n    enum: [no, 2024-01-01]\n    default: 1e3\n"
    assert check(text, "--json", name="s.yaml")[1]["parts"][0]["shortest"] == '{"on": "no"}'


@pytest.mark.parametrize(
    ("name", "text"), [("g.gbnf", 'root ::= "a"+ "b"\r\n'), ("g.txt", 'start: "a"+ "b"\n')]
)
def test_a_grammar_is_checked(check, name, text):
    assert check(text, "--json", name=name)[1]["parts"][0]["shortest"] == "ab"


def test_one_bad_tool_fails_the_file_and_the_others_are_still_shown(check):
    status, report = check([{"name": "bad", "parameters": {"$ref": "#/nowhere"}}, TOOL], "--json")
    assert (status, report["servable"]) == (1, False)
    assert "leads nowhere" in report["parts"][0]["error"]
    assert report["parts"][1]["shortest"] == SHORTEST


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"type": }', "line 1 column 10"),
        ("// Jars\n{}", "near '// Jars {}'"),
        ([TOOL, TOOL], "Two tools"),
        ([], "empty"),
        (" \n", "empty"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(check, content, message):
    status, output = check(content)
    assert status == 1 and "REFUSED" in output and message in output


def test_with_a_model_it_gives_the_least_max_tokens_that_the_server_takes(check):
    request = {"messages": [{"role": "user", "content": "Hi"}], "tools": [TOOL], "tool_choice": "required"}
    needed = check(request, "--json", "--model", SMOLLM2)[1]["tokens"]
    assert needed > check(SCHEMA, "--json", "--model", SMOLLM2)[1]["tokens"] > 0
    assert check(request | {"max_tokens": needed}, "--model", SMOLLM2)[0] == 0
    status, output = check(request | {"max_tokens": needed - 1}, "--model", SMOLLM2)
    assert status == 1 and f"needs {needed} tokens" in output


def test_with_no_model_it_loads_neither_torch_nor_transformers():
    code = (
        "import sys; from wholeturn.cli import main; main(['check', '-']);"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], input="type: 'null'", capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines()[-2:] == ["    shortest: null", "set()"]
