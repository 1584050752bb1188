"""Regexes, choices, grammars and structural tags, under one contract."""

import json
import pickle
import random

import pytest

from wholeturn.constraints import admit
from wholeturn.constraints.matching import allows, byte_matcher
from wholeturn.core.errors import RequestError
from wholeturn.core.limits import Limits
from wholeturn.core.request import Constraint

STARS = {
    "type": "object",
    "properties": {"stars": {"type": "integer"}},
    "required": ["stars"],
    "additionalProperties": False,
}
UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
ANY_TEXT = {"type": "any_text"}

JSON_GBNF = r"""
# Keys and values
root   ::= object
value  ::= object | array | string | number | ("true" | "false" | "null") ws
object ::= "{" ws ( string ":" ws value ("," ws string ":" ws value)* )? "}" ws
array  ::= "[" ws ( value ("," ws value)* )? "]" ws
string ::= "\"" ( [^"\\\x00-\x1F] | "\\" (["\\nt] | "u" [0-9a-fA-F]{4}) )* "\"" ws
number ::= "-"? [0-9]+ ws
ws     ::= ([ \t\n] ws)?
"""
SQL_LARK = """
start: "SELECT " columns " FROM " source (" WHERE " test)? ";"
columns: "*" | NAME (", " NAME)*
source: NAME | "(SELECT " columns " FROM " source ") AS " NAME
test: NAME " = " VALUE | "(" test " AND " test ")"
NAME: /[a-z]+/
VALUE: /[0-9]+/ | /'[^']*'/
"""
BLOCKS_LARK = """
start: block
block: "begin" (block | NAME ":=" sum ";")* "end"
sum: NUMBER | "(" sum "+" sum ")"
NAME: /[x-z]/
%import common.NUMBER
%ignore " "
"""


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def schema(source, **more):
    return {"type": "json_schema", "json_schema": source, **more}


def structure(kind, **fields):
    return {"type": "structural_tag", "format": {"type": kind, **fields}}


def const(value):
    return {"type": "const_string", "value": value}


def checker_for(kind, source):
    return pickle.loads(pickle.dumps(admit(Constraint(kind, source, "field"), Limits())))


CALLS = [tag("<f=rate>", schema(STARS), "</f>"), tag("<f=list>", schema(UNIQUE), "</f>")]
CASES = {
    "regex": ("regex", r"^[A-Z]{2}-\d{3}(/\d+)?$", "AB-123/4", "AB-12"),
    "regex with a late literal": ("regex", r"(?s).*Answer: (yes|no)", "Hmm.\nAnswer: no", "Answer: maybe"),
    "regex with look-ahead": ("regex", r"(?=.*\d)(?!.*aa)\w{4,8}", "abc1", "aab1"),
    "regex with a back-reference": ("regex", r"<(\w{1,3})>x</\1>", "<ab>x</ab>", "<ab>x</a>"),
    "regex with nested counts": ("regex", r"(\w{1,30} ?){1,200}!", "a" * 200 + " b!", "a  b!"),
    "choice": ("choice", ["größe (M+)", '3.5" \\', "a", "a\nb", "\x7f"], "a\nb", "größe"),
    "GBNF with no recursion": (
        "grammar",
        'root ::= Word "s" start\nWord ::= [a-z\\-]+\nstart ::=\n "!"\n | "\\u00e9" .',
        "a-ssé\n",
        "a!",
    ),
    "GBNF": ("grammar", JSON_GBNF, '{"a": [[1, {"b\\u00e9": null}], "x"]}', '{"a": [1}'),
    "Lark": (
        "grammar",
        SQL_LARK,
        "SELECT a, b FROM (SELECT * FROM t) AS u WHERE (a = 1 AND b = 'x');",
        "SELECT a;",
    ),
    "Lark with %ignore": ("grammar", BLOCKS_LARK, "begin begin x := (1 + (2 + 3)); end end", "begin x end"),
    "Lark with %json": (
        "grammar",
        f'start: "<r>" body "</r>"\nbody: %json {json.dumps(STARS)}',
        '<r>{"stars": 1}</r>',
        "<r>{}</r>",
    ),
    "Lark with free text": (
        "grammar",
        "start: head /[0-9]{3}/\nhead[lazy]: /(.|\\n)*<answer>/",
        "so <answer>123",
        "<answer>1",
    ),
    "legacy tags": (
        "structural_tag",
        {"structures": [{"begin": "<f=rate>", "schema": STARS, "end": "</f>"}], "triggers": ["<f="]},
        'a <b> <f=rate>{"stars": 1}</f> and <f',
        "<f=other>",
    ),
    "triggered tags": (
        "structural_tag",
        structure("triggered_tags", triggers=["<f="], tags=CALLS, at_least_one=True, excludes=["no"]),
        '<f=list>[1, 2]</f>, <f=rate>{"stars": 1}</f>.',
        "<f=list>[1, 1]</f>",
    ),
    "reasoning, then one of several": (
        "structural_tag",
        structure(
            "sequence",
            elements=[
                tag("<think>", ANY_TEXT, ["</think>", "<done>"]),
                {"type": "or", "elements": [schema(STARS), const("pass")]},
            ],
        ),
        '<think>a </thin <done>{"stars": 2}',
        "<think></think></think>pass",
    ),
    "separated tags": (
        "structural_tag",
        structure(
            "tags_with_separator",
            tags=[tag("(", {"type": "regex", "pattern": "[a-z]+"}, "end)")],
            separator=",",
        ),
        "(abend),(eend)",
        "(abend),",
    ),
    "repeats": (
        "structural_tag",
        structure(
            "repeat",
            min=2,
            max=3,
            content=tag(
                "[",
                {"type": "star", "content": {"type": "grammar", "grammar": 'root ::= "(" root? ")"'}},
                "]",
            ),
        ),
        "[(())()][]",
        "[]",
    ),
    "dispatch": (
        "structural_tag",
        structure("dispatch", rules=[["N=", schema({"type": "integer"})]], loop=False),
        "so N=12",
        "N=1 and",
    ),
    "bounded text": (
        "structural_tag",
        structure("sequence", elements=[{**ANY_TEXT, "max_chars": 3}, const("!")]),
        "aé!",
        "abcd!",
    ),
}
each_case = pytest.mark.parametrize(("kind", "source", "good", "bad"), CASES.values(), ids=CASES)


@each_case
def test_the_grammar_and_the_judge_agree(kind, source, good, bad):
    checker = checker_for(kind, source)
    matcher = byte_matcher(checker.grammar)
    assert allows(matcher, good) and checker.accepts(good) and checker.violation(good, final=True) is None
    assert not checker.accepts(bad) and checker.violation(bad, final=True) is not None
    assert not (checker.exact and allows(matcher, bad))


@each_case
def test_every_prefix_of_a_match_can_be_ended(kind, source, good, bad):
    checker = checker_for(kind, source)
    for end in range(len(good) + 1):
        suffix = checker.suffix(good[:end])
        assert suffix is not None and checker.accepts(good[:end] + suffix.text), good[:end]
        assert len(suffix.text) <= len(good) - end + 8, (good[:end], suffix.text)
        assert checker.violation(good[:end]) is None, good[:end]


@each_case
def test_whatever_an_exact_grammar_begins_can_be_ended(kind, source, good, bad):
    checker, rng = checker_for(kind, source), random.Random(0)
    start = byte_matcher(checker.grammar)
    for _ in range(10):
        matcher, text = start.deep_copy(), ""
        for _ in range(rng.randrange(60)):
            allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:127]) if bias]
            marks = [byte for byte in allowed if chr(byte) in good]
            if allowed:
                matcher.consume_token(byte := rng.choice(marks or allowed))
                text += chr(byte)
        suffix = checker.suffix(text)
        assert checker.accepts(text + suffix.text) if suffix else not checker.exact, text


def test_deep_nesting_is_closed():
    assert checker_for("grammar", JSON_GBNF).suffix('{"a": ' + '[[{"k": ' * 30 + "1").text == "}]]" * 30 + "}"
    assert checker_for("grammar", BLOCKS_LARK).suffix("begin " * 40).text.replace(" ", "") == "end" * 40


def test_a_grammar_with_no_known_ending_is_still_served():
    checker = checker_for("grammar", 'start: "(" start ")"')
    assert checker.suffix("") is None
    assert checker.violation("(((") is None


def test_a_repeat_that_one_branch_demands_is_declared():
    assert checker_for("regex", "a{3000}|b").repeats_demanded == 3000


def test_a_fault_inside_a_tag_is_placed_in_the_whole_text():
    checker = checker_for(*CASES["triggered tags"][:2])
    assert checker.violation("<f=list>[1, 1, ").offset == len("<f=list>[1, ")


def test_a_loop_in_a_tags_free_text_is_left_by_its_end():
    checker = checker_for(*CASES["reasoning, then one of several"][:2])
    assert checker.leave_loop("<think>so so so so", len("<think>")).text == "</think>"


def test_leading_whitespace_is_content_only_where_the_constraint_allows_it():
    sources = [("regex", " ?a"), ("regex", "a "), ("choice", ["\na"]), ("grammar", SQL_LARK)]
    assert [checker_for(*source).may_start_blank for source in sources] == [True, False, True, False]


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        ("regex", "(shelf", "regex .*never closed"),
        ("regex", "(?=a)b", "no text matches"),
        ("choice", [], "`choice` is empty"),
        ("choice", ["a", 1], "list of strings"),
        ("choice", ["\ud800"], "surrogate"),
        ("grammar", 'root ::= "a"\n  garnish', "line 2: the rule 'garnish' is not defined"),
        ("grammar", 'top ::= "a"', "no rule named 'root'"),
        ("grammar", 'root ::= "a" root', "no way out"),
        ("grammar", 'root ::= ("a"', "never closed"),
        ("grammar", 'start: "a" garnish', "garnish"),
        ("grammar", 'start: "<b>" <|im_end|>', "line 1: <.im_end.> names a token"),
        ("grammar", 'start: a\na[stop="."]: /.*/', "line 2: `stop=`"),
        ("grammar", "start: a\na[max_tokens=5]: /.*/", "`max_tokens=`"),
        ("grammar", "start: @other", "another grammar"),
        ("grammar", "", "grammar"),
        ("structural_tag", structure("token", token=5), "'token' is not supported"),
        (
            "structural_tag",
            structure("json_schema", json_schema={}, style="qwen_xml"),
            "'qwen_xml' is not supported",
        ),
        ("structural_tag", structure("tag", begin="a", content=ANY_TEXT), "#/format: `end` is missing"),
        (
            "structural_tag",
            structure("or", elements=[schema(False)]),
            "#/format/elements/0/json_schema.*no value",
        ),
        ("structural_tag", structure("triggered_tags", triggers=["<g"], tags=CALLS), "none of the triggers"),
        ("structural_tag", structure("repeat", min=10**6, max=-1, content=const("a")), "more than"),
    ],
)
def test_a_refusal_says_why(kind, source, message):
    with pytest.raises(RequestError, match=message) as refusal:
        checker_for(kind, source)
    assert refusal.value.param == "field"
