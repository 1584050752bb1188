"""Token ids spell the answer as it is delivered, also after a value was respelt or left out."""

import json

import pytest

from tests.support.models import smollm2, stand_in
from tests.support.scripted import tokens_of
from tests.support.turns import plan_for, replay, say, tool
from tests.turn.test_readings import DATE, FAMILIES, INTEGER, STRING, call_text
from wholeturn.core.policy import Extras

PROPERTIES = {"who": STRING, "day": DATE, "age": INTEGER, "note": STRING}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["who", "day"]}
MEANT = {"who": "Zoë 🌻", "day": "21 July 2024", "age": None, "note": "one two " * 9}
ASKED = {"says": "Zoë came on 21 July 2024.", "extras": Extras(return_token_ids=True)}


@pytest.mark.parametrize("max_tokens", [None, 45])
def test_of_content(max_tokens):
    written = json.dumps(MEANT, ensure_ascii=False)
    outcome = say(plan_for(smollm2(), SCHEMA, max_tokens=max_tokens, **ASKED), written)
    own = [token for token, origin in outcome.end.tokens if origin != "written"]
    assert smollm2().vocabulary.spell([token for token, _ in outcome.end.tokens]).decode() == outcome.text
    assert "2024-07-21" in outcome.text and own == tokens_of(smollm2(), written)[: len(own)] and len(own) > 9


@pytest.mark.parametrize("family", FAMILIES)
def test_of_a_call(family):
    model = stand_in(family)
    plan = plan_for(model, tools=(tool("f", ["who", "day"], **PROPERTIES),), **ASKED)
    outcome = say(plan, call_text(model, MEANT))
    again = replay(plan, [*(token for token, _ in outcome.end.tokens), model.end_ids[0]])
    assert outcome.end.corrections and outcome.calls[0][1]["day"] == "2024-07-21"
    assert (again.calls, again.end.corrections) == (outcome.calls, ())
