"""Templates in styles that no family has: each is learned, or a warning says why not."""

import pytest

from tests.formats.test_learning import CALLS, TRIP, load, read_back

JSON = "{{ arguments | tojson }}"
RAW = "{{ value if value is string else value | tojson }}"
PLAIN_CALL = "<|call|>{{ name }}<|args|>" + JSON + "<|/call|>"
THINKING = "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}"


def each_argument(markup):
    return "{% for key, value in arguments.items() %}" + markup + "{% endfor %}"


def template(call=PLAIN_CALL, thinking=THINKING, prefill=""):
    source = (
        "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}\n"
        + thinking
        + "{{ m.content }}{% for made in m.tool_calls or [] %}"
        "{% set name, arguments = made.function.name, made.function.arguments %}"
        + call
        + "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n"
        + prefill
        + "{% endif %}"
    )
    return source.replace("\n", "{{ '\\n' }}")


STYLES = {
    "no empty arguments": "<|call|>{{ name }}{% if arguments %}<|args|>" + JSON + "{% endif %}<|/call|>",
    "no empty member": '<tool_call>{"name": "{{ name }}"{% if arguments %}, "arguments": '
    + JSON
    + "{% endif %}}</tool_call>",
    "numbered ids": "<|call|>{{ name }}<|id|>call_{{ loop.index0 }}<|args|>" + JSON + "<|/call|>",
    "padded elements": "<|call|>{{ name }}\n"
    + each_argument("<{{ key }}>\n" + RAW + "\n</{{ key }}>\n")
    + "<|/call|>",
    "the type before the key": "<|call|>{{ name }}\n"
    + each_argument("<arg type={{ 'text' if value is string else 'json' }} name={{ key }}>" + RAW + "</arg>")
    + "<|/call|>",
    "a word in brackets": "[CALL {{ name }}]" + JSON + "[/CALL]",
    "a word in signs": "⟦call:{{ name }}⟧" + JSON + "⟦/call⟧",
    "a fence": '```json\n{"tool": "{{ name }}", "args": ' + JSON + "}\n```",
    "the name as a tag": "<{{ name }}>" + JSON + "</{{ name }}>",
    "GLM's tags, with quotes": "<tool_call>{{ name }}"
    + each_argument("<arg_key>{{ key }}</arg_key><arg_value>{{ value | tojson }}</arg_value>")
    + "</tool_call>",
    "Qwen's tags, inline": "<tool_call><function={{ name }}>"
    + each_argument("<parameter={{ key }}>" + RAW + "</parameter>")
    + "</function></tool_call>",
}


@pytest.mark.parametrize("style", STYLES)
def test_a_new_style_of_call_is_learned_and_told_from_text(tmp_path, caplog, style):
    model = load(tmp_path, template(STYLES[style]))
    assert (model.origin, caplog.text) == ("learned", "")
    calls = [*CALLS, ("plan_trip", TRIP | {"title": "\nA poem\n"})]
    assert read_back(model, "Hm.", "On it.", calls) == ("Hm.", "On it.", calls)
    answer = "Try <b>this</b>:\n```json\n[1]\n```"
    assert read_back(model, "", answer, []) == ("", answer, [])


@pytest.mark.parametrize(
    ("thinking", "prefill", "markup"),
    [
        ("{% if m.thought %}<|plan|>{{ m.thought }}<|/plan|>{% endif %}", "", ("<|plan|>", "<|/plan|>")),
        ("{% set _ = m.content.split('</pad>') %}", "<pad>\n", ("<pad>", "</pad>")),
        ("{# <|thought_start|> <|thought_end|> #}", "", ("<|thought_start|>", "<|thought_end|>")),
    ],
)
def test_reasoning_in_new_tags_is_found(tmp_path, thinking, prefill, markup):
    reasoning = load(tmp_path, template(thinking=thinking, prefill=prefill)).layout.format.reasoning
    assert (*reasoning.open, *reasoning.close) == markup


def test_cdata_around_every_string_is_no_part_of_it(tmp_path, caplog):
    wrapped = RAW.replace("value if", "'<![CDATA[' ~ value ~ ']]>' if")
    call = "<|call|>{{ name }}\n" + each_argument("<arg name={{ key }}>" + wrapped + "</arg>") + "<|/call|>"
    model = load(tmp_path, template(call))
    assert read_back(model, "", "", CALLS) == ("", "", CALLS)
    assert (model.prompts.capabilities.arguments, caplog.text) == ("object", "")


def test_reasoning_between_plain_words_is_learned(tmp_path):
    thinking = "{% if m.reasoning %}Reasoning:\n{{ m.reasoning }}\n\nAnswer:\n{% endif %}"
    assert read_back(load(tmp_path, template(thinking=thinking)), "Hm.", "Go.", CALLS) == (
        "Hm.",
        "Go.",
        CALLS,
    )


def test_reasoning_that_a_call_ends_is_learned(tmp_path):
    thinking = "{% if m.reasoning %}<|ponder|>{{ m.reasoning }}{% endif %}"
    saying = "{% if m.content and m.role == 'assistant' %}<|say|>{% endif %}"
    model = load(tmp_path, template(thinking=thinking + saying))
    assert read_back(model, "Hm.", "", CALLS) == ("Hm.", "", CALLS)
    assert read_back(model, "Hm.", "North.", []) == ("Hm.", "North.", [])


def test_arguments_inside_a_string_are_named_as_the_cause(tmp_path, caplog):
    model = load(tmp_path, template(PLAIN_CALL.replace("tojson", "tojson | tojson")))
    assert model.origin == "generic" and "a string that holds JSON" in caplog.text


def test_a_model_that_borrows_a_familys_calls_keeps_its_own_end_token(tmp_path):
    call = '<tool_call>{"name": "{{ name }}", "arguments": ' + JSON + "}</tool_call>"
    model = load(tmp_path, template(call).replace("</s>", "<|done|>"))
    assert model.layout.format.name == "hermes" and model.vocabulary.control["<|done|>"] in model.end_ids
