"""What a model writes arrives as it was meant: no mask refuses it, and nothing is changed."""

import json
import random
from itertools import product

import pytest

from tests.support.fuzz import SCALE
from tests.support.models import stand_in
from tests.support.scripted import tokens_of
from tests.support.spelling import spell_call, split_anyhow
from tests.support.turns import plan_for, replay, say, tool
from wholeturn.core.request import Tool, ToolCall
from wholeturn.formats.catalog import families
from wholeturn.formats.layout import Layout

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TOOLS = (tool("look", ["place"], place=STRING, days=INTEGER), Tool("rest"))
OSLO, REST = ("look", {"place": "Oslo"}), ("rest", {})


@pytest.fixture(params=product(families(), ["ids", "text"]), ids="-".join)
def model(request):
    family, markers = request.param
    return stand_in(family, markers == "ids")


def spelled(model):
    return Layout(model.layout.format, {})


def calling(model, *calls):
    return spelled(model).spell_calls([ToolCall("", name, json.dumps(values)) for name, values in calls])


def heard(model, text, start="closed", chance=None, schema=None, **options):
    """Reasoning, text and calls. Every token must have been allowed, though suspect markup is asked about."""
    tokens = tokens_of(model, text)
    tokens = list(split_anyhow(tokens, model.vocabulary, chance)) if chance else tokens
    plan = plan_for(model, schema, start=start, **{"tools": TOOLS} | options)
    outcome = replay(plan, [*tokens, model.end_ids[0]])
    assert outcome.turn.resumes.keys() <= {"ask"}, text
    assert {each.action for each in outcome.end.corrections} <= {"kept"}, text
    assert outcome.end.closure is None, text
    return outcome.reasoning, outcome.text, outcome.calls


def test_a_valid_call_arrives_equal_in_any_order_spacing_escaping_and_split(model):
    edit = tool("", ["old"], old=STRING, new=STRING | {"maxLength": 200}, line=INTEGER | {"minimum": 1})
    shapes = [tool("", kind={"const": "dot"}), tool("", side=INTEGER, kind={"const": "box"})]
    properties = {
        "path": STRING,
        "note": STRING | {"minLength": 1},
        "city": {"enum": ["Zürich", "it's", "None"]},
        "rate": {"type": "number", "minimum": 0, "maximum": 1},
        "edits": {"type": "array", "items": edit.parameters},
        "shape": {"anyOf": [shape.parameters for shape in shapes]},
        "extra": {"type": ["object", "null"]},
    }
    words = [
        "Montréal",
        "🦩",
        'say "hi"',
        "it's",
        "a\\b",
        "\n  x\n",
        "\t",
        "</a>",
        "{[",
        "3.10",
        "```",
        "",
        " ",
    ]
    for seed in range(3 * SCALE):
        chance = random.Random(seed)

        def text(extra=(), chance=chance):
            return "".join(
                chance.choices([*words, *(f"{marker}!" for marker in extra)], k=chance.randrange(4))
            )

        markers = [marker for marker in model.layout.format.markers if '"' not in marker]
        members = {
            "note": "." + text(),
            "city": chance.choice(properties["city"]["enum"]),
            "rate": chance.choice([3e-05, 0.5, 1]),
            "edits": [{"old": text(markers), "new": text(), "line": 12} for _ in range(chance.randrange(3))],
            "shape": chance.choice([{"kind": "dot"}, {"kind": "box", "side": -4}]),
            "extra": chance.choice([None, {"a": [True, text()], "b c": {}}]),
        }
        arguments = {"path": text(markers)} | dict(chance.sample(list(members.items()), 4))
        written = spell_call(model.layout.format, "patch", arguments, chance)
        options = {"tools": (tool("patch", ["path"], **properties),), "chance": chance}
        assert heard(model, written, **options) == ("", "", [("patch", arguments)]), written


def test_every_marker_is_data_inside_a_value(model):
    place = "".join(f"grep '{marker}' or\n{marker}\nand " for marker in model.layout.format.markers)
    if model.layout.format.arguments.encoding in ("json", "pythonic"):
        place = place.replace('"', "")
    assert heard(model, calling(model, ("look", {"place": place})))[2] == [("look", {"place": place})]


def test_markers_are_data_inside_constrained_content(model):
    content = json.dumps({"place": " ".join(m for m in model.layout.format.markers if '"' not in m)})
    written = spelled(model).text_open.spell() + content
    assert heard(model, written, schema=TOOLS[0].parameters, tools=())[1] == content


@pytest.mark.parametrize(
    "offer", [{}, {"tools": ()}, {"tool_choice": "none"}], ids=["auto", "no tools", "none"]
)
def test_markup_that_an_answer_quotes_is_text(model, offer):
    names = ", ".join(f"`{marker}`" for marker in model.layout.format.markers)
    example = calling(model, OSLO).strip()
    answer = (
        f"It has {names}, as in\n\n````md\n```\n{example}\n```\n````\n\n~~~\n{example}\n~~~\nI ran nothing."
    )
    assert heard(model, spelled(model).text_open.spell() + answer, **offer) == ("", answer, [])


def test_a_marker_that_a_sentence_names_forces_no_call(model):
    if model.layout.format.calls.only_at_start:
        pytest.skip("its markers are not words")
    opener = spelled(model).call_trigger.spell()
    answer = f"Calls begin with the {opener} tag, or {opener}. So: {opener}"
    assert heard(model, answer) == ("", answer, [])
    assert heard(model, f"{answer}\n- and\n{calling(model, OSLO)}") == ("", f"{answer}\n- and", [OSLO])


@pytest.mark.parametrize(
    ("family", "tag"),
    [("qwen3_xml", "<function=look>"), ("minimax_m2", '<invoke name="look">'), ("glm47", "<tool_call> look")],
)
@pytest.mark.parametrize("rest", [" takes a place", ". Then wait.", ", with days", ""])
def test_a_sentence_may_hold_a_whole_tag_with_a_tools_name(family, tag, rest):
    model, answer = stand_in(family, False), f"The tag is {tag}{rest}"
    assert heard(model, answer) == ("", answer, [])
    assert heard(model, f"{answer}!\n{calling(model, OSLO)}") == ("", f"{answer}!", [OSLO])


def test_text_before_between_and_after_calls_is_kept(model):
    if model.layout.format.calls.only_at_start:
        pytest.skip("its calls open the turn")
    written = f"```\nx\n```\nFirst `a`.\n{calling(model, OSLO)}\nThen.\n{calling(model, REST)}\n\nDone."
    assert heard(model, written) == ("", "```\nx\n```\nFirst `a`.\n\nThen.\n\n\nDone.", [OSLO, REST])
    assert heard(model, f"So:\n```\n{calling(model, OSLO, REST)}\n") == ("", "So:\n```", [OSLO, REST])


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_in_reasoning_is_made_only_if_the_model_stops_there(model, choice):
    layout = spelled(model)
    if not layout.reasoning_open or layout.text_open:
        pytest.skip("the family has no calls in its reasoning")
    draft, close = calling(model, ("look", {"place": "Bergen", "days": "?"})), layout.reasoning_close.spell()
    options = {"start": "open", "tool_choice": choice}
    for thought in (f"Try {draft}\nNo, not `{close}`.", f"Hm. {draft[:-9]}", f"Hm. {calling(model, REST)}"):
        assert heard(model, thought + close + calling(model, OSLO), **options) == (
            thought.strip(),
            "",
            [OSLO],
        )
    assert heard(model, f"Go.\n{calling(model, OSLO, REST)}\n", **options) == ("Go.", "", [OSLO, REST])
    if choice == "auto":
        assert heard(model, f"Go.\n{calling(model, OSLO)}{close}\n", **options) == ("Go.", "", [OSLO])
        assert heard(model, f"{calling(model, OSLO)}{close}No.", **options)[1:] == ("No.", [])


@pytest.mark.parametrize("family", ["qwen3_xml", "glm47", "minimax_m2"])
@pytest.mark.parametrize(
    ("kinds", "written", "meant"),
    [
        (["string", "number"], "3.10", "3.10"),
        (["string", "number"], "1e5", "1e5"),
        (["string", "integer"], "123456789012345678", "123456789012345678"),
        (["string", "integer"], "007", "007"),
        (["string", "number"], "3.5", 3.5),
        (["number"], "3.10", 3.1),
        (["integer"], "123456789012345678", 123456789012345678),
    ],
)
def test_text_that_a_number_cannot_keep_stays_a_string_where_one_is_allowed(family, kinds, written, meant):
    model = stand_in(family)
    text = calling(model, ("set", {"value": written}))
    assert heard(model, text, tools=(tool("set", value={"type": kinds}),))[2] == [("set", {"value": meant})]


_PLACE = "<parameter=place>\nOslo\n</parameter>\n"
_DSML = '<｜DSML｜invoke name="look">\n<｜DSML｜parameter name="place"{}>Oslo</｜DSML｜parameter>\n'
_INVOKE = _DSML.format(' string="true"') + "</｜DSML｜invoke>"
_ARGUMENTS = '{"place": "Oslo"}'
SLIPS = [
    ("qwen3_xml", f"<function=look>\n{_PLACE}</function>"),
    ("qwen3_xml", f"<function=look>\n{_PLACE}</function>\n</tool_call>"),
    ("qwen3_xml", f"<tool_call><function=look>{_PLACE}</tool_call>"),
    ("qwen3_xml", "<tool_call>\n<function=look>\n  <parameter=place>\nOslo</parameter></function>"),
    ("deepseek_v4", f"<｜DSML｜toolcalls>\n{_INVOKE}\n</｜DSML｜tool_calls>"),
    ("deepseek_v4", f"<｜DSML｜tool>\n{_INVOKE}\n</｜DSML｜tool>"),
    ("qwen3_xml", "<tool_call>\n<function=look>\n<parameter=place>Oslo</parameter>\n</function>"),
    ("qwen3_xml", f'<tool_call>\n<function name="look">\n{_PLACE}</function>\n</tool_call>'),
    ("deepseek_v4", _INVOKE),
    ("deepseek_v4", _INVOKE.replace('"true">Oslo', '"false">"Oslo"')),
    ("deepseek_v32", f"<｜DSML｜function_calls>{_DSML.format('')}</｜DSML｜function_calls>"),
    ("deepseek_v31", f"<｜tool▁call▁begin｜>look<｜tool▁sep｜>\n{_ARGUMENTS}\n<｜tool▁call▁end｜>"),
    ("minimax_m2", "<invoke name='look'><parameter name=place>Oslo</parameter></invoke>"),
    ("glm47", "<tool_call>\nlook<arg_key>place</arg_key><arg_value>Oslo</arg_value>\n</tool_call>"),
    ("glm47", "<tool_call>look\n<arg_key>place</arg_key><arg_value>Oslo</arg_value></tool_call>"),
    ("glm47", "<tool_call> look <arg_key>place</arg_key><arg_value>Oslo</arg_value></tool_call>"),
    ("glm45", "<tool_call> look <arg_key>place</arg_key>\n<arg_value>Oslo</arg_value></tool_call>"),
    ("llama3_json", f'{{"arguments": {_ARGUMENTS}, "name": "look"}}'),
    ("llama3_json", f'{{"parameters": {_ARGUMENTS}, "name": "look"}}'),
    ("llama3_json", f'{{"type": "function", "name": "look", "arguments": {_ARGUMENTS}}}'),
    ("gemma4", '<|tool_call>:look{place: "Oslo"}<tool_call|>'),
    ("gemma4", "<|tool_call>call:look(place:Oslo)<tool_call|>"),
    ("gemma4", "<|tool_call>call:look{<|\"|>place<|\"|>:'Oslo'}<tool_call|>"),
    ("harmony", f"<|channel|>analysis to=functions.look code<|message|>{_ARGUMENTS}"),
    ("harmony", f" to=functions.look<|channel|>analysis<|message|>{_ARGUMENTS}"),
    ("harmony", f"<|channel|>commentary to=look <|constrain|> json<|message|>{_ARGUMENTS}"),
    ("harmony", f"<|channel|>commentary to=look json<|message|>{_ARGUMENTS}"),
    ("harmony", f" to=look<|channel|>commentary json<|message|>{_ARGUMENTS}"),
    ("harmony", f" to=functions.look json<|message|>{_ARGUMENTS}"),
    ("harmony", f"<|channel|>commentary to=functions.look<|channel|>commentary<|message|>{_ARGUMENTS}"),
    ("harmony", f"<|channel|>commentary to=functions.look <|message|>{_ARGUMENTS}<|end|>"),
    ("hermes", f'<tool_call>{{"name":"look","arguments":{_ARGUMENTS}}}</tool_call>'),
    ("hermes", f'<tool_call>\n{{"arguments": {_ARGUMENTS}, "name": "look"}}\n</tool_call>'),
    ("kimi_k2", f"<|tool_calls_section_begin|> <|tool_call_begin|> look:0 <|tool_call_argument_begin|>"
     f" {_ARGUMENTS} <|tool_calls_section_end|>"),
    ("mistral_v13", f"[TOOL_CALLS]look{_ARGUMENTS}"),
    ("mistral_v13", f"[TOOL_CALLS] look[ARGS]{_ARGUMENTS}"),
    ("mistral_v11", f"[TOOL_CALLS]look {_ARGUMENTS}"),
    ("mistral_v3", f'[TOOL_CALLS][{{"id": "call_1", "name": "look", "arguments": {_ARGUMENTS}}}]'),
    ("mistral_v3", f'[TOOL_CALLS] {{"arguments": {_ARGUMENTS}, "name": "look"}}'),
    ("pythonic", '[\n  look(\n    place = """Oslo""",\n  ),\n]'),
]  # fmt: skip


@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize(("family", "text"), SLIPS)
def test_a_familys_slips_are_read_as_meant(family, text, ids):
    assert heard(stand_in(family, ids), text) == ("", "", [OSLO])


@pytest.mark.parametrize("family", ["qwen3_xml", "minimax_m2", "deepseek_v4"])
def test_a_string_whose_closer_is_forgotten_ends_at_the_next_key(family):
    model = stand_in(family)
    closer = spelled(model).encoding.closer.spell()

    def forgetting(arguments):
        return calling(model, ("look", arguments)).replace(closer, "", 1)

    trip = {"place": "Oslo", "days": 3}
    assert heard(model, forgetting(trip), chance=random.Random(0))[2] == [("look", trip)]
    tagged = {"place": "<b>Oslo</b>", "days": 3}
    assert heard(model, forgetting(tagged))[2] == [("look", tagged)]
    assert heard(model, forgetting(trip), tools=(tool("look", place=STRING, days=INTEGER),))[2] == [
        ("look", trip)
    ]
    assert heard(model, f"{forgetting(trip)}\n{calling(model, REST, OSLO)}")[2] == [
        ("look", trip),
        REST,
        OSLO,
    ]
    # The validator judges the value that the grammar took for text.
    outcome = say(plan_for(model, tools=TOOLS, start="closed"), forgetting(trip | {"days": "[many"}))
    assert all(type(read.get("days", 0)) is int for _, read in outcome.calls) and outcome.end


@pytest.mark.parametrize("family", ["qwen3_xml", "minimax_m2"])
def test_a_last_string_whose_closer_is_forgotten_ends_with_the_call(family):
    model = stand_in(family)
    layout = spelled(model)
    written = calling(model, OSLO).replace(layout.encoding.value_end.spell(), "\n")
    assert heard(model, f"{written}\nDone.") == ("", "Done.", [OSLO])
    quoting = ("look", {"place": f"Oslo\n{layout.tail.spell()}\n</b>"})
    assert heard(model, calling(model, quoting))[2] == [quoting]


@pytest.mark.parametrize("family", ["qwen3_xml", "glm47", "minimax_m2"])
def test_a_value_that_can_be_no_string_may_be_padded_or_a_python_word(family):
    model, tools = stand_in(family), (tool("set", on={"type": "boolean"}, days=INTEGER),)
    written = calling(model, ("set", {"on": "True", "days": "\n 5\n"}))
    assert heard(model, written, tools=tools)[2] == [("set", {"on": True, "days": 5})]


@pytest.mark.parametrize("rest", ["", ', "arguments": null'])
def test_a_call_may_leave_out_arguments_only_if_its_tool_needs_none(rest):
    model = stand_in("mistral_v3")
    written = calling(model, REST, OSLO).replace(', "arguments": {}', rest)
    assert heard(model, written) == ("", "", [REST, OSLO])
    tokens = tokens_of(model, written.replace("rest", "look"))
    assert replay(plan_for(model, tools=TOOLS), [*tokens, model.end_ids[0]]).turn.illegal_tokens


def test_harmony_reads_any_message_after_a_call():
    model, then = stand_in("harmony"), "<|end|><|start|>assistant"
    thought, answer = "<|channel|>analysis<|message|>Hm.", "<|channel|>final<|message|>Done."
    written = then.join([calling(model, OSLO), thought, calling(model, REST), answer])
    assert heard(model, written, "undecided") == ("Hm.", "Done.", [OSLO, REST])


def test_reasoning_may_name_its_own_pair_of_markers(model):
    layout = spelled(model)
    if not layout.reasoning_open or layout.text_open:
        pytest.skip("the family has no such pair")
    opener, close = layout.reasoning_open.spell().strip(), layout.reasoning_close.spell()
    thought = (
        f"Strip {opener}...{close} by r'{opener}(.*?){close}', so {opener} and {close} go. No {opener} stays."
    )
    assert heard(model, f"{thought}{close}Done.", "open") == (thought, "Done.", [])


def test_a_code_span_may_quote_a_call_of_several_lines(model):
    example = calling(model, OSLO).strip()
    if not example.startswith("<") or "`" in example:
        pytest.skip("no span can hold its calls")
    answer = f"Write `{example}` to call."
    assert heard(model, spelled(model).text_open.spell() + answer) == ("", answer, [])


def test_json_content_that_begins_as_a_nameless_call_does_is_content():
    schema, content = tool("", parameters=INTEGER).parameters, '{"parameters": 7}'
    assert heard(stand_in("llama3_json"), content, schema=schema) == ("", content, [])


@pytest.mark.parametrize("tools", [TOOLS, ()], ids=["tools", "no tools"])
@pytest.mark.parametrize("header", ["final <|constrain|>JSON", "commentary <|constrain|>json", "commentary"])
def test_harmony_reads_any_series_of_messages(header, tools):
    between = "<|end|><|start|>assistant<|channel|>"
    written = f"<|channel|>analysis<|message|>A.{between}analysis<|message|>B.{between}{header}<|message|>[1]"
    assert heard(stand_in("harmony"), written, "undecided", tools=tools) == ("A.\nB.", "[1]", [])


@pytest.mark.parametrize(
    ("family", "answer"), [("llama3_json", '{"name": "Ada"}'), ("pythonic", "[f(x)](a)")]
)
def test_an_answer_that_only_looks_like_a_call_is_text(family, answer):
    assert heard(stand_in(family), answer) == ("", answer, [])
