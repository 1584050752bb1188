"""A custom tool's grammar, in each encoding of arguments."""

import json
import random

import pytest

from tests.support.models import stand_in
from tests.support.turns import plan_for, say
from wholeturn.constraints import admit
from wholeturn.core.limits import Limits
from wholeturn.core.request import Constraint, Tool, ToolCall
from wholeturn.formats.layout import Layout
from wholeturn.planning.tool_admission import ConstraintSpec, admit_offered

PATCH = r"""
start: "*** Begin" LF hunk+ "*** End" LF?  // a comment
hunk: "*** Add: " name LF line+
    | "*** Delete: " name LF -> deletion
name: /(.+)/
line: "+" /(.*)/ LF
%import common.LF
"""
GRAMMARS = {
    PATCH: '*** Begin\n*** Add: a/b.py\n+print("é\\n", {})\n+\n*** Delete: c\n*** End',
    'start: sum\nsum: sum "+" term | term\nterm: "0".."9" | "(" sum ")"': "1+((((2+3))))+(4)",
    'start: "GET"i path~1..2 [NUMBER]\npath: "/" /\\w+/ ";"\n%import common (NUMBER, WS)\n%ignore WS': "get /é; /b; 1.5",  # noqa: E501
    'start: "x" item{2,3}\nitem: "[" item? "]"': "x[[]][]",
    'start: "say " %json {"type": "array", "items": {"type": "null"}}': "say [null]",
}


def tool_for(source, kind="grammar"):
    return Tool("run", grammar=Constraint(kind, source))


@pytest.mark.parametrize(("grammar", "valid"), GRAMMARS.items())
def test_it_is_judged_as_the_same_grammar_is_elsewhere(grammar, valid):
    checker = admit_offered(tool_for(grammar), "tools", ConstraintSpec(True), Limits())
    reference, chance = admit(Constraint("grammar", grammar), Limits()), random.Random(0)
    assert reference.accepts(valid)
    for _ in range(150):
        start, end = sorted(chance.choices(range(len(valid) + 1), k=2))
        text = valid[:start] + chance.choice(["", valid[start:end], valid[start:end] * 2]) + valid[end:]
        arguments = json.dumps({"input": text})
        assert (checker.violation(arguments, final=True) is None) == reference.accepts(text), text


@pytest.mark.parametrize("family", ["hermes", "glm47", "qwen3_xml", "gemma4", "pythonic"])
def test_a_valid_text_arrives_and_the_masks_stop_another(family):
    model = stand_in(family)

    def delivered(tool, text):
        written = Layout(model.layout.format, {}).spell_calls(
            [ToolCall("", "run", json.dumps({"input": text}))]
        )
        outcome = say(plan_for(model, tools=(tool,), tool_choice="required"), written)
        assert not outcome.turn.resumes
        return outcome.calls[0][1]["input"]

    for grammar in list(GRAMMARS)[:2]:
        assert delivered(tool_for(grammar), GRAMMARS[grammar]) == GRAMMARS[grammar]
    assert delivered(tool_for(r"^\d{2}-#$", "regex"), "1 a 2 - # 3") == "12-#"
