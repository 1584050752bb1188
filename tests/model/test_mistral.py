"""Mistral's own tokenizer files, through mistral-common."""

import pickle
import re

import pytest

from tests.support.models import mistral
from tests.support.scripted import tokens_of
from tests.support.turns import plan_for, replay, say, tool
from wholeturn.cli.formats import check_against_template
from wholeturn.core.events import CallMade
from wholeturn.core.request import Chat, Message, ToolCall

LOOK = (tool("look", place={"type": "string"}),)
ASK = Message("user", "Weather?")


def spell(model, chat):
    return model.vocabulary.spell(model.encode(chat)).decode()


@pytest.mark.parametrize(
    ("version", "family"),
    [("spm", "mistral_v3"), (3, "mistral_v3"), (11, "mistral_v11"), (15, "mistral_v13")],
)
def test_each_version_is_detected_and_reads_back_its_own_calls(version, family):
    assert mistral(version).layout.format.name == family
    assert check_against_template(mistral(version)) is None


@pytest.mark.parametrize("version", ["spm", 11, 15])
def test_history_takes_foreign_ids_text_beside_calls_and_cut_arguments(version):
    calls = (ToolCall("call_a_long_id", "look", '{"place": "Os'), ToolCall("toolu_a_long_id", "look", ""))
    results = [Message("tool", "[TOOL_CALLS] snow", call_id=call.id) for call in calls]
    model = mistral(version)
    chat = Chat((ASK, Message("assistant", "Checking.", "Hm.", calls), *results), LOOK)
    assert '{"place": "Os"}' in spell(model, chat)
    assert model.encode(chat).count(model.vocabulary.control["[TOOL_CALLS]"]) == (
        1 if version == "spm" else 2
    )


@pytest.mark.parametrize(
    ("options", "effort"),
    [
        ({}, "none"),
        ({"reasoning_effort": "none"}, "none"),
        ({"reasoning_effort": "low"}, "high"),
        ({"template_kwargs": {"enable_thinking": True}}, "high"),
    ],
)
def test_reasoning_effort_reaches_v15_and_is_kept_from_earlier_versions(options, effort):
    assert f'{{"reasoning_effort": "{effort}"}}' in spell(mistral(15), Chat((ASK,), **options))
    assert "effort" not in spell(mistral(11), Chat((ASK,), **options))


def test_a_turn_thinks_then_calls_with_a_nine_character_id():
    outcome = say(
        plan_for(mistral(15), tools=LOOK), '[THINK]Hm.[/THINK][TOOL_CALLS]look[ARGS]{"place": "Oslo"}'
    )
    (made,) = (event for event in outcome.events if isinstance(event, CallMade))
    assert (outcome.reasoning, outcome.calls) == ("Hm.", [("look", {"place": "Oslo"})])
    assert re.fullmatch("[a-zA-Z0-9]{9}", made.call.id)


@pytest.mark.parametrize("version", ["spm", 15])
def test_split_characters_and_byte_fallback_decode_cleanly(version):
    model, text = mistral(version), "Fine, 𠜎 and 🦩\nمرحبا é"
    tokens = model.tokenizer.encode(text)
    assert len(tokens) > len(text.split()) + 4
    assert replay(plan_for(model), [*tokens, *model.end_ids]).text == text
    for budget in range(1, len(tokens)):
        assert text.startswith(replay(plan_for(model, max_tokens=budget), tokens).text)


def test_sentencepiece_may_put_its_space_before_constrained_content():
    model = mistral("spm")
    assert replay(plan_for(model, {"type": "boolean"}), tokens_of(model, " true</s>")).text == "true"


@pytest.mark.parametrize("version", ["spm", 11, 15])
def test_an_agents_history_and_tool_names_are_served(version):
    name = "mcp.weather/" + "look_" * 14
    calls = tuple(ToolCall("call_0", name, f'{{"place": "{place}"}}') for place in ("Oslo", "Lima"))
    messages = (
        ASK,
        Message("assistant"),
        Message("user", "Well?"),
        Message("assistant", calls=calls),
        *(Message("tool", result, call_id="call_0") for result in ("Snow", "Fog")),
        Message("system", "Be brief."),
    )
    draft4 = {"type": "number", "minimum": 0, "exclusiveMinimum": True}
    prompt = spell(mistral(version), Chat(messages, (tool(name, days=draft4),)))
    assert re.search("Well.*Oslo.*Lima.*Snow.*Fog.*Be brief", prompt, re.DOTALL) and name in prompt
    ids = re.findall(r'(?:"id": "|"call_id": "|\[CALL_ID\]|\[TOOL_RESULTS\])(\w{9})\b', prompt)
    assert version == 15 or (ids[:2] == ids[2:] and ids[0] != ids[1])


def test_a_final_assistant_message_is_continued_or_answered():
    messages = (ASK, Message("assistant", "It is"))
    assert spell(mistral(15), Chat(messages, continue_final_message=True)).endswith("[/INST]It is")
    assert spell(mistral(15), Chat(messages)).endswith("It is</s>[INST]Continue.[/INST]")


def test_the_model_can_be_sent_to_a_worker():
    assert spell(pickle.loads(pickle.dumps(mistral("spm"))), Chat((ASK,))) == "<s>[INST] Weather?[/INST]"
