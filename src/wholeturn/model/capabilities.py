"""What a chat template wants from a conversation, found by trying it.

Templates of one family differ, and many take the wrong form without complaint: they encode JSON
twice, or drop a call. So a form counts only if the template then writes what the format would.
"""

import json
import re
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from wholeturn.core.request import IMAGE_MARK
from wholeturn.formats.description import TaggedArguments
from wholeturn.formats.layout import Layout
from wholeturn.model.template import Template

ArgumentForm = Literal["object", "string"]
ReasoningForm = Literal["reasoning", "thinking", "part"]

_USER = {"role": "user", "content": "A question."}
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

_HARD_SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"$ref": "#/$defs/A"},
        "b": {"anyOf": [{"const": "hard_1"}, {"type": "array", "items": {"enum": ["hard_2"]}}]},
        "c": {"type": "integer", "enum": [7310], "default": 7310},
        "d": {"type": ["string", "null"]},
    },
    "oneOf": [{"required": ["hard_3"]}],
    "$defs": {"A": {"type": "object", "properties": {"hard_4": {"type": "string", "description": "hard_5"}}}},
}
_HARD_WORDS = ("hard_1", "hard_2", "hard_3", "hard_4", "hard_5", "7310")


@dataclass(frozen=True, slots=True)
class TemplateCapabilities:
    shows_tools: bool = True
    needs_tools: bool = False  # as a list, even if it is empty
    shows_results: bool = True
    takes_system: bool = True
    many_system: bool = True  # in a row
    late_system: bool = True
    lasting_system: bool = True  # it is shown when the last message is not the user's
    opens_with_answer: bool = True  # the first message may be the assistant's
    answers_again: bool = True  # it starts a new answer after an assistant message
    empty_answers: bool = True
    arguments: ArgumentForm | None = "string"  # None: it cannot write a call, so we put it in the content
    writes_other_calls: bool = False  # it does write calls, but not as the format would
    many_calls: bool = True  # in one message
    text_beside_calls: Literal["kept", "until_answered", "lost"] = "kept"
    reasoning: ReasoningForm = "reasoning"
    shows_schemas: bool = True  # whole, whatever they hold
    parts_only: bool = False  # content must be a list of parts, even if it is only text
    image: str | None = None  # what it writes for one


def with_reasoning(message: dict[str, Any], reasoning: str, form: ReasoningForm) -> dict[str, Any]:
    if form == "part":
        parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
        return message | {"content": parts}
    if form == "thinking":
        if message["content"] and "tool_calls" in message:
            # gpt-oss refuses the two together before a call, and shows either one as reasoning.
            return message | {"thinking": f"{reasoning}\n\n{message['content']}", "content": ""}
        return message | {"thinking": reasoning}
    return message | {"reasoning": reasoning, "reasoning_content": reasoning}


def with_parts(message: dict[str, Any], always: bool) -> dict[str, Any]:
    """Content as a list of parts, if it holds an image or the template takes nothing else."""
    content = message["content"]
    if not isinstance(content, str) or not (always or IMAGE_MARK in content):
        return message
    texts = [text for text in re.split(f"({IMAGE_MARK})", content) if text] or [""]
    parts = [{"type": "image"} if text == IMAGE_MARK else {"type": "text", "text": text} for text in texts]
    return message | {"content": parts}


def try_template(
    template: Template,
    parts_only: bool,
    *messages: dict[str, Any],
    parameters: dict[str, Any] | None = None,
    answering: bool = True,
    offering: bool = True,
) -> str:
    """The prompt for these messages and a sample tool. Empty if the template refuses them."""
    tool = SAMPLE_TOOL | ({"parameters": parameters} if parameters else {})
    variables = {
        "messages": [with_parts(message, parts_only) for message in messages or (_USER,)],
        "tools": [{"type": "function", "function": tool}] if offering else None,
        "add_generation_prompt": answering,
    }
    try:
        return template.render(variables)
    except Exception:  # whatever it raises, it does not take this form
        return ""


def learn_habits(template: Template, spelled: Layout) -> TemplateCapabilities:
    """`spelled` is the format with its markers as text."""
    user = _USER
    system, answer = {"role": "system", "content": "A rule."}, {"role": "assistant", "content": "An answer."}
    as_text, as_parts = ("A question." in try_template(template, parts) for parts in (False, True))
    render = partial(try_template, template, as_parts and not as_text)

    encoding = spelled.format.arguments
    wrapper = encoding.wrapper if isinstance(encoding, TaggedArguments) else None
    wrapping = (*wrapper.open, *wrapper.close) if wrapper else ()
    optional = re.compile("|".join([*map(re.escape, wrapping), r"\s"]))

    def shows(wanted: str, *messages: dict[str, Any], times: int = 1) -> bool:
        return optional.sub("", render(*messages)).count(optional.sub("", wanted)) >= times

    def exchange(form: ArgumentForm, count: int = 1) -> list[dict[str, Any]]:
        arguments = SAMPLE_ARGUMENTS if form == "object" else json.dumps(SAMPLE_ARGUMENTS)
        function = {"name": SAMPLE_TOOL["name"], "arguments": arguments}
        ids = [f"sample00{n}" for n in range(count)]
        calls = [{"id": id, "type": "function", "function": function} for id in ids]
        results = [
            {"role": "tool", "tool_call_id": id, "name": "sample_tool", "content": "Outcome."} for id in ids
        ]
        return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]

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
    remark = (user, call, result, call | {"content": "A remark."}, result)
    hard = render(parameters=_HARD_SCHEMA)
    image = re.search("Before(.+)After", render(user | {"content": f"Before{IMAGE_MARK}After"}), re.DOTALL)
    return TemplateCapabilities(
        shows_tools=shows("A sample description.", user),
        needs_tools=not render(offering=False),
        # A template that prints any role's name has no markup for results.
        shows_results="tool" in template.source and shows("Outcome.", user, call, result),
        takes_system=shows("A rule.", system, user),
        many_system=shows("A rule.", system, system, user, times=2),
        late_system=shows("A rule.", user, answer, system, user)
        and shows("A rule.", system, user, answer, user, system, times=2),
        lasting_system=shows("A rule.", system, user, answer),
        opens_with_answer=shows(
            "Lyon" if form else "A call.", call, *([result] if form else []), answer, user
        ),
        answers_again=render(user, answer) != render(user, answer, answering=False),
        empty_answers=shows("A question.", user, answer | {"content": ""}, user),
        arguments=form,
        writes_other_calls=form is None and any(shows("Lyon", user, *exchange(other)) for other in forms),
        many_calls=shows(written, user, *exchange(form, 2), times=2)
        if form
        else spelled.format.calls.parallel,
        text_beside_calls="lost"
        if not shows("A remark.", *remark)
        else "kept"
        if shows("A remark.", *remark, answer, user)
        else "until_answered",
        reasoning=next(shown, "reasoning"),
        shows_schemas=all(word in hard for word in _HARD_WORDS),
        parts_only=as_parts and not as_text,
        # One that prints the list of parts as it is knows nothing of images.
        image=image[1] if image and image[1].strip() and "type" not in image[1] else None,
    )
