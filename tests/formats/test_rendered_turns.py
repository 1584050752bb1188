"""Turns as the families' own templates write them, from ../shared/formats."""

import json
from functools import cache

import pytest

from tests.support.models import mistral, stand_in
from tests.support.scripted import tokens_of
from tests.support.turns import plan_for, replay, tokens_of_turn
from wholeturn.core.request import Tool
from wholeturn.formats.catalog import families

pytestmark = [pytest.mark.parametrize("family", families()), pytest.mark.parametrize("ids", [True, False])]


@cache
def _read(shared):
    rows = [json.loads(line) for line in (shared / "formats/turns.jsonl").read_bytes().splitlines()]
    tools = json.loads((shared / "formats/tools.json").read_bytes())
    return rows, tuple(Tool(**tool["function"]) for tool in tools)


def test_each_unambiguous_turn_parses_however_it_is_grouped(shared, family, ids):
    rows, tools = _read(shared)
    rows = [r for r in rows if r["family"].replace("smollm2", "generic") == family and not r["ambiguous"]]
    assert rows
    for row in rows:
        model = mistral("spm") if "spm" in row["template"] else stand_in(family, ids)
        symbols = model.layout.markers.symbols
        tail = "".join(
            symbols.get(t) or model.vocabulary.spell([t]).decode(errors="ignore")
            for t in tokens_of(model, row["prompt_tail"])
        )
        plan = plan_for(model, tools=tools, start=model.layout.start_after(tail))
        expected = row["expected"]
        calls = [(call["name"], call["arguments"]) for call in expected["tool_calls"]]
        tokens = tokens_of_turn(model, row["turn_text"])
        by_byte = [t for token in tokens for t in _bytes_of(model, token)]
        for spelling, group in [(tokens, 1), (tokens, 5), (by_byte, 1000)]:
            outcome = replay(plan, spelling, group)
            assert (outcome.reasoning, outcome.text, json.dumps(outcome.calls, sort_keys=True)) == (
                expected["reasoning"] or "",
                expected["content"] or "",
                json.dumps(calls, sort_keys=True),
            ), (row["id"], outcome.end)
            assert outcome.end.closure is None, row["id"]
            assert not outcome.turn.resumes, row["id"]


def _bytes_of(model, token):
    words = model.vocabulary
    return (
        [token]
        if token in words.control_ids
        else [words._byte_tokens[byte] for byte in words.token_bytes[token]]
    )
