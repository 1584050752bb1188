"""Markup is never content, a begun call ends as a call, and a string's next tokens decide what is in it."""

import json
import random
from itertools import product

import pytest

from tests.formats.test_as_meant import OSLO, REST, TOOLS, calling, heard, spelled
from tests.support.fuzz import SCALE
from tests.support.models import stand_in
from tests.support.turns import plan_for, tool
from wholeturn.formats.catalog import families
from wholeturn.formats.quoting import is_quoted, shortened
from wholeturn.parsing.parser import Parser
from wholeturn.parsing.suspects import suspect_markup

RAW_FAMILIES = ["qwen3_xml", "minimax_m2", "deepseek_v4", "glm47", "gemma4"]
AS_JSON = '{"name": "look", "arguments": {"place": "Oslo"}}'
AS_XML = "<function=look>\n<parameter=place>\nOslo\n</parameter>\n</function>"
OTHER_FORMS = [
    AS_JSON,
    f"<tool_call>\n{AS_JSON}\n</tool_call>",
    f"<tools>[{AS_JSON}]</tools>",
    '{"type": "function", "function": {"name": "look", "parameters": {"place": "Oslo"}}}',
    f"<tool_call>\n{AS_XML}\n</tool_call>",
    '<invoke name="look">\n<parameter name="place">Oslo</parameter>\n</invoke>',
    '[look(place="Oslo")]',
    'functions.look:0{"place": "Oslo"}',
    '{"arguments": {"place": "Oslo"}, "name": "look"}',
    "{'tool': 'look', 'args': {'place': 'Oslo',}}",
    json.dumps({"tool_calls": [{"id": "a", "function": {"name": "look", "arguments": '{"place": "Oslo"}'}}]}),
    '<function=look>{"place": "Oslo"}</function>',
    f"<tool_call>\n```json\n{AS_JSON}\n```\n</tool_call>",
    '<|D|invoke name="look">\n<|D|parameter name="place" string="true">Oslo</|D|parameter>\n</|D|invoke>',
    "<look>\n<place>Oslo</place>\n</look>",
    'call:look{place:<|"|>Oslo<|"|>}',
    '{"action": "look", "action_input": {"place": "Oslo"}}',
    '{"name": "look", "params": {"place": "Oslo"}}',
    'look {"place": "Oslo"}',
]


@pytest.mark.parametrize("family", ["qwen3_xml", "hermes", "gemma4", "mistral_v13", "deepseek_v4"])
@pytest.mark.parametrize("call", OTHER_FORMS)
def test_a_call_in_any_known_form_is_read(family, call):
    model = stand_in(family)
    assert heard(model, call) == ("", "", [OSLO])
    assert heard(model, f"On it.\n\n{call}\n") == ("", "On it.", [OSLO])


@pytest.mark.parametrize(
    ("written", "calls"),
    [
        (f"```json\n{AS_JSON}\n```\n", [OSLO]),
        (f"```xml\n<tools>\n{AS_JSON}\n</tools>\n```", [OSLO]),
        (f'```json\n[{AS_JSON}, {{"name": "rest", "arguments": {{}}}}]\n```', [OSLO, REST]),
        ('look(place="Oslo")\nrest()', [OSLO, REST]),
    ],
)
def test_a_turn_that_is_only_calls_as_code_is_those_calls(written, calls):
    assert heard(stand_in("hermes"), written) == ("", "", calls)


@pytest.mark.parametrize("before", [" ", "On it. ", "On it.\n  ", "好的。"])
def test_a_bare_call_may_follow_a_sentence_or_a_few_spaces(before):
    assert heard(stand_in("hermes"), before + AS_JSON) == ("", before.strip(), [OSLO])


@pytest.mark.parametrize("family", ["qwen3_xml", "minimax_m2", "deepseek_v4"])
def test_a_wrapper_of_another_name_and_end_tags_with_no_call_are_markup(family):
    model = stand_in(family)
    call, tail = calling(model, OSLO), spelled(model).tail.spell()
    for opener in ("<function_calls>", "<｜DSML｜tool_calls"):
        assert heard(model, f"On it.\n{opener}\n{call}\n</function_calls>") == ("", "On it.", [OSLO])
    assert heard(model, f"Done.\n{tail}") == ("", "Done.\n", [])


@pytest.mark.parametrize(
    ("header", "between"),
    [
        *(
            (channel, "<|end|><|start|>assistant")
            for channel in (
                "??",
                "",
                "Analysis",
                "commentary?",
                "We need",
                "comment",
                "analysis to=assistant",
            )
        ),
        ("commentary to=assistant<|channel|>analysis", "<|end|><|start|>assistant"),
        *(
            ("analysis", between)
            for between in ("<|end|>", "<|start|>assistant", "<|end|>\n<|start|>assistant ")
        ),
    ],
)
@pytest.mark.parametrize("tools", [TOOLS, ()], ids=["tools", "no tools"])
def test_a_garbled_header_of_gpt_oss_opens_a_thought_and_no_call(header, between, tools):
    written = f"<|channel|>{header}<|message|>Easy.{between}<|channel|>final?<|message|>Oslo."
    assert heard(stand_in("harmony"), written, "undecided", tools=tools) == ("Easy.", "Oslo.", [])


def test_stray_calls_keep_their_order_among_others():
    model, rest = stand_in("qwen3_xml"), '{"name": "rest", "arguments": {}}'
    assert heard(model, f"[{AS_JSON}, {rest}]") == ("", "", [OSLO, REST])
    written = f"<tool_call>{rest}</tool_call>\nThen.\n{calling(model, OSLO)}"
    assert heard(model, written) == ("", "Then.", [REST, OSLO])
    assert heard(model, f"{AS_JSON}\n{rest}", parallel_calls=False) == ("", "", [OSLO])


@pytest.mark.parametrize(
    "answer",
    [
        f"You would send\n{AS_JSON}\nand wait.",
        f"Like this:\n```json\n{AS_JSON}\n```",
        f"```json\n{AS_JSON}\n```\nThat is all.",
        '{"arguments": {"a": 1}, "name": "other"}',
        "<look>\n<b>Oslo</b>\n</look>",
        '```python\nlook(place="Oslo")\n```',
        "look{x} is TeX.",
        f"```\n<tool_call>\n{AS_XML}\n</tool_call>\n```",
        f"```xml\n<tool_call>\n{AS_JSON}\n</tool_call>\n```",
        "<function>\nf\n</function>",
        f"Send {AS_JSON}",
        'look(place="Oslo") finds a place.',
        'Use client.look(place="Oslo")',
        '{"name": "look", "description": "Finds a place"}',
        '{"name": "look", "parameters": {"type": "object", "properties": {}}}',
        "<title>look</title>",
        '<div class="look">\n<input name="look"><br>\n</div>',
        '{"name": "other", "arguments": {}}',
        "look\nrest\n[look](http://a.example)\n<b>look</b>\n</div>",
        '{"status": "look", "comments": 3}',
        "My tools:\nlook(place=...)\nrest()",
        'look(place="Oslo")\n\nThat is how you would call it.',
        "look() looks.\nrest() rests.",
        'Tools:\n[{"name": "look", "parameters": {"place": {"type": "string"}}}]',
        '<tool name="look">\n<description>Finds</description>\n</tool>',
        f"```json\n{AS_JSON}\n{AS_JSON}\n```\nThat makes two.",
        f"Indented:\n\n    {AS_JSON}",
        '<parameter=depth>3</parameter>\n"Hi," she said. 😀',
    ],
)
def test_text_that_only_shows_or_names_a_call_is_unchanged(answer):
    assert heard(stand_in("qwen3_xml"), answer) == ("", answer, [])


@pytest.mark.parametrize("tools", [TOOLS, ()], ids=["tools", "no tools"])
@pytest.mark.parametrize(
    ("family", "written", "reasoning", "text"),
    [
        ("gemma4", "thought\nSix.<channel|>Twelve.", "Six.", "Twelve."),
        ("gemma4", "Thought\nSix.<channel|>Twelve.", "Six.", "Twelve."),
        ("gemma4", "<|channel>thought Six.<channel|>Twelve.", "Six.", "Twelve."),
        ("gemma4", "thought\nbought\ncaught", "", "thought\nbought\ncaught"),
        ("gemma4", "Well:\n<|channel>Six.<channel|>Twelve.", "Six.", "Well:\nTwelve."),
        ("gemma4", "Twelve.\n<|channel>thought\nSure?<channel|>Yes.", "Sure?", "Twelve.\nYes."),
        ("hermes", "<think>Six.</think>Twelve.</think>", "Six.", "Twelve."),
        ("hermes", "Twelve. </think>", "", "Twelve. "),
        ("hermes", "Twelve.<think>", "", "Twelve."),
        ("hermes", "Wrap it in <think>notes</think> tags.", "", "Wrap it in <think>notes</think> tags."),
        ("hermes", "使用<think>标签", "", "使用<think>标签"),
        ("hermes", "1. <think>\n2. </think>", "", "1. <think>\n2. </think>"),
        ("hermes", "Yes.\n</think> ends a thought.", "", "Yes.\n</think> ends a thought."),
        ("harmony", "<|channel|>final<|message|>A.<|start|>assistant<|channel|>final<|message|>B", "", "A.B"),
    ],
)
def test_a_marker_token_is_content_only_where_it_is_quoted(family, written, reasoning, text, tools):
    assert heard(stand_in(family), written, "undecided", tools=tools) == (reasoning, text, [])


def test_a_call_ends_a_thought_that_has_half_its_opener():
    model = stand_in("gemma4")
    assert heard(model, f"thought\nLook.\n{calling(model, OSLO)}", "undecided") == ("Look.", "", [OSLO])


def test_a_draft_whose_closer_is_missed_stays_in_the_reasoning_as_it_was_written():
    model = stand_in("qwen3_xml")
    draft = calling(model, ("look", {"place": "Oslo", "days": 3})).replace("</parameter>", "", 1)
    assert heard(model, f"{draft}\nNo.</think>Hi.", "open") == (f"{draft}\nNo.", "Hi.", [])


@pytest.mark.parametrize("family", ["qwen3_xml", "glm47"])
def test_a_python_dict_may_have_numbers_as_keys_and_a_path_that_ends_like_an_escape(family):
    model, tools = stand_in(family), (tool("set", more={"type": "object"}),)
    written = calling(model, ("set", {"more": {}})).replace("{}", r"{1: 'C:\users\x'}")
    assert heard(model, written, tools=tools)[2] == [("set", {"more": {"1": r"C:\users\x"}})]


@pytest.mark.parametrize("family", ["qwen3_xml", "minimax_m2", "deepseek_v4", "hermes", "mistral_v13"])
def test_closing_markup_that_is_left_over_after_a_call_is_dropped(family):
    model = stand_in(family)
    extra = spelled(model).tail.spell().strip() or "}"
    assert heard(model, f"{calling(model, OSLO)}\n{extra}\n</look>\nDone.") == ("", "Done.", [OSLO])


@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize("family", RAW_FAMILIES)
def test_a_string_may_quote_whole_calls(family, ids):
    model = stand_in(family, ids)
    example = calling(model, ("look", {"place": "Bergen", "days": 2}), OSLO)
    quoting = ("look", {"place": f"Write\n{example}\nto call.", "days": 3})
    assert heard(model, calling(model, quoting, REST))[2] == [quoting, REST]
    assert suspect_markup(model.layout, quoting[1]["place"], ["place", "days"]) is None


@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize("family", RAW_FAMILIES[:-1])
def test_a_string_may_hold_a_series_of_its_formats_own_arguments(family, ids):
    model = stand_in(family, ids)
    series = spelled(model).encoding.write('{"depth": "3", "width": 4}').strip()
    quoting = ("look", {"place": f"<job>\n{series}\n</job>\n{series}", "days": 3})
    assert heard(model, calling(model, quoting, REST))[2] == [quoting, REST]
    unpaired = ("look", {"place": "a\n" + series.partition("3")[0].strip() + "b", "days": 3})
    assert heard(model, calling(model, unpaired, REST))[2] == [unpaired, REST]


@pytest.mark.parametrize("wrong", ["", "</place>", "</param>"])
@pytest.mark.parametrize("family", ["qwen3_xml", "minimax_m2"])
def test_a_closer_that_is_missed_or_misnamed_ends_its_string_all_the_same(family, wrong):
    model = stand_in(family)
    for arguments in ({"place": "a <b> c", "days": 3}, {"days": 3, "place": "a <b> c"}):
        written = calling(model, ("look", arguments))
        before, after = written.split("a <b> c")
        assert heard(model, before + "a <b> c" + after.replace("</parameter>", wrong, 1))[2] == [
            ("look", arguments)
        ]


@pytest.mark.parametrize("family", ["glm47", "gemma4", "deepseek_v4"])
def test_a_string_ends_where_the_turn_shows_that_its_closer_was_missed(family):
    model, arguments = stand_in(family), {"place": "Oslo", "days": 3}
    closer = spelled(model).encoding.raw.closer.spell()
    for call, wrong in product((OSLO, ("look", arguments)), ("", '"' if family == "gemma4" else "</value>")):
        assert heard(model, calling(model, call).replace(f"Oslo{closer}", f"Oslo{wrong}"))[2] == [call]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('a:<|"|>x<|"|>b:<|"|>y<|"|>', {"a": "x", "b": "y"}),
        ("a=007,b=3rd floor", {"a": "007", "b": "3rd floor"}),
        ('a:x<|"|>,more:{Paid? [y/n]:1}', {"a": "x", "more": {"Paid? [y/n]": 1}}),
        ("a:~/a(1)[2],b:None of it", {"a": "~/a(1)[2]", "b": "None of it"}),
        (
            'a:12 Main St, Paris<|"|>,more:{/u/{id}:1,<b>:2}',
            {"a": "12 Main St, Paris", "more": {"/u/{id}": 1, "<b>": 2}},
        ),
        ('a:Paris, France<|"|>,b:-la', {"a": "Paris, France", "b": "-la"}),
        ('a:<|"|>x",b:<|"|>y<|"|>', {"a": "x", "b": "y"}),
        ("more:{n:[1]m:(2,3)}\na:x\nb:1,200", {"more": {"n": [1], "m": [2, 3]}, "a": "x", "b": "1,200"}),
        (
            'more:{http://a.b:<|"|>x<|"|>,1:5,200:6},dc:year:12',
            {"more": {"http://a.b": "x", "1": 5, "200": 6}, "dc:year": "12"},
        ),
    ],
)
def test_gemmas_bare_keys_digits_and_separators(written, meant):
    strings = {key: {"type": "string"} for key in ("a", "b", "dc:year")}
    tools = (tool("set", [], **strings, more={"type": "object"}),)
    calls = heard(stand_in("gemma4"), f"<|tool_call>call:set{{{written}}}<tool_call|>", tools=tools)[2]
    assert calls == [("set", meant)]


def test_gemma_may_leave_out_the_comma_before_a_required_key_and_the_last_brace():
    written = '<|tool_call>call:look{days:3\nplace:<|"|>Oslo<|"|><tool_call|>'
    assert heard(stand_in("gemma4"), written)[2] == [("look", {"days": 3, "place": "Oslo"})]


@pytest.mark.parametrize("family", ["qwen3_xml", "minimax_m2", "glm47", "deepseek_v4"])
def test_any_tagged_format_reads_pythons_literals_and_arguments_in_one_object(family):
    model, meant = stand_in(family), {"more": {"a": [True, None, "it's"], "b": [1, 2]}}
    tools, written = (tool("set", more={"type": "object"}),), calling(model, ("set", meant))
    as_python = written.replace(json.dumps(meant["more"]), """{'a': [True, None, "it's",], 'b': (1, 2)}""")
    as_object = written.replace(spelled(model).encoding.write(json.dumps(meant)), json.dumps(meant))
    for text in (as_python, as_object):
        assert text != written and heard(model, text, tools=tools)[2] == [("set", meant)]


@pytest.mark.parametrize(
    ("value", "suspect"),
    [
        ("ls\n</parameter>", "</parameter>"),
        ("ls\n</place>", "</place>"),
        ("ls\n<parameter=weeks>\n3", "<parameter=weeks>"),
        ("<parameter>depth</parameter> <place>Oslo</place>", None),
        ("grep '</parameter>' pom.xml", None),
        ("#include <functional>\nstd::vector<parameter> all;", None),
    ],
)
def test_markup_is_suspect_unless_it_is_paired_or_quoted(value, suspect):
    found = suspect_markup(stand_in("qwen3_xml").layout, value, ["place", "days"])
    assert (found and found[0]) == suspect


@pytest.mark.parametrize("family", sorted(families().keys() - {"harmony"}))
def test_any_mix_of_text_and_markup_reads_the_same_however_it_is_grouped_and_loses_no_word(family):
    model = stand_in(family)
    answer, layout = plan_for(model, tools=TOOLS).compiled.answer, model.layout
    openers = {
        marker.text for marker in layout.call_trigger.by_trigger()
    }  # those are for the grammar to judge
    markers = [marker.text for marker in layout.markers.by_spelling.values() if marker.text not in openers]
    pieces = [*markers, *'\n\n .`<>[]{}"', "<b>", "</look>", "thought\n", "look", json.dumps("name"), "Word"]

    def read(parts):
        parser = Parser(layout, answer, "closed")
        for part in parts:
            parser.feed(part)
        parser.finish(ended=True)
        calls = [(call.name, call.arguments.slice()) for call in parser.calls]
        return parser.reasoning.slice(), parser.text.slice(), calls, parser.slip

    for seed in range(40 * SCALE):
        chance = random.Random(seed)
        text = "So.\n" + "".join(chance.choices(pieces, k=chance.randrange(12))) + " Last"
        reasoning, content, calls, slip = whole = read([text])
        assert read(text) == whole, ascii(text)
        assert calls or slip or (reasoning + content).count("Last") == 1, ascii(text)


def test_a_shortened_text_quotes_what_the_whole_one_does():
    pieces = ["`", "``", "```", "````", "~", "~~~", "~~~~", "<", "\n", " ", "a word " * 9, "b" * 70]
    for seed in range(2000 * SCALE):
        chance = random.Random(seed)
        text, more = ("".join(chance.choices(pieces, k=count)) for count in (60, 4))
        assert is_quoted(shortened(text) + more) == is_quoted(text + more), seed
        assert len(shortened(text)) < 520
