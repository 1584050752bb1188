"""What a chat template wants from a conversation, found by trying it.

Templates of one family differ, and many take the wrong form without complaint: they encode JSON
twice, or drop a call. So a form counts only if the template then writes what the format would.
"""

import json
from dataclasses import dataclass
from typing import Any, Literal

from wholeturn.formats.layout import Layout
from wholeturn.model.template import Template

ArgumentForm = Literal["object", "string"]
ReasoningForm = Literal["reasoning", "thinking", "part"]

SAMPLE_ARGUMENTS = {"count": 7, "place": 'Lyon "x"'}
SAMPLE_TOOL: dict[str, Any] = {
    "name": "sample_tool",
    "description": "A sample description.",
    "parameters": {
        "type": "object",
        "properties": {
            "count": {"type": "integer", "description": "How many."},
            "place": {"type": "string", "description": "Where."},
        },
        "required": ["count", "place"],
    },
}


@dataclass(frozen=True, slots=True)
class Habits:
    shows_tools: bool = True
    shows_results: bool = True
    takes_system: bool = True
    many_system: bool = True  # in a row
    drops_late_system: bool = False  # silently; one that raises gives the request a 400
    empty_answers: bool = True
    arguments: ArgumentForm | None = "string"  # None: it cannot write a call, so we put it in the content
    writes_other_calls: bool = False  # it does write calls, but not as the format would
    many_calls: bool = True  # in one message
    reasoning: ReasoningForm = "reasoning"


def with_reasoning(message: dict[str, Any], reasoning: str, form: ReasoningForm) -> dict[str, Any]:
    if form == "part":
        parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
        return message | {"content": parts}
    if form == "thinking":  # gpt-oss, which refuses text and reasoning together before a call
        return (
            message if message["content"] and "tool_calls" in message else message | {"thinking": reasoning}
        )
    return message | {"reasoning": reasoning, "reasoning_content": reasoning}


def learn_habits(template: Template, spelled: Layout) -> Habits:
    """`spelled` is the format with its markers as text."""
    user = {"role": "user", "content": "A question."}
    system, answer = {"role": "system", "content": "A rule."}, {"role": "assistant", "content": "An answer."}

    def shows(wanted: str, *messages: dict[str, Any], times: int = 1) -> bool:
        tools = [{"type": "function", "function": SAMPLE_TOOL}]
        try:
            text = template.render(
                {"messages": list(messages), "tools": tools, "add_generation_prompt": True}
            )
        except Exception:  # whatever it raises, it does not take this form
            return False
        return "".join(text.split()).count("".join(wanted.split())) >= times

    def exchange(form: ArgumentForm, count: int = 1) -> list[dict[str, Any]]:
        arguments = SAMPLE_ARGUMENTS if form == "object" else json.dumps(SAMPLE_ARGUMENTS)
        function = {"name": SAMPLE_TOOL["name"], "arguments": arguments}
        ids = [f"sample00{n}" for n in range(count)]
        calls = [{"id": id, "type": "function", "function": function} for id in ids]
        results = [
            {"role": "tool", "tool_call_id": id, "name": "sample_tool", "content": "Outcome."} for id in ids
        ]
        return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]

    late = (user, answer, system, user)
    written = spelled.encoding.write(json.dumps(SAMPLE_ARGUMENTS))
    forms: tuple[ArgumentForm, ...] = ("object", "string")
    fitting = (form for form in forms if shows(written, user, *exchange(form)))
    form = None if spelled.format.taught else next(fitting, None)
    call, result = exchange(form or "object")
    if form is None:
        call = {"role": "assistant", "content": "A call."}
    reasoning_forms: tuple[ReasoningForm, ...] = ("reasoning", "thinking", "part")
    shown = (
        candidate
        for candidate in reasoning_forms
        if candidate != "part" or "'thinking'" in template.source.replace('"', "'")
        if shows("Musing.", user, with_reasoning(call, "Musing.", candidate), result)
    )
    return Habits(
        shows_tools=shows("A sample description.", user),
        # A template that prints any role's name has no markup for results.
        shows_results="tool" in template.source and shows("Outcome.", user, call, result),
        takes_system=shows("A rule.", system, user),
        many_system=shows("A rule.", system, system, user, times=2),
        drops_late_system=shows("A question.", *late) and not shows("A rule.", *late),
        empty_answers=shows("A question.", user, answer | {"content": ""}, user),
        arguments=form,
        writes_other_calls=form is None and any(shows("Lyon", user, *exchange(other)) for other in forms),
        many_calls=shows(written, user, *exchange(form, 2), times=2)
        if form
        else spelled.format.calls.parallel,
        reasoning=next(shown, "reasoning"),
    )
